"""Philox4x32-10 (Salmon, Moraes, Dror and Shaw, SC 2011): four random words per counter."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmc.kernels.barriers import materialize
from jaxmc.kernels.compiled import compiled
from jaxmc.kernels.fixed_point import high_product
from jaxmc.kernels.sizes import pad_to_vector_width

Word: TypeAlias = Array | np.uint32

_MULTIPLIERS = np.uint32(0xD2511F53), np.uint32(0xCD9E8D57)
_KEY_STEPS = np.uint32(0x9E3779B9), np.uint32(0xBB67AE85)


@jax.jit
def philox(key: Sequence[Word], counter: Sequence[Word]) -> tuple[Array, ...]:
    """The block for a key of two and a counter of four uint32 arrays, which broadcast."""
    k0, k1 = key
    c0, c1, c2, c3 = jnp.broadcast_arrays(*counter)
    m0, m1 = _MULTIPLIERS
    for _ in range(10):
        c0, c1, c2, c3 = (
            high_product(c2, m1) ^ c1 ^ k0,
            c2 * m1,
            high_product(c0, m0) ^ c3 ^ k1,
            c0 * m0,
        )
        k0, k1 = k0 + _KEY_STEPS[0], k1 + _KEY_STEPS[1]
    return c0, c1, c2, c3


@compiled("size", "bits", "convert")
def philox_words(
    key: Sequence[Array],
    path: Sequence[Word],
    size: int,
    bits: int,
    convert: Callable[[Array], Array],
) -> Array:
    """`convert` of `size` words of 32 or 64 bits, from the counters (0, *path), (1, *path), ..."""
    per_block = 128 // bits
    blocks = pad_to_vector_width(size) // per_block

    def generate() -> Array:
        block = philox(key, (lax.broadcasted_iota(jnp.uint32, (blocks, 1), 0), *path))
        # Choosing by column lets the compiler share one block among its words. Stacking them,
        # a reshape, or much more work in this loop computes the block once for each word.
        column = lax.broadcasted_iota(jnp.uint32, (blocks, per_block), 1)
        if bits == 64:
            high, low = (jnp.where(column == 0, block[i], block[i + 2]) for i in (0, 1))
            return convert((high.astype(jnp.uint64) << 32) | low.astype(jnp.uint64))
        even, odd = (jnp.where(column < 2, block[i], block[i + 2]) for i in (0, 1))
        return convert(jnp.where(column & 1, odd, even))

    return materialize(generate).ravel()[:size]

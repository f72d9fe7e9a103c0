"""Philox4x32-10 (Salmon, Moraes, Dror and Shaw, SC 2011): four random words per counter."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.kernels.fixed_point import high_product

_MULTIPLIERS = np.uint32(0xD2511F53), np.uint32(0xCD9E8D57)
_KEY_STEPS = np.uint32(0x9E3779B9), np.uint32(0xBB67AE85)


@jax.jit
def philox(key: Sequence[Any], counter: Sequence[Any]) -> tuple[jax.Array, ...]:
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

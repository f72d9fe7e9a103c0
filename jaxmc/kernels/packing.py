"""Packing by a mask: the step that turns a batch of attempts into accepted draws."""

import jax.numpy as jnp
from jax import Array, lax

from jaxmc.kernels.barriers import materialize
from jaxmc.kernels.compiled import compiled
from jaxmc.kernels.sizes import round_to


@compiled()
def positions(mask: Array) -> tuple[Array, Array]:
    """The indices of the true entries, at the front of an array; and their number.

    Their order is fixed but not increasing. The entries after them are valid indices of no meaning.
    """
    size = mask.shape[0]
    rows = jnp.pad(mask, (0, round_to(size, 64) - size)).reshape(32, -1)
    # With the flags as bits, the slow cumulative sum runs over words, and popcount does the rest.
    bit = jnp.uint32(1) << jnp.arange(32, dtype=jnp.uint32)[:, None]
    words = materialize(lambda: lax.reduce_or(jnp.where(rows, bit, 0), axes=(0,)))
    counts = lax.population_count(words).astype(jnp.int32)
    ends = jnp.cumsum(counts, dtype=jnp.int32)

    def slots() -> Array:
        earlier = lax.population_count(words & (bit - 1)).astype(jnp.int32)
        return jnp.where(words & bit, ends - counts + earlier, rows.size)

    indices = jnp.arange(rows.size, dtype=jnp.int32)
    packed = put(jnp.zeros(rows.size + 2, jnp.int32), materialize(slots).ravel(), indices)
    return packed[:size], ends[-1]


def take(array: Array, index: Array) -> Array:
    """`array[index]` for indices known to be in range, without the checks."""
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def put(array: Array, index: Array, values: Array) -> Array:
    """`array` with `values` at `index`. Indices past the end are dropped."""
    return array.at[index].set(values, mode="drop", wrap_negative_indices=False)

"""Vectorised bisection, over the entries of a table and over the floats."""

import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxmc.kernels.barriers import materialize
from jaxmc.kernels.packing import take

_MANY = 2**15  # From this many searches at once, speed is worth more than compile time.
_TOP_LEVELS = 4


def last_index(
    holds: Callable[[Array], Array],
    size: int,
    shape: tuple[int, ...],
    start: Array | int = 0,
    span: int = 0,
) -> Array:
    """The last index below `size` at which `holds`, which is true and then false; else 0.

    With `span`, a power of two, it is known to be less than `span` past `start`.
    """
    steps = ((span or size) - 1).bit_length()

    def halve(step: ArrayLike, index: Array) -> Array:
        further = jnp.minimum(index + (jnp.int32(1 << steps) >> (step + 1)), size - 1)
        return jnp.where(holds(further), further, index)

    index = jnp.zeros(shape, jnp.int32) + start
    if math.prod(shape) < _MANY or steps > 10:
        return lax.fori_loop(jnp.int32(0), jnp.int32(steps), halve, index)
    # A loop copies its carry at each step, and fused steps become scalar code.
    for step in range(steps):
        index = materialize(functools.partial(halve, step, index))
    return index


def cell_of(edges: Array, x: Array) -> Array:
    """The last index with `edges[index] <= x`, or 0."""
    edges, x = lax.stop_gradient((edges, x))
    size, start, span = len(edges), 0, 0
    if x.size >= _MANY and size > 2**_TOP_LEVELS:
        # Comparing with a few edges is cheaper than the loads that would pick among them.
        span = 1 << (size - 1).bit_length() - _TOP_LEVELS
        start = span * sum((edge <= x).astype(jnp.int32) for edge in edges[span::span])
    return last_index(lambda index: take(edges, index) <= x, size, x.shape, start, span)


def first_integer(holds: Callable[[Array], Array], low: Array, high: Array) -> Array:
    """The least integer in (low, high] at which `holds`, which is false and then true."""

    def halve(bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        below = holds(middle) & (middle > low)
        return jnp.where(below, low, middle), jnp.where(below, middle, high)

    return lax.while_loop(lambda b: jnp.any(b[0] < b[1] - 1), halve, (low, high))[1]


def first_float(holds: Callable[[Array], Array], low: Array, high: Array) -> Array:
    """The least float in (low, high] at which `holds`, in as many steps as the dtype has bits."""
    integers = jnp.iinfo(f"int{8 * low.dtype.itemsize}")

    def mirror(bits: Array) -> Array:  # Makes the order of the integers that of the floats.
        return jnp.where(bits < 0, bits ^ integers.max, bits)

    def to_float(rank: Array) -> Array:
        return lax.bitcast_convert_type(mirror(rank), low.dtype)

    ranks = (mirror(lax.bitcast_convert_type(x, integers.dtype)) for x in (low, high))
    return to_float(first_integer(lambda rank: holds(to_float(rank)), *ranks))

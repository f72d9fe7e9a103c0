"""Rejection with its own parameters for each draw: one pass over all, then only the failures."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxmc.core.types import PyTree, Shape
from jaxmc.kernels.barriers import materialize
from jaxmc.kernels.packing import positions, put, take
from jaxmc.kernels.sizes import pad_to_vector_width
from jaxmc.points.stream import Stream

Attempt = Callable[[Array, Array, PyTree], Array]
"""From two signed tails and the parameters to a draw ≥ 0, or to −1 for a rejection."""


def until_accepted(
    stream: Stream, attempt: Attempt, parameters: PyTree, shape: Shape, dtype: DTypeLike
) -> Array:
    """An accepted draw for each element of `shape`, to which the parameters broadcast.

    The parameters must be valid: the loop ends only when every element has been accepted.
    """
    size, width = math.prod(shape), math.prod(shape[1:])
    chunk = min(size, max(64, pad_to_vector_width(size // 64)))
    parameters = materialize(lambda: parameters)

    def try_all(stream: Stream, parameters: PyTree, shape: Shape) -> Array:
        first, second = (stream.fold(i).signed_tails(shape, dtype) for i in (0, 1))
        return materialize(lambda: attempt(first, second, parameters))

    draws = try_all(stream.fold(0), parameters, shape).ravel()
    flat = jax.tree.map(
        lambda p: jnp.broadcast_to(p, shape[1:]).ravel() if p.ndim else p, parameters
    )

    def retry(state: tuple[Array, ...]) -> tuple[Array, ...]:
        # The indices that wait form a stack: try the top chunk and push its failures back.
        draws, waiting, count, round_ = state
        bottom = jnp.maximum(count - chunk, 0)
        index = materialize(lambda: lax.dynamic_slice_in_dim(waiting, bottom, chunk))
        real = jnp.arange(chunk) < count
        own = jax.tree.map(lambda p: take(p, index % width) if p.ndim else p, flat)
        new = try_all(stream.fold(round_), own, (chunk,))
        failed, failures = positions(real & (new < 0))
        waiting = lax.dynamic_update_slice_in_dim(waiting, take(index, failed), bottom, 0)
        return put(draws, jnp.where(real, index, size), new), waiting, bottom + failures, round_ + 1

    start: tuple[Array, ...] = (draws, *positions(draws < 0), jnp.int32(1))
    return lax.while_loop(lambda state: state[2] > 0, retry, start)[0].reshape(shape)

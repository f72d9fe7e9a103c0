"""Arranging draws for speed. What is drawn is up to a distribution's `_draw` or `_transform`."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxmc.core.arguments import elements
from jaxmc.core.derivatives import poison
from jaxmc.core.types import PyTree
from jaxmc.kernels.batching import in_batches, in_long_rows, in_place
from jaxmc.kernels.compiled import compiled
from jaxmc.kernels.sizes import LONG_LOOP, vector_length
from jaxmc.points.stream import Stream
from jaxmc.tracing.columns import by_columns

if TYPE_CHECKING:
    from jaxmc.distributions.batched import Batched


@compiled("n")
def draw(dist: "Batched", uniforms: Stream | Array, n: int) -> PyTree:
    """One batch of n points: independent ones from a stream, or those of these signed tails."""

    def make(dist: "Batched", rows: int) -> PyTree:
        if isinstance(uniforms, Stream):
            return dist._draw(uniforms, rows)
        return dist._transform(uniforms.reshape(rows, -1))

    return _in_rows(make, dist, n)


def fill(dist: "Batched", stream: Stream, n: int, valid: Array) -> PyTree:
    """Any number of draws, or NaN unless `valid`, made in batches that stay in cache."""
    dist, size = dist._prepared(), n * elements(dist._point)

    def invert(dist: "Batched", rows: int) -> Array:
        tails = stream.signed_tails((rows, *dist._point.shape), dist._dtype)
        return in_place(
            lambda given, u: poison(given[0]._transform(u), given[1]), (dist, valid), tails
        )

    def batched(dist: "Batched", stream: Stream, valid: Array) -> PyTree:
        def make(index: ArrayLike, _: ArrayLike, size: int) -> PyTree:
            return poison(draw(dist, stream.fold(index), size), valid)

        return in_batches(n, dist._batch_divisor * dist._width, make)

    if dist._closed_form and size == vector_length(size):
        return _in_rows(invert, dist, n)
    if dist._is_parametric and n == 1 and size >= LONG_LOOP:
        return _one_large_point(dist, stream, valid)
    return by_columns(batched, n if dist._looks_up else 0)(dist, stream, valid)


def _in_rows(make: Callable[["Batched", int], PyTree], dist: "Batched", n: int) -> PyTree:
    if not dist._is_parametric:
        return make(dist, n)
    return in_long_rows(lambda dist, shape: make(dist, shape[0]), dist, (n, *dist._point.shape))


def _one_large_point(dist: "Batched", stream: Stream, valid: Array) -> Array:
    """Its parameters are taken in batches."""
    shape = dist._point.shape
    flat = jax.tree.map(lambda p: jnp.broadcast_to(p, shape).ravel() if p.ndim else p, dist)

    def part(index: ArrayLike, start: ArrayLike, size: int) -> Array:
        own = jax.tree.map(
            lambda p: lax.dynamic_slice_in_dim(p, start, size) if p.ndim else p, flat
        )
        return poison(own._draw(stream.fold(index), 1).ravel(), valid)

    return in_batches(math.prod(shape), dist._batch_divisor, part).reshape(1, *shape)

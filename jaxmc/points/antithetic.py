"""Antithetic pairs: each point, and its mirror image in the centre of the cube."""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxmc.points.point_set import Layout, PointSet
from jaxmc.points.stream import Stream


class Antithetic(PointSet):
    draws_per_term = 2

    def batch(
        self, stream: Stream, index: Array, layout: Layout, dim: int, dtype: DTypeLike
    ) -> Array:
        half = stream.fold(index).signed_tails((layout.size, dim), dtype)
        return (half * jnp.array([1, -1], half.dtype)[:, None, None]).reshape(-1, dim)

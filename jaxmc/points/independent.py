"""Independent draws."""

from jax import Array
from jax.typing import DTypeLike

from jaxmc.points.point_set import Layout, PointSet
from jaxmc.points.stream import Stream


class Independent(PointSet):
    most_dimensions = None

    def batch(
        self, stream: Stream, index: Array, layout: Layout, dim: int, dtype: DTypeLike
    ) -> Stream:
        return stream.fold(index)

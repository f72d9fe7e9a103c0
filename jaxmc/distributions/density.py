"""What an estimator needs of a target, which it may not be able to draw from."""

import math
from typing import ClassVar, Self

import jax.numpy as jnp
from jax import Array

from jaxmc.core.node import Node
from jaxmc.core.types import PyTree
from jaxmc.kernels.sums import along_rows
from jaxmc.points.stream import Stream


class Density(Node):
    """A log density, up to a constant. Its private methods take batches along axis 0."""

    _broadcasts: ClassVar[bool] = False  # Whether it is a product that extends over more axes.

    @property
    def _discrete(self) -> bool:
        return False

    @property
    def _may_have_atoms(self) -> bool:
        """Whether single points may hold mass, though it is not discrete."""
        return False

    def _log_density(self, points: PyTree) -> Array:
        """One log density for each point of a batch."""
        raise NotImplementedError

    def _status(self) -> Array:
        return jnp.int32(0)

    def _far_out(self, points: PyTree) -> Array | None:
        """Which points a fit placed so far beyond the target's mass that NaN there means zero."""
        return None

    def _survey(self, stream: Stream, n: int, point: PyTree) -> tuple[PyTree, Array] | None:
        """n points like `point` from all over its mass, and the log of the mass that each has."""
        return None

    def _lifted(self) -> Self | None:
        """A target whose classes of probability zero have next to none, if it can have any."""
        return None


def sum_over_point(log_probs: Array) -> Array:
    if log_probs.ndim == 1:
        return log_probs
    return along_rows(log_probs.reshape(len(log_probs), math.prod(log_probs.shape[1:])))

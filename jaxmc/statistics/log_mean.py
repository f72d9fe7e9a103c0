"""The log of the mean weight, log(Σw/n): an evidence."""

from typing import cast

import jax.numpy as jnp
from jax import Array

from jaxmc.core.types import Scalar
from jaxmc.statistics.mean import Mean
from jaxmc.statistics.moments import Frame
from jaxmc.statistics.summary import Summary
from jaxmc.statistics.weighted_mean import WeightedMean


class LogMean(WeightedMean):
    pooling = "log"

    def influence(self, summary: Summary, values: Array, logs: Array | None) -> Array:
        return jnp.exp(cast(Array, logs) - summary.value[:, None]) - 1

    def normalizer(self, summary: Summary) -> tuple[Array, Array]:
        return summary.value[0], summary.error[0]

    def _weigh(self, values: Array, logs: Array | None, log_scale: Array) -> tuple[Array, Array]:
        weights = Mean._weigh(self, values, logs, log_scale)[0]
        return weights, weights[None]

    def _root(self, frame: Frame) -> float:
        return 1.0  # The weights' scale is added to the log.

    def _unframed(
        self, frame: Frame, shift: Array, error: Array, floor: Array, root: Scalar
    ) -> tuple[Array, Array]:
        mean, error = Mean._unframed(self, frame, shift, error, floor, 1)
        return jnp.log(mean) + frame.log_scale, jnp.maximum(error / mean, jnp.finfo(mean).eps)

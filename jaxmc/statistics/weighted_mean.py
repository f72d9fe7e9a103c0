"""The mean of w f, Σwf/n: plain importance sampling."""

from typing import cast

import jax.numpy as jnp
from jax import Array, lax

from jaxmc.core.estimate import rounding
from jaxmc.core.types import Scalar
from jaxmc.kernels.tables import per_draw
from jaxmc.statistics.mean import Mean
from jaxmc.statistics.moments import Frame, Moments, Sums, weighted
from jaxmc.statistics.statistic import Run
from jaxmc.statistics.summary import Summary
from jaxmc.statistics.verdict import Verdict


class WeightedMean(Mean):
    def tangent_gain(self, state: Moments, root: Scalar) -> Array:
        return super().tangent_gain(state, self._root(state.frame))

    def influence(self, summary: Summary, values: Array, logs: Array | None) -> Array:
        return super().influence(
            summary, values * per_draw(jnp.exp(cast(Array, logs)), values), None
        )

    def _weigh(self, values: Array, logs: Array | None, log_scale: Array) -> tuple[Array, Array]:
        weights = super()._weigh(values, logs, log_scale)[0]
        return weights, weighted(per_draw(weights, values), values)

    def _about_mean(self, sums: Sums, centre: Array, total: Array) -> tuple[Array, Array]:
        # The centre acts as the score function's baseline. Here the score cancels against the
        # weight exactly, and a baseline would only add noise: this takes it out.
        shift, scatter = super()._about_mean(sums, centre, total)
        return shift + centre * (sums.mass - lax.stop_gradient(sums.mass)).sum() / total, scatter

    def _judge(self, run: Run, state: Moments, mean: Array, spread: Array, ess: Array) -> Verdict:
        # Equal terms mean a perfect proposal, whatever steps f has.
        return super()._judge(run._replace(stepped=False), state, mean, spread, ess)

    def _root(self, frame: Frame) -> Scalar:
        return jnp.exp(frame.log_scale / 2)

    def _unframed(
        self, frame: Frame, shift: Array, error: Array, floor: Array, root: Scalar
    ) -> tuple[Array, Array]:
        # Rounding a log weight moves the weight by as much, relatively.
        mean = frame.centre + frame.divisor * shift
        floor = jnp.maximum(floor, rounding(mean * (2 + abs(frame.log_scale))))
        return super()._unframed(frame, shift, error, floor, self._root(frame))

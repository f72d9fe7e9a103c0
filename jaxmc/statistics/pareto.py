"""The shape of the terms' tail, from the extremes that a streaming pass can keep.

The terms are dealt into blocks, and each block keeps its largest deviation. The top eighth or so of
those are nearly the top order statistics of all the terms. Nothing is sorted: the threshold is the
least of the maxima of some groups of blocks.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmc.core.derivatives import safe_denominator
from jaxmc.core.types import Scalar
from jaxmc.kernels.barriers import materialize
from jaxmc.kernels.sums import sum_together
from jaxmc.special.elementary import log

FEWEST_HITS = 10
INFINITE_VARIANCE = 0.5
NO_ERROR_BAR = 0.7
_WELL_SHARED = 60  # The variance is well measured when this many terms share it.


class Tail(NamedTuple):
    """For each output."""

    shape: Array
    heavy: Array
    sparse: Array


def tail_size(n: int) -> int:
    """How many terms the fit uses, as in Pareto smoothed importance sampling, up to a cap."""
    return int(min(n / 5, 3 * math.sqrt(n), 600))


def hits_of(spread: Array, peak: Array) -> Array:
    """The sum of squares over the largest square: for an indicator, its count."""
    return jnp.where(peak > 0, spread / safe_denominator(peak), 0) ** 2


def hides_rounding(log_density: Array, n: Scalar) -> Array:
    """Whether the rounding of log densities of this size would show in n draws.

    Steps of height δ make the mode a plateau √δ wide, and so move moments by δ^1.5 or so.
    """
    step = abs(log_density) * (jnp.finfo(log_density).eps / 2)
    return (step**1.5 * jnp.sqrt(jnp.maximum(n, 1000.0)) > 1) & jnp.isfinite(step)


def fit_tail(deviations: Array, spread: Array, noise: Array, n: int, outputs: int) -> Tail:
    """Judge each row of block deviations, given the root of its sum of squares and its rounding."""
    rows, blocks = deviations.shape
    wanted = min(tail_size(n), blocks // 5)
    # The least of g group maxima is exceeded by about g (log g + γ) values.
    groups = max(1, next(g for g in range(1, blocks + 2) if g * (math.log(g) + 0.58) > wanted) - 1)
    peak = deviations.max(axis=1)
    grouped = deviations[:, : blocks - blocks % groups].reshape(rows, -1, groups)
    threshold = jnp.maximum(grouped.max(axis=1).min(axis=1), peak * 1e-12)

    def scores(excess: Array, deviations: Array, large: Array) -> list[Array]:
        counted = ((excess > 0).astype(peak.dtype), (deviations > large).astype(peak.dtype))
        return [*counted, excess, excess * excess]

    limit = threshold[:, None]
    excess = materialize(lambda: log(jnp.where(deviations > limit, deviations / limit, 1)))
    totals = sum_together(scores, (excess, deviations, peak[:, None] / 32))
    count, carriers, hill, square = (total[:, 0] for total in totals)
    hill, square = hill / jnp.maximum(count, 1), square / jnp.maximum(count, 1)
    # The moment estimator of Dekkers, Einmahl and de Haan (1989) knows bounded tails; Hill's is
    # steadier and errs only upward. The smaller raises the fewest false alarms.
    moment = hill + 1 - 0.5 * square / jnp.maximum(square - hill * hill, 1e-12)
    varies = peak > noise
    shape = jnp.where(varies & (count >= 5), jnp.clip(jnp.minimum(moment, hill), -1), -1)
    hits = hits_of(spread, peak)
    # Among many outputs some look heavy by chance.
    margin = max(0, math.sqrt(2 * math.log(outputs)) - 1.5) / jnp.sqrt(jnp.maximum(count, 1))
    heavy = (shape > INFINITE_VARIANCE + margin) & (hits < _WELL_SHARED) & (wanted >= FEWEST_HITS)
    sparse = (carriers < FEWEST_HITS) & (blocks >= 100)
    sparse |= (count < FEWEST_HITS) & (peak > 4 * threshold) & (wanted >= FEWEST_HITS)
    return Tail(shape, heavy, varies & sparse & (hits < FEWEST_HITS))

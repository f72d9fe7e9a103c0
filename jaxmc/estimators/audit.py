"""Checking a finished run against what is known of its distributions, beyond its own terms."""

from typing import cast

import jax.numpy as jnp
from jax import Array

from jaxmc.core.status import Status, first_fault, flag
from jaxmc.core.types import Mask, PyTree
from jaxmc.distributions.density import Density
from jaxmc.estimators.plan import Plan
from jaxmc.estimators.problem import Problem
from jaxmc.estimators.reach import misweighted, unreached
from jaxmc.estimators.resolution import edge_bias, too_few_floats
from jaxmc.points.stream import Stream
from jaxmc.statistics.mean import Mean
from jaxmc.statistics.summary import Summary
from jaxmc.tracing.program import programs_in

_SHOWS = 0.25  # A bias of this many standard errors starts to cost coverage.
_ROUNDING = 1e-5  # A relative bias that float32 would make anyway.


def audit(problem: Problem, summary: Summary, stream: Stream, plan: Plan, random: Mask) -> Array:
    """The flags. `random` is whether the result depends on the draws at all."""
    statistic = cast(Mean, plan.statistic)
    coarse = flag(_too_coarse(problem, statistic, summary, stream) & random, Status.COARSE_FLOATS)
    if problem.target is None:
        return coarse
    missed = _misses_mass(problem, statistic, summary, stream, plan.layout.terms)
    # Only a built-in target is known to be normalised.
    light = not programs_in(problem.target) and statistic.lacks_weight(
        summary, plan.layout.draws_per_term
    )
    return first_fault(
        flag(missed, Status.SUPPORT_MISMATCH),
        problem.source._doubts() | flag(light, Status.HEAVY_TAIL),
        coarse,
    )


def _misses_mass(
    problem: Problem, statistic: Mean, summary: Summary, stream: Stream, n: int
) -> Array:
    """Whether what the proposal's draws cannot reach would show against the error."""
    given = (cast(Density, problem.target), problem.source, stream)
    if (normalizer := statistic.normalizer(summary)) is not None:
        lost = unreached(*given, n) + misweighted(*given, log_total=normalizer[0])
        return lost > _SHOWS * normalizer[1] + _ROUNDING

    def size(points: PyTree) -> Array:
        return abs(problem.values(points))

    lost = unreached(*given, n, size) + misweighted(*given, size)
    return jnp.any(lost > _SHOWS * summary.error + _ROUNDING * abs(summary.value))


def _too_coarse(problem: Problem, statistic: Mean, summary: Summary, stream: Stream) -> Mask:
    """Whether the spacing of floats would show against the error."""
    coarse = too_few_floats(problem.source)
    # At a proposal's poles `misweighted` has seen to the terms, unless it left the integrand out.
    covered = problem.integrand is None or statistic.normalizer(summary) is None
    if problem.target is not None and problem.source._has_poles and covered:
        return coarse

    def terms(points: PyTree) -> Array:
        influence = statistic.influence(
            summary, problem.values(points), problem.log_weights(points)
        )
        return summary.value[:, None] + influence

    return coarse | jnp.any(edge_bias(problem.source, stream, terms) > 2 * _SHOWS * summary.error)

"""Checking a finished run against what is known of its distributions, beyond its own terms."""

from typing import Any, cast

import jax.numpy as jnp
from jax import Array

from jaxmc.core.status import Status, first_fault, flag
from jaxmc.distributions.base import Batched
from jaxmc.estimators.moments import Kind
from jaxmc.estimators.plan import Plan
from jaxmc.estimators.problem import Problem
from jaxmc.estimators.reach import misweighted, unreached
from jaxmc.estimators.resolution import edge_bias, too_few_floats
from jaxmc.estimators.summary import Summary
from jaxmc.points.stream import Stream
from jaxmc.tracing.program import programs_in


def audit(problem: Problem, summary: Summary, stream: Stream, plan: Plan, random: Any) -> Array:
    """The flags. `random` is whether the result depends on the draws at all."""
    coarse = flag(_too_coarse(problem, summary, stream, plan) & random, Status.COARSE_FLOATS)
    if problem.target is None:
        return coarse
    return first_fault(
        flag(_misses_mass(problem, stream, summary, plan), Status.SUPPORT_MISMATCH),
        problem.source._doubts() | flag(_lacks_weight(problem, summary, plan), Status.HEAVY_TAIL),
        coarse,
    )


def _lacks_weight(problem: Problem, summary: Summary, plan: Plan) -> Any:
    """Whether a normalised target's weights average well under 1: the rest are too rare to draw."""
    if plan.form.kind is not Kind.NORMALIZED or programs_in(problem.target):
        return False
    count = summary.terms
    error = jnp.sqrt(jnp.maximum(plan.draws_per_term / summary.ess - 1 / count, 0))
    return summary.log_weight - jnp.log(count) < -(6 * error + 1e-3)


def _misses_mass(problem: Problem, stream: Stream, summary: Summary, plan: Plan) -> Array:
    """Whether what the proposal's draws cannot reach would show against the error."""
    target, source = cast(Batched, problem.target), problem.source
    value, error, log_weight = summary.value, summary.error, summary.log_weight
    if plan.form.kind is Kind.WEIGHTED:

        def size(points: Any) -> Array:
            return abs(problem.values(points))

        lost = unreached(target, source, stream, plan.terms, size)
        lost += misweighted(target, source, stream, size)
        return jnp.any(lost > 0.25 * error + 1e-5 * abs(value))
    if plan.form.kind is Kind.EVIDENCE:
        log_total, relative = value[0], error[0]
    else:
        log_total, relative = log_weight - jnp.log(summary.terms), summary.terms**-0.5
    lost = unreached(target, source, stream, plan.terms)
    return lost + misweighted(target, source, stream, log_total=log_total) > 0.25 * relative + 1e-5


def _too_coarse(problem: Problem, summary: Summary, stream: Stream, plan: Plan) -> Any:
    """Whether the spacing of floats would show against the error."""
    kind, coarse = plan.form.kind, too_few_floats(problem.source)
    if kind in (Kind.WEIGHTED, Kind.EVIDENCE) and problem.source._has_poles:
        return coarse  # `misweighted` has seen to these.

    def terms(points: Any) -> Array:
        values, logs = problem.values(points), problem.log_weights(points)
        if logs is None:
            return values
        if kind is not Kind.NORMALIZED:
            return values * jnp.exp(logs - (summary.value if kind is Kind.EVIDENCE else 0))
        weights = jnp.exp(logs - summary.log_weight + jnp.log(summary.terms))
        return weights * (values - summary.value[:, None])

    return coarse | jnp.any(edge_bias(problem.source, stream, terms) > summary.error / 2)

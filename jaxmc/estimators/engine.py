"""One run of an estimator that draws, from its checked arguments to its `Estimate`."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmc.core.arguments import as_scalar, elements
from jaxmc.core.estimate import Count, Estimate
from jaxmc.core.layout import flatten
from jaxmc.core.marks import smooth
from jaxmc.core.node import select
from jaxmc.core.status import Status, first_fault, flag, has_result, report, union
from jaxmc.core.tangents import watch_derivative
from jaxmc.core.transforms import is_traced
from jaxmc.distributions.base import Batched
from jaxmc.distributions.box import Box
from jaxmc.estimators import loop, progress
from jaxmc.estimators.audit import audit
from jaxmc.estimators.control import as_control, fit_slopes, restore
from jaxmc.estimators.culprit import describe_culprit
from jaxmc.estimators.moments import Kind, Moments, outputs_of
from jaxmc.estimators.plan import Options, Plan, make_plan
from jaxmc.estimators.problem import Problem, describe, integrand_program
from jaxmc.estimators.summary import Outputs, Summary, summarise
from jaxmc.kernels.compiled import compiled
from jaxmc.points.sobol import MOST_DIMENSIONS
from jaxmc.points.stream import Stream
from jaxmc.statistics.pareto import FEWEST_HITS

_INCURABLE = int(Status.CONTROL_MISMATCH | Status.COARSE_FLOATS)  # By more draws.


class _Context(NamedTuple):
    """What turns the moments into the answer, and when that is good enough."""

    mantissa: Array | None  # The volume is mantissa · root².
    root: Array
    slopes: Array | None
    control_mean: Array | None
    rtol: Any
    atol: Any
    status: Array


class _Memory(NamedTuple):
    """What the stopping rule knows from its last look."""

    due: Array
    error: Array
    reached: Array


def estimate(
    key: Array,
    kind: Kind,
    f: Callable[..., Any] | None,
    source: Batched,
    target: Batched | None,
    n: int,
    options: Options,
    locate: Callable[[Any], Any] = lambda point: point,
) -> Estimate:
    """The estimate, raising or warning if its status is concrete.

    `locate` turns a draw into the point that the user's function saw.
    """
    point = source._point
    integrand = None if kind is Kind.EVIDENCE else integrand_program("f", f, point)  # type: ignore[arg-type]
    if integrand is None and options.get("control") is not None:
        raise TypeError("control needs an integrand, which log_evidence does not have.")
    control, control_mean = as_control(options.get("control"), point)
    problem = Problem(source, integrand, target, control)
    sizes = [elements(program.output) if program else 0 for program in (integrand, control)]
    plan = make_plan(kind, n, max(sizes[0], 1), problem.width, sizes[1], options)
    if plan.method != "mc":
        source._require_uniforms(f"method={plan.method!r}")
    if plan.method == "sobol" and source.uniform_dim > MOST_DIMENSIONS:
        raise ValueError(
            f"method='sobol' reaches {MOST_DIMENSIONS:,} dimensions, not {source.uniform_dim:,}."
        )
    rtol, atol = (_tolerance(name, options.get(name), problem) for name in ("rtol", "atol"))
    arguments = (key, watch_derivative(problem, reverse=True), control_mean, rtol, atol, plan)
    if plan.progress:
        with progress.interruptible():
            result = jax.block_until_ready(_estimate(*arguments))
    else:
        result = _estimate(*arguments)

    def detail() -> str:
        if not union(result.status) & Status.NONFINITE_TERM:
            return ""
        return describe_culprit(problem, Stream(key).fold(0), plan, locate)

    report(result.status, detail)
    return result._replace(value=watch_derivative(result.value, reverse=False))


def _tolerance(name: str, value: Any, problem: Problem) -> Any:
    if value is None:
        return None
    tolerance = as_scalar(name, value, problem.dtype)
    if not is_traced(tolerance) and not tolerance >= 0:
        raise ValueError(f"{name} must be zero or more, not {value}.")
    return tolerance


@smooth  # Inside another integrand, a run answers for its own derivative.
@compiled("plan")
def _estimate(
    key: Array, problem: Problem, control_mean: Any, rtol: Any, atol: Any, plan: Plan
) -> Estimate:
    stream, kind, source, target = Stream(key), plan.form.kind, problem.source, problem.target
    outputs = describe(problem.integrand, source._point)
    status = first_fault(source._status(), *([target._status()] if target else []))
    described = [outputs]
    mantissa, root = None, jnp.ones((), problem.dtype)
    if isinstance(source, Box):
        mantissa, root = source.split_volume()
        status = first_fault(status, flag(~source.is_bounded, Status.INVALID_PARAMETER))
    if plan.method == "sobol":
        problem = problem._replace(source=source._aligned())
    if problem.control is not None:
        problem = problem._replace(slopes=fit_slopes(problem, stream.fold(1), plan))
        control_mean = flatten(control_mean).astype(problem.dtype)
        described.append(describe(problem.control, source._point))
    context = _Context(mantissa, root, problem.slopes, control_mean, rtol, atol, status)

    monitor = _monitor(plan, described) if plan.stops or plan.progress else None
    unknown = jnp.full(len(outputs.random), jnp.inf, problem.dtype)
    memory = _Memory(jnp.int32(1), unknown, jnp.bool_(False)) if monitor else None
    moments, batches, memory = loop.run(
        problem, stream.fold(0), plan, root, monitor, context, memory
    )
    summary = _conclude(context, moments, batches, plan, described)

    status, problem = summary.status, problem._replace(slopes=None)
    if plan.stops:
        status = first_fault(status, flag(~memory.reached, Status.TOLERANCE_NOT_REACHED))
    fixed = lax.stop_gradient((problem, summary))
    random = outputs.random.any() & (mantissa is None or mantissa > 0)
    status = first_fault(status, audit(*fixed, stream.fold(2), plan, random))
    count = Count(plan.pilot + plan.terms * plan.draws_per_term)
    if plan.stops:
        count = Count(plan.pilot, (plan.size * plan.draws_per_term, batches))
    return summary._replace(status=status).estimate(outputs, kind, count, stream.origin)


def _conclude(
    context: _Context, moments: Moments, batches: Array, plan: Plan, described: list[Outputs]
) -> Summary:
    """The answer so far. `described` has the integrand's outputs, and then any controls'."""
    count = jnp.minimum(batches.astype(moments.highest.dtype) * plan.size, float(plan.terms))

    def summary_of(moments: Moments, outputs: Outputs) -> Summary:
        summary = summarise(moments, plan.form, outputs, plan.terms, count, context.root)
        scarce = plan.terms < FEWEST_HITS and outputs.random.any()
        status = first_fault(summary.status, flag(scarce, Status.TOO_FEW_HITS))
        summary = summary._replace(status=status, ess=summary.ess * plan.draws_per_term)
        return summary if context.mantissa is None else _times_volume(summary, context.mantissa)

    if context.slopes is None:
        summary = summary_of(moments, described[0])
    else:
        rows = (slice(len(context.slopes)), slice(len(context.slopes), None))
        residuals, controls = map(summary_of, (outputs_of(moments, r) for r in rows), described)
        summary = restore(residuals, controls, context.slopes, cast(Array, context.control_mean))
    overflow = flag(~jnp.isfinite(summary.value), Status.NONFINITE_TERM)
    return summary._replace(status=first_fault(context.status, summary.status, overflow))


def _times_volume(summary: Summary, volume: Array) -> Summary:
    """Over an empty region the integral is exactly zero, whatever the terms look like."""
    empty = volume == 0
    value, error = (
        jnp.where(empty & ~jnp.isfinite(x), 0, x) * volume for x in (summary.value, summary.error)
    )
    return summary._replace(
        value=value,
        error=error,
        status=jnp.where(empty, 0, summary.status),
        unbounded=summary.unbounded & ~empty,
    )


def _monitor(plan: Plan, described: list[Outputs]) -> loop.Monitor:
    def look(
        context: _Context, moments: Moments, done: Array, memory: _Memory
    ) -> tuple[Array, _Memory]:
        summary = _conclude(context, moments, done, plan, described)
        following = jnp.int32(plan.batches)
        if plan.stops:
            memory = select(
                done >= memory.due, _decide(context, summary, done, memory, plan), memory
            )
            futile = ~has_result(summary.status) | (summary.status & _INCURABLE != 0)
            following = jnp.where(memory.reached | futile, done, memory.due)
        if plan.progress:
            draws, finished = (
                plan.terms * plan.draws_per_term,
                (following <= done) | (done == plan.batches),
            )
            shown = (done, finished, summary.value[0], summary.error[0])
            following = jnp.minimum(following, progress.show(draws, plan.batches, *shown))
        return following, memory

    return look


def _decide(
    context: _Context, summary: Summary, done: Array, memory: _Memory, plan: Plan
) -> _Memory:
    """Stop when the error would meet the tolerance even if it had come out small by luck."""
    rtol, atol = (
        0 if tolerance is None else tolerance for tolerance in (context.rtol, context.atol)
    )
    if plan.method == "sobol":
        # Doubling the points cuts the error by 2^1.5 at best; a greater fall is luck.
        error, due = jnp.maximum(summary.error, memory.error / 2**1.5), 2 * done
    else:
        error, due = summary.error * (1 + 0.5 / jnp.sqrt(summary.hits)), done + 1 + done // 4
    error = jnp.where(done == plan.batches, summary.error, error)  # The budget's end is no choice.
    small = jnp.all(error <= jnp.maximum(atol, rtol * abs(summary.value)))
    enough = done >= min(plan.batches, -(-1024 // plan.size))
    return _Memory(
        jnp.minimum(due, plan.batches), summary.error, small & enough & (summary.status == 0)
    )

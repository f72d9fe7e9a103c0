"""Finding the draws behind a NaN, for the error message."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmc.core.printing import parameter_text
from jaxmc.core.types import PyTree
from jaxmc.estimators.plan import Plan
from jaxmc.estimators.problem import Problem
from jaxmc.estimators.sampled import Sampled
from jaxmc.kernels.compiled import compiled
from jaxmc.points.stream import Stream

_COUNTED = 2**22  # Draws. A longer run is searched only as far as its first fault.
_OVERFLOW = "Here each term is finite, but the result is too large for its dtype."


def describe_culprit(
    problem: Problem, stream: Stream, plan: Plan, locate: Callable[[PyTree], PyTree]
) -> str:
    """How many draws were NaN or infinite, and the first as `locate` shows it."""
    batches, count, point, in_weight = _search(lax.stop_gradient(problem), stream, plan)
    if not count:
        return _OVERFLOW
    seen = min(int(batches) * plan.layout.size * plan.layout.draws_per_term, plan.layout.draws)
    text = jax.tree.map(lambda x: _Text(parameter_text(lax.stop_gradient(x))), locate(point))
    return (
        f"That was so at {int(count):,} of the first {seen:,} draws. The first was x = {text}, "
        f"where the {'log density' if in_weight else 'function'} is at fault."
    )


def describe_faulty_rows(values: PyTree, logs: Array | None) -> str:
    """The same for draws along axis 0."""

    def in_each_row(condition: np.ndarray) -> np.ndarray | np.bool_:
        return condition.reshape(len(condition), -1).any(axis=1)

    faulty = np.any([in_each_row(~np.isfinite(x)) for x in jax.tree.leaves(values)], axis=0)
    if logs is not None:
        host = np.asarray(logs)
        faulty = in_each_row(~(host < np.inf)) | faulty & in_each_row(host > -np.inf)
    if not faulty.any():
        return _OVERFLOW
    return (
        f"That is so in {faulty.sum():,} of {len(faulty):,} rows, first in row {faulty.argmax()}."
    )


class _Text(str):
    """A string that shows no quotes inside a container."""

    __repr__ = str.__str__


@compiled("plan")
def _search(problem: Problem, stream: Stream, plan: Plan) -> tuple[Array, Array, PyTree, Array]:
    problem, layout = problem.arranged_for(plan.points), plan.layout

    def examine(state: tuple[Array, Array, PyTree, Array]) -> tuple[Array, Array, PyTree, Array]:
        index, count, *first = state
        points = Sampled(problem, stream).points(problem.source, index, plan)
        faulty = ~jnp.isfinite(problem.values(points)).all(axis=0)
        if problem.control is not None:
            faulty |= ~jnp.isfinite(problem.controls(points)).all(axis=0)
        in_weight = jnp.zeros_like(faulty)
        if (logs := problem.log_weights(points)) is not None:
            in_weight = ~(logs < jnp.inf)
            least = jnp.where(in_weight, -jnp.inf, logs).max() + jnp.log(jnp.finfo(logs).tiny)
            faulty = in_weight | faulty & (logs > least)
        if (counted := layout.counted(index)) is not None:
            faulty &= jnp.tile(counted, layout.draws_per_term)
        own = jax.tree.map(lambda x: x[jnp.argmax(faulty)], [points, in_weight])
        first = jax.tree.map(lambda a, b: jnp.where(count > 0, a, b).astype(a.dtype), first, own)
        return index + 1, count + faulty.sum(dtype=jnp.int32), first[0], first[1]

    def unfinished(state: tuple[Array, Array, PyTree, Array]) -> Array:
        index, count = state[:2]
        return (index < layout.batches) & ((count == 0) | (index < _COUNTED // layout.size))

    zero, point = jnp.int32(0), jax.tree.map(jnp.zeros_like, problem.source._point)
    return lax.while_loop(unfinished, examine, (zero, zero, point, jnp.bool_(False)))

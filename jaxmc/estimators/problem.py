"""What an estimator averages: from a batch's number to its terms."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmc.core.arguments import elements, float_dtype
from jaxmc.core.node import Node
from jaxmc.distributions.base import Batched
from jaxmc.distributions.target import away_from_zero
from jaxmc.estimators.moments import Frame, Moments, Terms
from jaxmc.estimators.pairs import pair_up
from jaxmc.estimators.plan import Plan
from jaxmc.estimators.summary import Outputs
from jaxmc.kernels.barriers import compute_if_any, materialize
from jaxmc.kernels.tables import per_draw, to_rows, to_table
from jaxmc.points.sobol import sobol_batch
from jaxmc.points.stream import Stream
from jaxmc.statistics.weights import log_weights_at
from jaxmc.tracing.jumps import analyse
from jaxmc.tracing.program import Program, programs_in


def integrand_program(name: str, f: Callable[..., Any], point: Any) -> Program:
    program = Program(name, f, point)
    leaves = jax.tree.leaves(program.output)
    if not elements(leaves):
        raise ValueError(
            f"{name} must return an array or a pytree of arrays, but it returned none."
        )
    if any(jnp.issubdtype(leaf.dtype, jnp.complexfloating) for leaf in leaves):
        raise TypeError(
            f"{name} must return real numbers: return (z.real, z.imag) for a complex z."
        )
    return program


def describe(integrand: Program | None, point: Any) -> Outputs:
    if integrand is None:
        return Outputs(jax.ShapeDtypeStruct((), float), np.ones(1, bool), stepped=False)
    found = analyse(Program.__call__, integrand, point).evident()
    sizes = [leaf.size for leaf in jax.tree.leaves(integrand.output)]
    discrete = not all(jnp.issubdtype(leaf.dtype, jnp.floating) for leaf in jax.tree.leaves(point))
    stepped = bool(found.jumps or found.kinks or discrete)
    return Outputs(
        integrand.output, np.repeat(found.random_outputs, sizes), stepped, bool(found.jumps)
    )


class Problem(Node):
    """Draws from `source`, weighted to `target` if there is one, and `integrand` of each.

    With a `control`, `slopes` times its outputs is taken off the integrand's, and they follow as
    outputs of their own, which test their stated mean.
    """

    def __init__(
        self,
        source: Batched,
        integrand: Program | None,
        target: Batched | None = None,
        control: Program | None = None,
    ) -> None:
        self.source = source._with_cuts()
        self.integrand, self.target, self.control = integrand, target, control
        self.slopes: Array | None = None

    @property
    def dtype(self) -> Any:
        outputs = jax.tree.leaves(self.integrand.output) if self.integrand else []
        return float_dtype(jax.ShapeDtypeStruct((), self.source._dtype), *outputs)

    @property
    def width(self) -> int:
        """The most numbers that one draw needs in any one array."""
        # A foreign sampler is traced for a block of draws, and takes a key.
        own = [p for p in programs_in(self) if p.takes_numbers]
        sizes = [size for p in own for size in (p.widest(), elements(p.output))]
        return max(1, self.source._width, *sizes)

    def values(self, points: Any, wide: bool = False) -> Array:
        if self.integrand is None:
            return jnp.ones((1, len(jax.tree.leaves(points)[0])), self.dtype)
        values = to_table(jax.vmap(self.integrand)(points), self.dtype, wide)
        if self.target is not None and (far := self.source._far_out(points)) is not None:
            values = jnp.where(per_draw(far, values) & jnp.isnan(values), 0, values)
        if (slopes := self.slopes) is None:
            return values
        controls = self.controls(points)
        residuals = materialize(lambda: values - jnp.matmul(slopes, controls, precision="highest"))
        return jnp.concatenate([residuals, controls])

    def controls(self, points: Any) -> Array:
        control: Any = self.control
        return to_rows(jax.vmap(control)(points), self.dtype)

    def log_weights(self, points: Any) -> Array | None:
        if self.target is None:
            return None
        return log_weights_at(self.target, self.source, points).astype(self.dtype)

    def terms(self, stream: Stream, index: Array, plan: Plan) -> Terms:
        def evaluate(points: Any) -> tuple[Array, Array | None]:
            values = self.values(points, plan.wide)
            # Flat, or XLA would keep several rows in the integrand's layout and copy them twice.
            return values if plan.wide else values.ravel(), self.log_weights(points)

        make_points = functools.partial(draw, self.source, stream, index, plan)
        # One scalar with one use goes from uniform to term in a single loop.
        used_once = plan.width == 1 and self.target is None and self.control is None
        points = None if used_once else materialize(make_points)
        values, log_weights = materialize(
            lambda: evaluate(make_points() if points is None else points)
        )
        values = values if plan.wide else values.reshape(-1, plan.size * plan.draws_per_term)
        return _finish(Terms(values, log_weights), index, plan, 0)

    def moving_weights(
        self, points: Any, anchor: Batched | None, least: Any, doubt: Any = True, void: Any = False
    ) -> tuple["Problem", Any, Array | None, Array | None]:
        """A problem and points that are safe to differentiate, log weights, and scores.

        Log weights below `least`, of which there are none without `doubt`, become −inf, and so do
        those of `void` points. An `anchor` is the source with some leaves detached, from which the
        points came. The scores are zeros that carry the derivative of the log density in those.
        """
        problem, log_weights, scores = self, None, None
        if anchor is not None:
            change = self.source._log_density(points) - anchor._log_drawn(points)
            scores = (change - lax.stop_gradient(change)).astype(self.dtype)
        if self.target is not None:
            fixed: Any = lax.stop_gradient((self, points))
            alive = ~compute_if_any(doubt, lambda: ~(fixed[0].log_weights(fixed[1]) > least) | void)
            problem, points = away_from_zero(self, points, alive)
            logs: Any = problem.log_weights(points)
            log_weights = jnp.where(alive, logs, -jnp.inf)
        return problem, points, log_weights, scores

    def moving_terms(
        self, stream: Stream, index: Array, plan: Plan, seen: Moments, anchor: Batched | None
    ) -> Terms:
        """The same terms as `terms`, safe to differentiate, given the moments of the whole run."""
        frame, drawn = seen.frame, None
        ratio: Array | None
        if anchor is not None and self.target is None:
            drawn = anchor._defensive(plan.terms * plan.draws_per_term)
        points = draw(drawn or anchor or self.source, stream, index, plan)
        if drawn is not None:
            log_weights, (problem, points, ratio) = None, self._reweighted(points, drawn, frame)
        else:
            least = frame.log_scale + np.log(jnp.finfo(self.dtype).tiny)
            # A pair's weight may hide that one of the two has none.
            doubt = seen.least_log is None or plan.draws_per_term > 1 or seen.least_log <= least + 1
            problem, void = self, jnp.bool_(False)
            if self.target is not None and (lifted := self.target._lifted()):
                problem, void = self._replace(target=lifted), self._undefined(points, doubt)
            moving = problem.moving_weights(points, anchor, least, doubt, void)
            problem, points, log_weights, scores = moving
            ratio = None if scores is None else jnp.exp(scores)
        if ratio is not None and log_weights is None and plan.method != "sobol":
            # The baseline is the mean of all the terms. This factor leaves each one's own out.
            fixed = lax.stop_gradient(ratio)
            ratio = fixed + (ratio - fixed) * (plan.terms / (plan.terms - 1))
        terms = Terms(problem.values(points, plan.wide), log_weights, ratio)
        return _finish(terms, index, plan, frame.centre[:, None])

    def _reweighted(
        self, points: Any, drawn: Batched, frame: Frame
    ) -> tuple["Problem", Any, Array]:
        """As `moving_weights`, for points from a defensive source, with their density ratios."""
        ratio = self.source._ratio_to(drawn, points).astype(self.dtype)
        # The value may have met none of the rare classes, where the integrand need not be finite.
        kept = ~self._undefined(points, jnp.any(lax.stop_gradient(ratio) < 0.5), frame)
        return *away_from_zero(self, points, kept), jnp.where(kept, ratio, 0)

    def _undefined(self, points: Any, doubt: Any, frame: Frame | None = None) -> Array:
        """With `doubt`, the points whose values are not finite, or in `frame` their squares."""

        def find() -> Array:
            values = Problem.values(*lax.stop_gradient((self, points)))
            if frame is not None:
                values = ((values - frame.centre[:, None]) / frame.divisor[:, None]) ** 2
            return ~jnp.isfinite(values).all(axis=0)

        return compute_if_any(doubt, find)


def draw(source: Batched, stream: Stream, index: Array, plan: Plan) -> Any:
    """The points of one batch."""
    if plan.method == "mc":
        return source._draw_batch(stream.fold(index), plan.size)
    dim, groups = source.uniform_dim, plan.form.groups
    if plan.method == "sobol":
        tails = sobol_batch(stream, groups, index, plan.size // groups, dim, source._dtype)
    else:
        half = stream.fold(index).signed_tails((plan.size, dim), source._dtype)
        tails = half * jnp.array([1, -1], half.dtype)[:, None, None]
    draws = plan.size * plan.draws_per_term
    return source._in_rows(lambda dist, rows: dist._transform(tails.reshape(rows, -1)), draws)


def _finish(terms: Terms, index: Array, plan: Plan, baseline: Any) -> Terms:
    if plan.method == "antithetic":
        terms = pair_up(terms, baseline)
    if last := plan.terms % plan.size:
        return terms._replace(valid=(jnp.arange(plan.size) < last) | (index < plan.batches - 1))
    return terms

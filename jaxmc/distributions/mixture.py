"""Finite mixtures."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxmc.core.arguments import as_parameters, as_tree, float_dtype
from jaxmc.core.derivatives import refuse
from jaxmc.core.host import relative_to_largest
from jaxmc.core.marks import smooth
from jaxmc.core.node import select
from jaxmc.core.status import first_fault
from jaxmc.core.types import Shape
from jaxmc.distributions.adapter import as_distribution
from jaxmc.distributions.base import over_points
from jaxmc.distributions.families.categorical import normalise
from jaxmc.distributions.rare_classes import DEFENSIVE_SHARE, LIFT, is_rare
from jaxmc.distributions.univariate import Univariate
from jaxmc.points.stream import Stream


class Mixture(Univariate):
    """The density Σ wₖ pₖ(x)/Σ wₖ. Each draw picks one component for the whole point.

    A mixture of scalar distributions also has `cdf`, `sf`, `quantile` and `isf`. Estimators
    differentiate the weights by the score function and the components along their paths. The
    derivative of a bare `sample` in the weights is refused, since a draw has none.

    Examples:
        >>> dist = mc.Mixture([0.25, 0.75], [mc.Normal(-4.0, 1.0), mc.Exponential(1.0)])
        >>> round(float(dist.cdf(0.0)), 3)
        0.25

    References:
        Devroye (1986), "Non-Uniform Random Variate Generation".
    """

    _shown = ("weights", "components")
    _requirement = "valid components, and finite weights >= 0 with a positive total"
    _elementwise = False
    _jumps_inside = True
    _sums_masses = True
    _may_leap = True

    def __init__(self, weights: ArrayLike, components: Sequence[Any]) -> None:
        if not isinstance(components, Sequence) or not components:
            raise TypeError("components must be a list of one or more distributions.")
        self.components = [as_distribution("components", c, tails=True) for c in components]
        layouts = {str(jax.tree.map(jnp.shape, c._point)) for c in self.components}
        if len(layouts) > 1:
            raise ValueError(f"components must have points of one shape, not {sorted(layouts)}.")
        if len({component._discrete for component in self.components}) > 1:
            raise TypeError("components must be all discrete or all continuous.")
        weights = relative_to_largest(self._dtype, "weights", weights)
        (self.weights,) = as_parameters(self._dtype, weights=weights)
        if self.weights.shape != (len(components),):
            raise ValueError(
                f"weights must have one entry for each of the {len(components)} components, not "
                f"shape {self.weights.shape}."
            )
        self._validate()

    @property
    def _point(self) -> Any:
        def widest(*leaves: Any) -> Any:
            return max(
                leaves, key=lambda x: (jnp.issubdtype(x.dtype, jnp.floating), x.dtype.itemsize)
            )

        return jax.tree.map(widest, *(component._point for component in self.components))

    @property
    def _point_shape(self) -> Shape:
        return self._point.shape

    @property
    def _dtype(self) -> Any:
        return float_dtype(*(jax.ShapeDtypeStruct((), c._dtype) for c in self.components))

    @property
    def _uniform_dim(self) -> int | None:
        dims: list[Any] = [component._uniform_dim for component in self.components]
        return None if None in dims else 1 + max(dims)

    @property
    def _discrete(self) -> bool:
        return self.components[0]._discrete

    @property
    def _covers_space(self) -> bool:
        return all(component._covers_space for component in self.components)

    @property
    def _has_density(self) -> bool:
        return all(component._has_density for component in self.components)

    def _valid(self) -> Array:
        return normalise(self.weights, in_logs=False)[2]

    def _status(self) -> Array:
        return first_fault(super()._status(), *(c._status() for c in self.components))

    def _needs_score_gradient(self, asserted: bool) -> Self:
        return self._replace(
            weights=True, components=[c._needs_score_gradient(asserted) for c in self.components]
        )

    def _with_cuts(self) -> Self:
        return self._replace(components=[component._with_cuts() for component in self.components])

    def _log_drawn(self, points: Any) -> Array:
        return self._blend(lambda component: component._log_drawn(points))

    def _defensive(self, draws: int) -> Self:
        components = [c._defensive(draws) or c for c in self.components]
        return self._replace(weights=self._floored(draws, 1), components=components)

    def _defensive_within(self, draws: int, low: Array, high: Array, log_mass: Array) -> Self:
        """The same for what lies between two bounds, which has that mass."""
        logs = jnp.stack([c._log_between(low, high, high, False)[0] for c in self._parts])
        gains = jnp.exp(jnp.minimum(lax.stop_gradient(logs) - log_mass, 60))
        return self._replace(weights=self._floored(draws, gains))

    def _floored(self, draws: int, gains: Any) -> Array:
        """Weights at which no component is rare, if its share is `gains` times its weight."""
        weights, floor = lax.stop_gradient(self.weights), DEFENSIVE_SHARE / len(self.weights)
        rare = is_rare(normalise(weights, in_logs=False)[0] * gains, floor, draws) & (gains > floor)
        return jnp.where(rare, floor * weights.sum() / gains, weights)

    def _ratio_to(self, drawn: Self, points: Any) -> Array:
        own, other = (normalise(one.weights, in_logs=False)[0] for one in (self, drawn))
        logs = [component._log_drawn(points) for component in drawn.components]
        top = lax.stop_gradient(functools.reduce(jnp.maximum, logs))
        usable = jnp.isfinite(top)
        heights = [jnp.exp(jnp.where(usable, one - top, 0)) for one in logs]
        pairs = zip(self.components, drawn.components, heights, strict=True)
        above = sum(own[k] * h * c._ratio_to(d, points) for k, (c, d, h) in enumerate(pairs))
        return jnp.asarray(above / sum(other[k] * height for k, height in enumerate(heights)))

    def _lifted(self) -> Self:
        lift = lax.stop_gradient(jnp.where(self.weights == 0, LIFT * self.weights.max(), 0))
        components = [c._lifted() or c for c in self.components]
        return self._replace(weights=self.weights + lift, components=components)

    def _refusing_leaps(self, draws: Any, n: int) -> Any:
        for component in self.components:
            draws = component._refusing_leaps(draws, n)
        return draws

    def _refusing_jumps(self, draws: Array) -> Array:
        return functools.reduce(lambda draws, c: c._refusing_jumps(draws), self._parts, draws)

    def _aligned(self) -> Self:
        return self._replace(components=[component._aligned() for component in self.components])

    def _choose(self, tail: Array, draws: list[Any]) -> Any:
        """Each point from the component that its signed tail picks."""
        probs = normalise(lax.stop_gradient(self.weights), in_logs=False)[0]
        below, above = jnp.cumsum(probs), lax.cumsum(probs, reverse=True)
        chosen = draws[0]
        for k, candidate in enumerate(draws[1:], start=1):
            reached = jnp.where(tail > 0, tail > below[k - 1], -tail <= above[k]) & (probs[k] > 0)
            chosen = jax.vmap(select)(reached, candidate, chosen)
        return chosen

    def _transform(self, tails: Array) -> Any:
        draws = [
            c._transform(tails[:, 1 : 1 + c.uniform_dim].astype(c._dtype)) for c in self.components
        ]
        return self._choose(tails[:, 0], draws)

    def _draw(self, stream: Stream, n: int) -> Any:
        tail = stream.fold(0).signed_tails((n,), self._dtype)
        if self._is_one_family():
            # Choose the parameters instead, and draw once.
            def spread(parameter: Array) -> Array:
                return jnp.broadcast_to(parameter, (n, *self._point_shape))

            own = self._choose(tail, jax.tree.map(spread, self.components))
            return own._draw(stream.fold(1), 1)[0]
        draws = [c._draw(stream.fold(k + 1), n) for k, c in enumerate(self.components)]
        return self._choose(tail, draws)

    def _is_one_family(self) -> bool:
        kinds = {(type(c), c._dtype) for c in self.components}
        return len(kinds) == 1 and getattr(self.components[0], "_is_parametric", False)

    def _draw_all(self, stream: Stream, n: int, valid: Array) -> Any:
        return refuse(super()._draw_all(stream, n, valid), self.weights, _NO_PATH)

    def _from_unit(self, u: Array) -> Any:
        return refuse(super()._from_unit(u), self.weights, _NO_PATH)

    def _blend(self, log_of: Callable[[Any], Array]) -> Array:
        """log Σ wₖ exp(log_of(component k)), with a derivative at wₖ = 0 too."""
        return self._blended([log_of(component) for component in self.components])

    def _blended(self, logs: Sequence[Array]) -> Array:
        @smooth
        def blend() -> Array:
            probs = normalise(self.weights, in_logs=False)[0]
            used = (jnp.where(p > 0, one, -jnp.inf) for p, one in zip(probs, logs, strict=True))
            top = lax.stop_gradient(functools.reduce(jnp.maximum, used))
            finite = jnp.isfinite(top)
            shifted = (jnp.minimum(jnp.where(finite, one - top, 0), 60) for one in logs)
            total = sum(p * jnp.exp(one) for p, one in zip(probs, shifted, strict=True))
            return top + jnp.log(total)

        return blend()

    def _log_density(self, points: Any) -> Array:
        return self._blend(lambda component: component._log_density(points))

    def _log_prob(self, x: Any) -> Array:
        return over_points(self._log_density, x, self._point)

    def _as_points(self, x: Any) -> Any:
        return super()._as_points(x) if hasattr(self._point, "shape") else as_tree("x", x)

    def _require_univariate(self, user: str) -> None:
        for component in self.components:
            if not isinstance(component, Univariate) or getattr(self._point, "shape", None) != ():
                raise TypeError(f"{user} needs a mixture of scalar distributions.")
            component._require_univariate(user)

    @property
    def _parts(self) -> list[Any]:
        """The components, where they are known to be univariate."""
        return self.components

    @property
    def _may_have_atoms(self) -> bool:
        return any(component._may_have_atoms for component in self.components)

    @property
    def _tail_noise(self) -> float:
        return max(component._tail_noise for component in self._parts)

    def _landmarks(self) -> Array:
        return jnp.concatenate([c._landmarks().astype(self._dtype) for c in self._parts])

    def _atom_at(self, x: Array) -> tuple[Array, Array]:
        probs = normalise(self.weights, in_logs=False)[0]
        masses, drifts = map(jnp.stack, zip(*(c._atom_at(x) for c in self._parts), strict=True))
        masses *= probs.reshape(-1, *(1,) * x.ndim)
        heaviest = jnp.argmax(masses, axis=0, keepdims=True)
        return masses.sum(axis=0), jnp.take_along_axis(drifts, heaviest, axis=0)[0]

    def _log_between(self, low: Array, high: Array, x: Array, upper: Any) -> tuple[Array, Array]:
        masses, errors = zip(
            *(c._log_between(low, high, x, upper) for c in self._parts), strict=True
        )
        return self._blended(masses), self._blended(errors)

    def _bounds(self) -> tuple[Any, Any]:
        parts = self._parts
        lows, highs = (
            jnp.array(ends, self._dtype) for ends in zip(*(c._bounds() for c in parts), strict=True)
        )
        used = self.weights > 0
        return jnp.where(used, lows, jnp.inf).min(), jnp.where(used, highs, -jnp.inf).max()

    def _probability(self, x: Array, upper: bool) -> Array:
        parts = self._parts
        probs = normalise(self.weights, in_logs=False)[0]
        shares = [p * c._probability(x, upper) for p, c in zip(probs, parts, strict=True)]
        return functools.reduce(jnp.add, shares) / sum(
            probs
        )  # Which is exactly 1 at the end of the support.

    def _log_tail(self, x: Array, upper: Any) -> Array:
        return jnp.minimum(self._blend(lambda c: c._log_tail_anywhere(x, upper)), 0)


_NO_PATH = (
    "A draw from a Mixture has no derivative in the weights. Differentiate an estimator such as "
    "expectation instead, which uses the score function for them."
)

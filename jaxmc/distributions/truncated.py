"""Restricting a distribution to an interval."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxmc.core.arguments import Array, Shape, as_parameters, common_shape, float_dtype
from jaxmc.core.fusion import stored, when
from jaxmc.core.jumps import smooth
from jaxmc.core.special.elementary import log, log1mexp
from jaxmc.core.status import first_fault
from jaxmc.distributions.adapter import Adapter, as_distribution
from jaxmc.distributions.elementary import strictly_between
from jaxmc.distributions.univariate import Univariate, as_integer, inner_point, signed_tail
from jaxmc.points import tails


class _Window(NamedTuple):
    """Log tails of the parent at the two bounds, and the log of the mass between."""

    below_low: Array
    above_low: Array
    below_high: Array
    above_high: Array
    log_mass: Array
    # Where the tails nearly cancel, the log density is taken as linear, with this total rise.
    narrow: Array
    rise: Array


class Truncated(Univariate):
    """`dist` given low ≤ X ≤ high, element by element: the density p(x)/(F(high) − F(low)).

    A draw is F⁻¹(F(low) + U (F(high) − F(low))), worked out in logs from the nearer tail, so the
    interval may lie where F rounds to 0 or 1. Derivatives reach the bounds and the parameters.

    Examples:
        >>> draws = mc.Truncated(mc.Normal(0.0, 1.0), 38, 39).sample(key, (10**5,))
        >>> round(float(draws.mean()), 2)
        38.03

    References:
        Devroye (1986), "Non-Uniform Random Variate Generation", section II.2.
    """

    _shown = ("dist", "low", "high")
    _requirement = "a valid dist, and low < high with some of its mass between them"

    def __init__(self, dist: Any, low: ArrayLike = -np.inf, high: ArrayLike = np.inf) -> None:
        parent = as_distribution("dist", dist, tails=True)
        if not isinstance(parent, Univariate):
            raise TypeError(f"dist must be a one-dimensional distribution, not {parent._name}.")
        parent._require_univariate("Truncated")
        self.dist = parent
        self.low, self.high = as_parameters(parent._dtype, low=low, high=high)
        common_shape(dist=parent._shape, low=self.low.shape, high=self.high.shape)
        self._validate()

    @property
    def _shape(self) -> Shape:
        return np.broadcast_shapes(self.dist._shape, self.low.shape, self.high.shape)

    @property
    def _point(self) -> Any:
        return jax.ShapeDtypeStruct(self._shape, self.dist._point.dtype)

    @property
    def _dtype(self) -> Any:
        return float_dtype(self.low)

    @property
    def _has_density(self) -> bool:
        return self.dist._has_density

    @property
    def _jumps_inside(self) -> bool:
        return self.dist._jumps_inside

    def _valid(self) -> Array:
        return jnp.all((self.low <= self.high) & jnp.isfinite(self._window().log_mass))

    def _status(self) -> Array:
        return first_fault(self.dist._status(), super()._status())

    def _bounds(self) -> tuple[Any, Any]:
        low, high = self.dist._bounds()
        low, high = (
            jnp.where(self.low < low, low, self.low),
            jnp.where(self.high > high, high, self.high),
        )
        return (jnp.ceil(low), jnp.floor(high)) if self._discrete else (low, high)

    def _pathless(self, asserted: bool) -> Self:
        own = jax.tree.map(lambda _: self._discrete, self)
        return own._replace(dist=self.dist._pathless(asserted))

    @smooth
    def _window(self) -> _Window:
        low, high = (jnp.broadcast_to(end, self._shape) for end in self._bounds())
        before = low - 1 if self._discrete else low
        if isinstance(self.dist, Adapter) and not self._discrete:
            # A foreign distribution may have an atom at `low`, though its draws are floats.
            before -= lax.stop_gradient(jnp.nan_to_num(abs(low)) * jnp.finfo(low.dtype).eps + 1e-30)
        upper = jnp.array([False, True, False, True]).reshape(4, *(1,) * low.ndim)
        ends = self.dist._log_tail_anywhere(jnp.stack([before, before, high, high]), upper)
        log_mass, share = _log_between(*ends)
        narrow, rise = jnp.zeros(low.shape, bool), jnp.zeros_like(log_mass)
        if not self._discrete and self.dist._has_density:
            narrow = (share < jnp.finfo(low.dtype).eps ** (1 / 3)) & (high - low < jnp.inf)
            start, width = (
                jnp.where(narrow, low, inner_point(low, high)),
                jnp.where(narrow, high - low, 0),
            )
            places = jnp.array([0.1, 0.5, 0.9], low.dtype).reshape(upper[:3].shape)
            left, middle, right = self.dist._log_prob(start + width * places)
            narrow &= (abs(left + right - 2 * middle) < 1e-4) & (abs(right - left) < 0.1)
            rise = jnp.where(narrow, right - left, 0) / 0.8
            by_density = middle + jnp.log(jnp.where(narrow, width, 1)) + rise**2 / 24
            log_mass = jnp.where(narrow, by_density, log_mass)
        return stored(lambda: _Window._make([*ends, log_mass, narrow, rise]))

    def _log_prob(self, x: Array) -> Array:
        outside = (x < self.low) | (x > self.high)
        return jnp.where(outside, -jnp.inf, self.dist._log_prob(x) - self._window().log_mass)

    def _log_tail(self, x: Array, upper: Any) -> Array:
        window, shape = self._window(), jnp.broadcast_shapes(x.shape, self._shape, jnp.shape(upper))
        sides = jnp.array([False, True]).reshape(2, *(1,) * len(shape))
        both = jnp.broadcast_to(x, (2, *shape))
        below, above = stored(lambda: self.dist._log_tail_anywhere(both, sides))
        start = jnp.where(upper, below, window.below_low), jnp.where(upper, above, window.above_low)
        stop = (
            jnp.where(upper, window.below_high, below),
            jnp.where(upper, window.above_high, above),
        )
        log_tail = jnp.minimum(_log_between(*start, *stop)[0] - window.log_mass, 0)
        low, high = (jnp.where(window.narrow, end, i) for i, end in enumerate(self._bounds()))
        t = jnp.where(window.narrow, jnp.where(upper, high - x, x - low) / (high - low), 0.5)
        tilted = t - jnp.where(upper, -0.5, 0.5) * window.rise * t * (1 - t)
        return jnp.where(window.narrow, log(tilted), log_tail)

    def _invert(self, log_tail: Array, upper: Array) -> Array:
        return self._quantile(signed_tail(log_tail, upper))

    def _quantile(self, tail: Array) -> Array:
        window, (low, high) = self._window(), self._bounds()

        def side(beyond: Array) -> tuple[Array, Array, Array]:
            top = lax.stop_gradient(jnp.maximum(beyond, window.log_mass))
            return top, jnp.exp(beyond - top), jnp.exp(window.log_mass - top)

        sides = stored(lambda: (side(window.below_low), side(window.above_high)))
        u, v = tails.to_unit(tail), tails.to_unit(-tail)
        upper = jnp.exp(window.below_low) + jnp.exp(window.log_mass) * u > 0.5
        top, outside, inside = (jnp.where(upper, b, a) for a, b in zip(*sides, strict=True))
        x = self.dist._invert(top + log(outside + inside * jnp.where(upper, v, u)), upper)
        if self._discrete:
            return jnp.clip(x, as_integer(low), as_integer(high))

        def tilted() -> Array:
            start, stop = (jnp.where(window.narrow, end, 0) for end in (low, high))
            return start + (stop - start) * (u + 0.5 * window.rise * u * v)

        x = jnp.where(window.narrow, when(jnp.any(window.narrow), tilted), x)
        return x if isinstance(self.dist, Adapter) else strictly_between(x, low, high)


def _log_between(
    below_low: Array, above_low: Array, below_high: Array, above_high: Array
) -> tuple[Array, Array]:
    """The log mass between two points, from the smaller tails; and its share of that tail."""
    upper = above_low < below_high
    near, far = jnp.where(upper, above_low, below_high), jnp.where(upper, above_high, below_low)
    distinct = far < near
    log_share = jnp.where(distinct, log1mexp(jnp.where(distinct, far - near, -1)), -jnp.inf)
    return near + log_share, jnp.exp(log_share)

"""Families whose quantile has a closed form."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxmc.core.arguments import as_parameters
from jaxmc.core.derivatives import with_jvp
from jaxmc.core.marks import kinked, smooth
from jaxmc.distributions.univariate import Univariate, positive, signed_tail
from jaxmc.special import normal
from jaxmc.special.elementary import log, log1mexp, log_above


class Uniform(Univariate):
    """The density 1/(high − low) on [low, high]. Draws lie strictly inside.

    Examples:
        >>> float(mc.Uniform(2, 6).quantile(0.25))
        3.0

    References:
        Salmon, Moraes, Dror and Shaw (2011), "Parallel random numbers: as easy as 1, 2, 3".
    """

    _shown = ("low", "high")
    _requirement = "finite bounds with low < high"
    _closed_form = True

    def __init__(self, low: ArrayLike = 0.0, high: ArrayLike = 1.0) -> None:
        self.low, self.high = as_parameters(low=low, high=high)
        self._validate()

    def _valid(self) -> Array:
        return positive(self.high - self.low)

    def _bounds(self) -> tuple[Any, Any]:
        return self.low, self.high

    def _log_prob(self, x: Array) -> Array:
        return on_support(x, (x < self.low) | (x > self.high), -jnp.log(self.high - self.low))

    def _log_tail(self, x: Array, upper: Any) -> Array:
        return log(jnp.where(upper, self.high - x, x - self.low) / (self.high - self.low))

    def _probability(self, x: Array, upper: bool) -> Array:
        return jnp.clip((self.high - x if upper else x - self.low) / (self.high - self.low), 0, 1)

    def _quantile(self, tail: Array) -> Array:
        x = jnp.where(tail < 0, self.high, self.low) + tail * (self.high - self.low)
        return strictly_between(x, self.low, self.high)

    def _invert(self, log_tail: Array, upper: Array) -> Array:
        return self._quantile(signed_tail(log_tail, upper))


class Exponential(Univariate):
    """The density λ exp(−λx) for x ≥ 0, drawn by inversion as −log(1 − U)/λ.

    Examples:
        >>> draws = mc.Exponential(rate=2.0).sample(key, (10**6,))
        >>> round(float(draws.mean()), 2)
        0.5

    References:
        Devroye (1986), "Non-Uniform Random Variate Generation", section II.2.
    """

    _shown = ("rate",)
    _requirement = "a finite rate > 0"
    _closed_form = True

    def __init__(self, rate: ArrayLike = 1.0) -> None:
        (self.rate,) = as_parameters(rate=rate)
        self._validate()

    def _valid(self) -> Array:
        return positive(self.rate)

    def _bounds(self) -> tuple[Any, Any]:
        return 0.0, jnp.inf

    def _log_prob(self, x: Array) -> Array:
        return on_support(x, x < 0, jnp.log(self.rate) - self.rate * x)

    def _log_tail(self, x: Array, upper: Any) -> Array:
        return jnp.where(upper, -self.rate * x, log1mexp(-self.rate * x))

    @kinked
    def _probability(self, x: Array, upper: bool) -> Array:
        fall = jnp.where(
            x == jnp.inf, -jnp.inf, -self.rate * jnp.where((x < 0) | (x == jnp.inf), 0, x)
        )
        return jnp.exp(fall) if upper else 0 - jnp.expm1(fall)

    def _quantile(self, tail: Array) -> Array:
        return log_above(tail) * (-1 / self.rate)

    def _invert(self, log_tail: Array, upper: Array) -> Array:
        return -jnp.where(upper, log_tail, log1mexp(log_tail)) / self.rate


class Normal(Univariate):
    """The density exp(−(x − μ)²/2σ²)/(σ√(2π)), drawn by inversion.

    Examples:
        >>> f"{mc.Normal(0.0, 1.0).sf(10.0):.3e}"
        '7.620e-24'

    References:
        Wichura (1988), "Algorithm AS 241: the percentage points of the normal distribution".
    """

    _shown = ("loc", "scale")
    _requirement = "a finite loc and a finite scale > 0"
    _closed_form = True
    _covers_space = True

    def __init__(self, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0) -> None:
        self.loc, self.scale = as_parameters(loc=loc, scale=scale)
        self._validate()

    def _valid(self) -> Array:
        return positive(self.scale) & jnp.isfinite(self.loc).all()

    def _log_prob(self, x: Array) -> Array:
        return normal.log_pdf((x - self.loc) * (1 / self.scale)) - jnp.log(self.scale)

    def _log_tail(self, x: Array, upper: Any) -> Array:
        return normal.log_cdf(jnp.where(upper, self.loc - x, x - self.loc) / self.scale)

    @smooth
    def _probability(self, x: Array, upper: bool) -> Array:
        # An infinite x stays out of the arithmetic, where it would make derivatives NaN.
        z = jnp.where(jnp.isinf(x), x, (jnp.where(jnp.isinf(x), 0, x) - self.loc) / self.scale)
        return normal.cdf(-z if upper else z)

    def _quantile(self, tail: Array) -> Array:
        return self.loc + self.scale * normal.quantile(tail)

    def _from_normal(self, z: Array) -> Array:
        return self.loc + self.scale * z.reshape(len(z), *self._point_shape)

    def _invert(self, log_tail: Array, upper: Array) -> Array:
        return self.loc + jnp.where(upper, -self.scale, self.scale) * normal.lower_quantile(
            log_tail
        )


def on_support(x: Array, outside: Array, log_prob: Array) -> Array:
    return jnp.where(outside, -jnp.inf, jnp.where(jnp.isnan(x), jnp.nan, log_prob))


def _clip_inside(x: Array, low: Array, high: Array) -> Array:
    info = jnp.finfo(x.dtype)
    low, high = jnp.maximum(low, info.min), jnp.minimum(high, info.max)
    # A little over half the spacing rounds to the next float, and is cheaper than nextafter.
    steps = [jnp.maximum(abs(end) * (0.501 * info.eps), info.tiny) for end in (low, high)]
    low, high = jnp.minimum(low + steps[0], high), jnp.maximum(high - steps[1], low)
    return jnp.where(x < low, low, jnp.where(x > high, high, x))


def strictly_between(x: Array, low: Any, high: Any) -> Array:
    """x, moved off the ends where rounding put it. Its derivative is left alone."""
    ends = (lax.stop_gradient(jnp.asarray(end, x.dtype)) for end in (low, high))
    return with_jvp(_clip_inside, lambda _, __, tangents: tangents[0])(x, *ends)

"""Distributions from a quantile function that the user writes."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxmc.core.arguments import Array, Shape, float_dtype
from jaxmc.core.derivatives import implicit
from jaxmc.core.jumps import DRAW, analyse
from jaxmc.core.program import Program, implied_dtype
from jaxmc.core.search import first_float
from jaxmc.core.special.elementary import log
from jaxmc.distributions.base import Distribution, over_points
from jaxmc.distributions.univariate import Univariate, signed_tail
from jaxmc.points import tails

Function = Callable[[Array], Array]


def from_quantile(
    quantile: Function, *, isf: Function | None = None, log_prob: Function | None = None
) -> Distribution:
    """The distribution of X = F⁻¹(U), for your own F⁻¹.

    The functions are traced now, so later changes to what they close over do not reach the result.
    Derivatives do.

    Args:
        quantile: F⁻¹(u) for one u in (0, 1). It must not decrease.
        isf: F⁻¹(1 − u). Without it the upper tail ends where 1 − u does, at 6e-8 in float32.
        log_prob: The log density, −inf outside the support. A proposal or a target needs it.

    Examples:
        >>> weibull = mc.from_quantile(lambda u: jnp.sqrt(-jnp.log1p(-u)))
        >>> round(float(mc.expectation(key, lambda x: x**2, weibull, n=10**6).value), 2)
        1.0

    References:
        Devroye (1986), "Non-Uniform Random Variate Generation", theorem II.2.1.
    """
    return FromQuantile(quantile, isf, log_prob)


class FromQuantile(Univariate):
    _requirement = "a quantile function that is finite on (0, 1) and never decreases"
    _jumps_inside = True

    def __init__(self, quantile: Function, isf: Function | None, log_prob: Function | None) -> None:
        level = jax.ShapeDtypeStruct((), implied_dtype("quantile", quantile))
        first = Program("quantile", quantile, level)
        point = first.output
        if not isinstance(point, jax.ShapeDtypeStruct):
            raise TypeError(f"quantile must return an array, not {type(point).__name__}.")
        # Array parameters make an array of independent coordinates, as in the built-in families.
        levels = jax.ShapeDtypeStruct(point.shape, level.dtype)
        self._below = Program("quantile", quantile, levels) if point.shape else first
        self._above = None if isf is None else Program("isf", isf, levels)
        self._density = None if log_prob is None else Program("log_prob", log_prob, self._point)
        self._validate()

    @property
    def _name(self) -> str:
        return "from_quantile"

    def __repr__(self) -> str:
        return "from_quantile(...)"

    @property
    def _point(self) -> Any:
        output = self._below.output
        return jax.ShapeDtypeStruct(output.shape, "int32" if output.dtype == bool else output.dtype)

    @property
    def _shape(self) -> Shape:
        return self._point.shape

    @property
    def _dtype(self) -> Any:
        return float_dtype(self._below.inputs[0])

    @property
    def _uniform_dim(self) -> int:
        return self._point.size

    def _map(self, program: Program, x: Array) -> Array:
        return over_points(jax.vmap(program), x, self._point)

    def _valid(self) -> Array:
        levels = tails.from_unit(jnp.linspace(0.02, 0.98, 16, dtype=self._dtype))
        x = self._quantile(levels.reshape(-1, *(1,) * len(self._shape)))
        return jnp.isfinite(x).all() & (x[1:] >= x[:-1]).all()

    def _bounds(self) -> tuple[Any, Any]:
        ends = (self._below(jnp.full(self._shape, u, self._dtype)) for u in (0, 1))
        low, high = (lax.stop_gradient(end).astype(self._dtype) for end in ends)
        return jnp.where(jnp.isnan(low), -jnp.inf, low), jnp.where(jnp.isnan(high), jnp.inf, high)

    def _quantile(self, tail: Array) -> Array:
        if self._above is None:
            return self._map(self._below, tails.to_unit(tail)).astype(self._point.dtype)
        above, below = (self._map(side, abs(tail)) for side in (self._above, self._below))
        return jnp.where(tail < 0, above, below).astype(self._point.dtype)

    def _invert(self, log_tail: Array, upper: Array) -> Array:
        return self._quantile(signed_tail(log_tail, upper))

    def _log_tail(self, x: Array, upper: Any) -> Array:
        def excess(size: Array, given: tuple["FromQuantile", Array, Array]) -> Array:
            tail = jnp.where(given[2], -size, size)
            tail = jnp.where(size > 0.5, tail - jnp.sign(tail), tail)
            return given[0]._quantile(tail) - given[1]

        given = (self, x, jnp.asarray(upper))
        fixed = lax.stop_gradient(given)
        zeros = jnp.zeros(jnp.broadcast_shapes(x.shape, self._shape, jnp.shape(upper)), self._dtype)
        size = first_float(lambda size: (excess(size, fixed) > 0) != upper, zeros, zeros + 1)
        return log(size if self._discrete else implicit(excess, size, given))

    def _log_prob(self, x: Array) -> Array:
        if self._density is None:
            raise TypeError("This use needs a density: give from_quantile its log_prob.")
        return self._map(self._density, x)

    def _pathless(self, asserted: bool) -> Self:
        level = jax.ShapeDtypeStruct((1, *self._shape), self._dtype)
        doubtful = any(
            jump.moved_by - {DRAW} for jump in analyse(FromQuantile._quantile, self, level).jumps
        )
        return jax.tree.map(lambda _: self._discrete or (doubtful and not asserted), self)

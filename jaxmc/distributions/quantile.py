"""Distributions from a quantile function that the user writes."""

import math
from collections.abc import Callable, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmc.core.arguments import float_dtype
from jaxmc.core.derivatives import elementwise, implicit
from jaxmc.core.layout import batch_of, over_points
from jaxmc.core.marks import smooth
from jaxmc.core.types import Mask, Scalar
from jaxmc.distributions.batched import formula
from jaxmc.distributions.leaps import refuse_leaps
from jaxmc.distributions.line import just_below
from jaxmc.distributions.univariate import Univariate
from jaxmc.kernels.compiled import compiled
from jaxmc.kernels.search import first_float
from jaxmc.points.signed import from_unit, to_unit
from jaxmc.special.elementary import log
from jaxmc.tracing.hazards import DRAW
from jaxmc.tracing.jumps import Analysis, analyse
from jaxmc.tracing.program import Program, implied_dtype

Function = Callable[[Array], Array]

_PROBES = 128  # Intervals on each side of the median that are searched for a jump.
_HALVINGS = 14
_LANDMARKS = 512


def from_quantile(
    quantile: Function, *, isf: Function | None = None, log_prob: Function | None = None
) -> Univariate:
    """The distribution of X = F⁻¹(U), for your own F⁻¹.

    The functions are traced now, so later changes to what they close over do not reach the result.
    Derivatives do.

    Args:
        quantile: F⁻¹(u) for one u in (0, 1). It must not decrease.
        isf: F⁻¹(1 − u). Without it the upper tail ends where 1 − u does, at 6e-8 in float32.
        log_prob: The log density, −inf outside the support. A proposal or a target needs it.

    Returns:
        A `Univariate`, shaped like the output of `quantile`.

    Raises:
        MonteCarloError: If `quantile` is not finite on (0, 1), or decreases.

    Examples:
        >>> weibull = mc.from_quantile(lambda u: jnp.sqrt(-jnp.log1p(-u)))
        >>> round(float(mc.expectation(key, lambda x: x**2, weibull, n=10**6).value), 2)
        1.0

    References:
        Devroye (1986), "Non-Uniform Random Variate Generation", theorem II.2.1.
    """
    return FromQuantile(quantile, isf, log_prob)


class FromQuantile(Univariate):
    requirement = "a quantile function that is finite on (0, 1) and never decreases"
    _label = "from_quantile"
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

    @property
    def _point(self) -> jax.ShapeDtypeStruct:
        output = self._below.output
        return jax.ShapeDtypeStruct(output.shape, "int32" if output.dtype == bool else output.dtype)

    @property
    def _dtype(self) -> np.dtype:
        return float_dtype(self._below.inputs[0])

    @property
    def _uniform_dim(self) -> int:
        return self._point.size  # Even if it is discrete.

    def _map(self, program: Program, x: Array) -> Array:
        return over_points(jax.vmap(program), x, self._point)

    def valid(self) -> Array:
        levels = from_unit(jnp.linspace(0.02, 0.98, 16, dtype=self._dtype))
        x = self._quantile(levels.reshape(-1, *(1,) * len(self._point_shape)))
        return jnp.isfinite(x).all() & (x[1:] >= x[:-1]).all()

    def support(self) -> tuple[Scalar, Scalar]:
        ends = (self._below(jnp.full(self._point_shape, u, self._dtype)) for u in (0, 1))
        low, high = (lax.stop_gradient(end).astype(self._dtype) for end in ends)
        return jnp.where(jnp.isnan(low), -jnp.inf, low), jnp.where(jnp.isnan(high), jnp.inf, high)

    def _quantile(self, tail: Array) -> Array:
        if self._above is None:
            return self._map(self._below, to_unit(tail)).astype(self._point.dtype)
        size, upper = smooth(lambda: (abs(tail), tail < 0))()
        above, below = (self._map(side, size) for side in (self._above, self._below))
        return jnp.where(upper, above, below).astype(self._point.dtype)

    @formula
    def log_tail(self, x: Array, upper: Mask) -> Array:
        def excess(size: Array, given: tuple["FromQuantile", Array, Array]) -> Array:
            tail = jnp.where(given[2], -size, size)
            tail = jnp.where(size > 0.5, tail - jnp.sign(tail), tail)
            return given[0]._quantile(tail) - given[1]

        given = (self, x, jnp.asarray(upper))
        fixed = lax.stop_gradient(given)
        zeros = jnp.zeros(
            jnp.broadcast_shapes(x.shape, self._point_shape, jnp.shape(upper)), self._dtype
        )
        size = first_float(lambda size: (excess(size, fixed) > 0) != upper, zeros, zeros + 1)
        if self._discrete:
            return log(size)
        root = implicit(excess, size, given)
        if movers := self._jump_movers():
            # In a gap the level moves with a comparison, of which the slopes say nothing.
            step = 16 * jnp.finfo(size.dtype).eps * (size if self._above else 1)
            in_gap = _is_jump(*(excess(size + i * step, fixed) + fixed[1] for i in (-3, -1, 1, 3)))
            total = sum(jax.tree.leaves(self)[number].sum().astype(root.dtype) for number in movers)
            root = _with_slope(root, total, jnp.where(in_gap, jnp.nan, 0).astype(root.dtype))
        return log(root)

    def _log_probability(self, x: Array, upper: Mask) -> Array:
        steps = self._may_have_atoms
        return super()._log_probability(self._compared_with_parameters(x) if steps else x, upper)

    def _log_tail_error(self, x: Array, log_tail: Array, upper: Mask) -> Array:
        rounded = upper & (self._above is None)
        return jnp.where(rounded, 0, log_tail) + math.log(jnp.finfo(self._dtype).epsneg)

    @property
    def _tail_noise(self) -> float:
        return 0.0 if self._above else float(jnp.finfo(self._dtype).eps)

    def _breaks(self) -> Analysis:
        return analyse(FromQuantile._quantile, self, batch_of(self._below.inputs[0]))

    def _jump_movers(self) -> set[int]:
        """The numbers of the leaves that may move a jump."""
        return {mover for jump in self._breaks().jumps for mover in jump.moved_by - {DRAW}}

    @property
    def _may_leap(self) -> bool:
        return bool(self._breaks().jumps)

    @property
    def _may_have_atoms(self) -> bool:
        found = self._breaks()
        return bool(found.jumps or found.kinks) and not self._discrete

    def _landmarks(self) -> Array:
        levels = from_unit((jnp.arange(_LANDMARKS, dtype=self._dtype) + 0.5) / _LANDMARKS)
        even = self._quantile(levels.reshape(-1, *(1,) * len(self._point_shape)))
        return jnp.concatenate([super()._landmarks(), even])

    def _atom_at(self, x: Array) -> tuple[Array, Array]:
        if not self._may_have_atoms:
            return super()._atom_at(x)
        fixed, x = lax.stop_gradient((self, x))
        before = just_below(x)
        earlier, start, stop = jnp.exp(
            fixed._log_tail_anywhere(jnp.stack([just_below(before), before, x]), False)
        )
        there = stop - start > 64 * (start - earlier) + 0.5 / _LANDMARKS
        place = self._quantile(from_unit(jnp.where(there, (start + stop) / 2, 0.5)))
        return jnp.where(there, stop - start, 0), jnp.where(
            there, place - lax.stop_gradient(place), 0
        )

    def _refusing_leaps(self, draws: Array, n: int) -> Array:
        return self._refusing_jumps(draws)

    def _refusing_jumps(self, draws: Array) -> Array:
        return draws if self._discrete else refuse_leaps(draws, self, _leaking)

    @formula
    def log_prob(self, x: Array) -> Array:
        if self._density is None:
            raise TypeError("This use needs a density: give from_quantile its log_prob.")
        return self._map(self._density, x)

    def _needs_score_gradient(self, asserted: bool) -> Self:
        doubtful = bool(self._jump_movers())
        return jax.tree.map(lambda _: self._discrete or (doubtful and not asserted), self)


_with_slope = elementwise(lambda x, _, __: x, lambda *args: (1, args[-1], 0))


def _is_jump(before: Array, start: Array, stop: Array, after: Array) -> Array:
    """Whether the middle one of three equal steps rises by far more than the others can."""
    rounding = 16 * jnp.finfo(start.dtype).eps * jnp.maximum(abs(start), abs(stop))
    return abs(stop - start) > 8 * (abs(start - before) + abs(after - stop)) + rounding


def _leaking(dist: FromQuantile, moving: tuple[int, ...]) -> list[Mask]:
    """For each numbered leaf, whether it moves a comparison of a function that really jumps."""
    movers = dist._jump_movers()
    jumps = _jumps(dist) if movers & set(moving) else False
    return [jumps if number in movers else False for number in moving]


@compiled()
def _jumps(dist: FromQuantile) -> Array:
    """Follow the steeper half of each of many intervals, and see whether the rise stays."""
    sizes = np.geomspace(1e-12, 0.55, _PROBES + 1).astype(dist._dtype)
    sizes = sizes.reshape(-1, *(1,) * len(dist._point_shape)) * np.ones(
        dist._point_shape, dist._dtype
    )
    start = np.concatenate([sizes[:-1], -sizes[1:]])
    width = np.concatenate([np.diff(sizes, axis=0)] * 2)
    # Without `isf`, the upper tail moves in steps of the floats near 1.
    least = np.where((start < 0) & (dist._above is None), 4 * np.finfo(dist._dtype).eps, 0)

    def rises(start: Array, width: Array, steps: Sequence[float]) -> list[Array]:
        tail = jnp.stack([start + step * width for step in steps])
        tail = jnp.where((tail > 0) == (start > 0), tail, start * 1e-6)
        return list(dist._quantile(tail).astype(dist._dtype))

    def halve(_: Array, interval: tuple[Array, Array]) -> tuple[Array, Array]:
        start, width = interval
        left, middle, right = rises(start, width, (0, 0.5, 1))
        half = jnp.where(width > least, width / 2, width)
        return jnp.where(right - middle > middle - left, start + width - half, start), half

    start, width = lax.fori_loop(0, _HALVINGS, halve, (start, width))
    return jnp.any(_is_jump(*rises(start, jnp.maximum(width, least), (-2, -0.5, 1.5, 3))))

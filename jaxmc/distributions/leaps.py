"""Mass that a parameter moves between separate modes.

A draw by inversion then leaps across the valley, which its derivative does not show. An estimator
cuts the line at the valleys: each draw follows its path within its own stretch, and the score
function serves the stretches' masses. A bare draw has no such remedy, and refuses.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmc.core.derivatives import is_moving, moving_leaves, tangent_of, with_jvp
from jaxmc.core.layout import with_leaves
from jaxmc.core.marks import smooth
from jaxmc.core.transforms import is_traced
from jaxmc.core.types import Mask, PyTree, Scalar, T
from jaxmc.distributions.density import sum_over_point
from jaxmc.distributions.rare_classes import DEFENSIVE_SHARE, is_rare
from jaxmc.distributions.univariate import Univariate
from jaxmc.kernels.barriers import compute_if_any
from jaxmc.kernels.compiled import compiled
from jaxmc.kernels.search import cell_of

# A valley's depth is its density over that of the smaller side's mass spread between the two sides.
_CUT_DEPTH = 0.1
_BARE_DEPTHS = (1e-5, 1e-3)  # The range for bare draws, of which more can cross a deeper one.
_CROSSING_DRAWS = 10
_NARROWEST = 1e-4  # Of the distance between the sides. Narrower intervals show only rounding.
_LEAK = 1e-3  # Of a parameter's typical effect on the CDF.

_NO_PATH = (
    "A differentiated value moves mass between separate modes or atoms of {}, so draws leap from "
    "one to another and their derivative misses that. Differentiate an estimator such as "
    "expectation instead."
)


class Leaping(Univariate):
    """Drawn by inverting a CDF that may be flat in places. A subclass gives `_may_leap`."""

    _cuts: Any = None  # Places in the valleys, in order along axis 0 and padded with inf.
    _floors: Any = None  # The least shares of the draws for the outermost modes.

    def _with_cuts(self) -> Self:
        if not (self._may_leap and self._has_density and is_traced(self)):
            return self
        return self._replace(_cuts=_find_cuts(lax.stop_gradient(self)))

    def _with_cuts_scored(self, flags: Self) -> Self:
        """The flags of `_needs_score_gradient`, given those that hold within a stretch."""
        if self._cuts is not None:
            return flags._replace(_cuts=True)  # So that the estimator asks for scores.
        return jax.tree.map(lambda flag: flag or self._may_leap, flags)

    def _held(self, tail: Array) -> Array:
        if self._cuts is None:
            return tail
        if self._floors is not None:
            (low, high), (least_low, least_high) = self._floors[1:]
            mass = jnp.where(tail > 0, low, high)
            least = jnp.where(tail > 0, least_low, least_high)
            inner = mass + (abs(tail) - least) * self._inner_weight()
            outer = abs(tail) * mass / jnp.where(least > 0, least, 1)
            tail = jnp.sign(tail) * jnp.where(abs(tail) < least, outer, inner)
        return _hold(self, tail)

    def _levels(self) -> tuple[Array, Array]:
        """The mass below and above each end of each stretch."""
        ends = jnp.full_like(self._cuts[:1], jnp.inf)
        return _both_tails(self, jnp.concatenate([-ends, self._cuts, ends]))

    def _log_drawn(self, points: Array) -> Array:
        return self._log_density(points) + self._log_redrawn(points)

    @smooth
    def _log_redrawn(self, x: Array) -> Scalar:
        """What holding the stretches' masses, and raising the outer, adds to the log density."""
        if self._cuts is None:
            return 0

        def held() -> Array:
            below, above = self._levels()
            masses = jnp.where(
                below[1:] < above[:-1], below[1:] - below[:-1], above[:-1] - above[1:]
            )
            # Between two cuts in one valley there may be nothing but rounding.
            real = masses > 8 * jnp.finfo(x.dtype).eps * jnp.minimum(below[1:], above[:-1])
            logs = jnp.log(jnp.where(real & (masses > 1e-18), masses, 1))
            starts = jnp.concatenate([jnp.full_like(self._cuts[:1], -jnp.inf), self._cuts])
            own = jnp.take_along_axis(logs, _by_element(cell_of, starts, x), axis=0)
            return sum_over_point(lax.stop_gradient(own) - own)

        change = compute_if_any(jnp.any(self._cuts[0] < jnp.inf), held)
        if self._floors is None:
            return change
        places, masses, floors = self._floors
        raised = jnp.where(floors > 0, floors / jnp.where(floors > 0, masses, 1), 1)
        inner = jnp.where(x > places[1], raised[1], 1 / self._inner_weight())
        return change + jnp.log(jnp.where(x < places[0], raised[0], inner))

    def _inner_weight(self) -> Array:
        return (1 - self._floors[1].sum()) / (1 - self._floors[2].sum())

    def _defensive(self, draws: int) -> Self | None:
        """Rare modes at either end, where signed tails resolve them, get a share of the draws."""
        if self._cuts is None or self._point_shape:
            return None
        floor = DEFENSIVE_SHARE / 2
        beyond = jnp.stack(_both_tails(lax.stop_gradient(self), self._cuts))
        beyond = jnp.where(is_rare(beyond, floor, draws), beyond, 0)
        masses, ends = beyond.max(axis=1), jnp.array([-jnp.inf, jnp.inf], beyond.dtype)
        places = jnp.where(masses > 0, self._cuts[jnp.argmax(beyond, axis=1)], ends)
        return self._replace(_floors=(places, masses, floor * (masses > 0).astype(masses.dtype)))

    def _refusing_leaps(self, draws: PyTree, n: int) -> PyTree:
        if not self._may_leap:
            return draws
        depth = float(np.clip(10.0 ** -round(np.log10(max(n, 1) / _CROSSING_DRAWS)), *_BARE_DEPTHS))
        return refuse_leaps(draws, self, functools.partial(_leaking, depth=depth))


def refuse_leaps(
    draws: Array, dist: T, leaking: Callable[[T, tuple[int, ...]], Sequence[Mask]]
) -> Array:
    """`draws`, unless a differentiated element of `dist` makes them leap.

    `leaking(dist, numbers)` marks those elements in the numbered leaves. The derivative then raises
    a ValueError, or is NaN where the marks are traced.
    """

    def rule(draws: Array, primals: PyTree, tangents: PyTree) -> PyTree:
        dist, moving = primals[1], tuple(sorted(moving_leaves(tangents[1])))
        marks = leaking(lax.stop_gradient(dist), moving) if moving else []
        if not is_traced(marks):
            if any(np.any(mark) for mark in marks):
                raise ValueError(_NO_PATH.format(dist._name))
            return tangents[0]
        steps = (jax.tree.leaves(tangents[1])[number] for number in moving)
        spoilt = sum(
            (jnp.where(mark, jnp.nan, 0) * step).sum().astype(draws.dtype)
            for mark, step in zip(marks, steps, strict=True)
        )
        return jnp.broadcast_to(
            spoilt + (tangents[0] if is_moving(tangents[0]) else 0), draws.shape
        )

    return with_jvp(lambda draws, _: draws, rule)(draws, dist)


def _both_tails(dist: Univariate, x: Array) -> tuple[Array, Array]:
    upper = jnp.array([False, True]).reshape(2, *(1,) * x.ndim)
    below, above = jnp.exp(dist._log_tail_anywhere(jnp.stack([x, x]), upper))
    return below, above


def _by_element(fn: Callable[..., PyTree], *arrays: Array) -> PyTree:
    """`fn` of the vectors along axis 0, for each element of a point."""
    for _ in range(arrays[0].ndim - 1):
        fn = jax.vmap(fn, in_axes=1, out_axes=1)
    return fn(*arrays)


def _valleys(dist: Univariate, depth: float) -> tuple[Array, Array]:
    """The middles of the intervals between landmarks, and which of them lie in a deep valley."""

    def judge(x: Array, below: Array, above: Array) -> Array:
        mass = jnp.where(below[1:] < above[:-1], jnp.diff(below), -jnp.diff(above))
        tail, width = jnp.minimum(below[:-1], above[1:]), jnp.diff(x)
        # The medians of the two sides.
        left = x[jnp.minimum(cell_of(below, below[:-1] / 2) + 1, len(x) - 1)]
        right = x[jnp.minimum(cell_of(-above, -above[1:] / 2) + 1, len(x) - 1)]
        reach = width / jnp.maximum(right - left, width)
        resolved = (reach > _NARROWEST) & (reach * tail > 100 * max(dist._tail_noise, 1e-20))
        return resolved & (mass < depth * reach * tail)

    x = jnp.sort(dist._landmarks(), axis=0)
    return x[:-1] / 2 + x[1:] / 2, _by_element(judge, x, *_both_tails(dist, x))


@compiled()
def _find_cuts(dist: Leaping) -> Array:
    # A mode of no weight counts too, since the pass that is differentiated draws from it.
    places, deep = _valleys(dist._defensive(draws=1) or dist, _CUT_DEPTH)
    return jnp.sort(jnp.where(deep, places, jnp.inf), axis=0)


@compiled("moving", "depth")
def _leaking(dist: Leaping, moving: tuple[int, ...], depth: float) -> list[Array]:
    """Which elements of the numbered leaves move mass across a valley."""
    places, deep = _valleys(dist._defensive(draws=1) or dist, depth)
    beyond = jnp.minimum(*_both_tails(dist, places))
    # Irregular weights keep the effects at different places from cancelling.
    irregular = np.cos(np.arange(deep.size) ** 2.0).reshape(deep.shape).astype(beyond.dtype)
    scale = 1 / jnp.maximum(beyond, 1e-12)

    def cdfs(values: list[Array]) -> Array:
        below, above = _both_tails(with_leaves(dist, zip(moving, values, strict=True)), places)
        return jnp.where(below < above, below, -above) * scale

    def marks() -> list[Array]:
        bulk = (beyond > 0.01) & ~deep
        across = jnp.where(deep, 2 + irregular, 0) / (2 * jnp.maximum(deep.sum(), 1))
        typical = jnp.where(bulk, irregular, 0) * lax.rsqrt(1.0 + bulk.sum())
        pull_back = jax.vjp(cdfs, [jax.tree.leaves(dist)[number] for number in moving])[1]
        (slopes,) = jax.vmap(pull_back)(jnp.stack([across, typical]).astype(beyond.dtype))
        return [~(abs(slope[0]) <= _LEAK * abs(slope[1])) for slope in slopes]

    return compute_if_any(deep.any(), marks)


def _shifted(both: tuple[Leaping, Array]) -> Array:
    dist, tail = both

    def shift() -> Array:
        below, above = dist._levels()
        levels = jnp.concatenate([-above, below])
        entry = jnp.minimum(_by_element(cell_of, levels, tail), len(levels) - 2)
        start, stop = (jnp.take_along_axis(levels, entry + i, axis=0) for i in (0, 1))
        share = lax.stop_gradient(jnp.where(stop > start, (tail - start) / (stop - start), 0))
        moved = start + share * (stop - start)
        return moved - lax.stop_gradient(moved)

    return tail + compute_if_any(jnp.any(dist._cuts[0] < jnp.inf), shift)


_hold = with_jvp(
    lambda _, tail: tail, lambda _, primals, tangents: tangent_of(_shifted, primals, tangents)
)

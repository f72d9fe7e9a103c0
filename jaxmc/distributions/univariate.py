"""One-dimensional distributions: tails and their inverses, in logs."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxmc.core.arguments import as_floats, common_shape
from jaxmc.core.derivatives import implicit, poison
from jaxmc.core.host import finer_than
from jaxmc.core.marks import kinked, smooth
from jaxmc.core.types import Shape
from jaxmc.distributions.base import Batched, evaluate
from jaxmc.kernels.batching import in_batches, in_long_rows, in_place
from jaxmc.kernels.search import first_float, first_integer
from jaxmc.kernels.sizes import LONG_LOOP, batch_elements, pad_to_vector_width
from jaxmc.kernels.sums import everywhere
from jaxmc.points.signed import from_unit
from jaxmc.points.stream import Stream
from jaxmc.special.elementary import log

LARGEST_COUNT = 2**31 - 2
_COMPLEMENT_ACCURACY = 0.01
_ITERATING = 16  # About how many arrays an iteration holds.


class Univariate(Batched):
    """A distribution on the line for each element of its parameters.

    A subclass gives `_log_tail`, and `_invert` or `_quantile` if it can do better than bisection.
    """

    _closed_form: ClassVar[bool] = False  # Whether `_quantile` is one short elementwise formula.
    _sums_masses: ClassVar[bool] = False  # Whether `_log_between` does better than the two tails.
    _elementwise: ClassVar[bool] = True  # Whether `_log_prob` keeps the axes of a point.

    def cdf(self, x: ArrayLike) -> Array:
        """P(X ≤ x)."""
        self._require_univariate("cdf")
        return self._checked(*evaluate(self, "_cdf", self._as_points(x)))

    def sf(self, x: ArrayLike) -> Array:
        """P(X > x), without the cancellation in 1 − cdf(x)."""
        self._require_univariate("sf")
        return self._checked(*evaluate(self, "_sf", self._as_points(x)))

    def quantile(self, u: ArrayLike) -> Array:
        """inf{x: cdf(x) ≥ u}, as a float; NaN unless 0 ≤ u ≤ 1."""
        return self._at_levels("quantile", u, upper=False)

    def isf(self, u: ArrayLike) -> Array:
        """inf{x: sf(x) ≤ u}, which stays accurate far in the upper tail."""
        return self._at_levels("isf", u, upper=True)

    @property
    def _point_shape(self) -> Shape:
        return np.broadcast_shapes(*(getattr(self, name).shape for name in self._shown))

    @property
    def _point(self) -> Any:
        return jax.ShapeDtypeStruct(self._point_shape, getattr(self, self._shown[0]).dtype)

    @property
    def _is_parametric(self) -> bool:
        """Whether it holds nothing but parameters that broadcast against a point."""
        return all(isinstance(value, jax.Array | np.ndarray) for value in vars(self).values())

    def _bounds(self) -> tuple[Any, Any]:
        """The ends of the support."""
        return -jnp.inf, jnp.inf

    def _log_tail(self, x: Array, upper: Any) -> Array:
        """log P(X > x) where `upper`, else log P(X ≤ x), for x inside the support."""
        raise NotImplementedError

    def _log_tail_error(self, x: Array, log_tail: Array, upper: Array) -> Array:
        """The log of about the most by which that tail probability may be wrong."""
        return log_tail + math.log(jnp.finfo(log_tail.dtype).eps)

    @property
    def _tail_noise(self) -> float:
        """About the least tail probability that it resolves."""
        return 0.0

    def _log_between(self, low: Array, high: Array, x: Array, upper: Any) -> tuple[Array, Array]:
        """log P(x < X ≤ high) where `upper`, else log P(low < X ≤ x); and the log of its error."""
        below_low, above_low, below_high, above_high = self._tails_at(low, high)
        by_above = jnp.where(upper, above_high < below_high, above_low < below_low)
        at_low = jnp.where(by_above, above_low, below_low)
        at_end = jnp.where(upper, jnp.where(by_above, above_high, below_high), at_low)
        x = jnp.broadcast_to(x, jnp.broadcast_shapes(x.shape, by_above.shape))
        at_x, outward = self._log_tail_anywhere(x, by_above), by_above == upper
        near, far = jnp.where(outward, at_x, at_end), jnp.where(outward, at_end, at_x)
        place = jnp.where(outward, x, jnp.where(upper, high, low))
        return near + log_share(near, far), self._log_tail_error(place, near, by_above)

    def _tails_at(self, low: Array, high: Array) -> Array:
        """The lower and the upper log tail at `low`, and the same at `high`."""
        upper = jnp.array([False, True, False, True]).reshape(4, *(1,) * low.ndim)
        return self._log_tail_anywhere(jnp.stack([low, low, high, high]), upper)

    @property
    def _may_leap(self) -> bool:
        """Whether the quantile function may jump, or nearly so."""
        return False

    def _landmarks(self) -> Array:
        """Finite points along axis 0, between which the CDF has no unforeseen shape."""
        sizes = np.array([1e-9, 1e-6, 1e-4, 1e-3, 0.01, 0.04, 0.1, 0.2, 0.3, 0.4], self._dtype)
        levels = np.concatenate([sizes, [0.5], -sizes[::-1]]).astype(self._dtype)
        levels = levels.reshape(-1, *(1,) * len(self._point_shape))
        return jnp.nan_to_num(
            self._quantile(jnp.broadcast_to(levels, (len(levels), *self._point_shape)))
        )

    def _refusing_jumps(self, draws: Array) -> Array:
        """As `_refusing_leaps`, for jumps in a user's quantile, which its CDF's slope misses."""
        return draws

    def _atom_at(self, x: Array) -> tuple[Array, Array]:
        """The mass of a known atom at x, and a zero that moves as that atom does."""
        return jnp.zeros_like(x), jnp.zeros_like(x)

    def _quantile(self, tail: Array) -> Array:
        """The point at a signed tail."""
        return self._invert(log(abs(tail)), tail < 0)

    def _invert(self, log_tail: Array, upper: Array) -> Array:
        """The point whose upper or lower tail has a given log probability, of at most ½."""
        shape = np.broadcast_shapes(log_tail.shape, self._point_shape)
        dist, target = lax.stop_gradient((self, log_tail))
        # Rounding must not move a level that a step of the CDF meets exactly to the next step.
        slack = 4 * jnp.finfo(target.dtype).eps * (1 - target) if self._discrete else 0

        def reached(x: Array) -> Array:
            found = dist._log_tail_anywhere(x, upper)
            return jnp.where(upper, found <= target + slack, found >= target - slack)

        ends = (jnp.broadcast_to(end, shape) for end in dist._bracket(target))
        if self._discrete:
            low, high = (as_integer(end) for end in ends)
            return first_integer(reached, low - 1, high)
        low, high = (end.astype(target.dtype) for end in ends)
        root, given = first_float(reached, low, high), (self, upper, log_tail)
        if not self._may_have_atoms:
            return implicit(_tail_excess, root, given)
        # The search leaves out `low`, and cannot tell 0 from the flushed floats below it.
        root = jnp.where(reached(low), low, jnp.where(root == 0, 0, root))
        mass, drift = self._atom_at(root)
        sloping = implicit(_tail_excess_off_atoms, root, (given, lax.stop_gradient(mass) > 0))
        return jnp.where(mass > 0, root + drift, sloping)

    def _bracket(self, log_tail: Array) -> tuple[Any, Any]:
        """Points on either side of both quantiles at this tail probability."""
        return self._bounds()

    def _log_tail_anywhere(self, x: Array, upper: Any) -> Array:
        low, high = (lax.stop_gradient(jnp.asarray(end)) for end in self._bounds())
        if self._discrete:
            below, above = x < low, x >= high
            inner = jnp.where(below | above, as_integer(low), as_integer(x))
        else:
            below = (x < low) | (x == -jnp.inf) if self._may_have_atoms else x <= low
            above = x >= high
            inner = jnp.where(below | above, inner_point(low, high).astype(x.dtype), x)
        outside = jnp.where(below == upper, 0, -jnp.inf)
        result = jnp.where(below | above, outside, self._log_tail(inner, upper))
        return jnp.where(jnp.isnan(x), jnp.nan, result)

    def _apply(self, method: str, *args: Any) -> Any:
        """Tails and quantiles that iterate hold dozens of arrays, so they go in batches."""
        iterates = self._is_parametric and not (self._closed_form or self._point_shape)
        if (
            not iterates
            or method in ("_log_prob", "_from_unit")
            or args[0].size * _ITERATING < batch_elements()
        ):
            return super()._apply(method, *args)
        flat = args[0].ravel()

        def part(_: Any, start: Any, size: int) -> Array:
            return getattr(self, method)(lax.dynamic_slice_in_dim(flat, start, size))

        return in_batches(len(flat), _ITERATING, part).reshape(args[0].shape)

    def _cdf(self, x: Array) -> Array:
        return self._probability(x, upper=False)

    def _sf(self, x: Array) -> Array:
        return self._probability(x, upper=True)

    def _probability(self, x: Array, upper: bool) -> Array:
        vouch = smooth if self._covers_space else kinked  # A CDF bends where its support ends.
        steps = self._discrete or self._may_have_atoms
        tail = self._log_tail_anywhere if steps else vouch(self._log_tail_anywhere)
        return smooth(_exp_to_the_last_place)(tail(x, upper))

    def _compared_with_parameters(self, x: Array) -> Array:
        """x, past a comparison that never holds.

        A search hides from the jump analysis that the parameters move the jumps of its result.
        """
        leaves = map(jnp.asarray, jax.tree.leaves(self))
        total = sum(leaf.sum() for leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.floating))
        return jnp.where(jnp.minimum(x - total, 0) > 1, 0, x)

    def _from_below(self, u: Array) -> Array:
        return self._at_level(u, upper=False)

    def _from_above(self, u: Array) -> Array:
        return self._at_level(u, upper=True)

    def _at_level(self, u: Array, upper: bool) -> Array:
        def locate(u: Array) -> Array:
            inner = jnp.where((u > 0) & (u < 1), u, 0.25)
            # The level that a step meets exactly has been rounded to the floats near 1.
            nudge = jnp.finfo(u.dtype).epsneg / (-2 if upper else 2) if self._discrete else 0
            tail = from_unit(inner) - jnp.where(inner > 0.5, nudge, 0)
            x = self._quantile(-tail if upper else tail).astype(u.dtype)
            first, last = self._bounds()[:: -1 if upper else 1]
            x = jnp.where(u == 0, first, jnp.where(u == 1, last, x)).astype(u.dtype)
            return poison(x, (u >= 0) & (u <= 1))

        if self._discrete or self._may_leap:
            return locate(self._compared_with_parameters(u))
        return (smooth if self._is_parametric else kinked)(locate)(u)

    @property
    def _uniform_dim(self) -> int | None:
        return None if self._discrete else super()._uniform_dim

    def _transform(self, signed: Array) -> Any:
        return self._quantile(signed.reshape(len(signed), *self._point_shape))

    def _draw(self, stream: Stream, n: int) -> Any:
        return self._quantile(stream.signed_tails((n, *self._point_shape), self._dtype))

    def _in_rows(self, make: Callable[[Self, int], Any], n: int) -> Any:
        if not self._is_parametric:
            return make(self, n)
        return in_long_rows(lambda dist, shape: make(dist, shape[0]), self, (n, *self._point_shape))

    def _draw_all(self, stream: Stream, n: int, valid: Array) -> Any:
        size = n * math.prod(self._point_shape)
        if self._closed_form and (size < LONG_LOOP or size == pad_to_vector_width(size)):

            def invert(dist: Univariate, rows: int) -> Array:
                signed = stream.signed_tails((rows, *dist._point_shape), dist._dtype)
                return in_place(lambda p, u: poison(p[0]._quantile(u), p[1]), (dist, valid), signed)

            return self._in_rows(invert, n)
        if n > 1 or size < LONG_LOOP or not self._is_parametric:
            return super()._draw_all(stream, n, valid)
        return self._draw_one_each(stream, valid)

    def _draw_one_each(self, stream: Stream, valid: Array) -> Array:
        """One point, which may be so large that its parameters are taken in batches."""
        shape = self._point_shape
        flat = jax.tree.map(lambda p: jnp.broadcast_to(p, shape).ravel() if p.ndim else p, self)

        def part(index: Any, start: Any, size: int) -> Array:
            own = jax.tree.map(
                lambda p: lax.dynamic_slice_in_dim(p, start, size) if p.ndim else p, flat
            )
            return poison(own._draw(stream.fold(index), 1).ravel(), valid)

        return in_batches(math.prod(shape), self._batch_divisor, part).reshape(1, *shape)

    def _require_univariate(self, user: str) -> None:
        """Raise unless this instance has a CDF."""

    def _at_levels(self, user: str, u: ArrayLike, upper: bool) -> Array:
        self._require_univariate(user)
        (levels,) = as_floats(self._dtype, u=u)
        common_shape(u=levels.shape, **{"a point": self._point_shape})
        near, far = ("_from_below", "_from_above")[:: -1 if upper else 1]
        x = self._checked(*evaluate(self, near, levels))
        exact = finer_than(self._dtype, "u", u)
        if exact is None:
            return x
        # Where the cast would spoil 1 − u, come from the other end.
        spoilt = (abs(exact - levels) > _COMPLEMENT_ACCURACY * abs(1 - exact)) & (exact > 0.5)
        if not spoilt.any():
            return x
        return jnp.where(spoilt, evaluate(self, far, (1 - exact).astype(levels.dtype))[0], x)


def _tail_excess(x: Array, given: tuple[Univariate, Array, Array]) -> Array:
    dist, upper, log_tail = given
    return dist._log_tail_anywhere(x, upper) - log_tail


def _tail_excess_off_atoms(x: Array, given: Any) -> Array:
    """At an atom the slope may be zero, and its inverse would spoil a masked derivative."""
    return jnp.where(given[1], x, _tail_excess(x, given[0]))


def log_share(near: Array, far: Array) -> Array:
    """log(1 − exp(far − near)): the share of one tail that lies outside a smaller one."""
    distinct = far < near
    return jnp.where(distinct, log(-jnp.expm1(jnp.where(distinct, far - near, -1))), -jnp.inf)


def just_below(x: Array) -> Array:
    """A float or two below x, which moves as x does."""
    info = jnp.finfo(x.dtype)
    return x - lax.stop_gradient(jnp.nan_to_num(abs(x)) * info.eps + info.tiny)


def _exp_to_the_last_place(log_tail: Array) -> Array:
    return jnp.where(log_tail > -0.5, 1 + jnp.expm1(log_tail), jnp.exp(log_tail))


def as_integer(x: Array) -> Array:
    """The floor of x as an int32, saturating."""
    if jnp.issubdtype(x.dtype, jnp.integer):
        return x.astype(jnp.int32)
    whole = jnp.floor(jnp.clip(x, -(2.0**30), 2.0**31 - 128)).astype(jnp.int32)
    return jnp.where(x > 2.0**31 - 128, LARGEST_COUNT, whole)


def inner_point(low: Array, high: Array) -> Array:
    """A finite stand-in between the bounds, which keeps NaN out of masked derivatives."""
    by_one_end = jnp.where(low > -jnp.inf, low + abs(low) + 1, high - abs(high) - 1)
    point = jnp.where(high - low < jnp.inf, (low + high) / 2, jnp.nan_to_num(by_one_end))
    return lax.stop_gradient(point)


def signed_tail(log_tail: Array, upper: Array) -> Array:
    size = jnp.maximum(jnp.exp(log_tail), jnp.finfo(log_tail.dtype).tiny)
    return jnp.where(upper, -size, size)


def positive(*parameters: Array) -> Array:
    """Whether every element is finite and above zero."""
    return jnp.all(jnp.array([everywhere((p > 0) & (p < jnp.inf)) for p in parameters]))

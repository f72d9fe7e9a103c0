"""Integrating peaked functions over a box."""

from collections.abc import Callable
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxmc.adaptive.grid import Grid
from jaxmc.adaptive.tempering import finite, temper, weigh
from jaxmc.core.arguments import Array, as_count, as_key, elements
from jaxmc.core.compiled import batch_elements, compiled, whole_loops
from jaxmc.core.estimate import Count, Estimate
from jaxmc.core.fusion import stored
from jaxmc.core.layout import to_rows
from jaxmc.core.program import Program
from jaxmc.core.special import normal
from jaxmc.distributions.box import Box
from jaxmc.distributions.elementary import strictly_between
from jaxmc.distributions.target import LogDensity
from jaxmc.estimators.engine import estimate
from jaxmc.estimators.moments import Kind
from jaxmc.estimators.plan import Options
from jaxmc.estimators.problem import integrand_program
from jaxmc.points.stream import Stream

MOST_DIMENSIONS = 256
_ROUNDS = 20
_SETTLING_ROUNDS = 5
_UNPEAKED = 0.2  # With this share of uniform draws effective, Sobol points do better unaided.


def fit_vegas(
    key: Array, f: Callable[[Array], Any], low: ArrayLike, high: ArrayLike, *, n: int
) -> Grid:
    """A proposal close to |f| on a box, for `integrate(..., proposal=)`.

    It is a mixture of VEGAS densities, each a product of one histogram for each axis. The fit aims
    at |f|^β and raises β to 1 only as fast as the draws stay spread out, so that no peak is lost to
    a luckier one. A uniform component keeps a twentieth of the weight. It takes Sobol points.

    Args:
        key: A PRNG key. Use another for the estimate.
        f: The integrand. For several outputs the fit follows the sum of their sizes.
        low: The lower corner: a scalar or an array of up to 256 numbers.
        high: The upper corner.
        n: The most evaluations to spend. 30,000 for each dimension serves several peaks.

    Examples:
        >>> peak = lambda x: jnp.exp(-100 * jnp.sum((x - 0.5) ** 2)) * (100 / jnp.pi) ** 2
        >>> fit_key, run_key = jax.random.split(key)
        >>> proposal = mc.fit_vegas(fit_key, peak, jnp.zeros(4), jnp.ones(4), n=10**5)
        >>> estimate = mc.integrate(run_key, peak, 0, 1, n=10**6, proposal=proposal)
        >>> round(float(estimate.value), 2)
        1.0

    References:
        Lepage (1978), "A new algorithm for adaptive multidimensional integration".
        Ohl (1999), "Vegas revisited: adaptive Monte Carlo integration beyond factorization".
    """
    key, n, box = as_key(key), as_count("n", n, least=20 * _ROUNDS), _as_box("fit_vegas", low, high)
    program = integrand_program("f", f, box._point)
    size = _round_size(n, program, box)
    grid = _fit(key, program, box, size, min(n // size, 2 * _ROUNDS), thrifty=False)[0]
    grid._validate()
    return grid


def adaptive_integrate(
    key: Array,
    f: Callable[[Array], Any],
    low: ArrayLike,
    high: ArrayLike,
    *,
    n: int,
    **options: Unpack[Options],
) -> Estimate:
    """∫ f over a box, for peaked f: the mean of f/q, with q from `fit_vegas` and Sobol points.

    The fit's draws are set aside, so the estimate has no bias. If the first round finds no peak,
    the fit ends there and q is uniform.

    Args:
        key: A PRNG key.
        f: The integrand, as for `integrate`.
        low: The lower corner: a scalar or an array. It serves up to 20 dimensions or so.
        high: The upper corner.
        n: All the evaluations of f, of which the fit takes at most half.
        **options: Those of `expectation`, such as `rtol` and `atol`, but for `control`.

    Examples:
        >>> def peaks(x):
        ...     return sum(jnp.exp(-100 * jnp.sum((x - c) ** 2)) for c in (1 / 3, 2 / 3))
        >>> estimate = mc.adaptive_integrate(key, peaks, jnp.zeros(4), 1, n=10**7, rtol=1e-3)
        >>> round(float(estimate.value * (100 / jnp.pi) ** 2), 1)
        2.0

    References:
        Lepage (1978), "A new algorithm for adaptive multidimensional integration".
    """
    key, n = as_key(key), as_count("n", n, least=40 * _ROUNDS)
    box = _as_box("adaptive_integrate", low, high)
    if options.get("control") is not None:
        raise TypeError("adaptive_integrate takes no control.")
    program, dim = integrand_program("f", f, box._point), elements(box._point)
    size = min(_round_size(n // 2, program, box), max(4096, 1536 * dim))
    rounds = min(n // 2 // size, 2 * _ROUNDS)
    grid, used, run_key = _fit(key, program, box, size, rounds, thrifty=True)
    # On the unit cube the bounds become ordinary parameters of the integrand.
    level = LogDensity("the region", lambda u: jnp.zeros((), u.dtype), box._point)
    stretched = lambda u: _on_unit_cube(program, box, u)  # noqa: E731
    options = {"method": "sobol", **options}
    result = estimate(run_key, Kind.WEIGHTED, stretched, grid, level, n - rounds * size, options)
    return result._replace(_count=result._count + Count(0, (size, used)))


def _as_box(user: str, low: ArrayLike, high: ArrayLike) -> Box:
    box = Box(low, high)
    box.require_bounded(user)
    as_count("The number of dimensions of low and high", elements(box._point), most=MOST_DIMENSIONS)
    return box


def _round_size(budget: int, f: Program, box: Box) -> int:
    """A small budget goes to fewer rounds, since a round with few draws can lose a peak."""
    dim = elements(box._point)
    size = max(budget // _ROUNDS, min(budget // 4, 256 * dim))
    size = min(size, max(256 * dim, 2 * batch_elements() // max(f.widest(), dim)))
    return whole_loops(size - 7)


@compiled()
def _on_unit_cube(f: Program, box: Box, u: Array) -> Any:
    x = strictly_between(box.low + u * (box.high - box.low), box.low, box.high)
    return jax.tree.map(lambda value: value * box.volume, f(x))


class _Round(NamedTuple):
    grid: Grid
    power: Array
    number: Array
    settled: Array


@compiled("size", "rounds", "thrifty")
def _fit(
    key: Array, f: Program, box: Box, size: int, rounds: int, thrifty: bool
) -> tuple[Grid, Array, Array]:
    """The grid, the rounds used, and a fresh key. A thrifty fit stops early, on the unit cube."""
    fit_key, run_key = jax.random.split(key)
    stream, (f, box) = Stream(fit_key), lax.stop_gradient((f, box))
    dtype, zero = box._dtype, jnp.int32(0)

    def heights(points: Array) -> Array:
        return finite(jnp.log(stored(lambda: abs(to_rows(jax.vmap(f)(points), dtype))).sum(axis=0)))

    def advance(last: _Round) -> _Round:
        grid = last.grid
        points = grid._draw(stream.fold(0).fold(last.number), size)
        logs, base = heights(points), -grid._log_density(points)
        kept = weigh(base + jnp.maximum(last.power, 1e-12) * logs)[1]
        # With too few effective draws chance would favour one peak, so the power may also fall.
        wanted = jnp.maximum(kept / 2.5, max(size / 12, min(size / 2, 40 * len(grid.edges))))
        weights, power = temper(base, logs, wanted, last.power * jnp.where(kept < wanted, 0.7, 1))
        return _Round(
            grid.refit(points, weights), power, last.number + 1, last.settled + (power == 1)
        )

    def unfinished(state: _Round) -> Array:
        done = state.grid.flat | (thrifty & (state.settled >= _SETTLING_ROUNDS))
        return ~done & (state.number < rounds)

    grid = _first_grid(stream.fold(1), box, size)
    if thrifty:
        share = weigh(heights(box._draw(stream.fold(2), size)))[1] / size
        grid = grid._replace(flat=share > _UNPEAKED)
    end = lax.while_loop(
        unfinished, advance, _Round(grid, jnp.zeros((), dtype), zero + thrifty, zero)
    )
    grid = end.grid
    if thrifty:
        unit = jnp.where(
            box._valid() & jnp.isfinite(box.volume), jnp.ones(box._shape, dtype), jnp.nan
        )
        grid = grid._replace(box=box._replace(low=0 * unit, high=unit))
    return grid, end.number, run_key


def _first_grid(stream: Stream, box: Box, size: int) -> Grid:
    """Nearly uniform components, tilted at random so that EM can tell them apart."""
    dim, dtype = elements(box._point), box._dtype
    bins = (
        64 if size >= 4096 * dim or (dim == 1 and size >= 1024) else 32 if size >= 128 * dim else 16
    )
    count = 1 if dim == 1 else max(1, min(6, size // (2 * bins * dim)))
    tilts = normal.quantile(stream.tails((count, dim, 1), dtype))
    masses = jax.nn.softmax(
        (tilts - tilts.mean(axis=0)) * jnp.linspace(-1, 1, bins, dtype=dtype) / dim**0.5
    )
    edges = jnp.tile(jnp.linspace(0, 1, bins + 1, dtype=dtype), (dim, 1))
    return Grid(box, edges, masses, jnp.full(count, 1 / count, dtype))

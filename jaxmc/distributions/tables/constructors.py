"""`from_log_density` and `from_cdf`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxmc.core.arguments import as_count, as_floats, as_scalar, float_dtype, one_of
from jaxmc.core.status import Status, first_fault, flag, report, union
from jaxmc.core.transforms import is_direct, is_traced
from jaxmc.distributions.batched import Batched
from jaxmc.distributions.tables.cells import halves_of
from jaxmc.distributions.tables.checks import atoms_of, find_spike, has_valley
from jaxmc.distributions.tables.measures import CdfMeasure, DensityMeasure, Measure
from jaxmc.distributions.tables.refine import build
from jaxmc.distributions.tables.table import Table
from jaxmc.distributions.target import scalar_program
from jaxmc.kernels.batching import lanes_in_turn
from jaxmc.kernels.compiled import compiled
from jaxmc.special.elementary import by_precision
from jaxmc.tracing.jumps import analyse
from jaxmc.tracing.program import implied_dtype

_CELLS_PER_KNOT = 128
# For spikes. Beside the overhead of a direct call, more cost little.
_PROBES, _DIRECT_PROBES = 2**11, 2**14
_MOST_SPIKES = 4  # That a direct call finds and names by itself.
_RESTRICTED_TOLERANCE = 1e-4  # The most u-error accepted for a slice of another distribution.


def from_log_density(
    log_density: Callable[[Array], Array],
    low: ArrayLike,
    high: ArrayLike,
    *,
    u_tol: float | None = None,
    breakpoints: Any = (),
    max_cells: int | None = None,
    gradient: str = "auto",
) -> Table:
    """Any one-dimensional distribution, from its log density up to a constant.

    An adaptive table inverts the CDF F so that |F(quantile(u)) − u| ≤ `u_tol`, beyond what rounding
    x forces. It finds location, scale and modes by itself, under `jit` and `vmap` too. Draws have
    the implicit derivative dx = −dF(x)/p(x) in the bounds and in whatever the density closes over.

    Args:
        log_density: The log density at one scalar, −inf where the density is zero.
        low: The lower bound, which may be −inf.
        high: The upper bound, which may be inf.
        u_tol: The largest error in u: by default 1e-6 in float32 and 1e-10 in float64.
        breakpoints: Places of poles, of peaks that are very narrow beside their background, and of
            jumps that move with a differentiated parameter.
        max_cells: The size of the table: by default 512 in float32 and 1,024 in float64, and more
            with breakpoints. By default a direct call that needs a larger table builds one.
        gradient: "pathwise" asserts that the density is continuous, where "auto" would refuse to
            differentiate it because it compares x with a differentiated value.

    Returns:
        A distribution that also has `log_normalizer`, `u_error`, `ok` and `status`.

    Examples:
        >>> planck = mc.from_log_density(lambda x: jnp.log(x**3 / jnp.expm1(x)), 0, jnp.inf)
        >>> round(float(jnp.exp(planck.log_normalizer)), 4)  # π⁴/15
        6.4939

    References:
        Derflinger, Hörmann and Leydold (2010), "Random variate generation by numerical inversion
        when only the density is known".
    """
    options = (u_tol, breakpoints, max_cells, gradient)
    return _tabulate(DensityMeasure, "log_density", log_density, low, high, *options)


def from_cdf(
    cdf: Callable[[Array], Array],
    low: ArrayLike,
    high: ArrayLike,
    *,
    u_tol: float | None = None,
    breakpoints: Any = (),
    max_cells: int | None = None,
    gradient: str = "auto",
) -> Table:
    """The distribution with CDF (F(x) − F(low))/(F(high) − F(low)), inverted numerically.

    F may have kinks, and atoms above `low`. `log_prob` is the log of its slope, by autodiff, and
    at an atom that of its mass over the spacing of the floats. As a target it needs a proposal
    with the same atoms. The upper tail is no finer than the floats near 1. The options are those
    of `from_log_density`.

    Examples:
        >>> logistic = mc.from_cdf(jax.nn.sigmoid, -jnp.inf, jnp.inf)
        >>> round(float(logistic.quantile(0.75)), 4)  # log 3
        1.0986

    References:
        Hörmann and Leydold (2003), "Continuous random variate generation by fast numerical
        inversion".
    """
    return _tabulate(CdfMeasure, "cdf", cdf, low, high, u_tol, breakpoints, max_cells, gradient)


def _tabulate(
    kind: type[Measure],
    name: str,
    fn: Callable[[Array], Array],
    low: Any,
    high: Any,
    u_tol: float | None,
    breakpoints: Any,
    max_cells: int | None,
    gradient: str,
) -> Table:
    dtype = float_dtype(low, high)
    if dtype == jnp.float64:  # The function's own parameters may be float32.
        dtype = float_dtype(low, high, np.zeros((), implied_dtype(name, fn)))
    low, high = as_scalar("low", low, dtype), as_scalar("high", high, dtype)
    knots = as_floats(dtype, breakpoints=breakpoints)[0].reshape(-1)
    tolerance = as_scalar("u_tol", _default_tolerance(low) if u_tol is None else u_tol, dtype)
    finest = 3 * jnp.finfo(dtype).eps
    if not is_traced(tolerance) and not finest <= tolerance <= 0.01:
        raise ValueError(f"u_tol must be from {finest:.1e} to 0.01 in {dtype}, not {u_tol}.")
    size = _default_size(knots)
    if max_cells is not None:
        size = as_count("max_cells", max_cells, least=16 * (len(knots) + 2), most=2**22)
    measure = kind(scalar_program(name, fn, jax.ShapeDtypeStruct((), dtype)))
    asserted = one_of("gradient", gradient, ("auto", "pathwise")) == "pathwise"
    label, growing = f"from_{name}", max_cells is None
    table = _fitting(measure, low, high, knots, tolerance, label, asserted, size, growing)
    return _required(table)


def restricted_table(dist: Batched, low: Array, high: Array, checked: bool = False) -> Table:
    """A table of the density of a scalar distribution between two bounds."""
    first, last = (jnp.asarray(end, dist._dtype) for end in dist.support())
    low, high = jnp.where(low < first, first, low), jnp.where(high > last, last, high)
    if isinstance(dist, Table) and dist._measure.is_density:
        measure, knots, tolerance = dist._measure, dist.breakpoints, dist._tolerance
        asserted, size = dist._asserted, len(dist._curved)
    else:
        measure = DensityMeasure(scalar_program("dist", dist._log_prob, dist._point))
        knots, tolerance = jnp.zeros(0, low.dtype), jnp.asarray(_default_tolerance(low), low.dtype)
        asserted, size = False, _default_size(knots)
    # Far out a log density is large, and its rounding may stand in the way of the tolerance.
    accepted = jnp.maximum(tolerance, _RESTRICTED_TOLERANCE)
    given = (measure, low, high, knots, tolerance, "from_log_density", asserted, size)
    table = _fitting(*given, growing=False, accepted=accepted)
    table = table._replace(status=first_fault(dist._status(), table.status))
    return _required(table) if checked else table


def _default_tolerance(like: Array) -> float:
    return by_precision(like, 1e-6, 1e-10)


def _default_size(knots: Array) -> int:
    return by_precision(knots, 512, 1024) + _CELLS_PER_KNOT * len(knots)


def _fitting(
    measure: Measure,
    low: Array,
    high: Array,
    knots: Array,
    tolerance: Array,
    label: str,
    asserted: bool,
    size: int,
    growing: bool,
    accepted: Array | None = None,
) -> Table:
    """The table. A direct call mends it if it is `growing`, and notes what its shape rules out."""
    limits = (tolerance, tolerance if accepted is None else accepted)
    probes = _DIRECT_PROBES if is_direct() else _PROBES
    table, facts = _build(measure, low, high, knots, limits, label, asserted, size, probes)
    if is_traced(table.status) or is_traced(facts):
        return table
    enlarged, named = False, len(knots)
    while growing and union(table.status) == Status.TABLE_INACCURATE:
        spike = np.asarray(facts)[2:]
        if np.isfinite(spike).all() and len(knots) < named + _MOST_SPIKES:
            knots, size = jnp.append(knots, spike), size + _CELLS_PER_KNOT
        elif enlarged:
            break
        else:
            enlarged, size = True, 16 * size
        table, facts = _build(measure, low, high, knots, limits, label, asserted, size, probes)
    has_atoms, may_leap, _ = map(bool, np.asarray(facts))
    return table._replace(_atoms=table._atoms if has_atoms else None, _may_leap=may_leap)


def _required(table: Table) -> Table:
    if not is_traced(table.status) and union(table.status) == Status.TABLE_INACCURATE:
        report(table.status, lambda: f"The u-error reached was {float(table.u_error):.1e}.")
    return table._checked(table, table.status)


@compiled("label", "asserted", "size", "probes")
def _build(
    measure: Measure,
    low: Array,
    high: Array,
    breakpoints: Array,
    limits: tuple[Array, Array],
    label: str,
    asserted: bool,
    size: int,
    probes: int,
) -> tuple[Table, Array]:
    """The table; and whether it has atoms, whether it may have valleys, and a spike or NaN.

    `limits` are the u-error to aim for, and the most to accept.
    """
    stepped = not measure.is_density and bool(analyse(Measure.__call__, measure, low).jumps)

    def freeze(measure: Measure, low: Array, high: Array, knots: Array, limits: Any) -> Any:
        halves = halves_of(low, high, knots)
        partition = build(measure, halves, limits[0], limits[1], size)
        # The differences of a CDF miss no mass.
        spike = find_spike(measure, partition, halves, probes) if measure.is_density else jnp.nan
        status = first_fault(
            flag(~(low < high) | jnp.isnan(knots).any(), Status.INVALID_PARAMETER),
            partition.status,
            flag(jnp.isfinite(spike), Status.TABLE_INACCURATE),
        )
        mass = partition.inverse.mass
        atoms = atoms_of(measure, partition.cells, mass) if stepped else None
        has_atoms = atoms is not None and atoms.any()
        valley = has_valley(
            partition.cells, mass / mass.sum(), 1e-12 if measure.is_density else 1e-5
        )
        facts = jnp.array([has_atoms, has_atoms | valley, spike], low.dtype)
        return Table.of(partition, status)._replace(_atoms=atoms), facts

    given = lax.stop_gradient((measure, low, high, breakpoints, limits))
    table, facts = lanes_in_turn(freeze, 32 * size)(*given)
    table = table._replace(
        low=low,
        high=high,
        breakpoints=breakpoints,
        _measure=measure,
        _tolerance=given[-1][0],
        _asserted=asserted,
        _label=label,
        _may_leap=True,
    )
    return table, facts

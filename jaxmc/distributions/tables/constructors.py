"""`from_log_density` and `from_cdf`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxmc.core.arguments import Array, as_count, as_floats, as_scalar, float_dtype, one_of
from jaxmc.core.compiled import compiled, is_traced, lanes_in_turn
from jaxmc.core.program import implied_dtype
from jaxmc.core.special.elementary import by_width
from jaxmc.core.status import Status, first_fault, flag, report, union
from jaxmc.distributions.tables.cells import halves_of
from jaxmc.distributions.tables.measures import CdfMeasure, DensityMeasure, Measure
from jaxmc.distributions.tables.refine import build
from jaxmc.distributions.tables.table import Table
from jaxmc.distributions.target import scalar_program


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

    F may have kinks and atoms. `log_prob` is the log of its slope, by autodiff. The upper tail is
    no finer than the floats near 1. The options are those of `from_log_density`.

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
    tolerance = as_scalar("u_tol", by_width(low, 1e-6, 1e-10) if u_tol is None else u_tol, dtype)
    finest = 3 * jnp.finfo(dtype).eps
    if not is_traced(tolerance) and not finest <= tolerance <= 0.01:
        raise ValueError(f"u_tol must be from {finest:.1e} to 0.01 in {dtype}, not {u_tol}.")
    size = by_width(low, 512, 1024) + 128 * len(knots)
    if max_cells is not None:
        size = as_count("max_cells", max_cells, least=16 * (len(knots) + 2), most=2**22)
    measure = kind(scalar_program(name, fn, jax.ShapeDtypeStruct((), dtype)))
    asserted = one_of("gradient", gradient, ("auto", "pathwise")) == "pathwise"
    attempt = functools.partial(
        _build, measure, low, high, knots, tolerance, f"from_{name}", asserted
    )
    table = attempt(size)
    if not is_traced(table.status):
        if max_cells is None and union(table.status) == Status.TABLE_INACCURATE:
            table = attempt(16 * size)
        if union(table.status) == Status.TABLE_INACCURATE:
            report(table.status, lambda: f"The u-error reached was {float(table.u_error):.1e}.")
    return table._checked(table, table.status)


@compiled("label", "asserted", "size")
def _build(
    measure: Measure,
    low: Array,
    high: Array,
    breakpoints: Array,
    tolerance: Array,
    label: str,
    asserted: bool,
    size: int,
) -> Table:
    def freeze(measure: Measure, low: Array, high: Array, knots: Array, tolerance: Array) -> Table:
        mesh = build(measure, halves_of(low, high, knots), tolerance, size)
        invalid = ~(low < high) | jnp.isnan(knots).any()
        return Table.of(mesh, first_fault(flag(invalid, Status.INVALID_PARAMETER), mesh.status))

    given = lax.stop_gradient((measure, low, high, breakpoints, tolerance))
    return lanes_in_turn(freeze, 32 * size)(*given)._replace(
        low=low,
        high=high,
        breakpoints=breakpoints,
        _measure=measure,
        _asserted=asserted,
        _label=label,
    )

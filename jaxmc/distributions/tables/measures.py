"""The mass in each cell of a table, from a log density or from a CDF."""

import functools
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial import legendre

from jaxmc.core.marks import smooth
from jaxmc.core.node import Node
from jaxmc.distributions.tables.cells import Cells, Geometry, Halves, geometry_of, motion_of
from jaxmc.kernels.barriers import materialize
from jaxmc.kernels.packing import take
from jaxmc.kernels.sums import matmul, over_rows
from jaxmc.special.elementary import by_precision, log, log1pmx_series
from jaxmc.tracing.program import Program


class Masses(NamedTuple):
    """Per cell, in units of exp(log_unit). Arrays over the nodes have them on axis 0."""

    log_unit: Array
    t: Array  # The nodes.
    cumulative: Array  # The mass from the inner edge to each node.
    density: Array  # Its slope in t.


class CellErrors(NamedTuple):
    """Per cell, what may be wrong with its mass."""

    error: Array
    noise: Array  # What no refinement can take out of the interpolation error.
    hidden: Array  # How much mass a peak between the nodes could hold.
    undefined: Array
    divergent: Array


@functools.cache
def _rule(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Lobatto nodes on [0, 1], and the matrix from values to running integrals.

    Two more rows give the highest Legendre coefficients, which measure the error.
    """
    x = np.concatenate(
        [[-1], np.sort(legendre.Legendre.basis(count - 1).deriv().roots().real), [1]]
    )
    to_series = np.linalg.inv(legendre.legvander(x, count - 1))
    integrals = legendre.legvander(x, count) @ legendre.legint(to_series, lbnd=-1, scl=0.5)
    integrals[0] = 0
    return (x + 1) / 2, np.vstack([integrals, to_series[-2:]])


def degree_for(like: Array) -> int:
    """The degree of the inverse in a cell. Between its nodes lie as many more, to test it."""
    return by_precision(like, 4, 6)


def _nodes_and_matrix(like: Array) -> tuple[np.ndarray, np.ndarray]:
    nodes, matrix = _rule(2 * degree_for(like) + 1)
    return nodes.astype(like.dtype)[:, None], matrix.astype(like.dtype)


class Measure(Node):
    is_density: ClassVar[bool] = True

    def __init__(self, program: Program) -> None:
        self.program = program

    def __call__(self, x: Array) -> Array:
        return jax.vmap(self.program)(x.ravel()).reshape(x.shape).astype(x.dtype)

    def log_density(self, x: Array) -> Array:
        raise NotImplementedError

    def survey(self, cells: Cells, halves: Halves) -> tuple[Masses, CellErrors]:
        """Masses and their errors, for building the table."""
        raise NotImplementedError

    def follow(self, cells: Cells, halves: Halves, log_unit: Array, safe: Array) -> Masses:
        """The same masses with their derivatives. The function is well behaved at `safe`."""
        raise NotImplementedError

    def _moved(self, x: Array, usable: Array, cells: Cells, halves: Halves, safe: Array) -> Array:
        """The function at `x` as the knots carry it along, with no NaN from unusable points."""
        shift, stretch = motion_of(cells, halves)
        moved = x + shift + stretch * (x - geometry_of(cells, halves).anchor)
        return self(jnp.where(usable, moved, safe))


class DensityMeasure(Measure):
    """Masses by quadrature of a log density."""

    def log_density(self, x: Array) -> Array:
        return self(x)

    def survey(self, cells: Cells, halves: Halves) -> tuple[Masses, CellErrors]:
        geometry = materialize(lambda: geometry_of(cells, halves))
        t, _ = _nodes_and_matrix(cells.inner)
        # A node beyond each edge shows whether the edge itself is a peak.
        extended = np.concatenate([-t[1:2], t, 1 + t[1:2]])
        x = materialize(lambda: _nodes(cells, geometry, extended))
        raw = materialize(lambda: self(x))
        logs = materialize(lambda: _log_heights(raw, x, geometry, extended, cells.used))
        log_unit = over_rows(jnp.maximum, logs[1:-1]).max()
        log_unit = jnp.where(log_unit > -jnp.inf, log_unit, 0)
        masses, coefficients = _integrate(logs[1:-1], x[1:-1], cells, geometry, log_unit)
        heights, total = masses.density / geometry.span, masses.cumulative[-1]
        # Past the last point evaluated, at an anchor or towards infinity, lies a power law.
        slope, check = (_slope(logs[1:-1], x[1:-1], geometry, last) for last in (-1, len(t) // 2))
        last = take(halves.unbounded, cells.half) & (cells.outer == take(halves.end, cells.half))
        edge = jnp.where(cells.sliver, jnp.exp(logs[1] - log_unit), heights[-1])
        edge = jnp.where(cells.sliver | last, edge, 0)
        decay = jnp.where(cells.sliver, slope, -slope)
        beyond = edge / jnp.where(decay > 1e-3, decay, 1e-3)
        error = 0.5 * geometry.span * (abs(coefficients[0]) + abs(coefficients[1]))
        mismatch = jnp.nan_to_num(abs(check / slope - 1), nan=1.0).clip(max=1)
        error = jnp.where(cells.sliver, total * mismatch, error + beyond)
        hidden = jnp.exp(jnp.minimum(_hidden_height(logs) - log_unit, 40)) * geometry.span
        return masses, CellErrors(
            error=error,
            noise=jnp.zeros_like(error),
            hidden=jnp.where(cells.sliver | (x[2] == x[1]), 0, hidden),
            undefined=~over_rows(jnp.logical_and, raw[1:-1] < jnp.inf) & cells.used,
            divergent=jnp.where(decay <= 1e-3, edge, 0),
        )

    def follow(self, cells: Cells, halves: Halves, log_unit: Array, safe: Array) -> Masses:
        geometry, (t, _) = geometry_of(cells, halves), _nodes_and_matrix(cells.inner)
        x = _nodes(cells, geometry, t)
        fixed = _log_heights(lax.stop_gradient(self)(x), x, geometry, t, cells.used)
        usable = fixed - log_unit > by_precision(x, -60, -200)
        raw = jnp.where(usable, self._moved(x, usable, cells, halves, safe), -jnp.inf)
        logs = _log_heights(raw, x, geometry, t, cells.used) + jnp.log1p(
            motion_of(cells, halves)[1]
        )
        return _integrate(logs, x, cells, geometry, log_unit)[0]


class CdfMeasure(Measure):
    """Masses as differences of a CDF."""

    is_density = False

    def log_density(self, x: Array) -> Array:
        return log_positive(jax.jvp(self, (x,), (jnp.ones_like(x),))[1])

    def survey(self, cells: Cells, halves: Halves) -> tuple[Masses, CellErrors]:
        x, t = self._places(cells, halves)
        values = self(x)
        masses, eps = self._differences(values, t, cells), jnp.finfo(x.dtype).eps
        zeros, level = jnp.zeros_like(cells.inner), jnp.nan_to_num(abs(values)).max(axis=0)
        decrease = (jnp.diff(values, axis=0) * -cells.direction).max(axis=0)
        return masses, CellErrors(
            error=zeros,
            noise=2 * eps * level + jnp.where(level > 0, eps, 0),
            hidden=zeros,
            undefined=~jnp.isfinite(values).all(axis=0) & cells.used,
            divergent=jnp.where(cells.used & ((decrease > 64 * eps) | (level > 1.001)), jnp.inf, 0),
        )

    def follow(self, cells: Cells, halves: Halves, log_unit: Array, safe: Array) -> Masses:
        x, t = self._places(cells, halves)
        fixed = lax.stop_gradient(self)(x)
        usable = (fixed > 0) & (fixed < 1)
        values = jnp.where(usable, self._moved(x, usable, cells, halves, safe), fixed)
        masses = self._differences(values, t, cells)
        # A sliver that holds no atom stays empty, wherever its anchor goes.
        empty = cells.sliver & (masses.cumulative[-1] < 8 * jnp.finfo(x.dtype).eps)
        cumulative = jnp.where(empty, lax.stop_gradient(masses.cumulative), masses.cumulative)
        return masses._replace(log_unit=log_unit, cumulative=cumulative * jnp.exp(-log_unit))

    @staticmethod
    def _places(cells: Cells, halves: Halves) -> tuple[Array, Array]:
        geometry, (t, _) = geometry_of(cells, halves), _nodes_and_matrix(cells.inner)
        x = _nodes(cells, geometry, t)
        actual = jnp.log1p((x - cells.inner) / geometry.distance) / geometry.span
        x = jnp.where(cells.sliver, jnp.where(t > 0, cells.inner, geometry.anchor), x)
        return x, jnp.where(geometry.span > 0, actual, t)

    @staticmethod
    def _differences(values: Array, t: Array, cells: Cells) -> Masses:
        rise = (values - values[0]) * cells.direction
        cumulative = jnp.where(cells.used & (rise[-1] > 0) & jnp.isfinite(rise), rise, 0)
        secants = jnp.diff(cumulative, axis=0) / jnp.maximum(jnp.diff(t, axis=0), 1e-2)
        density = jnp.concatenate([secants, secants[-1:]])
        return Masses(jnp.zeros((), t.dtype), t, cumulative, density)


@smooth
def log_positive(x: Array) -> Array:
    """The log, which is −inf unless x is positive, with a derivative of zero there."""
    return jnp.where(x > 0, log(jnp.where(x > 0, x, 1)), -jnp.inf)


def _nodes(cells: Cells, geometry: Geometry, t: np.ndarray) -> Array:
    return jnp.where((t == 1) & ~cells.sliver, cells.outer, geometry.at(t))


def _log_heights(raw: Array, x: Array, geometry: Geometry, t: np.ndarray, used: Array) -> Array:
    """The log density of the cell's coordinate at the rounded nodes; −inf where undefined."""
    logs = raw + log(abs(x - geometry.anchor))
    return jnp.where(used & (logs < jnp.inf) & ((t >= 0) | (x != geometry.anchor)), logs, -jnp.inf)


def _slope(logs: Array, x: Array, geometry: Geometry, last: int = -1) -> Array:
    """The slope of the log height from the first node to another; NaN where there is none."""
    run = jnp.log1p((x[last] - x[0]) / geometry.distance)
    known = (logs[0] > -jnp.inf) & (logs[last] > -jnp.inf) & (run > 0)
    rise = jnp.where(known, logs[last], 0) - jnp.where(known, logs[0], 0)
    return jnp.where(known, rise.clip(-1e20, 1e20) / jnp.where(known, run, 1), jnp.nan)


def _integrate(
    logs: Array, x: Array, cells: Cells, geometry: Geometry, log_unit: Array
) -> tuple[Masses, Array]:
    t, matrix = _nodes_and_matrix(x)
    slope = _slope(logs, x, geometry)
    slope = jnp.where(jnp.isnan(slope), 0, slope)
    # A node is rounded to the nearest float, which matters beside a pole and in a narrow peak.
    exact = geometry.distance * jnp.expm1(geometry.span * t)
    missed = (exact - (x - geometry.inner)) / (x - geometry.anchor)
    shift = jnp.clip(slope * (missed + log1pmx_series(missed)), -1, 1)
    heights = jnp.exp(logs - log_unit + shift)
    sums = matmul(matrix, heights)
    sliver = heights[0] / jnp.where(slope > 1e-3, slope, 1)
    cumulative = jnp.where(cells.sliver, sliver * t, sums[:-2] * geometry.span)
    return Masses(log_unit, jnp.asarray(t), cumulative, heights * geometry.span), sums[-2:]


def _hidden_height(logs: Array) -> Array:
    """A bound on the top of any sharp, log-concave peak beside a node that beats its neighbours."""
    left, here, right = logs[:-2], logs[1:-1], logs[2:]
    drops = [jnp.where(side > -jnp.inf, here - side, 0) for side in (left, right)]
    drop = jnp.where(jnp.maximum(left, right) > -jnp.inf, jnp.maximum(*drops), jnp.inf)
    sharp = (here >= left) & (here >= right) & (here > -jnp.inf) & (drop > 4)
    return over_rows(jnp.maximum, jnp.where(sharp, here + 3 * drop, -jnp.inf))

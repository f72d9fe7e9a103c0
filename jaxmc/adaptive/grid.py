"""A mixture of VEGAS densities on a box.

Each component is a product of histograms, one for each axis, and all share one adaptive set of
bins. A single product would put d-fold ghosts between separate peaks; a mixture gives each peak a
component of its own.
"""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmc.adaptive.fitting import Fitted
from jaxmc.adaptive.tempering import DEFENCE, defended, floored, responsibilities
from jaxmc.distributions.box import Box
from jaxmc.distributions.line import strictly_between
from jaxmc.distributions.mixing import choose_component, logsumexp_rows
from jaxmc.kernels.barriers import materialize
from jaxmc.kernels.packing import take
from jaxmc.kernels.search import last_index
from jaxmc.kernels.sums import over_rows
from jaxmc.points.signed import to_unit

_EVEN_SHARE = 0.01  # Of every histogram, spread evenly along its axis.
_PEAK_SHARE = 0.25  # Of the bins and of the weight, for a new peak.
_PEAK_REACH = 3.5  # The widths to either side over which its bins lie.


class Grid(Fitted):
    """`edges` (axes, bins + 1) lie in the unit cube; `masses` is (components, axes, bins).

    A uniform component takes DEFENCE of the weight. With `flat` set, it takes all.
    """

    requirement = "finite bounds with low < high"
    _jumps_inside = True

    def __init__(self, box: Box, edges: Array, masses: Array, weights: Array) -> None:
        self.box, self.edges, self.masses, self.weights = box, edges, masses, weights
        self.flat = jnp.bool_(False)
        self.status = self.doubts = jnp.int32(0)

    def __repr__(self) -> str:
        components, axes, bins = self.masses.shape
        return f"fit_vegas({components} components, {axes} axes, {bins} bins)"

    @property
    def _point(self) -> jax.ShapeDtypeStruct:
        return self.box._point

    @property
    def _uniform_dim(self) -> int:
        return len(self.edges) + 1

    @property
    def _width(self) -> int:
        return 4 * len(self.edges)

    def valid(self) -> Array:
        return self.box.has_volume & self.box.is_bounded

    def support(self) -> tuple[Array, Array]:
        return self.box.low, self.box.high

    def _needs_score_gradient(self, asserted: bool) -> Self:
        return jax.tree.map(lambda _: True, self)._replace(
            box=jax.tree.map(lambda _: False, self.box)
        )

    def _place(self, tails: Array) -> Array:
        """Points of the unit cube."""
        (_, axes, bins), widths = self.masses.shape, jnp.diff(self.edges)
        masses = jnp.concatenate([self.masses, widths[None]])
        starts = (jnp.cumsum(masses, axis=2) - masses).ravel()
        axis = jnp.arange(axes, dtype=jnp.int32)
        u = to_unit(tails[:, :-1]).ravel()
        row = materialize(
            lambda: (
                (choose_component(defended(self.weights), tails[:, -1])[:, None] * axes + axis)
                * bins
            )
        ).ravel()
        cell = last_index(lambda index: take(starts, row + index) <= u, bins, u.shape)

        def within() -> Array:
            share = jnp.minimum(
                (u - take(starts, row + cell)) / take(masses.ravel(), row + cell), 1
            )
            own = row % (axes * bins) + cell
            return take(self.edges[:, :-1].ravel(), own) + share * take(widths.ravel(), own)

        return materialize(within).reshape(-1, axes)

    def _transform(self, tails: Array) -> Array:
        unit = lax.cond(self.flat, lambda: to_unit(tails[:, :-1]), lambda: self._place(tails))
        low, high = self.box.low, self.box.high
        return strictly_between(
            low + unit.reshape(-1, *self._point.shape) * (high - low), low, high
        )

    def cells_of(self, points: Array) -> Array:
        """For each axis and point, its bin, counted through all the axes: (axes, draws)."""
        (_, axes, bins), (low, high) = self.masses.shape, self.support()
        unit = materialize(
            lambda: ((points - low) / (high - low)).reshape(-1, axes).T.ravel()
        ).reshape(axes, -1)
        row, lefts = jnp.arange(axes, dtype=jnp.int32)[:, None] * bins, self.edges[:, :-1].ravel()
        return row + last_index(lambda index: take(lefts, row + index) <= unit, bins, unit.shape)

    def component_logs(self, cells: Array) -> Array:
        """The log of each fitted component's weight times its density in the unit cube."""
        heights = jnp.log(self.masses / jnp.diff(self.edges)).reshape(len(self.masses), -1)
        gathered = materialize(lambda: [take(table, cells.ravel()) for table in heights])
        parts = list(zip(gathered, jnp.log(defended(self.weights)[:-1]), strict=True))
        sums = materialize(
            lambda: [over_rows(jnp.add, g.reshape(cells.shape)) + w for g, w in parts]
        )
        return jnp.stack(sums)

    def log_unit_density(self, cells: Array) -> Array:
        logs = self.component_logs(cells)
        return jnp.logaddexp(materialize(lambda: logsumexp_rows(logs)), jnp.log(DEFENCE))

    def _log_density(self, points: Array) -> Array:
        def adapted() -> Array:
            return self.log_unit_density(self.cells_of(points))

        inside = lax.cond(self.flat, lambda: jnp.zeros(len(points), self._dtype), adapted)
        return inside + self.box.uniform()._log_density(points)

    def refit(self, cells: Array, weights: Array) -> Self:
        """Two EM steps on the old bins, which then move to where the mass is."""
        return lax.fori_loop(0, 2, lambda _, grid: grid._em_step(cells, weights), self)._rebinned()

    def _em_step(self, cells: Array, weights: Array) -> Self:
        components, axes, bins = self.masses.shape
        parts, totals, sizes = responsibilities(self.component_logs(cells), weights)
        seen = (
            jnp.zeros((axes * bins, components), parts.dtype)
            .at[cells]
            .add(parts.T, mode="promise_in_bounds")
        )
        # Smoothing the change, not the histogram, damps noise and keeps a sharp edge once learnt.
        seen = seen.T.reshape(self.masses.shape)
        change = _smoothed(seen) / _smoothed(self.masses)
        trust = (sizes / (sizes + bins))[:, None, None]
        masses = self.masses * (1 + trust * (change - 1))
        masses = (1 - _EVEN_SHARE) * masses / masses.sum(
            axis=2, keepdims=True
        ) + _EVEN_SHARE * jnp.diff(self.edges)
        return self._replace(masses=masses, weights=floored(totals, self.weights))

    def _rebinned(self) -> Self:
        widths, bins = jnp.diff(self.edges), self.masses.shape[2]
        # Bins as dense as the root of the marginal serve its tails as well as its peaks.
        wanted = _smoothed(
            jnp.sqrt(jnp.tensordot(self.weights, self.masses, 1, precision="highest") * widths)
        )
        wanted = 0.7 * wanted / wanted.sum(axis=1, keepdims=True) + 0.3 / bins
        levels = jnp.linspace(0, 1, bins + 1, dtype=widths.dtype)
        edges = jax.vmap(jnp.interp, (None, 0, 0))(levels, _running(wanted), self.edges)
        return self._on_edges(edges)

    def _on_edges(self, edges: Array) -> Self:
        edges = _running(jnp.maximum(jnp.diff(edges), 16 * jnp.finfo(edges.dtype).eps))
        along = jax.vmap(jax.vmap(jnp.interp), (None, None, 0))(
            edges, self.edges, _running(self.masses)
        )
        masses = jnp.maximum(jnp.diff(along), _EVEN_SHARE * jnp.diff(edges))
        return self._replace(edges=edges, masses=masses / masses.sum(axis=2, keepdims=True))

    def with_peak(self, loc: Array, widths: Array) -> Self:
        """With bins and a component for a peak. The two components most alike become one."""
        loc, widths = loc[:, None], jnp.maximum(widths[:, None], 16 * jnp.finfo(loc.dtype).eps)
        low, high = (jnp.clip(loc + side * _PEAK_REACH * widths, 0, 1) for side in (-1, 1))
        levels = jnp.linspace(0, 1, self.edges.shape[1], dtype=loc.dtype)
        knots = jnp.sort(jnp.concatenate([self.edges, low, high], axis=1))
        ranks = (1 - _PEAK_SHARE) * jax.vmap(jnp.interp, (0, 0, None))(knots, self.edges, levels)
        ranks += _PEAK_SHARE * jnp.clip((knots - low) / (high - low), 0, 1)
        grid = self._on_edges(jax.vmap(jnp.interp, (None, 0, 0))(levels, ranks, knots))

        # A logistic shape is a little wider than the peak, and has heavier tails.
        peak = jnp.diff(jax.nn.sigmoid(1.5 * (grid.edges - loc) / widths))
        peak = (1 - _EVEN_SHARE) * peak / peak.sum(axis=1, keepdims=True)
        masses = jnp.concatenate([grid.masses, (peak + _EVEN_SHARE * jnp.diff(grid.edges))[None]])
        weights = jnp.append((1 - _PEAK_SHARE) * grid.weights, _PEAK_SHARE)
        overlaps = jnp.log(jnp.sqrt(masses[:, None] * masses).sum(axis=3)).sum(axis=2)
        number = jnp.arange(len(weights))
        pair = jnp.where(number[:, None] < number, overlaps, -jnp.inf).argmax()
        kept, freed = jnp.divmod(pair, len(weights))
        share = weights[freed] / (weights[kept] + weights[freed])
        masses = masses.at[kept].add(share * (masses[freed] - masses[kept]))
        weights = weights.at[kept].add(weights[freed])
        return grid._replace(
            masses=masses.at[freed].set(masses[-1])[:-1],
            weights=weights.at[freed].set(weights[-1])[:-1],
            flat=jnp.bool_(False),
        )


def _smoothed(values: Array) -> Array:
    padded = jnp.concatenate([values[..., :1], values, values[..., -1:]], axis=-1)
    return (padded[..., :-2] + 2 * values + padded[..., 2:]) / 4


def _running(values: Array) -> Array:
    """Cumulative shares from exactly 0 to exactly 1."""
    sums = jnp.cumsum(values, axis=-1)
    return jnp.concatenate([jnp.zeros_like(sums[..., :1]), sums / sums[..., -1:]], axis=-1)

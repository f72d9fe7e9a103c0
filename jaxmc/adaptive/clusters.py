"""Mixtures of elliptical components that refit themselves to weighted draws, by EM."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from jaxmc.adaptive.tempering import blend, defended, floored, pick, shares
from jaxmc.core.arguments import Array, as_tree
from jaxmc.core.fusion import stored
from jaxmc.core.layout import flatten, unflatten
from jaxmc.core.packing import take
from jaxmc.core.special import normal
from jaxmc.core.special.elementary import LOG_TWO_PI, log_above
from jaxmc.core.special.inverse import student_log_peak
from jaxmc.distributions.base import Native, over_points

_DF = 4  # Even, so that the χ² variable is a sum of exponentials.


def _matmul(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision="highest")


class Clusters(Native):
    """K fitted components, which share 1 − DEFENCE by `weights`, and one broad component."""

    _covers_space = True
    weights: Array
    locs: Array
    status: Array

    def _status(self) -> Array:
        return self.status

    @property
    def _dim(self) -> int:
        return self.locs.shape[-1]

    @property
    def _dtype(self) -> Any:
        return self.locs.dtype

    def _component_logs(self, rows: Array) -> Array:
        """The log of each component's weight times its density: (K + 1, draws)."""
        raise NotImplementedError


class ShiftedNormals(Clusters):
    """Spherical normals, none narrower than the standard one.

    With so few parameters the fit holds up in a hundred dimensions. The broad component is centred,
    and reaches as far as the others in every direction, so that a region they miss is still drawn.
    """

    def __init__(self, weights: Array, locs: Array, scales: Array) -> None:
        self.weights, self.locs, self.scales = weights, locs, scales
        self.status = jnp.int32(0)

    @property
    def _point(self) -> Any:
        return jax.ShapeDtypeStruct((self._dim,), self._dtype)

    @property
    def _uniform_dim(self) -> int:
        return self._dim + 1

    @property
    def _width(self) -> int:
        return max(self._dim, len(self.weights)) + 1

    def joined(self, other: Self) -> Self:
        """The even mixture of the two."""
        parts = {
            name: jnp.concatenate([getattr(self, name), getattr(other, name)])
            for name in ("weights", "locs", "scales")
        }
        return self._replace(**parts | {"weights": parts["weights"] / 2})

    def _with_broad(self) -> tuple[Array, Array]:
        reach = _matmul(self.weights, (self.locs**2).sum(axis=1))
        broad = jnp.sqrt(1 + reach / self._dim)
        return jnp.pad(self.locs, ((0, 1), (0, 0))), jnp.append(self.scales, broad)

    def _transform(self, tails: Array) -> Array:
        (locs, scales), k = self._with_broad(), pick(defended(self.weights), tails[:, -1])
        z = stored(lambda: normal.quantiles(tails))[:, :-1]
        return stored(lambda: take(locs, k) + take(scales, k)[:, None] * z)

    def _squares(self, locs: Array, rows: Array) -> Array:
        return (
            (rows * rows).sum(axis=1)
            - 2 * _matmul(locs, rows.T)
            + (locs * locs).sum(axis=1)[:, None]
        )

    def _component_logs(self, rows: Array) -> Array:
        locs, scales = self._with_broad()
        heights = jnp.log(defended(self.weights)) - self._dim * (jnp.log(scales) + LOG_TWO_PI / 2)
        return stored(
            lambda: heights[:, None] - self._squares(locs, rows) / (2 * scales**2)[:, None]
        )

    def _log_density(self, points: Array) -> Array:
        return blend(self._component_logs(points))

    def refit(self, rows: Array, weights: Array) -> Self:
        parts, totals, sizes = shares(self._component_logs(rows)[:-1], weights)
        trust = sizes / (sizes + self._dim / 4)
        locs = self.locs + trust[:, None] * (_matmul(parts, rows) - self.locs)
        spread = stored(lambda: parts * self._squares(locs, rows)).sum(axis=1) / self._dim
        scales = jnp.sqrt(jnp.maximum(self.scales**2 + trust * (spread - self.scales**2), 1))
        return self._replace(weights=floored(totals, self.weights), locs=locs, scales=scales)


class StudentMixture(Clusters):
    """Multivariate Student distributions with 4 degrees of freedom, over points of any layout."""

    _static = ("_layout",)

    def __init__(self, weights: Array, locs: Array, scale_trils: Array, point: Any) -> None:
        self.weights, self.locs, self.scale_trils = weights, locs, scale_trils
        leaves, structure = jax.tree.flatten(point)
        self._layout, self.status = (tuple(leaves), structure), jnp.int32(0)

    @property
    def ok(self) -> Array:
        """Whether the fit succeeded."""
        return self.status == 0

    def __repr__(self) -> str:
        return f"fit_proposal({len(self.weights)} Student-t components in {self._dim} dimensions)"

    @property
    def _point(self) -> Any:
        return jax.tree.unflatten(self._layout[1], self._layout[0])

    @property
    def _uniform_dim(self) -> int:
        return self._dim + 1 + _DF // 2

    @property
    def _width(self) -> int:
        return (len(self.weights) + 1) * self._dim

    def _with_broad(self) -> tuple[Array, Array]:
        """The components, and last one that is three times as wide as all of them together."""
        centre = _matmul(self.weights, self.locs)
        gaps = (self.locs - centre)[:, :, None]
        columns = jnp.sqrt(self.weights)[:, None, None] * jnp.concatenate(
            [self.scale_trils, gaps], axis=2
        )
        broad = 3 * _lower_factor(jnp.hstack(list(columns)))
        return jnp.vstack([self.locs, centre]), jnp.concatenate([self.scale_trils, broad[None]])

    def rows(self, tails: Array) -> Array:
        (locs, trils), dim = self._with_broad(), self._dim
        k = pick(defended(self.weights), tails[:, -1])
        half_chi = -sum(log_above(tails[:, dim + j]) for j in range(_DF // 2))
        z = stored(lambda: normal.quantiles(tails)[:, :dim] * jnp.sqrt(_DF / 2 / half_chi)[:, None])
        moved = _matmul(z, trils.reshape(-1, dim).T).reshape(-1, dim)
        return stored(lambda: take(locs, k) + take(moved, jnp.arange(len(k)) * len(locs) + k))

    def _transform(self, tails: Array) -> Any:
        return unflatten(self.rows(tails), self._point)

    def _whiten(self, rows: Array) -> tuple[Array, Array]:
        """The draws in each component's own coordinates (K + 1, draws, dim), and its log height."""
        locs, trils = self._with_broad()
        identity = jnp.broadcast_to(jnp.eye(self._dim, dtype=self._dtype), trils.shape)
        z = _matmul(
            stored(lambda: rows - locs[:, None]), solve_triangular(trils, identity, lower=True).mT
        )
        volumes = jnp.log(jnp.diagonal(trils, axis1=1, axis2=2)).sum(axis=1)
        peak = student_log_peak(jnp.asarray(_DF, self._dtype), self._dim)
        return z, jnp.log(defended(self.weights)) + peak - volumes

    def _logs_of(self, squares: Array, heights: Array) -> Array:
        return stored(lambda: heights[:, None] - (_DF + self._dim) / 2 * jnp.log1p(squares / _DF))

    def _component_logs(self, rows: Array) -> Array:
        z, heights = self._whiten(rows)
        return self._logs_of((z * z).sum(axis=2), heights)

    def _log_density(self, points: Any) -> Array:
        return blend(self._component_logs(flatten(points, 1)))

    def _log_prob(self, x: Any) -> Array:
        return over_points(self._log_density, x, self._point)

    def _as_points(self, x: Any) -> Any:
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, self._dtype), as_tree("x", x))

    def refit(self, rows: Array, weights: Array) -> Self:
        z, heights = (part[:-1] for part in self._whiten(rows))
        squares = (z * z).sum(axis=2)
        parts, totals, sizes = shares(self._logs_of(squares, heights), weights)
        pull = stored(lambda: parts * (_DF + self._dim) / (_DF + squares))
        trust = (sizes / (sizes + self._dim + 2))[:, None]
        pulled = stored(
            lambda: (
                z * (pull * trust / jnp.maximum(pull.sum(axis=1, keepdims=True), 1e-30))[..., None]
            )
        )
        # Scatter about the old centre stretches a component along its way, so that it does not
        # shrink to nothing before it arrives.
        scatter = _matmul(pulled.mT, z) + (1 - trust + 1e-4)[..., None] * jnp.eye(self._dim)
        return self._replace(
            weights=floored(totals, self.weights),
            locs=self.locs + _matmul(self.scale_trils, pulled.sum(axis=1)[..., None])[..., 0],
            scale_trils=_matmul(self.scale_trils, jnp.linalg.cholesky(scatter.astype(self._dtype))),
        )


def _lower_factor(columns: Array) -> Array:
    """The Cholesky factor of A Aᵀ, without squaring A's condition number."""
    upper = jnp.linalg.qr(columns.T, mode="r")
    return upper.T * jnp.sign(jnp.diagonal(upper))

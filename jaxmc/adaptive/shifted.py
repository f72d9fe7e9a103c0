"""A mixture of spherical normals that gains components as a search finds failure regions."""

from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmc.adaptive.fitting import Fitted
from jaxmc.adaptive.tempering import DEFENCE, floored
from jaxmc.core.derivatives import safe_denominator
from jaxmc.core.types import T
from jaxmc.distributions.mixing import choose_component, logsumexp_rows
from jaxmc.kernels.barriers import materialize
from jaxmc.kernels.packing import take
from jaxmc.kernels.sizes import round_to
from jaxmc.kernels.sums import matmul
from jaxmc.special import normal
from jaxmc.special.elementary import LOG_TWO_PI
from jaxmc.statistics.weights import effective_size

BLOCK = 16
_FEW_DIMENSIONS = 4  # Up to here distances come from differences, in which nothing cancels.


def over_blocks(count: Array, step: Callable[[Array, T], T], start: T) -> T:
    """`step(first, state)` for each block of slots in use, so that empty ones cost nothing."""
    blocks = (count + BLOCK - 1) // BLOCK
    return lax.fori_loop(jnp.int32(0), blocks, lambda i, state: step(i * BLOCK, state), start)


def block_of(tree: T, first: Array) -> T:
    return jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, first, BLOCK), tree)


def appended(slots: T, count: Array, rows: T, wanted: Array) -> tuple[T, Array]:
    """`slots` with the `wanted` rows after the first `count`, and which of them found room."""
    capacity = len(jax.tree.leaves(slots)[0])
    places = jnp.where(wanted, count + jnp.cumsum(wanted, dtype=jnp.int32) - 1, capacity)
    filled = jax.tree.map(lambda old, new: old.at[places].set(new, mode="drop"), slots, rows)
    return filled, places < capacity


class ShiftedNormals(Fitted):
    """The first `count` components share 1 − DEFENCE by `weights`, and a broad one has the rest.

    With so few parameters the fit holds up in a hundred dimensions. No scale falls below its entry
    in `floors`, which is 1 but for the components of small, bounded regions. The broad component is
    centred, and reaches as far as the others in every direction.
    """

    _covers_space = True

    def __init__(self, locs: Array, capacity: int) -> None:
        spare = round_to(capacity, BLOCK) - len(locs)
        self.count, self.locs = jnp.int32(len(locs)), jnp.pad(locs, ((0, spare), (0, 0)))
        self.weights = jnp.pad(jnp.full(len(locs), 1 / len(locs), locs.dtype), (0, spare))
        self.scales = self.floors = jnp.ones_like(self.weights)
        self.status = self.doubts = jnp.int32(0)

    @property
    def _dim(self) -> int:
        return self.locs.shape[1]

    @property
    def _point(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self._dim,), self.locs.dtype)

    @property
    def _uniform_dim(self) -> int:
        return self._dim + 1

    @property
    def _width(self) -> int:
        return max(self._dim, BLOCK) + 1

    @property
    def narrowest(self) -> float:
        """The least scale at which the density keeps its accuracy."""
        return 2**-9 if self._dim <= _FEW_DIMENSIONS else 2**-4

    def joined(self, locs: Array, scales: Array, wanted: Array) -> tuple[Self, Array]:
        """With the `wanted` components at an even share each, and which of them found room."""
        floors = jnp.where(scales < 1, jnp.maximum(scales / 2, self.narrowest), 1)
        (locs, scales, floors), placed = appended(
            (self.locs, self.scales, self.floors), self.count, (locs, scales, floors), wanted
        )
        count, slot = self.count + placed.sum(dtype=jnp.int32), jnp.arange(len(locs))
        weights = jnp.where(slot < self.count, self.weights * self.count, slot < count) / count
        parts = {"locs": locs, "scales": scales, "floors": floors, "weights": weights}
        return self._replace(count=count, **parts), placed

    def _with_broad(self) -> tuple[Array, Array, Array]:
        """The weights, locations and scales of all the components, the broad one first."""
        reach = matmul(self.weights, (self.locs**2).sum(axis=1))
        return (
            jnp.pad((1 - DEFENCE) * self.weights, (1, 0), constant_values=DEFENCE),
            jnp.pad(self.locs, ((1, 0), (0, 0))),
            jnp.append(jnp.sqrt(1 + reach / self._dim), self.scales),
        )

    def beyond(self, directions: Array, distances: Array) -> Array:
        """The probability of each half space {z: direction · z > distance}."""
        weights, locs, scales = self._with_broad()
        gaps = matmul(directions, locs.T) - distances[:, None]
        return matmul(normal.cdf(gaps / scales), weights)

    def _transform(self, tails: Array) -> Array:
        weights, locs, scales = self._with_broad()
        k = jnp.minimum(choose_component(weights, tails[:, -1]), self.count)
        z = normal.quantiles(tails)[:, :-1]
        return materialize(lambda: take(locs, k) + take(scales, k)[:, None] * z)

    def _squares(self, rows: Array) -> Callable[[Array], Array]:
        """From locations to their squared distances from the rows: (locations, draws)."""
        if self._dim <= _FEW_DIMENSIONS:
            columns = list(rows.T)
            return lambda locs: sum((x - locs[:, j, None]) ** 2 for j, x in enumerate(columns))  # type: ignore[return-value]
        own = (rows * rows).sum(axis=1)
        return lambda locs: own - 2 * matmul(locs, rows.T) + (locs * locs).sum(axis=1)[:, None]

    def _logs(self, weights: Array, squares: Array, scales: Array) -> Array:
        """The log of each component's weight times its density."""
        heights = jnp.log(weights) - self._dim * (jnp.log(scales) + LOG_TWO_PI / 2)
        return heights[:, None] - squares * (0.5 / scales**2)[:, None]

    def log_densities(self, rows: Array) -> tuple[Array, Array]:
        """The log density of the fitted components alone, and that of the whole mixture."""
        squares, broad = self._squares(rows), [part[:1] for part in self._with_broad()]

        def add(first: Array, total: Array) -> Array:
            weights, locs, scales = block_of((self.weights, self.locs, self.scales), first)
            return jnp.logaddexp(total, logsumexp_rows(self._logs(weights, squares(locs), scales)))

        fitted = over_blocks(self.count, add, jnp.full(len(rows), -jnp.inf, self._dtype))
        wide = self._logs(broad[0], squares(broad[1]), broad[2])[0]
        return fitted, jnp.logaddexp(fitted + jnp.log1p(-DEFENCE), wide)

    def _log_density(self, points: Array) -> Array:
        # Neither ever moves, and reverse mode could not pass the loop over blocks.
        return lax.stop_gradient(self).log_densities(lax.stop_gradient(points))[1]

    def refit(self, rows: Array, weights: Array, fitted: Array) -> Self:
        """One EM step, given the `fitted` part of `log_densities`."""
        squares, counted = self._squares(rows), (weights > 0).astype(self._dtype)

        def of_block(first: Array, new: tuple[Array, ...]) -> tuple[Array, ...]:
            old = (self.weights, self.locs, self.scales, self.floors)
            shares, locs, scales, floors = block_of(old, first)
            gaps = squares(locs)
            claims = jnp.exp(self._logs(shares, gaps, scales) - fitted)
            totals = matmul(claims, weights)
            parts = claims * weights / safe_denominator(totals)[:, None]
            # Faint claims on the draws of another region must not pull a component out of its own.
            hits = matmul(claims, counted)
            sizes = jnp.minimum(
                effective_size(parts.sum(axis=1), (parts * parts).sum(axis=1)), hits
            )
            # One that has left the origin and scored few hits may lie at a thin region. With
            # less weight it would never score again.
            kept = jnp.where((locs * locs).sum(axis=1) > 4, shares * jnp.exp(-hits / 4), 0)
            moves = matmul(parts, rows) - locs
            moved = (moves * moves).sum(axis=1)
            spread = ((parts * gaps).sum(axis=1) - moved) / self._dim
            # James and Stein's shrinkage: in many dimensions most of a move is noise.
            noise = (self._dim - 1) * scales**2 / jnp.maximum(sizes, 1e-6)
            trust = sizes / (sizes + self._dim / 4)
            step = jnp.clip(1 - noise / safe_denominator(moved), 0, trust)
            variance = scales**2 + trust * (spread - scales**2)
            parts_of_block = (
                jnp.maximum(totals, kept),
                locs + step[:, None] * moves,
                jnp.sqrt(jnp.maximum(variance, floors**2)),
            )
            return tuple(
                lax.dynamic_update_slice_in_dim(whole, part, first, 0)
                for whole, part in zip(new, parts_of_block, strict=True)
            )

        start: tuple[Array, ...] = (jnp.zeros_like(self.weights), self.locs, self.scales)
        totals, locs, scales = over_blocks(self.count, of_block, start)
        return self._replace(weights=floored(totals, self.weights), locs=locs, scales=scales)

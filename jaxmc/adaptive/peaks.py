"""Climbing to the peaks that a sample hints at, without gradients.

A fit that follows mass can let go of a narrow peak while a broad one outweighs it. A climb cannot,
and the widths that it measures on the way say how much mass the peak holds.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxmc.core.node import select
from jaxmc.kernels.batching import lanes_at_once
from jaxmc.kernels.sizes import batch_elements
from jaxmc.kernels.sums import matmul

LogHeights = Callable[[Array], Array]
"""The log of a function at each row; −inf where it is zero or not finite."""

WAVES = 3
_LEAST_BEND = 1e-4  # A smaller second difference of the log may be rounding.
_LONGEST_MOVE = 16  # In widths.
_RETREAT = 0.3
_FLANK = 3  # The widths from the top at which the last step measures.


class Peaks(NamedTuple):
    locs: Array
    widths: Array  # Standard deviations along the axes.
    log_heights: Array
    distinct: Array  # Whether it falls like a normal density, unlike the tip of a cusp or a pole.

    @classmethod
    def unknown(cls, locs: Array, widths: Array) -> "Peaks":
        return cls(locs, widths, jnp.full_like(locs[:, 0], -jnp.inf), jnp.zeros(len(locs), bool))

    @property
    def log_masses(self) -> Array:
        """Laplace's approximation, which errs low for a peak that lies across the axes."""
        return self.log_heights + jnp.log(math.sqrt(2 * math.pi) * self.widths).sum(axis=1)


class Records(NamedTuple):
    """The highest draw so far in each cell of a coarse partition of the unit cube."""

    points: Array
    log_heights: Array

    @classmethod
    def empty(cls, cells: int, dim: int, dtype: DTypeLike) -> "Records":
        """`cells` is a power of two."""
        return cls(jnp.full((cells, dim), 0.5, dtype), jnp.full(cells, -jnp.inf, dtype))

    def updated(self, rows: Array, logs: Array) -> "Records":
        cells, dim = self.points.shape
        bits = cells.bit_length() - 1
        own = [bits // dim + (axis < bits % dim) for axis in range(min(dim, bits))]
        cell = sum(
            (rows[:, axis] * 2**count).astype(jnp.int32) << sum(own[:axis])
            for axis, count in enumerate(own)
        )
        highest = self.log_heights.at[cell].max(logs, mode="promise_in_bounds")
        numbers = jnp.where(logs == highest[cell], jnp.arange(len(logs), dtype=jnp.int32), 0)
        holder = jnp.zeros(cells, jnp.int32).at[cell].max(numbers, mode="promise_in_bounds")
        beaten = (highest > self.log_heights)[:, None]
        return Records(jnp.where(beaten, rows[holder], self.points), highest)

    def isolation(self) -> Array:
        """The squared distance to the nearest higher record: large on a hill of one's own."""
        points, logs = self
        own = (points * points).sum(axis=1)
        squares = own - 2 * matmul(points, points.T) + own[:, None]
        return jnp.where(logs > logs[:, None], squares, points.shape[1]).min(axis=1)


def search(climber: Callable[[Array], Peaks], records: Records, rows: Array, count: int) -> Peaks:
    """`count` climbs from the most isolated records, which lie at `rows`.

    They go in waves, and each wave prefers the records that the peaks so far do not explain.
    """

    def wave(scores: Array, _: None) -> tuple[Array, Peaks]:
        chosen = lax.top_k(scores, count // WAVES)[1]
        found = climber(rows[chosen])
        squares = (((rows - found.locs[:, None]) / found.widths[:, None]) ** 2).sum(axis=2)
        expected = (found.log_heights[:, None] - squares / 2).max(axis=0)
        explained = (records.log_heights < expected + 1) & (scores >= 0)
        return (scores - explained * (rows.shape[1] + 1)).at[chosen].set(-jnp.inf), found

    scores = jnp.where(records.log_heights > -jnp.inf, abs(records.isolation()), -jnp.inf)
    found = lax.scan(wave, scores, length=WAVES)[1]
    return Peaks(*(part.reshape(count, *part.shape[2:]) for part in found))


def evaluations(count: int, dim: int, steps: int) -> int:
    return count * (2 * dim + 1) * steps


class _Climber(NamedTuple):
    best: Peaks
    move: Array


def climb(
    log_heights: LogHeights, starts: Array, spacing: Array, steps: int, widest: float = math.inf
) -> Peaks:
    """Newton's steps on the log, from differences along each axis at a spacing that adapts."""
    count, dim = starts.shape
    axes = jnp.eye(dim, dtype=starts.dtype)
    stencil = jnp.concatenate([0 * axes[:1], axes, -axes])

    def step(left: Array, now: _Climber) -> _Climber:
        # The last two steps stay in place, and measure the top and then the flanks.
        best, climbing = now.best, left > 2
        trial = best.locs + jnp.where(climbing, now.move, 0)
        spacing = jnp.minimum(jnp.where(left == 1, _FLANK, 1) * best.widths, widest)
        logs = log_heights(trial + stencil * spacing)
        move, width = _along_axes(*(logs[1:].reshape(2, dim) - logs[0]))
        # Widening on the way up would step over a narrow peak that rises from a background.
        widening = climbing & ((abs(move) < 0.5) | (abs(move) > 2))
        widths = jnp.minimum(spacing * jnp.clip(width, 1 / 8, 1 + widening), widest)
        distinct = jnp.all((widths < 1.25 * best.widths) & (abs(move) < 0.5))
        # What still narrows is a pole, whose height says nothing about its mass.
        void = jnp.where(left == 2, width.min() < 0.5, best.log_heights == -jnp.inf) & ~climbing
        height = jnp.where(void, -jnp.inf, logs[0])
        higher = _Climber(Peaks(trial, widths, height, distinct), move * spacing)
        accepted = ~climbing | ((height >= best.log_heights) & (height > -jnp.inf))
        return select(accepted, higher, now._replace(move=_RETREAT * now.move))

    together = lanes_at_once(count, min(stencil.size, batch_elements()))
    spacing = jnp.broadcast_to(spacing, starts.shape).astype(starts.dtype)
    return lax.fori_loop(
        0,
        steps,
        lambda number, climbers: lax.map(
            functools.partial(step, steps - number), climbers, batch_size=together
        ),
        _Climber(Peaks.unknown(starts, spacing), jnp.zeros_like(starts)),
    ).best


def _along_axes(ahead: Array, behind: Array) -> tuple[Array, Array]:
    """The move and the width, in spacings, from the rise of the log to either side."""
    bend, rise = -(ahead + behind), jnp.maximum(ahead, behind)
    curved, cliff = (bend > _LEAST_BEND) & (bend < jnp.inf), bend == jnp.inf
    newton = jnp.clip((ahead - behind) / (2 * bend), -_LONGEST_MOVE, _LONGEST_MOVE)
    uphill = jnp.where(rise > 0, jnp.where(ahead > behind, 1, -1), 0)
    width = jnp.where(curved, lax.rsqrt(bend), jnp.where(cliff & ~(rise > 0), 0.5, 2))
    return jnp.where(curved, newton, uphill), width

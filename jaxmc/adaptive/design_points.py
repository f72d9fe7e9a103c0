"""Finding failure regions by descent from the wide draws that failed or nearly did.

A design point is the point of a region nearest to the origin, in standard normal coordinates. The
descent measures distance as g over its slope, so the branches of g need not share a scale.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmc.adaptive.shifted import block_of, over_blocks
from jaxmc.core.derivatives import safe_denominator
from jaxmc.core.node import select
from jaxmc.kernels.batching import lanes_at_once
from jaxmc.kernels.sizes import batch_elements
from jaxmc.kernels.sums import matmul

Margins = Callable[[Array], Array]
"""g at each row of standard normals."""

FEWEST_STEPS, MOST_STEPS = 3, 10
_DEPTHS = tuple(2.0**power for power in range(-8, 2))
PROBES = len(_DEPTHS)
_DIFFERENCE = 2**-8
_ON_BOUNDARY = 0.01
_ALIGNED = 0.3  # A boundary point this near to its tangent plane's foot is a design point.
_LONGEST_STEP = 6
_SAME_DIRECTION = 0.92
_SLACK = 0.5  # A failure this near to a known plane belongs to that plane's region.


class Regions(NamedTuple):
    """For each region, a boundary point and the tangent plane there."""

    points: Array
    normals: Array  # Unit vectors into the region.
    slopes: Array  # Of g along them; 0 where the plane says nothing about other points.
    depths: Array  # How far the region goes along the normal, up to 1; 0 if none was found.

    @property
    def distances(self) -> Array:
        return (self.points * self.normals).sum(axis=1)


def predict(known: Regions, count: Array, z: Array) -> tuple[Array, Array]:
    """g as the known planes predict it (inf if there is none), and the distance to the nearest."""

    def lower(first: Array, least: tuple[Array, Array]) -> tuple[Array, Array]:
        planes = block_of(known, first)
        slopes = planes.slopes[:, None]
        gaps = jnp.where(
            slopes > 0, planes.distances[:, None] - matmul(planes.normals, z.T), jnp.inf
        )
        values = (gaps * safe_denominator(slopes)).min(axis=0)
        return jnp.minimum(least[0], values), jnp.minimum(least[1], gaps.min(axis=0))

    nothing = jnp.full(len(z), jnp.inf, z.dtype)
    return over_blocks(count, lower, (nothing, nothing))


def unexplained(values: Array, gaps: Array) -> Array:
    """Which draws failed away from every known plane."""
    return (values <= 0) & (gaps > _SLACK)


def choose_starts(z: Array, values: Array, predicted: Array, gaps: Array, count: int) -> Array:
    """Draws in distinct directions: by turns a failure and a near miss that no plane explains."""
    lengths = jnp.linalg.norm(z, axis=1)
    directions = z / lengths[:, None]
    surprise = jnp.log(values) - jnp.where(predicted < jnp.inf, jnp.log(predicted), 0)
    failures = jnp.where(unexplained(values, gaps), lengths, jnp.inf)
    misses = jnp.where((values > 0) & (gaps > 0) & ~jnp.isnan(surprise), surprise, jnp.inf)

    def choose(scores: Array, turn: Array) -> tuple[Array, Array]:
        best = scores.argmin(axis=1)
        kind = jnp.where(scores[turn, best[turn]] < jnp.inf, turn, 1 - turn)
        chosen = best[kind]
        alike = matmul(directions, directions[chosen]) > _SAME_DIRECTION
        # Passed over, not struck out: two dimensions have fewer directions than there are starts.
        scores += jnp.where(alike & ((jnp.arange(2) == 1)[:, None] | (kind == 0)), 1000, 0)
        return scores.at[:, chosen].set(jnp.inf), chosen

    return lax.scan(choose, jnp.stack([failures, misses]), jnp.arange(count) % 2)[1]


class _Iterate(NamedTuple):
    z: Array
    normal: Array
    slope: Array
    gap: Array  # To the boundary along the normal, as the tangent plane has it.
    merit: Array

    @property
    def aside(self) -> Array:
        return self.z - matmul(self.z, self.normal) * self.normal


class _Descent(NamedTuple):
    best: _Iterate
    trial: Array
    fraction: Array  # Of the step along the tangent plane.
    projecting: Array  # Whether the trial only heads for the boundary.
    done: Array


def _linearise(margins: Margins, z: Array) -> _Iterate:
    values = margins(z + _DIFFERENCE * jnp.eye(len(z) + 1, len(z), -1, z.dtype))
    drops = values[0] - values[1:]
    unit = abs(drops).max()
    length = jnp.linalg.norm(drops / unit)
    gap = values[0] / unit * (_DIFFERENCE / length)
    merit = jnp.linalg.norm(z) + 2 * jnp.maximum(gap, 0)
    return _Iterate(z, drops / unit / length, unit * (length / _DIFFERENCE), gap, merit)


def _step(now: _Descent, tried: _Iterate) -> _Descent:
    """The step of Hasofer, Lind, Rackwitz and Fiessler, cut back where it overshoots."""
    # A step out to the boundary from inside may end a little further from the origin.
    closer = now.projecting & (abs(tried.gap) < abs(now.best.gap) / 2)
    accepted = jnp.isfinite(tried.gap) & ((tried.merit < now.best.merit) | closer)
    best = select(accepted, tried, now.best)
    away = abs(best.gap) > _ON_BOUNDARY
    projecting = away & (accepted == now.projecting)
    fraction = jnp.where(accepted | now.projecting, now.fraction, 0.4 * now.fraction)
    trial = best.z + jnp.clip(best.gap, -_LONGEST_STEP, _LONGEST_STEP) * best.normal
    trial -= jnp.where(projecting, 0, fraction) * best.aside
    arrived = ~away & (jnp.linalg.norm(best.aside) < _ALIGNED)
    return _Descent(best, trial, fraction, projecting, arrived | (best.merit == jnp.inf))


def descend(margins: Margins, starts: Array, most_steps: Array) -> tuple[Regions, Array, Array]:
    """Where each start ends, whether that is a design point, and the evaluations of g spent."""
    count, dim = starts.shape
    together = lanes_at_once(count, min((dim + 1) * dim, batch_elements()))

    def advance(state: tuple[_Descent, Array]) -> tuple[_Descent, Array]:
        now, steps = state
        tried = lax.map(lambda z: _linearise(margins, z), now.trial, batch_size=together)
        return jax.vmap(_step)(now, tried), steps + 1

    zeros, no = jnp.zeros(count, starts.dtype), jnp.zeros(count, bool)
    unknown = _Iterate(starts, 0 * starts, zeros, zeros, zeros + jnp.inf)
    end, steps = lax.while_loop(
        lambda state: ~state[0].done.all() & (state[1] < jnp.minimum(most_steps, MOST_STEPS)),
        advance,
        (_Descent(unknown, starts, zeros + 1, no, no), jnp.int32(0)),
    )
    best, depths = end.best, jnp.array(_DEPTHS, starts.dtype)
    points = best.z + jnp.clip(best.gap, -1, 1)[:, None] * best.normal
    probes = points[:, None] + depths[:, None] * best.normal[:, None]
    inside = margins(probes.reshape(-1, dim)).reshape(count, -1) <= 0
    depth = jnp.where(inside & (best.merit < jnp.inf)[:, None], jnp.minimum(depths, 1), 0).max(1)
    aside = jnp.linalg.norm(jax.vmap(lambda one: one.aside)(best), axis=1)
    found = Regions(points, best.normal, best.slope, depth)
    converged = (depth > 0) & (aside < 1) & (abs(best.gap) < _ALIGNED)
    explains = converged & (depth == 1) & (found.distances > 0)
    found = found._replace(slopes=jnp.where(explains, found.slopes, 0))
    return found, converged, count * (steps * (dim + 1) + PROBES)


def distinct(found: Regions, known: Regions) -> Array:
    """Which of the regions found are neither known nor found by an earlier start."""
    count = len(found.depths)
    points, _, slopes, depths = jax.tree.map(lambda a, b: jnp.concatenate([a, b]), found, known)
    squares = ((found.points[:, None] - points) ** 2).sum(axis=2)
    # A plane is worth keeping even beside a point that has none.
    same = (squares < jnp.minimum(3 * depths, 1) ** 2) & (
        (slopes > 0) | (found.slopes == 0)[:, None]
    )
    earlier = ~jnp.triu(jnp.ones(same.shape, bool)) | (jnp.arange(len(depths)) >= count)
    return (found.depths > 0) & ~(same & earlier).any(axis=1)

"""Searching for the bound M = sup p/q."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxmc.core.arguments import Array, elements
from jaxmc.core.compiled import batch_elements
from jaxmc.core.layout import flatten, unflatten
from jaxmc.core.special import normal
from jaxmc.distributions.base import Native
from jaxmc.points.stream import Stream
from jaxmc.rejection.mask import sure_log_ratio

MARGIN = 0.02
"""Added to the largest log ratio found. It costs 2% of the acceptance rate."""

_CLIMBERS = 32
_STEPS = 96
_RAY_OCTAVES = 24


def search(stream: Stream, target: Native, proposal: Native) -> tuple[Array, Array]:
    """The largest log ratio found, and whether the ratio seems to have no bound at all.

    The best of a pilot's draws climb, and rays from the pilot's centre through them test the tails.
    """
    point = proposal._point
    size = _CLIMBERS * max(1, min(128, batch_elements() // (_CLIMBERS * elements(point))))
    draws = proposal._draw(stream.fold(0), size)

    def height_of(points: Any) -> Array:
        sure = sure_log_ratio(target, proposal, points)[1]
        return jnp.where(
            sure < jnp.inf, sure, -jnp.inf
        )  # Points that no draw reaches do not count.

    heights = height_of(draws)
    if proposal._discrete:
        return heights.max(), jnp.bool_(False)

    def height(rows: Array) -> Array:
        points = jax.tree.map(lambda x, like: x.astype(like.dtype), unflatten(rows, point), point)
        return height_of(points)

    rows = flatten(draws, 1)
    # The best of each group, not of all, so that the climbers start on different hills.
    best = jnp.argmax(heights.reshape(-1, _CLIMBERS), axis=0) * _CLIMBERS + jnp.arange(_CLIMBERS)
    centre = jnp.median(rows[:_CLIMBERS], axis=0)
    scale = jnp.median(abs(rows[:_CLIMBERS] - centre), axis=0)
    top, late_gain = _climb(stream.fold(1), height, rows[best], heights[best], scale)

    reach = 2 ** jnp.arange(1, _RAY_OCTAVES + 1, dtype=rows.dtype)[:, None, None]
    ends = jnp.concatenate([rows[best], rows[:_CLIMBERS]]) - centre
    far = (
        height((centre + reach * ends).reshape(-1, len(centre)))
        .reshape(_RAY_OCTAVES, -1)
        .max(axis=1)
    )
    nearer = jnp.maximum(far[: _RAY_OCTAVES // 2].max(), heights.max())
    largest = jnp.maximum(top, far.max())
    growing = (far[_RAY_OCTAVES // 2 :].max() > nearer + 0.1) | (late_gain > 0.5)
    return largest, growing & (heights.max() > -jnp.inf)


def _climb(
    stream: Stream, height: Any, rows: Array, heights: Array, scale: Array
) -> tuple[Array, Array]:
    """A random search with adaptive steps: the greatest height, and what the last third added."""
    tries = 8

    def step(state: tuple[Array, Array, Array], number: Array) -> tuple[Any, Array]:
        rows, heights, strides = state
        noise = normal.quantile(stream.fold(number).tails((tries, *rows.shape), rows.dtype))
        lengths = strides * 2 ** jnp.linspace(-2, 2, tries, dtype=rows.dtype)[:, None]
        moved = rows + lengths[..., None] * scale * noise
        found = height(moved.reshape(-1, rows.shape[1])).reshape(tries, -1)
        pick = jnp.argmax(found, axis=0), jnp.arange(len(rows))
        better = found[pick] > heights
        rows, heights = (
            jnp.where(better[:, None], moved[pick], rows),
            jnp.maximum(found[pick], heights),
        )
        strides = jnp.where(better, jnp.sqrt(strides * lengths[pick]), strides / 2)
        return (rows, heights, strides), heights.max()

    start = (rows, heights, jnp.full_like(heights, 0.3 / rows.shape[1] ** 0.5))
    tops = lax.scan(step, start, jnp.arange(_STEPS))[1]
    return tops[-1], tops[-1] - tops[2 * _STEPS // 3]

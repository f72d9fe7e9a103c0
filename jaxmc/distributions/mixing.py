"""What every mixture does: choose a component, and sum densities in logs."""

import functools
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxmc.core.marks import smooth
from jaxmc.kernels.search import cell_of
from jaxmc.special.elementary import log

_FEW = 32  # Components. More are searched, not compared one by one.
MOST_LOG_GAIN = 60  # A ratio of densities that still fits float32 beside a weight.


def has_reached(probs: Array, tail: Array) -> Iterator[Array]:
    """For each component after the first, whether a signed tail lies in it or beyond it.

    Each tail is compared with sums from its own end, so a rare component there keeps its rate.
    """
    below, above = jnp.cumsum(probs), lax.cumsum(probs, reverse=True)
    for k in range(1, len(probs)):
        yield jnp.where(tail > 0, tail > below[k - 1], -tail <= above[k]) & (probs[k] > 0)


def choose_component(probs: Array, tail: Array) -> Array:
    """The number of the component that each signed tail picks."""
    if len(probs) > _FEW:
        starts = -lax.cumsum(probs, reverse=True), jnp.zeros_like(probs[:1]), jnp.cumsum(probs)[:-1]
        entry = cell_of(jnp.concatenate(starts), tail)
        return jnp.where(entry < len(probs), entry, entry - len(probs))
    chosen = jnp.zeros(tail.shape, jnp.int32)
    for k, reached in enumerate(has_reached(probs, tail), start=1):
        chosen = jnp.where(reached, k, chosen)
    return chosen


@smooth
def logsumexp_rows(rows: Sequence[Array] | Array, weights: Array | None = None) -> Array:
    """log Σ wₖ exp(rowₖ) over a few rows, with a derivative at wₖ = 0 too."""
    pairs = list(zip([1] * len(rows) if weights is None else weights, rows, strict=True))
    used = list(rows) if weights is None else [jnp.where(w > 0, row, -jnp.inf) for w, row in pairs]
    top = lax.stop_gradient(functools.reduce(jnp.maximum, used))
    gaps = (jnp.where(jnp.isfinite(top), row - top, 0) for row in rows)
    terms = (
        w * jnp.exp(jnp.minimum(gap, MOST_LOG_GAIN))
        for (w, _), gap in zip(pairs, gaps, strict=True)
    )
    return top + log(functools.reduce(jnp.add, terms))

"""Sums over a batch of terms.

Terms are summed relative to a frame, as (value − centre)/unit, with weights relative to
exp(log_scale). So a large mean cancels nothing, and neither squares nor weights leave the range of
float32. The result does not depend on the frame, which therefore needs no derivative.
"""

import enum
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxmc.core.arguments import Array
from jaxmc.core.fusion import stored
from jaxmc.core.sums import sum_together


class Kind(enum.Enum):
    PLAIN = "the mean of f"
    WEIGHTED = "the mean of w f"
    EVIDENCE = "the log of the mean of w"
    NORMALIZED = "the sum of w f over the sum of w"


class Form(NamedTuple):
    """What is summed, fixed at compile time."""

    kind: Kind
    lanes: int
    covariance: bool
    groups: int = 1  # Independent replicates, which lie one after another in a batch.


class Terms(NamedTuple):
    values: Array  # (outputs, draws)
    log_weights: Array | None = None
    ratio: Array | None = None  # Ones, whose derivative is the score.
    valid: Array | None = None  # False for the draws that only fill up a batch.
    cancelled: Array | None = None  # For each output, the most that a pair's mean has hidden.


class Frame(NamedTuple):
    centre: Array
    unit: Array
    log_scale: Array


class Sums(NamedTuple):
    """With e = (value − centre)/unit, which for a ratio is multiplied by the weight."""

    mass: Array  # By group: the count, or for a ratio Σw.
    first: Array  # Σe, by output and group.
    second: Array  # Σ e eᵀ, or its diagonal.
    cross: Array | None  # Σ w e, for a ratio.
    weights: Array | None  # Σw and Σw².


class Moments(NamedTuple):
    frame: Frame
    sums: Sums
    highest: Array  # By output and lane. A ratio has one more row, for its weights.
    lowest: Array
    cancelled: Array | None


def tally(terms: Terms, form: Form) -> Moments:
    """The moments of one batch. Its sums carry the terms' derivatives."""
    zero = jnp.zeros((), terms.values.dtype)
    log_scale = zero
    if terms.log_weights is not None:
        log_scale = jnp.maximum(lax.stop_gradient(terms.log_weights).max(), jnp.finfo(zero).min)
    weights, values = _weigh(terms, form, log_scale)
    if form.kind is Kind.NORMALIZED:
        w, f = lax.stop_gradient((weights, values))
        top, bottom = sum_together(
            lambda w, f: (_times(w, f), jnp.broadcast_to(w, f.shape)), (w, f), 1
        )
        centre = (top / usable(bottom))[:, 0]
        summed = stored(lambda: _times(weights, values - centre[:, None]))
        (highest, lowest), (heaviest, _) = (
            _extremes(summed, form.lanes),
            _extremes(w[None], form.lanes),
        )
        unit = highest.max(axis=1) - lowest.min(axis=1) + abs(highest[:, 0])
        highest, lowest = jnp.concatenate([highest, heaviest]), jnp.concatenate([lowest, heaviest])
        frame, offset = Frame(centre, unit, log_scale), jnp.zeros_like(centre)
    else:
        head = lax.stop_gradient(values[:, :128])
        offset = head[:, 0] + jnp.mean(head - head[:, :1], axis=1)
        summed = values
        if (valid := terms.valid) is not None:
            summed = stored(lambda: jnp.where(valid, values, offset[:, None]))
        highest, lowest = _extremes(summed, form.lanes)
        frame = Frame(offset, highest.max(axis=1) - lowest.min(axis=1), log_scale)
    sums = _add_up(summed, offset, frame.unit, weights, terms, form)
    return Moments(frame, sums, highest, lowest, terms.cancelled)


def sums_in(frame: Frame, terms: Terms, form: Form) -> Sums:
    """The sums of one batch in a frame that is already known."""
    weights, values = _weigh(terms, form, frame.log_scale)
    if form.kind is Kind.NORMALIZED:
        summed, offset = (
            _times(weights, values - frame.centre[:, None]),
            jnp.zeros_like(frame.centre),
        )
    elif terms.valid is not None:
        summed, offset = jnp.where(terms.valid, values, frame.centre[:, None]), frame.centre
    else:
        summed, offset = values, frame.centre
    return _add_up(summed, offset, frame.unit, weights, terms, form)


def usable(unit: Array) -> Array:
    """The unit to divide by, which is 1 where the terms are all equal."""
    return jnp.where(unit > 0, unit, 1)


def _weigh(terms: Terms, form: Form, log_scale: Array) -> tuple[Array, Array]:
    """The weights, and the values with weights applied unless the estimate is a ratio."""
    logs = terms.log_weights
    if logs is None:
        return jnp.ones((), terms.values.dtype), terms.values
    valid = True if terms.valid is None else terms.valid
    weights = stored(lambda: jnp.where(valid, jnp.exp(logs - log_scale), 0))
    if form.kind is Kind.EVIDENCE:
        return weights, weights[None]
    if form.kind is Kind.NORMALIZED:
        return weights, terms.values
    return weights, stored(lambda: _times(weights, terms.values))


def _times(weights: Array, values: Array) -> Array:
    """Their product, in which a zero weight silences even NaN."""
    return weights * jnp.where(weights == 0, 0, values)


def _extremes(rows: Array, lanes: int) -> tuple[Array, Array]:
    rows = lax.stop_gradient(rows)
    outputs, whole = len(rows), rows.shape[1] - rows.shape[1] % lanes
    dealt = stored(lambda: rows[:, :whole]) if whole < rows.shape[1] else rows
    dealt = dealt.reshape(outputs, -1, lanes)
    highest, lowest = dealt.max(axis=1), dealt.min(axis=1)
    rest = rows[:, whole:]
    return highest.at[:, : rest.shape[1]].max(rest), lowest.at[:, : rest.shape[1]].min(rest)


def _add_up(
    summed: Array, offset: Array, unit: Array, weights: Array, terms: Terms, form: Form
) -> Sums:
    outputs, size = summed.shape
    inverse, is_ratio = 1 / usable(unit), form.kind is Kind.NORMALIZED
    full = form.covariance and outputs > 1

    def framed(summed: Array) -> Array:
        across = (slice(None), *(None,) * (summed.ndim - 1))
        return (summed - offset[across]) * inverse[across]

    def of_values(summed: Array, w: Array, r: Any) -> dict[str, Any]:
        e = framed(summed)
        parts = {"first": r * e, "second": None if full else r * e * e}
        return parts | {"cross": r * w * e if is_ratio else None}

    def of_draws(w: Array, r: Any, valid: Any) -> dict[str, Any]:
        counted = terms.valid is not None or terms.ratio is not None
        parts = {
            "count": jnp.where(valid, r, 0).astype(w.dtype) if counted and not is_ratio else None
        }
        return parts | ({} if terms.log_weights is None else {"w": r * w, "ww": r * w * w})

    ratio, valid = (1 if terms.ratio is None else terms.ratio), terms.valid is None or terms.valid
    totals = sum_together(of_values, (summed, weights, ratio), form.groups)
    totals |= sum_together(of_draws, (weights, ratio, valid), form.groups)
    if full:
        e = stored(lambda: framed(summed))
        second = jnp.matmul(e * ratio, e.T, precision="highest")
    else:
        second = totals["second"].sum(axis=1)
    both = jnp.stack([totals["w"].sum(), totals["ww"].sum()]) if "w" in totals else None
    if is_ratio:
        return Sums(totals["w"], totals["first"], second, totals["cross"].sum(axis=1), both)
    even = jnp.full(form.groups, size // form.groups, summed.dtype)
    return Sums(
        even if totals["count"] is None else totals["count"], totals["first"], second, None, both
    )


def shifted_second(sums: Sums, stretch: Array, shift: Array) -> Array:
    """Σ e′e′ᵀ for e′ = stretch · e + shift · w, where w is 1 unless the estimate is a ratio."""
    if sums.cross is None or sums.weights is None:
        cross, squares = sums.first.sum(axis=1), sums.mass.sum()
    else:
        cross, squares = sums.cross, sums.weights[1]
    product = jnp.outer if sums.second.ndim == 2 else jnp.multiply
    mixed = product(stretch * cross, shift)
    return (
        product(stretch, stretch) * sums.second
        + (mixed + mixed.T)
        + product(shift, shift) * squares
    )

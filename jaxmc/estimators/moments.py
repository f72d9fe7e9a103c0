"""Sums over a batch of terms.

Terms are summed relative to a frame, as (value − centre)/unit, with weights relative to
exp(log_scale). So a large mean cancels nothing, and neither squares nor weights leave the range of
float32. The result does not depend on the frame, which therefore needs no derivative.
"""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmc.core.derivatives import safe_denominator
from jaxmc.kernels.barriers import materialize
from jaxmc.kernels.sums import extremes, sum_together
from jaxmc.kernels.tables import outputs_in, per_draw, per_output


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
    controls: int = 0  # Last outputs, whose covariance nothing needs.


class Terms(NamedTuple):
    values: Array  # A table: see `to_table`.
    log_weights: Array | None = None
    ratio: Array | None = None  # A density ratio, usually 1, whose derivative is the score.
    valid: Array | None = None  # False for the draws that only fill up a batch.
    cancelled: Array | None = None  # By output and lane, the widest gap within a pair.


class Frame(NamedTuple):
    centre: Array
    unit: Array
    log_scale: Array

    @property
    def divisor(self) -> Array:
        """The unit. Equal terms have none, but their derivatives need one to stay in range."""
        has_unit = self.unit >= jnp.finfo(self.unit).tiny
        return jnp.where(has_unit, self.unit, jnp.maximum(abs(self.centre), 1))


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
    highest: Array  # A table with a lane in place of each draw.
    lowest: Array
    heaviest: Array | None  # By lane, the largest weight of a ratio.
    least_log: Array | None  # The least log weight.
    cancelled: Array | None


def tally(terms: Terms, form: Form) -> Moments:
    """The moments of one batch. Its sums carry the terms' derivatives."""
    log_scale, least_log, heaviest = jnp.zeros((), terms.values.dtype), None, None
    if (logs := _live_logs(terms)) is not None:
        high, low = _by_lane(logs[None], form.lanes)
        log_scale, least_log = jnp.maximum(high.max(), jnp.finfo(logs).min), low.min()
        heaviest = jnp.exp(high - log_scale) if form.kind is Kind.NORMALIZED else None
    weights, values = _weigh(terms.values, logs, form, log_scale)
    if form.kind is Kind.NORMALIZED:
        w, f = lax.stop_gradient((weights, values))
        top, bottom = sum_together(
            lambda w, f: (_times(w, f), jnp.broadcast_to(w, f.shape)), (per_draw(w, f), f)
        )
        centre = (top / safe_denominator(bottom))[:, 0]
        summed = materialize(lambda: _summed(weights, values, centre, terms, form))
    else:
        head = lax.stop_gradient(values[:, : 128 if values.ndim == 2 else 16])
        centre = (head[:, 0] + jnp.mean(head - head[:, :1], axis=1)).ravel()
        summed = values
        if terms.valid is not None:
            summed = materialize(lambda: _summed(weights, values, centre, terms, form))
    highest, lowest = _by_lane(summed, form.lanes)
    unit = (highest.max(axis=1) - lowest.min(axis=1)).ravel()
    if form.kind is Kind.NORMALIZED:
        unit += abs(highest[:, 0]).ravel()
    frame = Frame(centre, unit, log_scale)
    sums = _add_up(summed, frame, weights, terms, form)
    return Moments(frame, sums, highest, lowest, heaviest, least_log, terms.cancelled)


def outputs_of(moments: Moments, rows: slice) -> Moments:
    """The moments of some of the outputs, which must not be side by side."""
    frame, sums = moments.frame, moments.sums

    def pick(record: Any, *names: str) -> Any:
        parts = {name: getattr(record, name) for name in names}
        return record._replace(**jax.tree.map(lambda part: part[rows], parts))

    second = sums.second[(rows,) * sums.second.ndim]
    return pick(moments, "highest", "lowest", "cancelled")._replace(
        frame=pick(frame, "centre", "unit"),
        sums=pick(sums, "first", "cross")._replace(second=second),
    )


def sums_in(frame: Frame, terms: Terms, form: Form) -> Sums:
    """The sums of one batch in a frame that is already known."""
    weights, values = _weigh(terms.values, _live_logs(terms), form, frame.log_scale)
    return _add_up(_summed(weights, values, frame.centre, terms, form), frame, weights, terms, form)


def _live_logs(terms: Terms) -> Array | None:
    logs, valid = terms.log_weights, terms.valid
    if logs is None or valid is None:
        return logs
    return materialize(lambda: jnp.where(valid, logs, -jnp.inf))


def _weigh(values: Array, logs: Array | None, form: Form, log_scale: Array) -> tuple[Array, Array]:
    """The weights, and the values with weights applied unless the estimate is a ratio."""
    if logs is None:
        return jnp.ones((), values.dtype), values
    weights = materialize(lambda: jnp.exp(logs - log_scale))
    if form.kind is Kind.EVIDENCE:
        return weights, weights[None]
    if form.kind is Kind.NORMALIZED:
        return weights, values
    return weights, materialize(lambda: _times(per_draw(weights, values), values))


def _times(weights: Array, values: Array) -> Array:
    """Their product, in which a weight that underflows silences even NaN."""
    return weights * jnp.where(weights < jnp.finfo(weights).tiny, 0, values)


def _summed(weights: Array, values: Array, centre: Array, terms: Terms, form: Form) -> Array:
    """A ratio's weighted gaps from the centre; else the values, with the centre as filling."""
    centre = per_output(centre, values)
    if form.kind is Kind.NORMALIZED:
        return _times(per_draw(weights, values), values - centre)
    if terms.valid is None:
        return values
    return jnp.where(per_draw(terms.valid, values), values, centre)


def _by_lane(table: Array, lanes: int) -> tuple[Array, Array]:
    """The extremes when the draws are dealt into lanes."""
    table = lax.stop_gradient(table)
    if table.shape[1] % lanes == 0:
        return extremes(table, lanes)
    # Dealing would need a copy, so a lane is a run of draws.
    run = (1, -(-table.shape[1] // lanes), 1)[: table.ndim]
    highest, lowest = (
        lax.reduce_window(table, np.array(start, table.dtype), pick, run, run, "SAME")
        for start, pick in ((-np.inf, lax.max), (np.inf, lax.min))
    )
    return highest, lowest


def _add_up(summed: Array, frame: Frame, weights: Array, terms: Terms, form: Form) -> Sums:
    is_ratio = form.kind is Kind.NORMALIZED
    full = form.covariance and outputs_in(summed) - form.controls > 1
    offset = jnp.zeros_like(frame.centre) if is_ratio else frame.centre
    offset, inverse = (per_output(x, summed) for x in (offset, 1 / frame.divisor))

    def of_values(summed: Array, offset: Array, inverse: Array, w: Array, r: Any) -> dict[str, Any]:
        e = (summed - offset) * inverse
        # The squares are summed even beside the full matrix, since a lone sum would be slower.
        return {"first": r * e, "second": r * e * e, "cross": r * w * e if is_ratio else None}

    def of_draws(w: Array, r: Any, valid: Any) -> dict[str, Any]:
        counted = terms.valid is not None or terms.ratio is not None
        parts = {
            "count": jnp.where(valid, r, 0).astype(w.dtype) if counted and not is_ratio else None
        }
        return parts | ({} if terms.log_weights is None else {"w": r * w, "ww": r * w * w})

    ratio, valid = (1 if terms.ratio is None else terms.ratio), terms.valid is None or terms.valid
    factors = per_draw(weights, summed), per_draw(ratio, summed)
    totals = sum_together(of_values, (summed, offset, inverse, *factors), form.groups)
    by_group = sum_together(of_draws, (weights, ratio, valid), form.groups)
    totals |= jax.tree.map(lambda total: total[0], by_group)
    second = totals["second"].sum(axis=1)
    if full:
        e = materialize(lambda: (summed - offset) * inverse)
        products = jnp.matmul(e * ratio, e.T, precision="highest")
        second = jnp.where(jnp.eye(len(second), dtype=bool), second, products)
    both = jnp.stack([totals["w"].sum(), totals["ww"].sum()]) if "w" in totals else None
    if is_ratio:
        return Sums(totals["w"], totals["first"], second, totals["cross"].sum(axis=1), both)
    even = jnp.full(form.groups, summed.shape[1] // form.groups, summed.dtype)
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

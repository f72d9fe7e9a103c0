"""From moments to an `Estimate`: the value, its error, and the flags."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmc.core.derivatives import safe_denominator, safe_sqrt
from jaxmc.core.estimate import Count, Estimate, rounding, split_covariance
from jaxmc.core.status import Status, first_fault, flag
from jaxmc.estimators.moments import Form, Kind, Moments, Sums, shifted_second
from jaxmc.kernels.barriers import materialize
from jaxmc.kernels.tables import pick_rows
from jaxmc.statistics.pareto import FEWEST_HITS, NO_ERROR_BAR, assess, hides_rounding, hits_of

_POOLING = {Kind.NORMALIZED: "ratio", Kind.EVIDENCE: "log"}
_MOST_FITS = 32


class Outputs(NamedTuple):
    """What is known of the outputs without drawing."""

    spec: Any
    random: np.ndarray  # Whether each depends on the point at all.
    stepped: bool  # Whether they may be flat in places, so that equal terms prove nothing.
    jumps: bool = False


class Summary(NamedTuple):
    """An estimate over the flattened outputs."""

    value: Array
    error: Array
    correlation: Array | None
    unbounded: Array
    status: Array
    df: Array
    ess: Array
    pareto_k: Array
    hits: Array
    log_weight: Array
    terms: Array  # How many were summed.

    def estimate(
        self, outputs: Outputs, kind: Kind, count: Count, origin: Any = (0, 0)
    ) -> Estimate:
        return Estimate._from_flat(
            outputs.spec,
            self.value,
            jnp.maximum(self.error, rounding(self.value)),
            self.unbounded,
            status=self.status,
            df=self.df,
            ess=self.ess,
            pareto_k=self.pareto_k,
            _correlation=self.correlation,
            _count=count,
            _kind=_POOLING.get(kind, "mean"),
            _log_weight=self.log_weight,
            _hits=self.hits,
            _origin=jnp.asarray(origin, jnp.uint32),
        )


class _Verdict(NamedTuple):
    status: Array
    unbounded: Array
    shape: Array
    peak: Array
    hits: Array
    unseen: Array  # What the sum of antithetic pairs may lack.


def summarise(
    moments: Moments, form: Form, outputs: Outputs, most: int, count: Array, root: Any = 1
) -> Summary:
    """root² times the estimate from `count` terms, known at compile time to be ≤ `most`."""
    frame, sums = lax.stop_gradient(moments.frame), moments.sums
    centre, unit, log_scale = frame.centre, frame.divisor, frame.log_scale
    is_ratio = form.kind is Kind.NORMALIZED
    total = safe_denominator(sums.mass.sum()) if is_ratio else count
    shift, scatter = _centre(sums, centre / unit, total, form.kind)
    mean = centre + unit * shift
    spread, correlation = split_covariance(scatter, form.covariance)
    ess = (
        count if sums.weights is None else sums.weights[0] ** 2 / safe_denominator(sums.weights[1])
    )
    fixed = lax.stop_gradient((moments, mean, spread * unit, ess))
    verdict = _judge(*fixed, count, most, form, outputs)

    error = spread / (total if is_ratio else jnp.sqrt(count) * jnp.sqrt(count - 1))
    df = jnp.maximum(lax.stop_gradient(ess if is_ratio else count) - 1, 1)
    floor = rounding(error * unit * jnp.sqrt(df))  # Terms that cancel still carry their rounding.
    floor = jnp.maximum(floor, verdict.unseen / lax.stop_gradient(total))
    if form.groups > 1:
        error, correlation = _between_replicates(sums, shift, total, form)
        # Replicates agree too well when all miss the same thing: the tail beyond the largest
        # term, or the odd point that a jump moves in or out.
        k = jnp.clip(verdict.shape[: len(mean)], 0, 0.5)
        unseen = (
            (1.5 * k / (1 - k) + outputs.jumps) * verdict.peak / unit / lax.stop_gradient(total)
        )
        error, df = safe_sqrt(error**2 + unseen**2), jnp.full_like(df, form.groups - 1)
    if form.kind is Kind.WEIGHTED:
        # Rounding a log weight moves the weight by as much, relatively.
        floor = jnp.maximum(floor, rounding(mean * (2 + abs(log_scale))))
        root = jnp.exp(log_scale / 2)
    # Scaling the frame, not the result, keeps cotangents in range.
    centre, unit, floor = (x * root * root for x in (centre, unit, lax.stop_gradient(floor)))
    mean, error = centre + unit * shift, jnp.maximum(error * unit, floor)
    if form.kind is Kind.EVIDENCE:
        mean, error = jnp.log(mean) + log_scale, jnp.maximum(error / mean, jnp.finfo(mean).eps)

    status = first_fault(
        flag(sums.weights is not None and sums.weights[0] == 0, Status.ZERO_WEIGHTS),
        flag(~jnp.isfinite(mean + spread), Status.NONFINITE_TERM),
        verdict.status
        | flag((error == 0) & (verdict.peak > 0), Status.TOO_FEW_HITS)
        | flag(is_ratio & hides_rounding(log_scale, ess), Status.COARSE_FLOATS),
    )
    log_weight = jnp.log(lax.stop_gradient(total)) + log_scale
    doubts = (verdict.shape.max(), verdict.hits, log_weight, count)
    return Summary(mean, error, correlation, verdict.unbounded, status, df, ess, *doubts)


def _centre(sums: Sums, centre: Array, total: Array, kind: Kind) -> tuple[Array, Array]:
    """The mean of the framed terms, and their sum of squares about it."""
    first = sums.first.sum(axis=1)
    if kind is Kind.NORMALIZED:
        return first / total, shifted_second(sums, jnp.ones_like(first), -first / total)
    product = jnp.outer if sums.second.ndim == 2 else jnp.multiply
    scatter = sums.second - product(first, first / total)
    if kind is not Kind.PLAIN:
        # The centre acts as the score function's baseline. In a weighted mean the score cancels
        # against the weight exactly, and a baseline would only add noise: this takes it out.
        first += centre * (sums.mass - lax.stop_gradient(sums.mass)).sum()
    return first / total, scatter


def _between_replicates(sums: Sums, shift: Array, total: Array, form: Form) -> tuple[Array, Any]:
    mass = sums.mass if form.kind is Kind.NORMALIZED else lax.stop_gradient(sums.mass)
    gaps = (sums.first - shift[:, None] * mass) / total
    squares = jnp.matmul(gaps, gaps.T, precision="highest") if form.covariance else (gaps**2).sum(1)
    return split_covariance(squares * (form.groups / (form.groups - 1)), form.covariance)


def _judge(
    moments: Moments,
    mean: Array,
    spread: Array,
    ess: Array,
    count: Array,
    most: int,
    form: Form,
    outputs: Outputs,
) -> _Verdict:
    kind, groups = form.kind, form.groups
    is_ratio, rows = kind is Kind.NORMALIZED, len(mean)
    middle, noise = (0 * mean if is_ratio else mean), 256 * rounding(mean)
    peak = _deviation(
        moments.highest.max(axis=1).ravel(), moments.lowest.min(axis=1).ravel(), middle
    )
    hits = hits_of(spread, peak)
    # Only a tail that few terms dominate raises a flag, so of many outputs only those are fitted.
    fitted: Any = lax.top_k(-hits, _MOST_FITS)[1] if rows > _MOST_FITS and groups == 1 else ...
    top, bottom = moments.highest, moments.lowest
    lanes = materialize(
        lambda: _deviation(
            pick_rows(top, fitted), pick_rows(bottom, fitted), middle[fitted][:, None]
        )
    )
    judged = [lanes, spread[fitted], noise[fitted]]
    if moments.heaviest is not None and moments.sums.weights is not None:
        total, squares = moments.sums.weights
        weight = total / count
        own = [
            abs(moments.heaviest - weight),
            safe_sqrt(squares - total * weight)[None],
            256 * rounding(weight)[None],
        ]
        judged = [jnp.concatenate(pair) for pair in zip(judged, own, strict=True)]
    tail = assess(judged[0], judged[1], judged[2], most, rows + is_ratio)
    hopeless = tail.heavy & (tail.shape > NO_ERROR_BAR)
    no_variance = (hopeless.any() & (hits < FEWEST_HITS)).at[fitted].set(hopeless[: len(lanes)])

    # Equal terms are believed of a constant, and of a weighted integrand that is not zero.
    flat = outputs.random & (peak <= (16 * rounding(mean) if is_ratio else 0))
    believed, heavy, unseen = mean != 0, tail.heavy.any(), jnp.zeros_like(mean)
    if moments.cancelled is not None:
        gap, no_mean = _hidden_by_pairs(moments, peak, count, most)
        symmetric = (gap > 0) & (peak <= 16 * rounding(gap + abs(mean)))
        # Pairs that all cancel say nothing of an asymmetry that one more draw might have met.
        unseen = jnp.where(symmetric, gap / 2, rounding(gap) * count)
        flat, believed = flat | symmetric, believed | symmetric
        heavy, no_variance = heavy | no_mean.any(), no_variance | no_mean
    no_hits = flat & (~believed | (outputs.stepped and (is_ratio or kind is Kind.PLAIN)))
    starved = is_ratio & (ess < FEWEST_HITS) & (ess < count / 4)
    unbounded = no_hits | no_variance | (is_ratio & hopeless[-1]) | (starved & (ess < 2))
    sparse = tail.sparse.any() | no_hits.any() | starved
    status = flag(heavy, Status.HEAVY_TAIL) | flag(sparse, Status.TOO_FEW_HITS)
    hits = jnp.where(no_hits, 0, jnp.where(flat | (peak == 0), jnp.inf, hits)).min()
    return _Verdict(status, unbounded, tail.shape, peak, hits, unseen)


def _hidden_by_pairs(moments: Moments, peak: Array, count: Array, most: int) -> tuple[Array, Array]:
    """The widest gap within an antithetic pair, and whether pairs cancel a tail with no mean."""
    weights = moments.sums.weights
    gaps: Any = moments.cancelled
    gaps *= 1 if weights is None else weights[0] / count
    gap = gaps.max(axis=1)
    tail = assess(gaps, gap, 16 * peak, most, len(gaps))
    return gap, tail.heavy & (tail.shape > NO_ERROR_BAR)


def _deviation(highest: Array, lowest: Array, middle: Array) -> Array:
    return jnp.maximum(jnp.maximum(highest - middle, middle - lowest), 0)

"""Estimators on draws that the user already has, along axis 0."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxmc.core.arguments import as_tree, draws_in, elements, float_dtype
from jaxmc.core.derivatives import safe_denominator, tangent_of, with_jvp, zero_tangent
from jaxmc.core.estimate import Count, Estimate, rounding
from jaxmc.core.layout import spec_of
from jaxmc.core.marks import smooth
from jaxmc.core.status import Status, first_fault, flag, report, union
from jaxmc.estimators.culprit import describe_faulty_rows
from jaxmc.estimators.merging import accumulate
from jaxmc.estimators.moments import Form, Kind, Moments, Terms, sums_in, tally
from jaxmc.estimators.plan import form_for, is_wide
from jaxmc.estimators.summary import Outputs, Summary, summarise
from jaxmc.kernels.barriers import materialize
from jaxmc.kernels.compiled import compiled
from jaxmc.kernels.sizes import batch_elements, even_size
from jaxmc.kernels.tables import outputs_in, pick_rows, to_table
from jaxmc.statistics import serial
from jaxmc.statistics.weights import as_log_weights, by_column

_NAMING = 16  # Draws that tell one array from another.


def mean(values: Any, *, covariance: bool | None = None) -> Estimate:
    """The mean of independent draws, with standard error s/√n.

    `values` is an array, a list of scalars, or a pytree of arrays. A list of arrays is a pytree, so
    stack draws that come as one. If 64 or more draws show serial correlation, as a Markov chain's
    do, the error is widened by batch means and flagged.

    Examples:
        >>> print(mc.mean([1, 2, 3, 4, 5]))
        3.00 ± 0.71 (n=5)

    References:
        Chan, Golub and LeVeque (1983), "Algorithms for computing the sample variance".
        Flegal and Jones (2010), "Batch means and spectral variance estimators in Markov chain Monte
        Carlo".
    """
    values = _as_values(values)
    return _checked(_mean(values, None, None, covariance), values, None)


def weighted_mean(
    values: Any, log_weights: ArrayLike, *, covariance: bool | None = None
) -> Estimate:
    """μ = Σ w f/Σ w, with variance Σ w²(f − μ)²/(Σw)².

    The log weights may be off by a constant. Where one is −inf its value is ignored, even if NaN.

    Examples:
        >>> estimate = mc.weighted_mean([1.0, 3.0, jnp.nan], jnp.log(jnp.array([3.0, 1.0, 0.0])))
        >>> round(float(estimate.value), 4)
        1.5

    References:
        Owen (2013), "Monte Carlo theory, methods and examples", section 9.2.
    """
    values, (logs, shift) = _as_values(values), as_log_weights(log_weights, least=2)
    if logs.shape != (n := draws_in("values", values, 2),):
        raise ValueError(f"log_weights must have shape ({n},) to match values, not {logs.shape}.")
    return _checked(_mean(values, logs, shift, covariance), values, logs)


def log_mean_exp(log_weights: ArrayLike) -> Estimate:
    """log(Σw/n) without overflow, with variance Var w/(n E[w]²).

    Examples:
        >>> round(float(mc.log_mean_exp(1000 + jnp.log(jnp.array([1.0, 3.0]))).value), 2)
        1000.69

    References:
        Geweke (1989), "Bayesian inference in econometric models using Monte Carlo integration".
    """
    logs, shift = as_log_weights(log_weights, least=2)
    return _checked(_log_mean_exp(logs, shift), (), logs)


@compiled()
def running_means(values: Any, log_weights: Any, counts: Any) -> Estimate:
    """For each count, the estimate from that many of a vector's first terms."""
    kind = Kind.PLAIN if log_weights is None else Kind.NORMALIZED
    outputs = Outputs(spec_of(values, leading=1), np.ones(1, bool), stepped=False)

    def of_first(count: Array) -> Estimate:
        valid = jnp.arange(len(values)) < count
        logs = None if log_weights is None else jnp.where(valid, log_weights, -jnp.inf)
        terms = Terms(jnp.where(valid, values, values[0])[None], logs, valid=valid)
        summary = summary_of(terms, kind, outputs, None, count)
        return summary.estimate(outputs, kind, Count(0, (1, count)))

    return lax.map(of_first, counts)


def summary_of(
    terms: Terms, kind: Kind, outputs: Outputs, covariance: bool | None, count: Any = None
) -> Summary:
    """The estimate from terms that are all at hand."""
    rows, n = outputs_in(terms.values), terms.values.shape[1]
    # A bare mean needs no temporary as long as its terms, so it takes more of them at once.
    bare = kind is Kind.PLAIN and terms.valid is None and (rows == 1 or terms.values.ndim == 3)
    largest = max(256, batch_elements() * (8 if bare else 1) // rows)
    if not bare and even_size(n, n, overshoot=False) < n:  # Two even batches beat an odd one.
        largest = min(largest, n * 3 // 4)
    size = n if n <= largest else even_size(n, largest, overshoot=True)
    form = form_for(kind, n, size, rows, covariance)
    count = jnp.asarray(n if count is None else count, terms.values.dtype)
    return summarise(
        tally(terms, form) if size == n else _in_batches(terms, form, size), form, outputs, n, count
    )


def _in_batches(terms: Terms, form: Form, size: int) -> Moments:
    """The moments of a long array, with no temporary as long as it is."""
    n = terms.values.shape[1]

    @jax.jit
    def batch(terms: Terms, index: Array) -> Moments:
        start = jnp.minimum(index * size, n - size)
        part = materialize(
            lambda: jax.tree.map(
                lambda x: lax.dynamic_slice_in_dim(x, start, size, min(x.ndim - 1, 1)), terms
            )
        )
        if n % size:  # The last batch overlaps the one before.
            fresh = start + jnp.arange(size) >= index * size
            part = part._replace(valid=fresh if part.valid is None else fresh & part.valid)
        return tally(part, form)

    def value(terms: Terms) -> Moments:
        return accumulate(
            functools.partial(batch, terms), -(-n // size), form.kind, compensated=False
        )

    def rule(moments: Moments, primals: Any, tangents: Any) -> Moments:
        frame = lax.stop_gradient(moments.frame)
        sums = tangent_of(lambda terms: sums_in(frame, terms, form), primals[0], tangents[0])
        return zero_tangent(moments)._replace(sums=sums)

    return with_jvp(value, rule)(terms)


def _as_values(values: Any) -> Any:
    if isinstance(values, tuple) and all(map(jnp.isscalar, values)):
        values = list(values)
    values = as_tree("values", values)
    draws_in("values", values, 2)
    if not elements(values):
        raise ValueError("values must not be empty.")
    return jax.tree.map(_narrowed, values)


def _narrowed(leaf: Any) -> Any:
    """Integers on the host that would wrap around on a 32-bit device become floats."""
    wide = isinstance(leaf, np.ndarray) and leaf.dtype.kind in "iu" and leaf.dtype.itemsize == 8
    return leaf.astype(float) if wide and abs(leaf).max(initial=0) >= 2**31 else leaf


def _checked(estimate: Estimate, values: Any, logs: Array | None) -> Estimate:
    def detail() -> str:
        if not union(estimate.status) & Status.NONFINITE_TERM:
            return ""
        return describe_faulty_rows(*lax.stop_gradient((values, logs)))

    report(estimate.status, detail)
    return estimate


def _estimate_in_order(
    terms: Terms, kind: Kind, outputs: Outputs, covariance: bool | None
) -> Estimate:
    """The estimate from draws that may be serially correlated."""
    summary, n = summary_of(terms, kind, outputs, covariance), terms.values.shape[1]
    origin = _origin(terms)
    if n >= serial.FEWEST_TERMS:
        time, df = serial.autocorrelation_time(
            _linearised(*lax.stop_gradient((terms, summary)), kind)
        )
        correlated = jnp.any(time > 1)
        summary = summary._replace(
            error=summary.error * jnp.sqrt(time),
            df=jnp.where(correlated, jnp.minimum(summary.df, df), summary.df),
            ess=summary.ess / time.max(),
            status=first_fault(summary.status, flag(correlated, Status.CORRELATED)),
        )
    return summary.estimate(outputs, kind, Count(n), origin)


def _linearised(terms: Terms, summary: Summary, kind: Kind) -> Array:
    """Stretches of the terms whose mean is the estimate's error, in units of their spread."""
    outputs, n = outputs_in(terms.values), terms.values.shape[1]
    values = serial.stretches(terms.values, outputs)
    shape = (1, 1, 1, -1) if values.ndim == 4 else (-1, 1, 1)
    centre, spread = (x.reshape(shape) for x in (summary.value, summary.error * n**0.5))

    def standardised() -> Array:
        gaps = values - centre
        if terms.log_weights is not None:
            logs = serial.stretches(terms.log_weights[None], outputs)
            if kind is Kind.EVIDENCE:
                return jnp.exp(logs - logs.max())
            weights = jnp.exp(logs - summary.log_weight) * n
            weights = weights[..., None] if values.ndim == 4 else weights
            gaps = jnp.where(weights > 0, weights * gaps, 0)
        return gaps * (1 / safe_denominator(spread))

    return materialize(standardised)


def _origin(terms: Terms) -> Array:
    """Two words from the first draws; zeros if some are equal, as they may be in any two runs."""
    head = lax.stop_gradient(pick_rows(terms.values[:, :_NAMING], slice(1))[0]).astype(jnp.float32)
    words = lax.bitcast_convert_type(head, jnp.uint32)
    mixed = words * (2 * jnp.arange(len(words), dtype=jnp.uint32) + 1) * np.uint32(0x9E3779B9)
    distinct = (jnp.sum(head == head[:, None]) == len(head)) & (len(head) == _NAMING)
    return jnp.where(distinct, jnp.stack([mixed.sum(), lax.reduce_xor(mixed, (0,))]), 0)


@smooth
@compiled("covariance")
def _mean(
    values: Any, logs: Array | None, shift: Array | None, covariance: bool | None
) -> Estimate:
    leaves = jax.tree.leaves(values)
    dtype, kind = float_dtype(*leaves, logs), Kind.PLAIN if logs is None else Kind.NORMALIZED
    spec = spec_of(values, leading=1)
    stepped = not all(jnp.issubdtype(leaf.dtype, jnp.floating) for leaf in leaves)
    outputs = Outputs(spec, np.ones(elements(spec), bool), stepped)
    wide = is_wide(elements(spec), covariance)
    table = to_table(values, dtype, wide)
    if len(table) > 1 or len(leaves) > 1 or table.dtype != leaves[0].dtype:
        table = materialize(lambda: to_table(values, dtype, wide).ravel()).reshape(table.shape)
    terms = Terms(table, None if logs is None else logs.astype(dtype))
    estimate = _estimate_in_order(terms, kind, outputs, covariance)
    return (
        estimate if shift is None else estimate._replace(_log_weight=estimate._log_weight + shift)
    )


@smooth
@compiled()
def _log_mean_exp(logs: Array, shift: Array | None) -> Estimate:
    outputs = Outputs(spec_of(logs, leading=logs.ndim), np.ones(1, bool), stepped=False)

    def of_column(logs: Array) -> Estimate:
        return _estimate_in_order(Terms(logs[None], logs), Kind.EVIDENCE, outputs, None)

    estimate = by_column(of_column, logs)
    if shift is None:
        return estimate
    value = estimate.value + shift
    return estimate._replace(value=value, _error=jnp.maximum(estimate._error, rounding(value)))

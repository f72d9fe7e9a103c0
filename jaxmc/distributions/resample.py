"""Resampling weighted particles."""

from typing import Literal, overload

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxmc.core.arguments import as_count, as_key, one_of
from jaxmc.core.derivatives import poison, refuse
from jaxmc.core.host import as_relative_logs
from jaxmc.core.status import Status, first_fault, flag, report
from jaxmc.distributions.families import alias
from jaxmc.distributions.families.categorical import MOST_CLASSES, normalise
from jaxmc.kernels.compiled import compiled
from jaxmc.kernels.fixed_point import Fixed
from jaxmc.kernels.memory import require_room
from jaxmc.kernels.packing import take
from jaxmc.points.stream import Stream

_METHODS = ("systematic", "stratified", "multinomial", "residual")
_NO_PATH = (
    "resample's indices have no derivative in log_weights, so the gradient would be biased. Pass "
    "return_log_weights=True, and add the log weights that come back to those of the next step; or "
    "hold the weights constant with jax.lax.stop_gradient."
)


@overload
def resample(
    key: Array,
    log_weights: ArrayLike,
    *,
    n: int,
    method: str = ...,
    return_log_weights: Literal[False] = ...,
) -> Array: ...
@overload
def resample(
    key: Array,
    log_weights: ArrayLike,
    *,
    n: int,
    method: str = ...,
    return_log_weights: Literal[True],
) -> tuple[Array, Array]: ...
def resample(
    key: Array,
    log_weights: ArrayLike,
    *,
    n: int,
    method: str = "systematic",
    return_log_weights: bool = False,
) -> Array | tuple[Array, Array]:
    """`n` indices, among which index i appears n wᵢ/Σw times on average.

    With C the cumulative normalised weights, "systematic" takes the indices at which C passes
    (j + U)/n for j = 0, ..., n − 1 and one uniform U; "stratified" has a new U for each j;
    "multinomial" draws independently; "residual" keeps ⌊n wᵢ/Σw⌋ copies and draws the rest.

    Indices have no derivative, though their distribution moves with the weights. So differentiated
    weights are refused, unless the new particles' log weights are taken too: they are zeros, with
    the derivative of log(wᵢ/Σw). Add them to the next step's log weights.

    Args:
        key: A PRNG key.
        log_weights: A vector of log weights, up to a constant. −inf is never chosen.
        n: How many indices to return.
        method: One of the four above.
        return_log_weights: Whether to return `(indices, log_weights)`.

    Returns:
        int32 indices; under `jit`, all −1 if a weight is NaN or every weight is zero.

    Raises:
        MonteCarloError: If a log weight is NaN or inf, or all are −inf.
        ValueError: If the weights are not a vector, or are differentiated without
            `return_log_weights`.

    Examples:
        >>> mc.resample(key, jnp.log(jnp.array([0.25, 0.0, 0.75])), n=4).tolist()
        [0, 2, 2, 2]
        >>> def mean(p):
        ...     logs = jnp.log(jnp.stack([1 - p, p]))
        ...     indices, logs = mc.resample(key, logs, n=4, return_log_weights=True)
        ...     return jnp.mean(jnp.exp(logs) * indices)
        >>> round(float(jax.grad(mean)(0.75)), 4)
        1.0

    References:
        Douc, Cappé and Moulines (2005), "Comparison of resampling schemes for particle filtering".
        Ścibior and Wood (2021), "Differentiable particle filtering without modifying the forward
        pass".
    """
    logs, _ = as_relative_logs("log_weights", log_weights)
    if logs.ndim != 1 or not 1 <= len(logs) <= MOST_CLASSES:
        raise ValueError(
            f"log_weights must be a vector of 1 to {MOST_CLASSES:,} numbers, not of shape "
            f"{logs.shape}."
        )
    n = as_count("n", n, most=2**30)
    require_room("n", n, jax.ShapeDtypeStruct((), jnp.int32))
    method = one_of("method", method, _METHODS)
    result, status = _resample(as_key(key), logs, n, method, bool(return_log_weights))
    report(status)
    return result


@compiled("n", "method", "weighted")
def _resample(
    key: Array, log_weights: Array, n: int, method: str, weighted: bool
) -> tuple[Array | tuple[Array, Array], Array]:
    stream = Stream(key)
    probs, _, valid = normalise(lax.stop_gradient(log_weights), in_logs=True)
    probs = jnp.where(valid, probs, 1 / len(probs))
    if method == "multinomial":
        indices = alias.draw(alias.build(probs), stream, (n,))
    elif method == "residual":
        copies = jnp.floor(n * probs)
        ends, rest = jnp.cumsum(copies.astype(jnp.int32)), n * probs - copies
        rest = jnp.where(rest.sum() > 0, rest, probs)
        drawn = alias.draw(alias.build(rest / rest.sum()), stream, (n,))
        indices = jnp.where(jnp.arange(n) < ends[-1], owners(ends, n), drawn)
    else:
        indices = evenly(stream, probs, n, stratified=method == "stratified")
    status = first_fault(
        flag(jnp.all(log_weights == -jnp.inf), Status.ZERO_WEIGHTS),
        flag(~valid, Status.NONFINITE_TERM),
    )
    if not weighted:
        return refuse(poison(indices, valid), log_weights, _NO_PATH), status
    # Zeros, through which the weights move relative to where they are.
    change = jnp.where(probs > 0, log_weights - lax.stop_gradient(log_weights), 0)
    chosen = take(change, indices) - jnp.log1p(jnp.sum(probs * jnp.expm1(change)))
    return poison((indices, chosen), valid), status


def evenly(stream: Stream, probs: Array, n: int, stratified: bool = False) -> Array:
    """Systematic or stratified indices."""
    total = Fixed.of(n * probs).cumsum()
    offsets = stream.words((n if stratified else 1,))
    ends = total.high + (take(offsets, jnp.minimum(total.high, len(offsets) - 1)) < total.low)
    # Rounding may leave the total just short of n. The last particle with weight takes the rest.
    last = jnp.max(jnp.where(probs > 0, jnp.arange(len(probs), dtype=jnp.int32), 0))
    return jnp.minimum(owners(ends, n), last)


def owners(ends: Array, n: int) -> Array:
    """For each of n places, the index i with ends[i − 1] ≤ place < ends[i]."""
    marks = jnp.zeros(n, jnp.int32).at[ends].add(1, mode="drop", wrap_negative_indices=False)
    return jnp.cumsum(marks, dtype=jnp.int32)

"""Softening importance weights, so that each round of a fit rests on many draws."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxmc.core.derivatives import safe_denominator
from jaxmc.core.types import Scalar
from jaxmc.distributions.mixing import logsumexp_rows
from jaxmc.kernels.barriers import materialize
from jaxmc.points.stream import Stream
from jaxmc.special import normal
from jaxmc.statistics.weights import effective_size

_LEAST_POWER = 1e-12
DEFENCE = 0.05
"""The weight of the broad component that bounds a fitted proposal's importance weights."""


def weigh(logs: Array) -> tuple[Array, Array]:
    """Weights that sum to 1, and their effective number; zeros if there is no weight."""
    top = jnp.maximum(logs.max(), jnp.finfo(logs.dtype).min)
    weights = materialize(lambda: jnp.exp(logs - top))
    total = jnp.maximum(weights.sum(), 1)
    return weights / total, effective_size(total, (weights * weights).sum())


def finite(logs: Array) -> Array:
    """A fit passes over NaN and inf. The estimator that follows reports them."""
    return jnp.where(logs < jnp.inf, logs, -jnp.inf)


def temper(
    base: Scalar, logs: Array, wanted: Scalar, least: Scalar = _LEAST_POWER, most: float = 1
) -> tuple[Array, Array]:
    """Weights ∝ exp(base + β logs), at the largest β in [least, most] with `wanted` draws."""
    logs = logs - jnp.maximum(logs.max(), jnp.finfo(logs.dtype).min)

    def halve(step: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        power = jnp.where(step == 0, high, jnp.sqrt(low * high))
        enough = weigh(base + power * logs)[1] >= wanted
        return jnp.where(enough, power, low), jnp.where(enough, high, power)

    one = jnp.ones((), logs.dtype)
    power = lax.fori_loop(0, 10, halve, (jnp.maximum(least * one, _LEAST_POWER), most * one))[0]
    return weigh(base + power * logs)[0], power


def defended(weights: Array) -> Array:
    """The weights of the fitted components, and last that of the broad one."""
    return jnp.append((1 - DEFENCE) * weights, DEFENCE)


def responsibilities(logs: Array, weights: Array) -> tuple[Array, Array, Array]:
    """The E step: each component's part of each weight, its total, and its effective number."""
    total = materialize(lambda: logsumexp_rows(logs))
    parts = materialize(lambda: weights * jnp.exp(logs - total))
    parts = jnp.where(weights > 0, parts, 0)
    totals = parts.sum(axis=1)
    parts = materialize(lambda: parts / safe_denominator(totals)[:, None])
    return parts, totals, effective_size(parts.sum(axis=1), (parts * parts).sum(axis=1))


def floored(totals: Array, old: Array) -> Array:
    """Mixture weights under which no component dies out. One that had none gets none."""
    fitted = 0.9 * totals / totals.sum() + 0.1 * (old > 0).astype(old.dtype) / (old > 0).sum()
    return jnp.where(totals.sum() > 0, fitted, old)


def log_mean(logs: Array) -> Array:
    return jax.nn.logsumexp(logs) - math.log(len(logs))


def offsets(stream: Stream, count: int, dim: int, dtype: DTypeLike) -> Array:
    """Where components start: about a standard deviation apart, so that EM can tell them apart."""
    z = normal.quantile(stream.signed_tails((count, dim), dtype))
    return (z - z.mean(axis=0)) / max(2, dim**0.5)

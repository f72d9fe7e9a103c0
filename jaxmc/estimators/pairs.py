"""Antithetic pairs: one term for each point and its mirror image, so that terms are independent."""

import jax.numpy as jnp
from jax import Array, lax

from jaxmc.core.derivatives import safe_denominator
from jaxmc.core.types import Scalar
from jaxmc.kernels.barriers import materialize
from jaxmc.statistics.statistic import Terms

_WATCHED = 2048  # Pairs in a batch that show how much a pair's mean can hide.
_BLOCKS = 512


def pair_up(terms: Terms, baseline: Scalar) -> Terms:
    """The means of the terms in the two halves of a batch, and the gaps that the means hide."""
    values = terms.values.reshape(len(terms.values), 2, -1)
    head = lax.stop_gradient(values[:, :, :_WATCHED])
    gaps = abs(head[:, 0] - head[:, 1])
    if terms.log_weights is None:
        if terms.ratio is not None:
            values = (baseline + terms.ratio * (terms.values - baseline)).reshape(values.shape)
        return Terms(
            materialize(lambda: (values[:, 0] + values[:, 1]) / 2), cancelled=_block_maxima(gaps)
        )
    logs = (terms.log_weights + (0 if terms.ratio is None else jnp.log(terms.ratio))).reshape(2, -1)
    top = lax.stop_gradient(jnp.maximum(logs[0], logs[1]))
    alive = logs != -jnp.inf
    weights = jnp.exp(jnp.where(alive, logs - top, -jnp.inf))
    parts = weights * jnp.where(alive, values, 0)
    total = jnp.where(alive[0] | alive[1], weights[0] + weights[1], 1)
    pooled = (parts[:, 0] + parts[:, 1]) / total, top + jnp.log(total / 2)

    # Only as much cancels as the lighter of the two weighs.
    watched = lax.stop_gradient(logs[:, :_WATCHED])
    weights = jnp.exp(watched - jnp.maximum(watched.max(), jnp.finfo(watched).min))
    shared = jnp.minimum(weights[0], weights[1]) / safe_denominator(weights.mean())
    return Terms(*pooled, cancelled=_block_maxima(jnp.where(shared > 0, shared * gaps, 0)))


def _block_maxima(gaps: Array) -> Array:
    blocks = min(_BLOCKS, gaps.shape[1])
    padded = jnp.pad(gaps, ((0, 0), (0, -gaps.shape[1] % blocks)))
    return padded.reshape(len(gaps), -1, blocks).max(axis=1)

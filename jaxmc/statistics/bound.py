"""The importance-weighted bound log(Σw/n), whose derivative is unbiased for that of its mean."""

import math
from dataclasses import dataclass
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmc.core.derivatives import poison
from jaxmc.core.types import Scalar
from jaxmc.statistics.statistic import Run, Statistic, Terms


class BoundSums(NamedTuple):
    weight: Array  # Relative to the largest.
    score: Array  # A zero, as is the next.
    control: Array  # Σ (ratio − 1) · baseline.


class Weights(NamedTuple):
    top: Array  # The largest log weight.
    log_rest: Array  # The log of the sum of the others, which a difference would lose.
    sums: BoundSums


@dataclass(frozen=True)
class Bound(Statistic[Weights, Array]):
    """The score function's baseline for each draw is the bound from the others, as in VIMCO."""

    n: int

    def summarize(self, terms: Terms, index: Array) -> Weights:
        logs = cast(Array, terms.live_logs())
        top, zero = jnp.maximum(logs.max(), jnp.finfo(logs).min), jnp.zeros((), logs.dtype)
        ties = jnp.maximum(jnp.sum(logs == top) - 1, 0).astype(logs.dtype)
        rest = jnp.logaddexp(jax.nn.logsumexp(logs, where=logs < top), top + jnp.log(ties))
        return Weights(top, rest, BoundSums(jnp.exp(logs - top).sum(), zero, zero))

    def empty(self, like: Weights) -> Weights:
        top, rest, sums = jax.tree.map(jnp.zeros_like, like)
        return Weights(top + jnp.finfo(top).min, rest - jnp.inf, sums)

    def merge(self, a: Weights, b: Weights) -> Weights:
        top = jnp.maximum(a.top, b.top)
        rest = jnp.logaddexp(jnp.logaddexp(a.log_rest, b.log_rest), jnp.minimum(a.top, b.top))
        weight = a.sums.weight * jnp.exp(a.top - top) + b.sums.weight * jnp.exp(b.top - top)
        return Weights(top, rest, a.sums._replace(weight=weight))

    def linear_sums(self, state: Weights, terms: Terms) -> BoundSums:
        weights = jnp.exp(cast(Array, terms.live_logs()) - state.top)
        if terms.ratio is None:
            return state.sums._replace(weight=weights.sum())
        ratio = terms.ratio if terms.valid is None else jnp.where(terms.valid, terms.ratio, 1)
        rest = state.sums.weight - lax.stop_gradient(weights)
        others = jnp.where(rest > state.sums.weight / 2, state.top + jnp.log(rest), state.log_rest)
        baseline = jnp.where(
            others > jnp.finfo(others).min, others - math.log(max(self.n - 1, 1)), 0
        )
        return BoundSums(weights.sum(), jnp.log(ratio).sum(), ((ratio - 1) * baseline).sum())

    def finalize(self, state: Weights, run: Run) -> Array:
        weight, score, control = state.sums
        return jnp.exp(score) * (jnp.log(weight) + state.top - math.log(self.n)) - control

    def tangent_gain(self, state: Weights, root: Scalar) -> Array:
        return poison(jnp.ones_like(state.top), jnp.isfinite(jnp.log(state.sums.weight)))

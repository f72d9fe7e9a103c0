"""Drawing rare classes more often when a run is differentiated.

A class that is never drawn adds nothing to the score function, though its probability may grow at
any rate. So the pass that is differentiated mixes in a small, even share of every class, and
reweights: a defensive mixture.
"""

import jax.numpy as jnp
from jax import Array, lax

DEFENSIVE_SHARE = 1 / 16
"""The share of the draws that is spread evenly, which is also what it can add to the variance."""

LIFT = 1e-18
"""Stands in for a target's probability of zero, whose log would have no derivative."""

_ENOUGH_DRAWS = 100


def is_rare(probability: Array, floor: float, draws: int) -> Array:
    """Whether a class gets few of the draws, and would get several times more at `floor`."""
    return lax.stop_gradient(probability) < min(_ENOUGH_DRAWS / draws, floor / 4)


def count_ratio(ratio: Array, k: Array) -> Array:
    """ratioᵏ for counts k, with its first two derivatives right at a ratio of zero too."""
    positive = ratio > LIFT
    general = jnp.exp(k * jnp.log(jnp.where(positive, ratio, 1)))
    few = jnp.where(k == 0, 1, jnp.where(k == 1, ratio, ratio * ratio))
    return jnp.where(k <= 2, few, jnp.where(positive, general, 0))


def product_over_point(factors: Array) -> Array:
    return factors if factors.ndim == 1 else factors.reshape(len(factors), -1).prod(axis=1)

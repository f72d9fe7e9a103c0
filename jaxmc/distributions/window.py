"""The mass of a distribution between two bounds, and how well it is known."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmc.distributions.line import inner_point
from jaxmc.distributions.univariate import Univariate
from jaxmc.special.elementary import log_share

MOST_ERROR = 1e-3
"""The largest relative error in that mass with which a truncation is valid."""


class Window(NamedTuple):
    """The parent between the two bounds."""

    before: Array  # The mass is that of (before, high].
    high: Array
    outside: Any  # The log tails beyond the bounds, unless the parent sums its masses.
    log_mass: Array
    error: Array  # Relative to the mass.
    # Where the tails nearly cancel, the log density is taken as linear, with this total rise.
    narrow: Array
    rise: Array


def window_of(dist: Univariate, low: Array, before: Array, high: Array) -> Window:
    """The window (before, high], where `before` is `low` unless that may hold mass."""
    outside: Any
    if dist._sums_masses:
        outside, (log_mass, log_error) = None, dist._log_between(before, high, high, False)
        share = jnp.exp(log_mass - log_error) * jnp.finfo(low.dtype).eps
    else:
        below_low, above_low, below_high, above_high = dist._tails_at(before, high)
        upper, outside = above_low < below_high, (below_low, above_high)
        near = jnp.where(upper, above_low, below_high)
        log_mass = near + log_share(near, jnp.where(upper, above_high, below_low))
        log_error = dist._log_tail_error(jnp.where(upper, before, high), near, upper)
        share = jnp.nan_to_num(jnp.exp(log_mass - near))
    error = lax.stop_gradient(jnp.exp(log_error - log_mass))
    narrow, rise = jnp.zeros(low.shape, bool), jnp.zeros_like(log_mass)
    if not dist._discrete and dist._has_density:
        narrow = ~(share >= jnp.finfo(low.dtype).eps ** (1 / 3)) & (high - low < jnp.inf)
        start = jnp.where(narrow, low, inner_point(low, high))
        width = jnp.where(narrow, high - low, 0)
        places = jnp.array([0.1, 0.5, 0.9], low.dtype).reshape(3, *(1,) * low.ndim)
        left, middle, right = dist._log_prob(start + width * places)
        narrow &= (abs(left + right - 2 * middle) < 1e-4) & (abs(right - left) < 0.1)
        rise = jnp.where(narrow, right - left, 0) / 0.8
        by_density = middle + jnp.log(jnp.where(narrow, width, 1)) + rise**2 / 24
        # More mass than the density accounts for is an atom, or a peak between the probes.
        slack = log_error + jnp.log(64 * (1 + abs(by_density)))
        narrow &= ~(log_mass > jnp.logaddexp(by_density + MOST_ERROR, slack))
        log_mass, error = jnp.where(narrow, by_density, log_mass), jnp.where(narrow, 0, error)
    return Window(before, high, outside, log_mass, error, narrow, rise)

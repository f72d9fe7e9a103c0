"""The inverse CDF within each cell, as a polynomial through every other node."""

import functools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmc.distributions.tables.measures import Masses
from jaxmc.kernels.compiled import compiled
from jaxmc.kernels.sums import over_rows
from jaxmc.special.elementary import by_precision, polynomial


class Inverse(NamedTuple):
    """t = Σ coefficients[k] τᵏ⁺¹, where τ is the share of the cell's mass from its inner edge."""

    mass: Array
    coefficients: list[Array]
    curved: Array  # Elsewhere the polynomial was not monotone, and a line stands in.
    error: Array


@compiled()
def fit(masses: Masses, curved: Array | None = None) -> Inverse:
    """The inverse in each cell. Pass `curved` to repeat an earlier fit's choices."""
    total = masses.cumulative[-1]
    filled = total > by_precision(total, 1e-30, 1e-250)
    # Dividing by a constant first keeps the derivatives of tiny cells in range.
    scaled = masses.cumulative / lax.stop_gradient(jnp.where(filled, total, 1))
    t = jnp.broadcast_to(masses.t, scaled.shape)
    shares = jnp.where(filled, scaled / jnp.where(filled, scaled[-1], 1), t)
    if curved is not None:
        even = jnp.linspace(0, 1, len(t), dtype=t.dtype)[:, None]
        shares, t = jnp.where(curved, shares, even), jnp.where(curved, t, even)
    bend = _through(list(shares[::2]), list(t[::2] - shares[::2]))

    coefficients = [1 + bend[0], *bend[1:]]
    tests = slice(1, None, 2)
    misses = abs(shares[tests] * polynomial(coefficients, shares[tests]) - t[tests])
    errors = misses * jnp.maximum(masses.density[tests], total), abs(shares - t) * total
    curve_error, line_error = (1.25 * over_rows(jnp.maximum, rows) for rows in errors)
    kept = (curve_error < line_error) & _rises(coefficients) if curved is None else curved
    chosen = [jnp.where(kept, c, k == 0) for k, c in enumerate(coefficients)]
    error = jnp.where(filled, jnp.where(kept, curve_error, line_error), 0)
    return Inverse(jnp.where(filled, total, 0), chosen, kept & filled, error)


def _through(x: list[Array], y: list[Array]) -> list[Array]:
    """The coefficients of x, x², ... in the polynomial through the points, the first being 0, 0."""
    for order in range(1, len(x)):
        for j in range(len(x) - 1, order - 1, -1):
            y[j] = (y[j] - y[j - 1]) / (x[j] - x[j - order])
    series: list[Any] = [y[-1]]
    for j in range(len(x) - 2, 0, -1):
        series = [
            low - x[j] * high for low, high in zip([y[j], *series], [*series, 0], strict=True)
        ]
    return series


def _rises(coefficients: list[Array]) -> Array:
    """Whether the slope's Bernstein coefficients are positive, which makes it so on [0, 1]."""
    degree = len(coefficients) - 1
    controls = [
        sum(
            math.comb(j, k) / math.comb(degree, k) * (k + 1) * coefficients[k] for k in range(j + 1)
        )
        for j in range(degree + 1)
    ]
    return jnp.greater(functools.reduce(jnp.minimum, controls), 0)

"""Gamma and beta densities as a deviance plus Stirling's error, so that nothing large cancels.

The form is Loader's ("Fast and accurate computation of binomial probabilities", 2000).
"""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc.core.derivatives import elementwise
from jaxmc.core.marks import smooth
from jaxmc.kernels.barriers import divide
from jaxmc.special.elementary import (
    LOG_TWO_PI,
    by_precision,
    log,
    log1pmx,
    log_quotient,
    log_ratio,
    polynomial,
)


@functools.cache
def _fit(degree: int) -> list[float]:
    """a δ(a) for a ≥ 1 as a polynomial in 2/a − 1."""

    def exact(a: float) -> float:
        # δ(a) − δ(a + 1) = Σ z²ᵏ / (2k + 1) with z = 1 / (2a + 1); far out, Stirling's series.
        steps = sum(
            (2 * (a + j) + 1) ** (-2 * k) / (2 * k + 1) for j in range(50) for k in range(1, 20)
        )
        b = a + 50
        return a * (steps + 1 / (12 * b) - 1 / (360 * b**3) + 1 / (1260 * b**5) - 1 / (1680 * b**7))

    series = np.polynomial.Chebyshev.interpolate(np.vectorize(lambda t: exact(2 / (t + 1))), degree)
    return np.polynomial.chebyshev.cheb2poly(series.coef).tolist()


def error_from_one(a: Array) -> Array:
    """δ(a) = log Γ(a) − (a − ½) log a + a − ½ log 2π, for a ≥ 1."""
    inverse = divide(1, a)
    return inverse * polynomial(_fit(by_precision(a, 7, 24)), 2 * inverse - 1)


@smooth
def error(a: Array) -> Array:
    """δ(a) for any a > 0."""
    small = jnp.where(a < 1, a, 1)
    step = (small + 0.5) * log(1 + 1 / small) - 1
    return error_from_one(jnp.where(a < 1, a + 1, a)) + jnp.where(a < 1, step, 0)


def gamma_peak(a: Array, delta: Array) -> Array:
    """log(aᵃ e⁻ᵃ / Γ(a)), given δ(a): the height of the density of log X at its mode."""
    return 0.5 * (log(a) - LOG_TWO_PI) - delta


def beta_peak(a: Array, b: Array, delta: Array) -> Array:
    """The height of the density of logit X at its mode, given δ(a) + δ(b) − δ(a + b)."""
    return gamma_peak(a * divide(b, a + b), delta)


def beta_error(a: Array, b: Array) -> Array:
    return error(a) + error(b) - error(a + b)


def negative_deviance(a: Array, excess: Array, ratio: Array) -> Array:
    """a log(m / a) − (m − a) ≤ 0, given both excess = m − a and ratio = m / a."""
    return a * log1pmx(divide(excess, a), log(ratio))


def poisson_log_mass(k: Array, offset: Array, rate: Array) -> Array:
    """log P(K = k), given offset = k − rate more accurately than k is."""
    a = k + 1
    return (
        gamma_peak(a, error_from_one(a))
        + negative_deviance(a, -offset - 1, divide(rate, a))
        - log(rate)
    )


def binomial_log_mass(k: Array, rest: Array, offset: Array, p: Array) -> Array:
    """log P(K = k) in k + rest trials, given offset = k − n p."""
    a, b, q = k + 1, rest + 1, 1 - p
    total, gap = a + b, offset + (q - p)
    delta = error_from_one(a) + error_from_one(b) - error_from_one(total)
    log_kernel = negative_deviance(a, -gap, divide(total * p, a)) + negative_deviance(
        b, gap, divide(total * q, b)
    )
    return beta_peak(a, b, delta) + log_kernel - log(p * q * (total - 1))


def _gamma_log_kernel(x: Array, a: Array, rate: Array) -> Array:
    z = log_quotient(x, a / rate)
    return a * log1pmx((rate * x - a) * (1 / a), z) - z


def _gamma_slopes(_: Array, x: Array, a: Array, rate: Array) -> tuple[Array, ...]:
    pull = a - 1 - rate * x
    return pull / x, log_ratio((rate * x - a) / a, x, a / rate) + 1 / a, pull / rate


gamma_log_kernel = elementwise(_gamma_log_kernel, _gamma_slopes)
"""The gamma log density at x, less that at the mean."""


def _beta_log_kernel(x: Array, a: Array, b: Array) -> Array:
    gap, total = a * (1 - x) - b * x, a + b
    left, right = log_quotient(x, a / total), log((1 - x) * (total / b))
    return a * log1pmx(gap * (-1 / a), left) + b * log1pmx(gap * (1 / b), right) - left - right


def _beta_slopes(_: Array, x: Array, a: Array, b: Array) -> tuple[Array, ...]:
    gap, total = a * (1 - x) - b * x, a + b
    return (
        (gap + (2 * x - 1)) / (x * (1 - x)),
        log_ratio(-gap / a, x, a / total) + (1 / a - 2 / total),
        log_ratio(gap / b, 1 - x, b / total) + (1 / b - 2 / total),
    )


beta_log_kernel = elementwise(_beta_log_kernel, _beta_slopes)
"""The beta log density at x, less that at the mean."""

"""Student's t distribution in any dimension, through the incomplete beta function."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc.core.derivatives import poison
from jaxmc.core.types import Scalar
from jaxmc.kernels.compiled import compiled
from jaxmc.special import incomplete, stirling
from jaxmc.special.elementary import LOG_TWO_PI, by_precision, log
from jaxmc.special.inverse import beta_quantile


def student_log_peak(df: Array, dim: int = 1) -> Array:
    """The log density at the centre of the standard Student distribution in `dim` dimensions."""
    a, half = df / 2, dim / 2
    errors = stirling.error(a + half) - stirling.error(a)
    return (a + half - 0.5) * jnp.log1p(half / a) - half + errors - half * LOG_TWO_PI


def student_log_kernel(df: Scalar, dim: int, squares: Array, log_scale: Scalar = 0) -> Array:
    """The log density less that at the centre, where |z|²/df is `squares`.

    Where that would overflow, z may be given in units of exp(log_scale).
    """
    return -(df + dim) / 2 * (jnp.log1p(squares) + 2 * log_scale)


def student_log_tail(df: Array, t: Array) -> Array:
    """log P(T > t) for t ≥ 0. With a = df/2 and b = ½, P(|T| > t) is the tail at z = −log t²."""
    central = t < by_precision(t, 1e-5, 1e-9)
    z = -2 * log(jnp.where(central, 1, t))
    far = incomplete.log_lower(df / 2, jnp.full_like(df, 0.5), z)
    near = jnp.log1p(-2 * jnp.where(central, t, 0) * jnp.exp(student_log_peak(df)))
    return jnp.where(central, near, far) - math.log(2)


def student_distance(df: Array, log_tail: Array) -> Array:
    """The t ≥ 0 with log P(T > t) = log_tail."""
    log_outside = log_tail + math.log(2)
    inside = -jnp.expm1(log_outside)
    central, inner = inside < by_precision(df, 1e-6, 1e-10), inside < 0.5
    target = jnp.where(inner, log(jnp.where(central, 0.25, inside)), log_outside)
    z = beta_quantile(df / 2, jnp.full_like(df, 0.5), target, inner)
    return jnp.where(central, 0.5 * inside * jnp.exp(-student_log_peak(df)), jnp.exp(-z / 2))


@compiled()
def student_multiple(df: Array, level: Array) -> Array:
    df = jnp.clip(jax.lax.stop_gradient(df), 1, 1e12)
    return poison(student_distance(df, jnp.log((1 - level) / 2)), (level > 0) & (level < 1))

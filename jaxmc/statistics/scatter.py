"""Whether estimates scatter more than their errors allow."""

import math

import jax.numpy as jnp
from jax import Array

from jaxmc.core.types import Scalar

_NORMAL_DEVIATE = 3.7  # Passed by chance once in 10,000.


def exceeds_chance(ratio: Array, df: Scalar, error_df: Scalar, tests: int) -> Array:
    """Whether a ratio of variances is too large for F(df, error_df), among this many such tests.

    The cube root of F is a ratio of nearly normal variables (Paulson, 1942).
    """
    top, bottom, root = 2 / (9 * df), 2 / (9 * error_df), jnp.cbrt(jnp.minimum(ratio, 1e30))
    deviate = ((1 - bottom) * root - (1 - top)) / jnp.sqrt(top + bottom * root * root)
    return deviate > math.sqrt(_NORMAL_DEVIATE**2 + 2 * math.log(tests))

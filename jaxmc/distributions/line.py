"""Points on the line: edges of a support, counts, and masks."""

import jax.numpy as jnp
from jax import Array, lax

from jaxmc.core.derivatives import with_jvp
from jaxmc.core.types import Scalar
from jaxmc.kernels.sums import everywhere

LARGEST_COUNT = 2**31 - 2


def on_support(x: Array, outside: Array, log_prob: Array) -> Array:
    return jnp.where(outside, -jnp.inf, jnp.where(jnp.isnan(x), jnp.nan, log_prob))


def _clip_inside(x: Array, low: Array, high: Array) -> Array:
    info = jnp.finfo(x.dtype)
    low, high = jnp.maximum(low, info.min), jnp.minimum(high, info.max)
    # A little over half the spacing rounds to the next float, and is cheaper than nextafter.
    steps = [jnp.maximum(abs(end) * (0.501 * info.eps), info.tiny) for end in (low, high)]
    low, high = jnp.minimum(low + steps[0], high), jnp.maximum(high - steps[1], low)
    return jnp.where(x < low, low, jnp.where(x > high, high, x))


def strictly_between(x: Array, low: Scalar, high: Scalar) -> Array:
    """x, moved off the ends where rounding put it. Its derivative is left alone."""
    ends = (lax.stop_gradient(jnp.asarray(end, x.dtype)) for end in (low, high))
    return with_jvp(_clip_inside, lambda _, __, tangents: tangents[0])(x, *ends)


def just_below(x: Array) -> Array:
    """A float or two below x, which moves as x does."""
    info = jnp.finfo(x.dtype)
    return x - lax.stop_gradient(jnp.nan_to_num(abs(x)) * info.eps + info.tiny)


def as_integer(x: Array) -> Array:
    """The floor of x as an int32, saturating."""
    if jnp.issubdtype(x.dtype, jnp.integer):
        return x.astype(jnp.int32)
    whole = jnp.floor(jnp.clip(x, -(2.0**30), 2.0**31 - 128)).astype(jnp.int32)
    return jnp.where(x > 2.0**31 - 128, LARGEST_COUNT, whole)


def inner_point(low: Array, high: Array) -> Array:
    """A finite stand-in between the bounds, which keeps NaN out of masked derivatives."""
    by_one_end = jnp.where(low > -jnp.inf, low + abs(low) + 1, high - abs(high) - 1)
    point = jnp.where(high - low < jnp.inf, (low + high) / 2, jnp.nan_to_num(by_one_end))
    return lax.stop_gradient(point)


def positive(*parameters: Array) -> Array:
    """Whether every element is finite and above zero."""
    return jnp.all(jnp.array([everywhere((p > 0) & (p < jnp.inf)) for p in parameters]))

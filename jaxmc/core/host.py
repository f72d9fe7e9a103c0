"""Python and NumPy float64 input, whose small differences a cast to float32 would lose."""

from typing import Any, cast

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxmc.core.arguments import as_floats, as_real, float_dtype
from jaxmc.core.types import RealLike


def finer_than(dtype: DTypeLike, name: str, value: RealLike) -> np.ndarray | None:
    """`value` in float64 if it is on the host and may have more digits than `dtype`, else None."""
    given = as_real(name, value)
    if isinstance(given, np.ndarray) and given.dtype.itemsize > np.dtype(dtype).itemsize:
        return given.astype(np.float64, copy=False)
    return None


def rounded_away(dtype: DTypeLike, name: str, value: RealLike) -> np.ndarray:
    """What the cast to `dtype` takes from `value`: a scalar zero if it takes nothing."""
    exact = finer_than(dtype, name, value)
    if exact is None:
        return np.zeros((), dtype)
    with np.errstate(invalid="ignore", over="ignore"):
        lost = np.nan_to_num(exact - exact.astype(dtype), posinf=0, neginf=0)
    return np.asarray(lost if lost.any() else 0, dtype)


def relative_to_largest(dtype: DTypeLike, name: str, weights: ArrayLike) -> Any:
    """Weights on the last axis, rescaled before the cast if `dtype` would not hold their ratios."""
    exact = finer_than(dtype, name, weights)
    if exact is None or not exact.ndim or not exact.size:
        return weights
    top = exact.max(axis=-1, keepdims=True)
    extreme = (top > 0) & (top < np.inf) & ((top < 1e-6) | (top > 1e30))
    return exact / np.where(extreme, top, 1)


def as_relative_logs(name: str, value: ArrayLike, axis: int = 0) -> tuple[Array, Array | None]:
    """Logs less a shift along an axis, and that shift, which keeps their differences in a cast."""
    logs, dtype = as_real(name, value), float_dtype(*jax.tree.leaves(value))
    if isinstance(logs, jax.Array) or logs.dtype == dtype or not (logs.ndim and logs.size):
        return as_floats(dtype, **{name: logs})[0], None
    with np.errstate(over="ignore"):
        top = logs.max(axis=axis, keepdims=True).astype(float)
        shift = np.where(np.isfinite(top), top, 0)
        return (logs - shift).astype(dtype), cast(Array, shift.squeeze(axis).astype(dtype))

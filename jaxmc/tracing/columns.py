"""Derivatives in a few numbers, as the columns of a Jacobian from forward mode.

Reverse mode writes out every intermediate array of a long elementwise chain. Forward mode keeps the
chain in one loop, and leaves reverse mode only a product with each column to transpose.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc.core.arguments import elements
from jaxmc.core.derivatives import is_moving, only_moving
from jaxmc.core.layout import flatten, unflatten
from jaxmc.core.marks import transparent
from jaxmc.core.transforms import standard_promotion
from jaxmc.core.types import PyTree, T
from jaxmc.kernels.barriers import materialize
from jaxmc.tracing.program import programs_in

_MOST_COLUMNS = 4
_TALL = 1024  # Below this many outputs the intermediate arrays cost nothing.


def _jvp(fn: Callable[[T], PyTree], primals: T, tangents: T) -> tuple[Any, Any]:
    of_moving, values, directions = only_moving(fn, primals, tangents)
    count = elements(values)
    if not 0 < count <= _MOST_COLUMNS or any(p.reverse_only for p in programs_in(primals)):
        return jax.jvp(of_moving, (values,), (directions,))

    def along(unit: Array) -> PyTree:
        parts = zip(unflatten(unit, values), values, strict=True)
        step = [x.astype(like.dtype) for x, like in parts]
        return materialize(lambda: jax.jvp(of_moving, (values,), (step,)))

    def combined(*columns: Array) -> Array:
        if not is_moving(columns[0]):
            return columns[0]
        steps = flatten(directions).astype(columns[0].dtype)
        return functools.reduce(jnp.add, map(jnp.multiply, steps, columns))

    results, columns = zip(*map(jax.jit(along), jnp.eye(count)), strict=True)
    return results[0], jax.tree.map(combined, *columns)


def by_columns(fn: Callable[..., T], outputs: int) -> Callable[..., T]:
    """`fn`, which makes about this many numbers, differentiated by columns if that is many."""
    if outputs < _TALL:
        return fn
    wrapped = jax.custom_jvp(transparent(standard_promotion(fn)))

    def rule(primals: PyTree, tangents: PyTree) -> PyTree:
        return _jvp(lambda args: fn(*args), primals, tangents)

    wrapped.defjvp(standard_promotion(rule), symbolic_zeros=True)
    return wrapped

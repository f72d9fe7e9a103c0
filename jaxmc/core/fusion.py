"""Steering XLA's fusion on the CPU, where it decides most of the speed."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxmc.core.arguments import Shape
from jaxmc.core.compiled import LONG_LOOP

T = TypeVar("T")


def when(needed: Any, fn: Callable[[], T]) -> T:
    """`fn()` if `needed`, under `vmap` in any lane; else zeros of its shape without the work."""
    return fn() if needed is True else _or_zeros(_in_any_lane(needed), fn)


def stored(fn: Callable[[], T]) -> T:
    """`fn()`, which the CPU computes in a loop of its own and writes to memory.

    XLA's CPU code loses its vector instructions, or recomputes shared work, when a long
    elementwise chain is fused into a reshape, a gather or a sum. It does not fuse across a
    conditional. Other backends see a constant condition and drop it.
    """
    return _or_zeros(opaque(jnp.bool_(True)), fn)


def in_long_rows(fn: Callable[[Any, Shape], T], parameters: Any, shape: Shape) -> T:
    """`fn(parameters, shape)`: elementwise arrays, whose parameters broadcast against `shape[1:]`.

    A row of ten numbers is too long to unroll and too short to vectorise, so several are joined.
    """
    count, length = shape[0], math.prod(shape[1:])
    joined = next((rows for rows in (16, 8, 4) if count % (2 * rows) == 0), 0)
    if not (joined and 4 < length < 64 and length % 16 and count * length >= LONG_LOOP):
        return fn(parameters, shape)

    def repeat(parameter: Any) -> Any:
        row = jnp.broadcast_to(parameter, shape[1:]).ravel()
        return jnp.tile(row, joined) if jnp.ndim(parameter) else parameter

    repeated = stored(lambda: jax.tree.map(repeat, parameters))
    long = stored(lambda: fn(repeated, (count // joined, joined * length)))
    return jax.tree.map(lambda array: array.reshape(shape), long)


def opaque(constant: jax.Array) -> jax.Array:
    """A constant whose value only the CPU's compiler does not know."""
    return lax.platform_dependent(constant, cpu=lax.optimization_barrier, default=lambda x: x)


def _or_zeros(condition: jax.Array, fn: Callable[[], T]) -> T:
    traced_once = jax.jit(lambda: fn())
    zeros = functools.partial(jax.tree.map, jnp.zeros_like, jax.eval_shape(traced_once))
    return lax.cond(condition, traced_once, zeros)


@jax.custom_batching.custom_vmap
def _in_any_lane(condition: jax.Array) -> jax.Array:
    """With a condition for each lane, `vmap` would always run both branches."""
    return condition


_in_any_lane.def_vmap(lambda _, __, conditions: (_in_any_lane(conditions.any()), False))

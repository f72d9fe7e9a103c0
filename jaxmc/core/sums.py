"""Reductions in forms that the CPU vectorises."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmc.core.arguments import Array
from jaxmc.core.derivatives import is_moving, still, with_rule
from jaxmc.core.fusion import stored


def sum_together(summands: Callable[..., Any], arrays: tuple[Any, ...], groups: int) -> Any:
    """The sums by group, along the last axis, of each of the arrays that `summands` makes.

    One reduction with many operands is the only loop in which the CPU computes several results. It
    vectorises if it runs over a few rows, so that comes first and leaves little to add.
    """
    size = max(jnp.shape(x)[-1:] for x in arrays)
    if not size:
        return summands(*arrays)
    rows = next(count for count in range(16, 0, -1) if size[0] // groups % count == 0)

    def partial_sums() -> Any:
        folded = (x.reshape(*x.shape[:-1], groups, rows, -1) if jnp.ndim(x) else x for x in arrays)
        parts, structure = jax.tree.flatten(summands(*folded))
        return jax.tree.unflatten(structure, _add_rows(parts) if parts else [])

    return jax.tree.map(lambda part: part.sum(axis=-1), stored(partial_sums))


def _add_rows_together(parts: list[Array]) -> list[Array]:
    zeros, axis = [np.zeros((), part.dtype) for part in parts], parts[0].ndim - 2
    return lax.reduce(parts, zeros, lambda a, b: list(map(lax.add, a, b)), (axis,))


def _add_rows_apart(sums: list[Array], _: Any, tangents: Any) -> list[Any]:
    pairs = zip(sums, tangents[0], strict=True)
    return [
        tangent.sum(axis=-2) if is_moving(tangent) else still(total) for total, tangent in pairs
    ]


_add_rows = with_rule(_add_rows_together, _add_rows_apart)


def over_rows(combine: Any, rows: Array) -> Array:
    """Reduce axis 0. A short one is unrolled, since as a reduction it would not vectorise."""
    return functools.reduce(combine, list(rows)) if len(rows) <= 32 else combine.reduce(rows)

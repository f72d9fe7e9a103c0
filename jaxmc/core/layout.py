"""Between a pytree of arrays and one flat vector."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp

Array = jax.Array


def to_rows(batch: Any, dtype: Any) -> Array:
    """A batch of pytrees as a matrix with a row for each element and a column for each draw."""
    leaves = [x.reshape(len(x), math.prod(x.shape[1:])).T for x in jax.tree.leaves(batch)]
    return jnp.concatenate([leaf.astype(dtype) for leaf in leaves])


def flatten(tree: Any, leading: int = 0) -> Array:
    """The leaves end to end along the last axis, with `leading` axes kept in front."""
    leaves = map(jnp.asarray, jax.tree.leaves(tree))
    flat = [x.reshape(*x.shape[:leading], math.prod(x.shape[leading:])) for x in leaves]
    return jnp.concatenate(flat, axis=-1)


def unflatten(flat: Array, like: Any) -> Any:
    """The inverse of `flatten`: the last axis cut into the shapes of the leaves of `like`."""
    leaves, structure = jax.tree.flatten(like)
    ends = itertools.accumulate(math.prod(leaf.shape) for leaf in leaves)
    parts = [
        flat[..., end - math.prod(leaf.shape) : end].reshape(flat.shape[:-1] + leaf.shape)
        for leaf, end in zip(leaves, ends, strict=True)
    ]
    return jax.tree.unflatten(structure, parts)


def spec_of(tree: Any, leading: int = 0) -> Any:
    """The shapes and dtypes of a pytree, without its first `leading` axes."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[leading:], x.dtype), tree)

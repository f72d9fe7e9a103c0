"""Between a pytree of arrays and one flat vector."""

import itertools
import math
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc.core.types import PyTree, Shape, T


def flatten(tree: PyTree, leading: int = 0) -> Array:
    """The leaves end to end along the last axis, with `leading` axes kept in front."""
    leaves = map(jnp.asarray, jax.tree.leaves(tree))
    flat = [x.reshape(*x.shape[:leading], math.prod(x.shape[leading:])) for x in leaves]
    return jnp.concatenate(flat, axis=-1)


def unflatten(flat: Array, like: PyTree) -> PyTree:
    """The inverse of `flatten`: the last axis cut into the shapes of the leaves of `like`."""
    leaves, structure = jax.tree.flatten(like)
    ends = itertools.accumulate(math.prod(leaf.shape) for leaf in leaves)
    parts = [
        flat[..., end - math.prod(leaf.shape) : end].reshape(flat.shape[:-1] + leaf.shape)
        for leaf, end in zip(leaves, ends, strict=True)
    ]
    return jax.tree.unflatten(structure, parts)


def spec_of(tree: PyTree, leading: int = 0) -> PyTree:
    """The shapes and dtypes of a pytree, without its first `leading` axes."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[leading:], x.dtype), tree)


def shapes_of(point: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.shape, point)


def unflatten_leading(points: PyTree, shape: Shape) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.reshape(shape + leaf.shape[1:]), points)


def over_points(fn: Callable[[PyTree], PyTree], x: PyTree, point: PyTree) -> PyTree:
    """A batched `fn` applied to points `x` that have any number of leading axes."""
    first, spec = jax.tree.leaves(x)[0], jax.tree.leaves(point)[0]
    leading = first.shape[: max(0, first.ndim - spec.ndim)]

    def stack(leaf: Array, spec: jax.ShapeDtypeStruct) -> Array:
        return jnp.broadcast_to(leaf, leading + spec.shape).reshape(math.prod(leading), *spec.shape)

    return unflatten_leading(fn(jax.tree.map(stack, x, point)), leading)


def with_leaves(tree: T, changed: Iterable[tuple[int, PyTree]]) -> T:
    """`tree` with others in place of the leaves that have these numbers."""
    (leaves, structure), others = jax.tree.flatten(tree), dict(changed)
    return jax.tree.unflatten(structure, [others.get(i, leaf) for i, leaf in enumerate(leaves)])


def batch_of(point: PyTree) -> PyTree:
    """The shapes and dtypes of a batch of one point."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((1, *x.shape), x.dtype), point)

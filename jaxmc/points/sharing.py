"""Draws that each device of a mesh makes and keeps for itself."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from jaxmc.points.stream import Stream


def share_of(name: str, count: int, mesh: Mesh | None) -> int:
    """How many of `count` draws each device makes."""
    if mesh is not None and count % mesh.size:
        raise ValueError(f"{name} must be a multiple of the mesh's {mesh.size} devices.")
    return count if mesh is None else count // mesh.size


def on_each_device(fn: Callable[..., Any], mesh: Mesh | None, stream: Stream, *args: Any) -> Any:
    """`fn(stream, *args)` with a stream for each device, its results joined along axis 0.

    With a mesh, a scalar result becomes a vector over the devices.
    """
    if mesh is None:
        return fn(stream, *args)

    def own(stream: Stream, *args: Any) -> Any:
        return jax.tree.map(jnp.atleast_1d, fn(stream.fold(lax.axis_index(mesh.axis_names)), *args))

    whole, split = PartitionSpec(), PartitionSpec(mesh.axis_names)
    sharded = jax.shard_map(own, mesh=mesh, in_specs=whole, out_specs=split, check_vma=False)
    return sharded(stream, *args)

"""Work that the devices of a mesh share."""

import functools
from collections.abc import Callable

import jax
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from jaxmc.core.types import PyTree


def share_of(name: str, count: int, mesh: Mesh | None) -> int:
    """How many of `count` draws each device makes."""
    if mesh is not None and count % mesh.size:
        raise ValueError(f"{name} must be a multiple of the mesh's {mesh.size} devices.")
    return count if mesh is None else count // mesh.size


def on_devices(
    fn: Callable[..., PyTree], mesh: Mesh | None, joined: bool = False
) -> Callable[..., PyTree]:
    """`fn(device, *args)` on each device, given its number and all the arguments.

    The results must be equal, or else be `joined` along axis 0.
    """
    if mesh is None:
        return functools.partial(fn, 0)

    def numbered(*args: PyTree) -> PyTree:
        return fn(lax.axis_index(mesh.axis_names), *args)

    out = PartitionSpec(mesh.axis_names) if joined else PartitionSpec()
    return jax.shard_map(
        numbered, mesh=mesh, in_specs=PartitionSpec(), out_specs=out, check_vma=False
    )

"""Names for the kinds of value that pass between layers."""

from typing import Any, TypeAlias

from jax import Array

Shape: TypeAlias = tuple[int, ...]

PyTree: TypeAlias = Any
"""Arrays, or their shapes and dtypes, in any nest of containers. Python has no type for that."""

Mask: TypeAlias = Array | bool
"""A condition, which may be known at compile time."""

Scalar: TypeAlias = Array | float
"""A number or an array of them, which may be known at compile time."""

"""Names for the kinds of value that pass between layers."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from jax import Array
from jax.typing import ArrayLike

Shape: TypeAlias = tuple[int, ...]

ShapeLike: TypeAlias = int | Sequence[int]

PyTree: TypeAlias = Any
"""Arrays, or their shapes and dtypes, in any nest of containers. Python has no type for that."""

Mask: TypeAlias = Array | bool
"""A condition, which may be known at compile time."""

Scalar: TypeAlias = Array | float
"""A number or an array of them, which may be known at compile time."""


DistributionLike: TypeAlias = Any
"""One of jaxmc's, a user's or another library's, which share no base class."""


TargetLike: TypeAlias = DistributionLike | Callable[[PyTree], Array]
"""A distribution, or a function that gives the log density of one point."""


T = TypeVar("T")


RealLike: TypeAlias = ArrayLike | Sequence["RealLike"]
"""Numbers as users give them: an array, a scalar, or nested lists."""

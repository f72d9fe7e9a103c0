"""The base of jaxmc's immutable pytrees."""

from collections.abc import Iterable
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxmc.core.types import PyTree

_Structure = tuple[tuple[str, ...], tuple[tuple[str, object], ...]]  # Children's names; the rest.


class Node:
    """A pytree of its attributes, each of which can be set once.

    Strings, plain functions and the attributes named in `_static` belong to the structure.
    """

    _static: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_with_keys(
            cls, cls._flatten_with_keys, cls._unflatten, cls._flatten
        )

    def __setattr__(self, name: str, value: object) -> None:
        if name in self.__dict__:
            raise AttributeError(f"{type(self).__name__} is immutable: build a new one.")
        object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        raise AttributeError(f"{type(self).__name__} is immutable: build a new one.")

    @classmethod
    def _unchecked(cls, **attributes: object) -> Self:
        """An instance with these attributes, past the constructor and its checks."""
        node = object.__new__(cls)
        node.__dict__.update(attributes)
        return node

    def _replace(self, **changes: object) -> Self:
        return self._unchecked(**{**self.__dict__, **changes})

    def _flatten(self) -> tuple[list[PyTree], _Structure]:
        names, children, static = [], [], []
        for name, value in sorted(self.__dict__.items()):
            is_function = callable(value) and jax.tree_util.all_leaves([value])
            if name in self._static or is_function or isinstance(value, str):
                static.append((name, value))
            else:
                names.append(name)
                children.append(value)
        return children, (tuple(names), tuple(static))

    def _flatten_with_keys(self) -> tuple[list[PyTree], _Structure]:
        children, structure = self._flatten()
        keys = map(jax.tree_util.GetAttrKey, structure[0])
        return list(zip(keys, children, strict=True)), structure

    @classmethod
    def _unflatten(cls, structure: _Structure, children: Iterable[PyTree]) -> Self:
        node = object.__new__(cls)
        node.__dict__.update(zip(structure[0], children, strict=True))
        node.__dict__.update(structure[1])
        return node


def select(condition: ArrayLike, chosen: PyTree, otherwise: PyTree) -> PyTree:
    """`jnp.where` for each leaf of two pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)

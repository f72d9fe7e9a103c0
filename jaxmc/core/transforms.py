"""What surrounds a call: JAX's transformations and its promotion settings."""

import functools
from collections.abc import Callable
from typing import ParamSpec

import jax
from jax.extend.core import get_opaque_trace_state

from jaxmc.core.types import PyTree, T

P = ParamSpec("P")


with jax.core.eval_context():
    _NO_TRANSFORMATION = get_opaque_trace_state()


def is_direct() -> bool:
    """Whether no transformation is under way."""
    return get_opaque_trace_state() == _NO_TRANSFORMATION


def is_traced(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def standard_promotion(fn: Callable[P, T]) -> Callable[P, T]:
    """Run `fn` under NumPy's promotion rules, however strict the caller's settings are."""

    @functools.wraps(fn)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return fn(*args, **kwargs)

    return wrapper

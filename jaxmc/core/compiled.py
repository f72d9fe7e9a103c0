"""How jaxmc's cores are compiled, and how much they work on at once."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
from jax import lax
from jax.extend.core import get_opaque_trace_state

P = ParamSpec("P")
T = TypeVar("T")

LONG_LOOP = 2**12
"""About the length from which the CPU shares a loop among threads."""

with jax.core.eval_context():
    _NO_TRANSFORMATION = get_opaque_trace_state()


def is_direct() -> bool:
    """Whether no transformation is under way."""
    return get_opaque_trace_state() == _NO_TRANSFORMATION


def lenient(fn: Callable[P, T]) -> Callable[P, T]:
    """Run `fn` under NumPy's promotion rules, however strict the caller's settings are."""

    @functools.wraps(fn)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return fn(*args, **kwargs)

    return wrapper


def compiled(*static: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """`jax.jit` with the named arguments static."""

    def decorate(fn: Callable[P, T]) -> Callable[P, T]:
        @functools.cache
        def jitted(outermost: bool) -> Callable[..., T]:
            # XLA leaves 512-bit registers unused unless asked, and only an outermost jit may ask.
            options = {"xla_cpu_prefer_vector_width": 512} if outermost else None
            return jax.jit(traced, static_argnames=static, compiler_options=options)

        traced = lenient(fn)

        @functools.wraps(fn)
        def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
            return jitted(is_direct())(*args, **kwargs)

        return wrapper

    return decorate


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def batch_elements() -> int:
    """How many numbers one array of a batch holds: about the cache, or enough to fill a GPU."""
    return 2**20 if jax.default_backend() == "cpu" else 2**24


def whole_loops(size: int) -> int:
    """The next multiple of 8. A loop that two threads cannot halve loses its vector instructions.

    The generator makes four numbers at each step, so an even size is not enough.
    """
    return size + -size % 8


def lanes_at_once(lanes: int, lane_elements: int) -> int | None:
    """The `batch_size` of a `lax.map` whose steps fill one batch."""
    fitting = min(lanes, batch_elements() // lane_elements)
    # A divisor leaves no remainder, which would be compiled a second time.
    return next((size for size in range(fitting, 1, -1) if lanes % size == 0), None)


def lanes_in_turn(fn: Callable[..., T], lane_elements: int) -> Callable[..., T]:
    """`fn`, which under `vmap` runs only as many lanes at once as fill one batch.

    The result cannot be differentiated.
    """
    mapped = jax.custom_batching.custom_vmap(fn)

    @mapped.def_vmap
    @lenient
    def in_turn(lanes: int, batched: Any, *args: Any) -> Any:
        leaves, structure = jax.tree.flatten(args)
        flags = jax.tree.leaves(batched)

        def lane(varying: list[jax.Array]) -> T:
            own = iter(varying)
            mixed = [next(own) if flag else x for x, flag in zip(leaves, flags, strict=True)]
            return fn(*jax.tree.unflatten(structure, mixed))

        varying = [x for x, flag in zip(leaves, flags, strict=True) if flag]
        out = lax.map(lane, varying, batch_size=lanes_at_once(lanes, lane_elements))
        return out, jax.tree.map(lambda _: True, out)

    return mapped

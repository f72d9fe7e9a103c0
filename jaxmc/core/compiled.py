"""How jaxmc's cores are compiled, and how they steer XLA's fusion on the CPU."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import get_opaque_trace_state

P = ParamSpec("P")
T = TypeVar("T")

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
        jit = functools.partial(jax.jit, lenient(fn), static_argnames=static)
        # XLA leaves 512-bit registers unused unless asked, and only an outermost jit may ask.
        outermost = jit(compiler_options={"xla_cpu_prefer_vector_width": 512})
        nested = jit()

        @functools.wraps(fn)
        def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
            return (outermost if is_direct() else nested)(*args, **kwargs)

        return wrapper

    return decorate


def when(needed: jax.Array, fn: Callable[[], T]) -> T:
    """`fn()` if `needed`, else zeros of its shape without the work."""
    traced_once = jax.jit(lambda: fn())
    zeros = functools.partial(jax.tree.map, jnp.zeros_like, jax.eval_shape(traced_once))
    return lax.cond(needed, traced_once, zeros)


def stored(fn: Callable[[], T]) -> T:
    """`fn()`, which the CPU computes in a loop of its own and writes to memory.

    XLA's CPU code loses its vector instructions, or recomputes shared work, when a long
    elementwise chain is fused into a reshape, a gather or a sum. It does not fuse across a
    conditional. Other backends see a constant condition and drop it.
    """
    return when(opaque(jnp.bool_(True)), fn)


def opaque(constant: jax.Array) -> jax.Array:
    """A constant whose value only the CPU's compiler does not know."""
    return lax.platform_dependent(constant, cpu=lax.optimization_barrier, default=lambda x: x)


def over_rows(combine: jnp.ufunc, rows: jax.Array) -> jax.Array:
    """Reduce axis 0. A short one is unrolled, since as a reduction it would not vectorise."""
    return functools.reduce(combine, list(rows)) if len(rows) <= 32 else combine.reduce(rows)


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def batch_elements() -> int:
    """How many numbers one array of a batch holds: about the cache, or enough to fill a GPU."""
    return 2**20 if jax.default_backend() == "cpu" else 2**24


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
            return fn(*structure.unflatten(mixed))

        fitting = max(1, min(lanes, batch_elements() // lane_elements))
        # A divisor leaves no remainder, which would be compiled a second time.
        together = next(size for size in range(fitting, 0, -1) if lanes % size == 0)
        varying = [x for x, flag in zip(leaves, flags, strict=True) if flag]
        out = lax.map(lane, varying, batch_size=together if together > 1 else None)
        return out, jax.tree.map(lambda _: True, out)

    return mapped

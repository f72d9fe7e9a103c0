"""User functions as pytrees.

A function is traced at every call, so it sees the current values of what it closes over. Those
values become leaves, and the operations become structure, which `jit` compares by content. New
values therefore reuse the compiled code, and derivatives reach them like any other argument.
"""

import functools
import math
from collections.abc import Callable, Hashable, Iterator
from types import SimpleNamespace
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Literal, jaxprs_in_params

from jaxmc.core.arguments import float_dtype
from jaxmc.core.compiled import is_direct
from jaxmc.core.fingerprint import Fingerprint
from jaxmc.core.node import Node


class Program(Node):
    """`fn` traced for arguments shaped like `specs`. `name` is what the user knows it as."""

    _static = ("code",)

    def __init__(self, name: str, fn: Callable[..., Any], *specs: Any) -> None:
        if not callable(fn):
            raise TypeError(f"{name} must be a function, not {type(fn).__name__}.")
        # A fresh function defeats JAX's trace cache, which knows nothing of closures.
        closed, output = jax.make_jaxpr(functools.partial(fn), return_shape=True)(*specs)
        numbers = [
            np.asarray(atom.val, atom.aval.dtype)
            for eqn in closed.jaxpr.eqns
            for atom in eqn.invars
            if _is_free_number(eqn, atom)
        ]
        copies = [np.array(c) if isinstance(c, np.ndarray) else c for c in closed.consts]
        self.values = [*copies, *numbers]
        self.code = _Code(closed.jaxpr, output, _rules_fingerprint(closed, specs))

    def __call__(self, *args: Any) -> Any:
        return self.code.run(self.values, jax.tree.leaves(args))

    @property
    def output(self) -> Any:
        """The shapes and dtypes of the result."""
        return self.code.output

    @property
    def inputs(self) -> list[Any]:
        """The shapes and dtypes of the arguments' leaves."""
        return [var.aval for var in self.code.jaxpr.invars]

    @property
    def takes_numbers(self) -> bool:
        return not any(jnp.issubdtype(x.dtype, jax.dtypes.prng_key) for x in self.inputs)

    @property
    def reverse_only(self) -> bool:
        """Whether it has a `custom_vjp`, which forward mode cannot pass."""
        equations = self.code.jaxpr.eqns
        nested = (inner for eqn in equations for inner in _nested_equations(eqn))
        return any("custom_vjp" in eqn.primitive.name for eqn in (*equations, *nested))

    def widest(self) -> int:
        """The most elements in any array that one call makes from its arguments."""
        jaxpr = self.code.jaxpr
        varying, widest = set(jaxpr.invars), 1
        for eqn in jaxpr.eqns:
            if any(not isinstance(v, Literal) and v in varying for v in eqn.invars):
                varying.update(eqn.outvars)
                # A transposed copy of a constant is made once for a batch, not for each draw.
                fixed: Any = [v for v in eqn.invars if isinstance(v, Literal) or v not in varying]
                shared = {v.aval.shape for v in fixed}
                inner = [v for e in _nested_equations(eqn) for v in e.outvars]
                shapes = [v.aval.shape for v in eqn.outvars]
                shapes += [v.aval.shape for v in inner if v.aval.shape[::-1] not in shared]
                widest = max(widest, *map(math.prod, shapes), 1)
        return widest


def implied_dtype(name: str, fn: Callable[..., Any]) -> np.dtype:
    """The float dtype that the parameters of a function of one scalar imply."""
    weak = Program(name, fn, jax.ShapeDtypeStruct((), float_dtype(), weak_type=True))
    return float_dtype(*jax.tree.leaves(weak.output))


def programs_in(tree: Any) -> list[Program]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Program))
    return [node for node in nodes if isinstance(node, Program)]


class _Code:
    """A jaxpr that equals every other with the same operations."""

    def __init__(self, jaxpr: Any, output: Any, rules: Hashable) -> None:
        # Only the parts, since a jaxpr may hold on to the values that it closes over.
        parts = ("constvars", "invars", "eqns", "outvars")
        self.jaxpr = SimpleNamespace(**{part: getattr(jaxpr, part) for part in parts})
        self.output = output
        self.structure = jax.tree.structure(output)
        self.key = (self.structure, rules, Fingerprint(jaxpr, omit=_is_free_number))

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Code) and self.key == other.key

    def run(self, values: list[Any], args: list[Any]) -> Any:
        jaxpr, supply = self.jaxpr, iter(values)
        known = {var: next(supply) for var in jaxpr.constvars}
        for var, arg in zip(jaxpr.invars, args, strict=True):
            known[var] = arg if arg.dtype == var.aval.dtype else arg.astype(var.aval.dtype)

        mesh = jax.sharding.get_abstract_mesh()  # Inside shard_map it is not the one traced under.

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, Literal) else known[atom]

        for eqn in jaxpr.eqns:
            inputs = [next(supply) if _is_free_number(eqn, v) else read(v) for v in eqn.invars]
            names = source_info_util.current_name_stack() + eqn.source_info.name_stack
            origin = source_info_util.user_context(eqn.source_info.traceback, name_stack=names)
            with origin, eqn.ctx.manager, jax.sharding.use_abstract_mesh(mesh):
                out = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params))
            outputs = out if eqn.primitive.multiple_results else [out]
            known.update(zip(eqn.outvars, outputs, strict=True))
        return jax.tree.unflatten(
            self.structure, [jnp.asarray(read(v), v.aval.dtype) for v in jaxpr.outvars]
        )


def _is_free_number(eqn: Any, atom: Any) -> bool:
    """Whether `atom` is a float that can change without a compilation.

    Exponents stay fixed, since XLA turns small constant powers into products.
    """
    return (
        isinstance(atom, Literal)
        and jnp.issubdtype(cast(Any, atom.aval).dtype, jnp.floating)
        and eqn.primitive.name != "pow"
        and bool(np.isfinite(atom.val).all())
    )


def _nested_equations(eqn: Any) -> Iterator[Any]:
    for jaxpr in jaxprs_in_params(eqn.params):
        for inner in jaxpr.eqns:
            yield inner
            yield from _nested_equations(inner)


def _rules_fingerprint(closed: ClosedJaxpr, specs: Any) -> Hashable:
    """What the user's own derivative rules compute, where a derivative may be taken."""
    if is_direct() or not Fingerprint(closed.jaxpr).has_user_rules:
        return None

    def pullback(constants: list[Any], *args: Any) -> Any:
        out, back = jax.vjp(lambda c, a: jax.core.eval_jaxpr(closed.jaxpr, c, *a), constants, args)
        return back(out)

    try:
        derivative = jax.make_jaxpr(pullback)(list(closed.consts), *jax.tree.leaves(specs))
    except (TypeError, ValueError, NotImplementedError):
        return object()  # The rules cannot be compared, so nothing compiled is reused.
    return Fingerprint(derivative.jaxpr, constants=derivative.consts)

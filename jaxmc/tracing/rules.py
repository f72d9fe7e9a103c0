"""Comparing custom derivative rules, which a jaxpr holds only as Python functions.

Each rule is traced and compared by what it computes, and so are the user's rules that it calls.
That ends where a rule comes round again. If none does, the deepest are compared by identity.
"""

import functools
import types
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn
from jax.extend.linear_util import WrappedFun

from jaxmc.core.layout import with_leaves
from jaxmc.core.types import PyTree
from jaxmc.tracing.bodies import bind, function_of, nested_equations, type_of
from jaxmc.tracing.fingerprint import (
    RULE_PARAMETERS,
    Fingerprint,
    Identity,
    content,
    fingerprint_of,
)
from jaxmc.tracing.origins import JAX_DIRECTORY, Author, author_of, user_line
from jaxmc.tracing.primitives import Kind, kind_of

_DEEPEST = 4  # The order of derivative to which rules are traced.
_MOST_RULES = 64  # Past this many, rules that call rules are not worth tracing: the cache misses.
_FEW_OPERANDS = 4
_SMALL = 2**12  # The most elements of a JAX array that are read, to compare it by value.
_compiled: "weakref.WeakKeyDictionary[Jaxpr, Hashable]" = weakref.WeakKeyDictionary()


def rules_key(jaxpr: Jaxpr) -> Hashable:
    """Of two jaxprs with equal fingerprints, equal only if all their derivatives are."""
    return _Rules(jaxpr).key


class _Rules:
    def __init__(self, jaxpr: Jaxpr) -> None:
        self.seen: dict[Hashable, int] = {}
        self.key = self._in_jaxpr(jaxpr, 0)

    def _in_jaxpr(self, jaxpr: Jaxpr, order: int) -> Hashable:
        return tuple(key for eqn in jaxpr.eqns for key in self._in_equation(eqn, order))

    def _in_equation(self, eqn: JaxprEqn, order: int) -> Iterator[Hashable]:
        if kind_of(eqn.primitive.name) is Kind.RULE:
            yield self._rule(eqn, order)
        for body in _closed_bodies(eqn.params.values()):
            if not fingerprint_of(body).has_rules:
                continue
            file, name = (eqn.primitive.name == "jit" and function_of(eqn)) or ("", "")
            if author_of(file) is Author.JAXMC and name != "<lambda>":
                # One of jaxmc's cores, whose jaxpr JAX reuses for the same static arguments.
                yield Identity(body)
            elif order == 0 and name:
                # JAX keeps a jitted function's rules with its jaxpr, so these cannot change.
                if body not in _compiled:
                    _compiled[body] = rules_key(body.jaxpr)
                yield _compiled[body]
            else:
                yield self._in_jaxpr(getattr(body, "jaxpr", body), order)

    def _rule(self, eqn: JaxprEqn, order: int) -> Hashable:
        sources = list(_sources(eqn))
        identity = tuple(map(_by_value, sources)) or object()
        if sources and all(map(_cannot_change, sources)):
            return identity
        if (call := (identity, tuple(atom.aval for atom in eqn.invars))) in self.seen:
            return self.seen[call]
        if order > 0 and not _is_users(eqn, sources):
            return None
        if order >= _DEEPEST or (order > 0 and len(self.seen) >= _MOST_RULES):
            return identity if order >= _DEEPEST else object()
        self.seen[call] = len(self.seen)
        keys: list[Hashable] = []
        for moving in _patterns(eqn):
            try:
                closed = _derivative(eqn, moving)
            except Exception:  # A rule may refuse, or work only inside the caller's transformation.
                keys.append(identity)
                continue
            keys.append(Fingerprint(closed.jaxpr, [_on_host(c) for c in closed.consts]))
            keys.append(self._in_jaxpr(closed.jaxpr, order + 1))
        return tuple(keys)


def _closed_bodies(values: PyTree) -> Iterator[Any]:
    for value in values:
        if isinstance(value, Jaxpr | ClosedJaxpr):
            yield value
        elif isinstance(value, tuple | list):
            yield from _closed_bodies(value)


def _is_users(eqn: JaxprEqn, sources: Sequence[Any]) -> bool:
    """Whether the user had a hand in a call. What a library's rule calls follows from that rule."""
    files = (source.__code__.co_filename for source in sources if hasattr(source, "__code__"))
    is_written = Author.USER in map(author_of, files)
    return is_written or any(map(user_line, (eqn, *nested_equations(eqn))))


def _patterns(eqn: JaxprEqn) -> list[list[int]]:
    """The sets of operands to differentiate in. A rule that sees zeros may treat each apart."""
    own = range(eqn.params.get("num_consts", 0), len(eqn.invars))
    floats = [i for i in own if jnp.issubdtype(type_of(eqn.invars[i]).dtype, jnp.inexact)]
    apart = eqn.params.get("symbolic_zeros") and 1 < len(floats) <= _FEW_OPERANDS
    return [floats, *([i] for i in floats if apart)]


def _derivative(eqn: JaxprEqn, moving: Sequence[int]) -> ClosedJaxpr:
    """The closed jaxpr of an equation's derivative in these operands."""

    def derivative(operands: list[Array], directions: list[Array]) -> PyTree:
        def results(values: list[Array]) -> list[Array]:
            return bind(eqn, *with_leaves(operands, zip(moving, values, strict=True)))

        values = [operands[i] for i in moving]
        if not is_reverse:
            return jax.jvp(results, (values,), (directions,))
        out, pullback = jax.vjp(results, values)
        return out, pullback(directions)

    is_reverse = eqn.primitive.name == "custom_vjp_call" or "VJP" in _high_level_name(eqn)
    along = eqn.outvars if is_reverse else [eqn.invars[i] for i in moving]
    directions = [atom.aval.to_tangent_aval() for atom in along]
    return jax.make_jaxpr(derivative)([atom.aval for atom in eqn.invars], directions)


def _high_level_name(eqn: JaxprEqn) -> str:
    return type(eqn.params["_prim"]).__name__ if "_prim" in eqn.params else ""


def _sources(eqn: JaxprEqn) -> Iterator[Any]:
    """The Python functions and static arguments that an equation's rules come down to."""
    if "_prim" in eqn.params:
        yield eqn.params["_prim"]
    for name in RULE_PARAMETERS:
        if name in eqn.params:
            yield from _unwrapped(eqn.params[name], set())


def _unwrapped(value: Any, visited: set[int]) -> Iterator[Any]:
    if id(value) in visited or isinstance(value, jax.custom_jvp | jax.custom_vjp):
        return
    if callable(value):
        visited.add(id(value))
    if isinstance(value, WrappedFun):
        if value.debug_info.traced_for == "custom_vjp fun":  # The body, which is no rule.
            return
        for _, arguments in value.transforms:
            for static in (a for a in arguments if isinstance(a, tuple)):
                yield from (item.val for item in static if hasattr(item, "val"))
        yield from _unwrapped(value.f, visited)
    elif isinstance(value, tuple):
        for item in value:
            yield from _unwrapped(item, visited)
    elif _is_jaxs(value) and value.__closure__:
        held = tuple(cell.cell_contents for cell in value.__closure__)
        is_wrapper = author_of(value.__code__.co_filename) is Author.MACHINERY
        yield from _unwrapped(held, visited) if is_wrapper else (value.__code__, *held)
    elif callable(value):
        yield value


def _is_jaxs(value: Any) -> bool:
    is_function = isinstance(value, types.FunctionType)
    return is_function and value.__code__.co_filename.startswith(JAX_DIRECTORY)


def _cannot_change(source: Any) -> bool:
    plain = isinstance(source, types.CodeType | int | float | str | None)
    return plain or (_is_jaxs(source) and not source.__closure__)


def _by_value(source: Any) -> Hashable:
    if isinstance(source, tuple):
        return tuple(map(_by_value, source))
    if isinstance(source, functools.partial):
        return _by_value((source.func, source.args, *sorted(source.keywords.items())))
    is_high_level = hasattr(source, "expand") and isinstance(source, Hashable)
    return source if isinstance(source, str) or is_high_level else content(source)


def _on_host(constant: Any) -> Any:
    """A rule makes its small arrays afresh at each trace."""
    if not isinstance(constant, jax.Array) or isinstance(constant, jax.core.Tracer):
        return constant
    is_readable = constant.size <= _SMALL and jnp.issubdtype(constant.dtype, jnp.number)
    return np.asarray(constant) if is_readable and constant.is_fully_addressable else constant

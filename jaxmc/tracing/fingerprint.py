"""Comparing traced functions by what they compute."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, cast

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from jaxmc.tracing.bodies import Atom, expansion, function_of
from jaxmc.tracing.knots import interpolates
from jaxmc.tracing.origins import Author, author_of
from jaxmc.tracing.primitives import Kind, kind_of

# Derivative rules are new Python objects at every trace, so they are compared separately.
RULE_PARAMETERS = ("jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd")
_IGNORED = {*RULE_PARAMETERS, "out_trees", "rule"}
_known: "weakref.WeakKeyDictionary[object, Fingerprint]" = weakref.WeakKeyDictionary()


class Fingerprint:
    """Equal for jaxprs with the same operations and constants, whatever their derivative rules.

    `free` picks out the literals that do not count, and `parameters` gives the settings that do.
    """

    def __init__(
        self,
        jaxpr: Jaxpr,
        constants: Sequence[Any] = (),
        free: Callable[[JaxprEqn, Atom], bool] = lambda eqn, literal: False,
        parameters: Callable[[JaxprEqn], dict[str, Any]] = lambda eqn: eqn.params,
    ) -> None:
        self.has_rules = self.interpolates = False
        inputs = [*jaxpr.constvars, *jaxpr.invars]
        numbers = {var: number for number, var in enumerate(inputs)}

        def name(atom: Atom) -> Hashable:
            return (atom.aval, content(atom.val)) if isinstance(atom, Literal) else numbers[atom]

        parts: list[Hashable] = [tuple(v.aval for v in inputs), tuple(map(content, constants))]
        for eqn in jaxpr.eqns:
            operands = tuple(v.aval if free(eqn, v) else name(v) for v in eqn.invars)
            settings = self._settings(eqn, parameters(eqn))
            parts.append((eqn.primitive, operands, settings, eqn.source_info.name_stack))
            for var in eqn.outvars:
                numbers[var] = len(numbers)
        self.parts = (*parts, tuple(map(name, jaxpr.outvars)))
        self.hash = hash(self.parts)

    def __hash__(self) -> int:
        return self.hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Fingerprint) and self.parts == other.parts)

    def _settings(self, eqn: JaxprEqn, parameters: dict[str, Any]) -> Hashable:
        self.has_rules |= kind_of(eqn.primitive.name) is Kind.RULE
        self.interpolates |= interpolates(eqn)
        if eqn.primitive.name == "call_hi_primitive" and (closed := expansion(eqn)) is not None:
            return type(parameters["_prim"]).__name__, self._parameter(closed)
        # A library's function may be trusted where the same operations of a user's are not.
        function = function_of(eqn)
        owner = function if function and author_of(function[0]) is not Author.USER else None
        settings = ((k, self._parameter(v)) for k, v in parameters.items() if k not in _IGNORED)
        return owner, *settings

    def _parameter(self, value: object) -> Hashable:
        if isinstance(value, Jaxpr | ClosedJaxpr):
            inner = fingerprint_of(value)
            self.has_rules |= inner.has_rules
            self.interpolates |= inner.interpolates
            return inner
        if isinstance(value, tuple | list):
            return tuple(map(self._parameter, value))
        return value if isinstance(value, Hashable) else content(value)


def fingerprint_of(body: Jaxpr | ClosedJaxpr) -> Fingerprint:
    """That of a jaxpr, open or closed, kept for as long as the jaxpr lives."""
    if body not in _known:
        _known[body] = Fingerprint(
            cast(Jaxpr, getattr(body, "jaxpr", body)), getattr(body, "consts", ())
        )
    return _known[body]


def content(value: object) -> Hashable:
    """Numbers by value, and anything else by identity."""
    if isinstance(value, np.ndarray | np.generic | int | float | complex):
        array = np.asarray(value)
        return array.dtype, array.shape, array.tobytes()
    return object() if isinstance(value, jax.core.Tracer) else Identity(value)


class Identity:
    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self.value is other.value

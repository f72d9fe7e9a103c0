"""Comparing traced functions by what they compute."""

import os
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

JAX_DIRECTORY = os.path.dirname(jax.__file__) + os.sep
JAXMC_DIRECTORY = os.path.dirname(os.path.dirname(__file__)) + os.sep

# Derivative rules are new Python objects at every trace, so they are compared separately.
_RULE_PARAMETERS = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees", "rule"}
_known: "weakref.WeakKeyDictionary[Any, Fingerprint]" = weakref.WeakKeyDictionary()


class Fingerprint:
    """Equal for jaxprs with the same operations and constants, but for the literals omitted."""

    def __init__(
        self,
        jaxpr: Jaxpr,
        constants: Sequence[Any] = (),
        omit: Callable[[Any, Any], bool] = lambda eqn, literal: False,
    ) -> None:
        self.has_user_rules = False
        inputs = [*jaxpr.constvars, *jaxpr.invars]
        numbers = {var: number for number, var in enumerate(inputs)}

        def name(atom: Any) -> Hashable:
            return (atom.aval, _content(atom.val)) if isinstance(atom, Literal) else numbers[atom]

        parts: list[Hashable] = [tuple(v.aval for v in inputs), tuple(map(_content, constants))]
        for eqn in jaxpr.eqns:
            operands = tuple(v.aval if omit(eqn, v) else name(v) for v in eqn.invars)
            parts.append(
                (eqn.primitive, operands, self._parameters(eqn), eqn.source_info.name_stack)
            )
            for var in eqn.outvars:
                numbers[var] = len(numbers)
        self.parts = (*parts, tuple(map(name, jaxpr.outvars)))
        self.hash = hash(self.parts)

    def __hash__(self) -> int:
        return self.hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Fingerprint) and self.parts == other.parts)

    def _parameters(self, eqn: Any) -> Hashable:
        if "call_jaxpr" in eqn.params and _RULE_PARAMETERS & eqn.params.keys():
            source = eqn.params["call_jaxpr"].jaxpr.debug_info.func_src_info
            self.has_user_rules |= JAX_DIRECTORY not in source and JAXMC_DIRECTORY not in source
        return tuple(
            (name, self._parameter(value))
            for name, value in eqn.params.items()
            if name not in _RULE_PARAMETERS
        )

    def _parameter(self, value: Any) -> Hashable:
        if isinstance(value, Jaxpr | ClosedJaxpr):
            if value not in _known:
                jaxpr: Any = getattr(value, "jaxpr", value)
                _known[value] = Fingerprint(jaxpr, getattr(value, "consts", ()))
            self.has_user_rules |= _known[value].has_user_rules
            return _known[value]
        if isinstance(value, tuple | list):
            return tuple(map(self._parameter, value))
        return value if isinstance(value, Hashable) else _content(value)


def _content(value: Any) -> Hashable:
    if isinstance(value, np.ndarray | np.generic | int | float | complex):
        array = np.asarray(value)
        return array.dtype, array.shape, array.tobytes()
    return _Identity(value)


class _Identity:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.value is other.value

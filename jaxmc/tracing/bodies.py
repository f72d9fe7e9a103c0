"""The jaxprs inside an equation, in a form that does not depend on the version of JAX."""

from collections.abc import Iterable, Iterator
from typing import cast

import jax
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params
from jax.typing import ArrayLike

from jaxmc.core.types import PyTree

Atom = Var | Literal


def bodies(eqn: JaxprEqn) -> list[Jaxpr]:
    if eqn.primitive.name != "call_hi_primitive":
        return list(jaxprs_in_params(eqn.params))
    closed = expansion(eqn)
    return [] if closed is None else [closed.jaxpr]


def expansion(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """The closed jaxpr that one of JAX's high-level primitives stands for, if it can be traced."""
    primitive = eqn.params["_prim"]

    def expand(*leaves: Array) -> PyTree:
        return primitive.expand(*jax.tree.unflatten(primitive.in_tree, leaves))

    try:
        return jax.make_jaxpr(expand)(*(atom.aval for atom in eqn.invars))
    except Exception:  # It is anyone's code, and callers assume the worst of it.
        return None


def scan_layout(eqn: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constant, and how many after those are carried."""
    if "ft_in" not in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    constants, carried = eqn.params["ft_in"].unpack()[:2]
    return len(constants), len(carried)


def nested_equations(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    for jaxpr in jaxprs_in_params(eqn.params):
        for inner in jaxpr.eqns:
            yield inner
            yield from nested_equations(inner)


def dependents(jaxpr: Jaxpr, inputs: Iterable[Var]) -> set[Var]:
    """These variables, and the results of every equation that they reach."""
    reached = set(inputs)
    for eqn in jaxpr.eqns:
        if any(is_among(atom, reached) for atom in eqn.invars):
            reached.update(eqn.outvars)
    return reached


def is_among(atom: Atom, variables: set[Var]) -> bool:
    return not isinstance(atom, Literal) and atom in variables  # A literal has no hash.


def function_of(eqn: JaxprEqn) -> tuple[str, str] | None:
    """The file and the name of the function that a jit or a custom derivative wraps."""
    body = eqn.params.get("jaxpr" if eqn.primitive.name == "jit" else "call_jaxpr")
    if body is None:
        return None
    name, _, where = getattr(body, "jaxpr", body).debug_info.func_src_info.partition(" at ")
    return where.rpartition(":")[0], name


def bind(eqn: JaxprEqn, *operands: ArrayLike) -> list[Array]:
    """The results of an equation for these operands."""
    out = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return out if eqn.primitive.multiple_results else [out]


def type_of(atom: Atom) -> ShapedArray:
    return cast(ShapedArray, atom.aval)

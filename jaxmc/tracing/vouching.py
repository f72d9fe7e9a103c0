"""Reading the trust in an equation, from the marks around it and from the function that made it.

See `jaxmc.core.marks` for the orders of trust.
"""

import functools
import inspect
import operator
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

from jaxmc.core.marks import OWN_SCOPES, USER_SCOPE
from jaxmc.tracing.bodies import function_of, nested_equations
from jaxmc.tracing.origins import Author, frames
from jaxmc.tracing.vouched import VOUCHED, Vouch

REPEATED_KNOTS = "jaxmc_repeated_knots"
"""The scope in which `interp` is not trusted."""


class Marked(NamedTuple):
    """What the scopes around an equation say of it."""

    by_jaxmc: float = 0
    by_user: float = 0
    derivatives: int = 0  # How many the integrand itself takes of it. Each one lowers later trust.
    repeated_knots: bool = False

    def inside(self, eqn: JaxprEqn) -> "Marked":
        marked = self
        for entry in eqn.source_info.name_stack.stack:
            if entry.name == "jvp":
                marked = marked._replace(derivatives=marked.derivatives + 1)
            elif entry.name in OWN_SCOPES:
                order = OWN_SCOPES[entry.name] - marked.derivatives
                marked = marked._replace(by_jaxmc=max(marked.by_jaxmc, order))
            elif entry.name.startswith(USER_SCOPE):
                order = int(entry.name.removeprefix(USER_SCOPE)) - marked.derivatives
                marked = marked._replace(by_user=max(marked.by_user, order))
            elif entry.name == REPEATED_KNOTS:
                marked = marked._replace(repeated_knots=True)
        return marked


def vouch_for_call(eqn: JaxprEqn) -> Vouch | None:
    """The trust in the library function that a jit or a custom derivative wraps."""
    vouch = _loaded().get(function_of(eqn))
    if vouch is None or len(eqn.invars) > vouch.most_operands:
        return None
    if vouch.unless and any(e.primitive.name == vouch.unless for e in nested_equations(eqn)):
        return None
    is_smoother = vouch.smoother_alone and len(eqn.invars) == 1
    return vouch._replace(order=vouch.order + 1) if is_smoother else vouch


def vouch_by_frames(path: Sequence[JaxprEqn]) -> Vouch | None:
    """The trust in the outermost named function that reached an equation through no user's code."""
    table, found = _loaded(), None
    for eqn in reversed(path):
        for author, code, _ in frames(eqn):
            if author in (Author.USER, Author.JAXMC):
                return found
            vouch = table.get((code.co_filename, code.co_qualname))
            found = vouch if vouch is not None and vouch.is_unconditional else found
    return found


def resolve(name: str) -> Any:
    """The function with this name, written `module:function`, or None until it is imported."""
    module, _, attributes = name.partition(":")
    try:
        found = operator.attrgetter(attributes)(sys.modules[module])
    except (KeyError, AttributeError):
        return None
    return inspect.unwrap(getattr(found, "_func", found))


_MODULES = {name.partition(":")[0] for name in VOUCHED}


def _loaded() -> dict[Any, Vouch]:
    return _by_source(frozenset(_MODULES & sys.modules.keys()))


@functools.cache
def _by_source(modules: frozenset[str]) -> dict[Any, Vouch]:
    codes = {name: getattr(resolve(name), "__code__", None) for name in VOUCHED}
    return {(c.co_filename, c.co_qualname): VOUCHED[name] for name, c in codes.items() if c}

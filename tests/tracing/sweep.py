"""Calling every public function of a module along a line, and looking for breaks numerically."""

import functools
import inspect
import math
import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.tracing.bodies import nested_equations
from jaxmc.tracing.hazards import DRAW
from jaxmc.tracing.jumps import analyse
from jaxmc.tracing.primitives import Kind, kind_of
from jaxmc.tracing.program import Program

# No grid point is a round number, where a function may have one special value.
GRID = np.linspace(-3.1, 3.3, 2048) + 1e-4 * math.pi
STEP = GRID[1] - GRID[0]
SLOPES = np.array([[1.0, -0.7, 0.4], [0.2, -1.1, 0.3], [0.5, 0.1, 0.9]])
LEVELS = np.array([[0.0, 0.3, -0.5], [0.6, 0.2, 0.1], [-0.3, 0.4, 0.8]])
FIXED = np.array([[0.6, 1.5, 2.0], [0.7, 2.5, 0.4], [1.2, 0.3, 3.0]])
STATIC = {"axis": 0, "axes": (0,), "dimension": 0, "kth": 1, "num_classes": 3, "deg": 1}
# These do not converge outside their domain, or take no float for a power.
_BY_HAND = {"jax.scipy.special.exp1", "jax.scipy.special.expn", "jax.scipy.sparse.linalg.cg"}
_BY_HAND |= {"jax.lax.integer_pow"}
_POLYNOMIAL = {"add", "sub", "mul", "neg", "concatenate", "pad", "reduce_sum", "dot_general", "jit"}
_POLYNOMIAL |= {
    "iota",
    "stack",
    "cumsum",
    "square",
    "reduce_prod",
    "complex",
    "real",
    "imag",
    "fft",
}
_TOGETHER = 40  # Functions in one compiled program.


def public_functions(module):
    """By name, those of a module and of its public submodules."""
    for name, value in sorted(vars(module).items()):
        if name.startswith("_") or isinstance(value, type):
            continue
        if isinstance(value, types.ModuleType):
            if value.__name__ == f"{module.__name__}.{name}":
                yield from public_functions(value)
        elif callable(value) and getattr(value, "__module__", "jax").startswith("jax"):
            yield f"{module.__name__}.{name}", value


def trace(fn):
    return Program("f", fn, jax.ShapeDtypeStruct((), jnp.result_type(float)))


def programs_of(name, fn, move=lambda y: y):
    """`fn` with each required argument in turn moving: vectors, else matrices, else numbers."""
    names = [] if name in _BY_HAND else _required(fn)
    for shape in (np.s_[0], np.s_[:], np.s_[0, 0]):
        found = {}
        for which in (i for i, argument in enumerate(names) if argument not in STATIC):

            def along(y, which=which, shape=shape):
                fixed = (STATIC.get(n, FIXED[shape] + i / 4) for i, n in enumerate(names))
                moving = move(SLOPES[shape] * y + LEVELS[shape])
                return fn(*(moving if i == which else x for i, x in enumerate(fixed)))

            try:
                with warnings.catch_warnings(action="ignore"):
                    found[f"{name}({names[which]})"] = trace(along)
            except Exception:
                continue
        if found:
            return found
    return {}


def _required(fn):
    if isinstance(fn, jnp.ufunc):
        return ["x", "y"][: fn.nin]
    try:
        parameters = inspect.signature(getattr(fn, "fun", fn)).parameters.values()
    except (TypeError, ValueError):
        return []
    plain = (p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
    return [p.name for p in plain if p.default is p.empty]


def claimed_order(program, result=None):
    """That of the lowest derivative in which the analysis finds a jump; 2 for none below that."""

    def chosen(program, y):
        return program(y) if result is None else jax.tree.leaves(program(y))[result]

    found = analyse(chosen, program, program.inputs[0])
    return min([b.order for b in found.jumps + found.kinks if DRAW in b.moved_by] + [2])


def equations(program):
    for eqn in program.code.jaxpr.eqns:
        yield eqn
        yield from nested_equations(eqn)


def is_polynomial(program):
    names = {eqn.primitive.name for eqn in equations(program)} - _POLYNOMIAL
    return all(kind_of(name) in (Kind.COPY, Kind.PICK) for name in names) and all(
        jnp.issubdtype(leaf.dtype, jnp.inexact) for leaf in jax.tree.leaves(program.output)
    )


def measured_orders(programs):
    """For each result of each program: 0 if it jumps on the grid, 1 if it bends, and else 2."""
    for start in range(0, len(programs), _TOGETHER):
        for results in _evaluate(programs[start : start + _TOGETHER], GRID):
            yield [_order(np.asarray(leaf)) for leaf in results]


@jax.jit
def _evaluate(programs, grid):
    return jax.lax.map(lambda y: [jax.tree.leaves(program(y)) for program in programs], grid)


def _order(values):
    values = values.reshape(len(GRID), -1)
    values = np.hstack([values.real, values.imag]) if np.iscomplexobj(values) else values * 1.0
    with np.errstate(all="ignore"):
        values = np.where(abs(values) < 1e8, values, np.nan)  # As on one side of exp(1/x).
        size = 1 + abs(values[1:])
        if _leaps(values, 1e-4 * size):
            return 0
        return 1 if _leaps(np.diff(values, axis=0) / STEP, 1e-2 * size[1:]) else 2


def _leaps(values, least):
    """Whether one change dwarfs those near it, which do not grow towards it as at a pole."""
    changes = abs(np.diff(values, axis=0))

    def shifted(array, by):
        return array[9 + by : len(array) - 9 + by]

    near, far = (np.maximum(shifted(changes, -k), shifted(changes, k)) for k in (3, 9))
    window = functools.reduce(np.add, (shifted(changes, k) for k in range(-3, 4)))
    is_leap = shifted(changes, 0) > 8 * near + shifted(least, 0)
    return np.any(is_leap & (near <= 1.3 * far + 1e-3 * shifted(least, 0)) & np.isfinite(window))

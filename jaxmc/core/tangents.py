"""Guards on a derivative as it passes: against underflow, and against NaN that nobody explains."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxmc.core.derivatives import is_moving, with_jvp
from jaxmc.core.status import MonteCarloError
from jaxmc.core.transforms import is_direct
from jaxmc.core.types import PyTree, T

NAN_DERIVATIVE = (
    "The value is finite, but its derivative is NaN. Some draw meets an infinite slope times zero, "
    "as in sqrt(maximum(v, 0)) or in the branch of a where that is not taken: keep the argument "
    "inside the domain, as in sqrt(maximum(v, 1e-30))."
)


def scale_tangents(tangents: T, factor: Array) -> T:
    """Each tangent that is not a symbolic zero, times `factor`."""
    return jax.tree.map(lambda t: t * factor.astype(t.dtype) if is_moving(t) else t, tangents)


def poison_tangents(tangents: T, valid: Array) -> T:
    """NaN unless `valid`. In reverse mode a mask on the way would wipe out NaN from the result."""
    return scale_tangents(tangents, jnp.where(valid, 1, jnp.nan))


def watch_derivative(tree: T, reverse: bool) -> T:
    """`tree`, whose concrete tangents (or with `reverse`, cotangents) raise if they hold NaN."""

    def rule(_: Array, __: PyTree, tangents: PyTree) -> Array:
        return _watch.bind(tangents[0], armed=not reverse)

    def watched(leaf: Array) -> Array:
        bare = isinstance(leaf, jax.core.Tracer) and leaf.to_concrete_value() is not None
        return with_jvp(lambda x: x, rule)(leaf) if bare else leaf

    return tree if is_direct() else jax.tree.map(watched, tree)


# Only a primitive sees a concrete cotangent without giving up forward mode, as custom_vjp would.
_watch = Primitive("jaxmc_watch_derivative")


@_watch.def_impl
def _(tangent: Array, armed: bool) -> Array:
    if armed and np.isnan(tangent).any():
        raise MonteCarloError(NAN_DERIVATIVE)
    return tangent


_watch.def_abstract_eval(lambda tangent, armed: tangent)
ad.deflinear2(_watch, lambda cotangent, _, armed: [_watch.bind(cotangent, armed=not armed)])
batching.primitive_batchers[_watch] = lambda args, axes, armed: (args[0], axes[0])
mlir.register_lowering(_watch, mlir.lower_fun(lambda tangent, armed: tangent, False))

"""Quantiles by bisection on the floats, with implicit derivatives."""

from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmc.core.derivatives import implicit
from jaxmc.core.types import Mask, PyTree, Scalar
from jaxmc.distributions.line import as_integer, inner_point
from jaxmc.kernels.search import first_float, first_integer

if TYPE_CHECKING:
    from jaxmc.distributions.univariate import Univariate


def bisect(
    dist: "Univariate", log_p: Array, upper: Mask, bracket: tuple[Scalar, Scalar] | None = None
) -> Array:
    """The first point in `bracket`, or in the support, whose tail has passed `log_p`."""
    dist, target = lax.stop_gradient((dist, log_p))
    shape = np.broadcast_shapes(target.shape, dist._point_shape)
    low, high = (
        jnp.broadcast_to(end, shape) for end in lax.stop_gradient(bracket or dist.support())
    )
    # Rounding must not move a level that a step of the CDF meets exactly to the next step.
    slack = 4 * jnp.finfo(target.dtype).eps * (1 - target) if dist._discrete else 0

    def reached(x: Array) -> Array:
        found = dist._log_tail_anywhere(x, upper)
        # A formula that overflows far out must not draw the search towards it.
        overflow = jnp.isnan(found) & (x > inner_point(low, high))
        return jnp.where(upper, found <= target + slack, found >= target - slack) | overflow

    if dist._discrete:
        return first_integer(reached, as_integer(low) - 1, as_integer(high))
    low, high = low.astype(target.dtype), high.astype(target.dtype)
    root = first_float(reached, low, high)
    if not dist._may_have_atoms:
        return root
    # The search leaves out `low`, and cannot tell 0 from the flushed floats below it.
    return jnp.where(reached(low), low, jnp.where(root == 0, 0, root))


def by_search(dist: "Univariate", log_p: Array, upper: Mask) -> Array:
    """The same point, which moves so that its tail keeps to `log_p`."""
    root, given = bisect(dist, log_p, upper), (dist, upper, log_p)
    if dist._discrete:
        return root
    if not dist._may_have_atoms:
        return implicit(tail_excess, root, given)
    mass, drift = dist._atom_at(root)
    sloping = implicit(_tail_excess_off_atoms, root, (given, lax.stop_gradient(mass) > 0))
    return jnp.where(mass > 0, root + drift, sloping)


def tail_excess(x: Array, given: tuple["Univariate", Array, Array]) -> Array:
    dist, upper, log_tail = given
    return dist._log_tail_anywhere(x, upper) - log_tail


def _tail_excess_off_atoms(x: Array, given: PyTree) -> Array:
    """At an atom the slope may be zero, and its inverse would spoil a masked derivative."""
    return jnp.where(given[1], x, tail_excess(x, given[0]))

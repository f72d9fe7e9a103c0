"""What a finished table shows about its function: atoms, valleys, spikes, and jumps that move."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmc.core.layout import with_leaves
from jaxmc.distributions.tables.cells import Cells, Halves, children, geometry_of
from jaxmc.distributions.tables.measures import Measure
from jaxmc.distributions.tables.refine import Partition
from jaxmc.kernels.packing import take
from jaxmc.special.elementary import log, polynomial

_STEEPER = 64  # An atom holds this many times what the slope beside it accounts for.
_GROUPS = 128  # Of probes. Each lies in one cell, and shares its lookups.
_MISMATCH = 1.5  # The factor by which a table may miss the density at a probe.
_LEAST_STEP = 1e-4
_NUDGE = 1e-2  # The relative change in the parameters that shows whether a jump moves.


def atoms_of(measure: Measure, cells: Cells, mass: Array) -> Array:
    """Which cells of a CDF's table hold a jump, rather than one float's worth of a steep slope."""
    slope = jnp.exp(measure.log_density(jnp.stack([cells.inner, cells.outer]))).min(axis=0)
    spacing = jnp.maximum(
        abs(cells.outer) * jnp.finfo(mass.dtype).eps, abs(cells.outer - cells.inner)
    )
    spacing = jnp.where(cells.sliver & (abs(cells.inner) < 1e-30), abs(cells.inner), spacing)
    sudden = (mass > _STEEPER * slope * spacing) & (mass > 16 * jnp.finfo(mass.dtype).eps)
    return cells.used & cells.atom & sudden


def has_valley(cells: Cells, mass: Array, least_tail: float) -> Array:
    """A quick test, which errs towards yes, for a gap or a deep dip between two modes."""
    width = abs(cells.outer - cells.inner)
    tail = jnp.minimum(jnp.cumsum(mass), lax.cumsum(mass, reverse=True) - mass)
    wide = (width > 0) & ~cells.sliver & cells.used
    density = jnp.where(wide, mass / width, 0)
    ridge = jnp.minimum(lax.cummax(density), lax.cummax(density, reverse=True))
    left, right = jnp.minimum(cells.inner, cells.outer), jnp.maximum(cells.inner, cells.outer)
    gap = jnp.append(left[1:] - right[:-1], 0)
    beyond = jnp.append(lax.cummax(density, reverse=True)[1:], 0)
    dip = wide & (density < 1e-2 * ridge) & (width * ridge > 1e-4 * tail)
    apart = gap * jnp.minimum(lax.cummax(density), beyond) > 1e-3 * tail
    return jnp.any((dip | apart) & (tail > least_tail) & cells.used)


def find_spike(measure: Measure, partition: Partition, halves: Halves, probes: int) -> Array:
    """A point at which the density is far from the table's, or NaN.

    The scan's probes are spread over every scale. These are spread evenly over the mass.
    """
    cells, (mass, coefficients, _, _) = partition.cells, partition.inverse
    share = mass / mass.sum()
    # A lighter cell may hold a jump, and meet the tolerance all the same.
    probed = ~cells.atom & (share > 100 * partition.u_error)
    counts = jnp.where(probed, jnp.round(share * _GROUPS), 0).astype(jnp.int32)
    cell, place, count, used = children(counts, cells.half, _GROUPS + _GROUPS // 4)
    parts = (geometry_of(cells, halves), coefficients, mass)
    geometry, own, own_mass = jax.tree.map(lambda part: take(part, cell), parts)
    each = probes // _GROUPS
    offsets = ((np.arange(each) + 0.5) / each).astype(mass.dtype)[:, None]
    tau = (place + offsets) / count
    x = geometry.at(tau * polynomial(own, tau))
    slope = polynomial([(k + 1) * c for k, c in enumerate(own)], tau) * geometry.span
    stretch = log(abs(x - geometry.anchor) * slope / own_mass)
    suspect = abs(measure(x) + stretch - partition.log_unit) > math.log(_MISMATCH)
    found = jnp.where(used & suspect, x, -jnp.inf).max()
    return jnp.where(found > -jnp.inf, found, jnp.nan)


def unnamed_jump_moves(
    measure: Measure, moving: frozenset[int], cells: Cells, halves: Halves, mass: Array
) -> Array:
    """Whether a jump between the knots leaves its cell when the moving leaves change a little."""
    t = jnp.array([[-1], [0], [1], [2]], mass.dtype)
    x = jnp.where(t == 1, cells.outer, geometry_of(cells, halves).at(t))

    def steps(measure: Measure) -> Array:
        return abs(jnp.diff(jnp.nan_to_num(measure(x), nan=-1e30).clip(-1e30, 1e30), axis=0))

    before, step, after = steps(measure)
    jumps = (step > _LEAST_STEP) & (before + after < step / 4) & (mass > 0) & ~cells.sliver

    def nudged(number: int) -> Array:
        leaf = jax.tree.leaves(measure)[number]
        irregular = 1.5 + np.cos((number + np.arange(leaf.size)) ** 2.0).reshape(leaf.shape)
        return leaf + _NUDGE * irregular.astype(leaf.dtype) * jnp.where(leaf == 0, 1, leaf)

    moved = with_leaves(measure, ((number, nudged(number)) for number in moving))
    return jnp.any(jumps & (steps(moved)[1] < step / 4))

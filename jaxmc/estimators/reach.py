"""Finding known target mass that a proposal cannot reach."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxmc.core.arguments import elements
from jaxmc.core.layout import shapes_of
from jaxmc.core.types import PyTree, Scalar
from jaxmc.distributions.batched import Batched
from jaxmc.distributions.density import Density
from jaxmc.distributions.line import strictly_between
from jaxmc.distributions.target import LogDensity
from jaxmc.kernels.barriers import compute_if_any
from jaxmc.kernels.sizes import batch_elements
from jaxmc.points.stream import Stream
from jaxmc.statistics.weights import log_weights_at

_PER_OCTAVE = 2


def unreached(
    target: Density,
    proposal: Batched,
    stream: Stream,
    n: int,
    size: Callable[[PyTree], Array] | None = None,
) -> Scalar:
    """A rough ∫ size · p over where the proposal is zero; without `size`, the mass there.

    The mass of a bare function is not known, so for one this is 0.
    """
    if isinstance(target, LogDensity) or proposal._covers_space:
        return 0.0
    found = [_weigh(proposal, *probe, size) for probe in _probes(target, proposal, stream, n)]
    return jnp.max(jnp.stack(found), axis=0) if found else 0.0


def _probes(
    target: Density, proposal: Batched, stream: Stream, n: int
) -> list[tuple[PyTree, Array]]:
    """Sets of points, with the log of the target mass that each stands for."""
    probes, point = [], proposal._point
    count = max(16, min(max(256, n // 64), 2**14, batch_elements() // elements(point)))
    if survey := target._survey(stream, count, point):
        probes.append(survey)
    if shapes_of(point) == () and not target._discrete:
        # Draws miss a thin tail, so also step out from each end of the proposal's support.
        ends = jnp.stack([jnp.asarray(end, proposal._dtype) for end in proposal.support()])
        finite = jnp.isfinite(ends)
        ends = jnp.where(finite, ends, 0)
        scale = jnp.where(finite.all(), ends[1] - ends[0], 1 + abs(ends).max())
        steps = scale * 2 ** (jnp.arange(-20 * _PER_OCTAVE, 24 * _PER_OCTAVE) / _PER_OCTAVE)
        x = (ends[:, None] + jnp.array([[-1], [1]]) * steps).astype(ends.dtype).ravel()
        widths = jnp.where(finite[:, None], steps * jnp.log(2) / _PER_OCTAVE, 0).ravel()
        probes.append((x, target._log_density(x) + jnp.log(widths)))
    return probes


def _weigh(
    proposal: Batched, points: PyTree, log_mass: Array, size: Callable[[PyTree], Array] | None
) -> Array:
    mass = jnp.where(proposal._log_density(points) == -jnp.inf, jnp.exp(log_mass), 0)
    mass = jnp.nan_to_num(mass)
    if size is None:
        return mass.sum()
    return compute_if_any(
        jnp.any(mass > 0), lambda: jnp.nan_to_num(size(points) * mass).sum(axis=1)
    )


def misweighted(
    target: Density,
    proposal: Batched,
    stream: Stream,
    size: Callable[[PyTree], Array] | None = None,
    log_total: Scalar = 0,
) -> Scalar:
    """The error in ∫ size · p, over exp(log_total), from draws too near a pole for the dtype.

    They are all weighted at the nearest float, r from the edge. If p and q go as the powers α − 1
    and β − 1 of the distance, their share is taken for p r/β when it is p r/α.
    """
    if not proposal._has_poles:
        return 0.0
    if shapes_of(proposal._point) != ():
        return _piled_up(target, proposal, stream, size, log_total)
    low, high = (jnp.asarray(end, proposal._dtype) for end in proposal.support())
    ends = jnp.stack([low, high])
    gaps = jnp.where(jnp.isfinite(ends), strictly_between(ends, low, high) - ends, jnp.nan)
    near, far = ends + gaps, ends + 16 * gaps

    def power(log_density: Callable[[Array], Array]) -> Array:
        return 1 + (log_density(far) - log_density(near)) / jnp.log(16)

    def log_height(x: Array) -> Array:
        return target._log_density(x) + (0 if size is None else jnp.log(size(x)))

    alpha, beta = jnp.maximum(power(log_height), 1e-3), power(proposal._log_density)
    errors = jnp.exp(log_height(near) + jnp.log(abs(gaps)) - log_total) * abs(1 / alpha - 1 / beta)
    return jnp.where((beta < 0.99) & (errors >= 0), errors, 0).sum(axis=-1)


def _piled_up(
    target: Density,
    proposal: Batched,
    stream: Stream,
    size: Callable[[PyTree], Array] | None,
    log_total: Scalar,
) -> Array:
    """The same for arrays, roughly: the part on draws whose weight changes at an edge."""
    count = max(16, min(1024, batch_elements() // proposal._width))
    x, (low, high) = proposal._draw(stream, count), proposal.support()
    first, last = (strictly_between(jnp.full((), end, x.dtype), low, high) for end in (low, high))
    inward = jnp.where(
        x <= first, low + 16 * (x - low), jnp.where(x >= last, high - 16 * (high - x), x)
    )
    logs = log_weights_at(target, proposal, x)
    suspect = abs(log_weights_at(target, proposal, inward) - logs) > 1e-3
    shares = jnp.where(suspect, jnp.exp(logs - log_total) * (1 if size is None else size(x)), 0)
    # A few such draws are what any mild pole gives.
    return jnp.where(suspect.sum() >= 8, shares.mean(axis=-1), 0)

"""One fixed batch of proposals, each tested against the bound and against a uniform."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxmc.core.arguments import as_count, as_key, as_mesh, as_scalar
from jaxmc.core.derivatives import poison
from jaxmc.core.status import Status, first_fault, flag, report
from jaxmc.core.types import DistributionLike, PyTree, TargetLike
from jaxmc.distributions.batched import Batched
from jaxmc.distributions.density import Density
from jaxmc.distributions.sampling import draw
from jaxmc.distributions.target import as_target_and_proposal
from jaxmc.estimators.reach import unreached
from jaxmc.kernels.barriers import materialize
from jaxmc.kernels.compiled import compiled
from jaxmc.kernels.devices import share_of
from jaxmc.kernels.memory import require_room
from jaxmc.kernels.sizes import vector_length
from jaxmc.points.stream import Stream, on_each_device
from jaxmc.rejection.draws import Draws
from jaxmc.special.elementary import log_above
from jaxmc.statistics.pareto import hides_rounding
from jaxmc.statistics.weights import log_weights_at

_MOST_DOUBT = 1e-3  # A log ratio further past the bound is a violation, even if rounding made it.
_REACH = 50  # A log ratio further below the bound is never accepted.


def rejection_mask(
    key: Array,
    target: TargetLike,
    proposal: DistributionLike,
    *,
    n: int,
    log_m: ArrayLike,
    mesh: Mesh | None = None,
) -> Draws:
    """n proposals in one pass, with a mask of those for which U < p/(M q).

    The accepted rows follow the target exactly, provided that p ≤ M q everywhere. Every proposal is
    checked against that bound. The shapes are fixed, so this suits `vmap`.

    Args:
        key: A PRNG key.
        target: A distribution, or a function that gives log p at one point, up to a constant.
        proposal: The distribution q.
        n: The number of proposals.
        log_m: log M.
        mesh: Devices that each make and keep an equal share of the rows.

    Returns:
        `Draws` with all n proposals, and the mask as `accepted`.

    Raises:
        MonteCarloError: If a proposal has p > M q or a NaN density, or q misses part of a known
            target.
        ValueError: If the draws would not fit in memory, or the mesh does not divide n.

    Examples:
        >>> semicircle = lambda x: 0.5 * jnp.log1p(-x**2)
        >>> draws = mc.rejection_mask(key, semicircle, mc.Uniform(-1, 1), n=10**6, log_m=jnp.log(2))
        >>> round(float(4 * draws.acceptance_rate), 2)
        3.14

    References:
        von Neumann (1951), "Various techniques used in connection with random digits".
    """
    key, n, mesh = as_key(key), as_count("n", n), as_mesh(mesh)
    density, source = as_target_and_proposal(target, proposal, key)
    require_room("n", n, source._point, mesh.size if mesh else 1)
    draws = _mask(key, density, source, as_scalar("log_m", log_m, source._dtype), n, mesh)
    report(draws.status, draws._detail)
    return draws


class Trial(NamedTuple):
    points: PyTree
    accepted: Array
    largest: Array  # The largest log p/q beyond doubt from rounding; inf if any is NaN.


def sure_log_weights(
    target: Density, proposal: Batched, points: PyTree, most_doubt: float = _MOST_DOUBT
) -> tuple[Array, Array]:
    """log p/q, and the same less what rounding could have added, up to `most_doubt`."""
    below = proposal._log_density(points)
    ratio = log_weights_at(target, proposal, points, below).astype(proposal._dtype)
    size = 1 + abs(ratio + below) + abs(below)
    doubt = jnp.minimum(8 * jnp.finfo(ratio.dtype).eps * size, most_doubt)
    return ratio, jnp.where(jnp.isinf(ratio), ratio, ratio - doubt).astype(ratio.dtype)


def trial(stream: Stream, target: Density, proposal: Batched, log_m: Array, size: int) -> Trial:
    drawn = vector_length(size)
    points = draw(proposal, stream.fold(0), drawn)
    coins = stream.fold(1).signed_tails((drawn,), log_m.dtype)

    def test() -> tuple[Array, Array]:
        ratio, sure = sure_log_weights(target, proposal, points)
        return log_above(coins) < ratio - log_m, jnp.where(jnp.isnan(sure), jnp.inf, sure)

    accepted, sure = materialize(test)
    return Trial(jax.tree.map(lambda leaf: leaf[:size], points), accepted[:size], sure.max())


def verdict(
    stream: Stream, target: Density, proposal: Batched, log_m: Array, largest: Array, n: int
) -> Array:
    """The status, given the largest ratio among the proposals."""
    return first_fault(
        target._status(),
        proposal._status(),
        flag(largest == jnp.inf, Status.NONFINITE_TERM),
        flag(~jnp.isfinite(log_m), Status.INVALID_PARAMETER),
        flag(unreached(target, proposal, stream, n) > 0.1 / n**0.5, Status.SUPPORT_MISMATCH),
        flag(hides_rounding(largest, n) & (largest > log_m - _REACH), Status.DENSITY_ROUNDED),
        flag(largest > log_m, Status.BOUND_EXCEEDED),
    )


def as_draws(
    found: Trial, rate: Array, log_m: Array, status: Array, target: Density, others: PyTree
) -> Draws:
    valid = status == 0
    return Draws._unchecked(
        accepted=found.accepted & valid,
        _log_m=log_m,
        status=status,
        _samples=poison(found.points, valid),
        _rate=rate,
        _largest=found.largest,
        _target=target,
        _others=others,
    )


@compiled("n", "mesh")
def _mask(
    key: Array, target: Density, proposal: Batched, log_m: Array, n: int, mesh: Mesh | None
) -> Draws:
    stream, fixed = Stream(key), lax.stop_gradient((target, proposal, log_m))
    own = functools.partial(trial, size=share_of("n", n, mesh))
    found = on_each_device(own, mesh, stream.fold(0), *fixed)
    found = found._replace(largest=found.largest.max())
    status = verdict(stream.fold(1), *fixed, found.largest, n)
    rate = found.accepted.sum(dtype=jnp.uint32).astype(log_m.dtype) / n
    return as_draws(found, poison(rate, status == 0), log_m, status, target, (proposal, log_m))

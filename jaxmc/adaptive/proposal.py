"""Fitting a proposal to a log density."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxmc.adaptive.clusters import StudentMixture
from jaxmc.adaptive.tempering import finite, temper, weigh
from jaxmc.core.arguments import Array, as_count, as_key, as_tree, elements, float_dtype
from jaxmc.core.compiled import compiled
from jaxmc.core.layout import flatten, spec_of, unflatten
from jaxmc.core.node import select
from jaxmc.core.special import normal
from jaxmc.core.status import Status, first_fault, flag, report
from jaxmc.distributions.adapter import as_distribution
from jaxmc.distributions.base import Native
from jaxmc.distributions.target import as_target
from jaxmc.points.stream import Stream

MOST_DIMENSIONS = 128
_MOST_ROUNDS = 300
_SETTLING_ROUNDS = 20


def fit_proposal(
    key: Array, target: Any, start: Any, *, n: int | None = None, components: int | None = None
) -> StudentMixture:
    """A heavy-tailed proposal for a target: a mixture of Student distributions, fitted to it.

    Each round draws from the mixture q and refits it by EM with the weights (p/q)^β, where β is as
    large as leaves an eighth of the draws effective, up to the β = 2 that minimises the weights'
    variance. So it follows mass, not the mode, and needs no gradient. A broad component keeps a
    twentieth of the weight. The fit has no derivative; an estimate that uses it is differentiated
    at the fixed proposal, which is right.

    Args:
        key: A PRNG key. Use another for the estimate.
        target: A distribution, or a function that gives the log density of one point.
        start: A point (an array or a pytree) of up to 128 numbers; or a distribution, such as the
            prior, which is the better way to find separate modes.
        n: Draws in each round: by default 16,384, or 8 d² in d dimensions if that is more.
        components: How many to fit: by default up to 10, and fewer in high dimensions.

    Examples:
        >>> log_posterior = lambda x: -jnp.sum((x - 40) ** 2) / 0.02
        >>> fit_key, run_key = jax.random.split(key)
        >>> proposal = mc.fit_proposal(fit_key, log_posterior, jnp.zeros(3))
        >>> estimate = mc.self_normalized(run_key, jnp.sum, log_posterior, proposal, n=10**5)
        >>> round(float(estimate.value), 1)
        120.0

    References:
        Cappé, Douc, Guillin, Marin and Robert (2008), "Adaptive importance sampling in general
        mixture classes".
    """
    key = as_key(key)
    if hasattr(start, "log_prob"):
        start = as_distribution("start", start, key)
        if start._discrete:
            raise TypeError(f"start must be continuous, and {start._name} is not.")
        point, dtype = start._point, start._dtype
    else:
        start = as_tree("start", start)
        dtype = float_dtype(*jax.tree.leaves(start))
        point = start = jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), start)
    point = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, dtype), point)
    dim = as_count("The number of coordinates in start", elements(point), most=MOST_DIMENSIONS)
    size = max(16384, 8 * dim**2) if n is None else as_count("n", n, least=16 * dim, most=2**22)
    count = (
        min(10, max(1, size // max(16 * dim**2, 256)))
        if components is None
        else as_count("components", components, most=64)
    )
    proposal = _fit(key, as_target(target, point), start, size, count)
    report(proposal.status)
    return proposal


class _Round(NamedTuple):
    model: StudentMixture
    number: Array
    settled: Array
    misses: Array


@compiled("size", "count")
def _fit(key: Array, target: Native, start: Any, size: int, count: int) -> StudentMixture:
    stream, (target, start) = Stream(key), lax.stop_gradient((target, start))
    model, status = _first_guess(stream.fold(0), start, count)

    def advance(last: _Round) -> _Round:
        model = last.model
        rows = model.rows(
            stream.fold(1).fold(last.number).tails((size, model.uniform_dim), model._dtype)
        )
        points = unflatten(rows, model._point)
        logs = finite(target._log_density(points) - model._log_density(points)).astype(rows.dtype)
        alive = jnp.sum(logs > -jnp.inf)
        weights, _ = temper(0, logs, jnp.minimum(size / 8, alive / 2), most=2)
        refitted = model.refit(rows, weights)
        # With no draw in the support, try wider and narrower by turns.
        factor = 4.0 ** (jnp.where(last.misses % 2, -1, 1) * jnp.minimum(last.misses + 1, 20))
        rescaled = model._replace(
            scale_trils=model.scale_trils * factor, locs=model.locs.at[:].set(home)
        )
        usable = jnp.isfinite(flatten((refitted.locs, refitted.scale_trils))).all()
        model = select(alive > 0, select(usable, refitted, model), rescaled)
        close = weigh(logs)[1] > max(size / 200, 20)
        return _Round(model, last.number + 1, last.settled + close, last.misses + (alive == 0))

    def unfinished(state: _Round) -> Array:
        return (
            (state.settled < _SETTLING_ROUNDS) & (state.number < _MOST_ROUNDS) & (state.misses < 20)
        )

    home, zero = model.locs.mean(axis=0), jnp.int32(0)
    end = lax.while_loop(unfinished, advance, _Round(model, zero, zero, zero))
    return end.model._replace(
        status=first_fault(status, target._status(), flag(end.settled == 0, Status.FIT_FAILED))
    )


def _first_guess(stream: Stream, start: Any, count: int) -> tuple[StudentMixture, Array]:
    if isinstance(start, Native):
        draws, status = start._draw(stream, 256), start._status()
        point, rows = spec_of(draws, leading=1), flatten(draws, 1)
        centre = jnp.median(rows, axis=0)
        scale = 1.5 * jnp.median(abs(rows - centre), axis=0)
    else:
        point, centre = spec_of(start), flatten(start)
        scale, status = 1 + abs(centre) / 100, flag(~jnp.isfinite(centre), Status.INVALID_PARAMETER)
    # The components start a little apart, so that EM can tell them apart.
    offsets = normal.quantile(stream.fold(0).tails((count, len(centre)), centre.dtype))
    offsets = (offsets - offsets.mean(axis=0)) / max(2, len(centre) ** 0.5)
    trils = jnp.broadcast_to(jnp.diag(scale), (count, len(centre), len(centre)))
    return StudentMixture(
        jnp.full(count, 1 / count, centre.dtype), centre + scale * offsets, trils, point
    ), status

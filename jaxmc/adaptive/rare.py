"""Small probabilities."""

from collections.abc import Callable
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
from jax import lax

from jaxmc.adaptive.clusters import ShiftedNormals
from jaxmc.adaptive.tempering import blend, finite, temper, weigh
from jaxmc.core.arguments import Array, as_count, as_key
from jaxmc.core.compiled import compiled, is_traced
from jaxmc.core.estimate import Count, Estimate
from jaxmc.core.fusion import stored
from jaxmc.core.jumps import smooth
from jaxmc.core.program import Program
from jaxmc.core.search import first_float
from jaxmc.core.special import normal
from jaxmc.distributions.adapter import as_distribution
from jaxmc.distributions.base import Native
from jaxmc.distributions.target import LogDensity, scalar_program
from jaxmc.estimators.engine import estimate
from jaxmc.estimators.moments import Kind
from jaxmc.estimators.plan import Options
from jaxmc.points.stream import Stream

MOST_DIMENSIONS = 2000
_COMPONENTS = 8
_SCOUTS = 48
_SCOUT_SPREAD = 2.5
_EM_STEPS = 12
_CLAIM = 1.7  # The scale at which a scout claims draws.
_ELITE = 0.15  # The share of a round's draws that set its level.
_MOST_ROUNDS = 24
_SETTLING_ROUNDS = 8  # At level 0. One whose weights are even counts twice.


def rare_event(
    key: Array, g: Callable[[Any], Array], dist: Any, *, n: int, **options: Unpack[Options]
) -> Estimate:
    """P(g(X) ≤ 0) for X from `dist`, however small, by importance sampling.

    X is written as a function of standard normals. The cross-entropy method then lowers a level
    round by round until it reaches 0, each time refitting a mixture of shifted normals to the draws
    below it, so that separate failure regions keep their own components. One round of wide draws
    adds the regions that the levels passed by. The estimate comes from fresh draws, and so has no
    bias.

    Args:
        key: A PRNG key.
        g: The limit state: one number for one point, which falls towards failure.
        dist: A distribution with `uniform_dim` (at most 2,000) and `from_uniform`.
        n: All the evaluations of g, of which the fit takes at most half. 10⁶ gives about 1%.
        **options: Those of `expectation`, such as `rtol`, but for `control`.

    Examples:
        >>> limit = lambda x: 6 - x.sum() / jnp.sqrt(10)
        >>> f"{mc.rare_event(key, limit, mc.Normal(jnp.zeros(10), 1.0), n=10**6).value:.0e}"
        '1e-09'

    References:
        Kurtz and Song (2013), "Cross-entropy-based adaptive importance sampling using Gaussian
        mixture".
    """
    key, n = as_key(key), as_count("n", n, least=2000)
    source = as_distribution("dist", dist, key)
    source._require_uniforms("rare_event")
    dim = as_count("The uniform_dim of dist", source.uniform_dim, most=MOST_DIMENSIONS)
    if options.get("control") is not None:
        raise TypeError("rare_event takes no control.")
    limit = scalar_program("g", g, source._point)
    size = min(max(n // 40, 256), max(16384, 200 * dim)) // 32 * 32
    rounds = min(_MOST_ROUNDS, n // 2 // size)
    proposal, used, run_key = _fit(key, limit, source, size, rounds)
    # Parameters act through the density, since through the point they would move the jump.
    scored = is_traced(source) and source._has_density
    fixed = lax.stop_gradient(source) if scored else source

    def failed(z: Array) -> Array:
        value = limit(_point_of(fixed, z))
        return jnp.where(jnp.isnan(value), jnp.nan, (value <= 0).astype(z.dtype))

    target = LogDensity(
        "dist", lambda z: _log_target(source if scored else None, z), proposal._point
    )
    result = estimate(run_key, Kind.WEIGHTED, failed, proposal, target, n - rounds * size, options)
    return result._replace(_count=result._count + Count(0, (size, used)))


@compiled()
def _point_of(dist: Native, z: Array) -> Any:
    return jax.tree.map(lambda leaf: leaf[0], smooth(dist._from_normal)(z[None]))


@compiled()
def _log_target(dist: Native | None, z: Array) -> Array:
    standard = normal.log_pdf(z).sum()
    if dist is None:
        return standard
    own = dist._log_density(smooth(lax.stop_gradient(dist)._from_normal)(z[None]))[0]
    return standard + jnp.where(jnp.isfinite(own), own - lax.stop_gradient(own), 0)


class _Round(NamedTuple):
    model: ShiftedNormals
    number: Array
    settled: Array


@compiled("size", "rounds")
def _fit(
    key: Array, limit: Program, dist: Native, size: int, rounds: int
) -> tuple[ShiftedNormals, Array, Array]:
    fit_key, run_key = jax.random.split(key)
    stream, (limit, dist) = Stream(fit_key), lax.stop_gradient((limit, dist))
    dim, dtype = dist.uniform_dim, dist._dtype
    count = max(1, min(_COMPONENTS, size // (4 * dim + 64)))
    offsets = normal.quantile(stream.fold(0).tails((count, dim), dtype)) / max(2, dim**0.5)
    ones = jnp.ones(count, dtype)

    def margins(z: Array) -> Array:
        return stored(lambda: jax.vmap(limit)(dist._from_normal(z)).astype(dtype))

    def advance(last: _Round) -> _Round:
        z = last.model._draw(stream.fold(1).fold(last.number), size)
        values, zero = margins(z), jnp.zeros((), dtype)
        level = first_float(
            lambda level: jnp.sum(values <= level) >= _ELITE * size, zero, zero + jnp.inf
        )
        reached = jnp.sum(values <= 0) >= _ELITE * size
        elite = values <= jnp.where(reached, 0, level)
        logs = -0.5 * (z * z).sum(axis=1) - last.model._log_density(z)
        logs = finite(jnp.where(elite, logs, -jnp.inf))
        weights, even = temper(0, logs, _ELITE * size / 8)[0], weigh(logs)[1] > size / 20
        model = lax.fori_loop(0, 3, lambda _, model: model.refit(z, weights), last.model)
        return _Round(model, last.number + 1, last.settled + reached + (reached & even))

    def run(start: _Round, settled: int, most: int) -> _Round:
        return lax.while_loop(
            lambda now: (now.settled < settled) & (now.number < most), advance, start
        )

    model = ShiftedNormals(ones / count, offsets - offsets.mean(axis=0), ones)
    found = run(_Round(model, jnp.int32(0), jnp.int32(0)), 1, rounds - 3)
    # Levels follow the branch of g that falls first. Wide draws find the others.
    z = _SCOUT_SPREAD * normal.quantiles(stream.fold(2).tails((size, dim), dtype))
    scouts = _scouts(z, margins(z) <= 0, max(1, min(_SCOUTS, size // (4 * dim + 64))))
    end = run(
        _Round(found.model.joined(scouts), found.number + 1, jnp.int32(0)), _SETTLING_ROUNDS, rounds
    )
    return end.model._replace(status=dist._status()), end.number, run_key


def _scouts(z: Array, failed: Array, count: int) -> ShiftedNormals:
    """Components at the clusters of the wide draws that failed; at the origin if none did."""
    directions = z / jnp.linalg.norm(z, axis=1, keepdims=True)

    def least_like_the_rest(likeness: Array, _: None) -> tuple[Array, Array]:
        chosen = jnp.argmin(jnp.where(failed, likeness, jnp.inf))
        alike = jnp.matmul(directions, directions[chosen], precision="highest")
        return jnp.maximum(likeness, alike), z[chosen] * failed[chosen]

    starts = lax.scan(least_like_the_rest, jnp.full(len(z), -1, z.dtype), length=count)[1]
    ones, weights = jnp.ones(count, z.dtype), failed.astype(z.dtype) / jnp.maximum(failed.sum(), 1)

    # Shrunk, since in many dimensions a single draw is mostly noise.
    shrink = min(1, 2 / z.shape[1] ** 0.5)
    # Copies of a component stay copies, so few failures make few clusters, each well located.
    distinct = jnp.clip(failed.sum() // (2 * z.shape[1]), 2, max(count, 2))
    number = jnp.arange(count)
    scouting = ShiftedNormals(ones[:1], jnp.zeros_like(z[:1]), _SCOUT_SPREAD * ones[:1])
    centred = scouting._component_logs(z)[0]

    def reseeded(model: ShiftedNormals) -> tuple[ShiftedNormals, Array]:
        """EM lets two components share a cluster: move one to the failure least accounted for."""
        gain = jnp.where(failed, blend(model._component_logs(z)[:-1]) - centred, jnp.inf)
        gaps = ((model.locs[:, None] - model.locs) ** 2).sum(axis=2)
        gaps = jnp.where(number[:, None] > number, gaps, jnp.inf).min(axis=1)
        spare = jnp.argmin(jnp.where(number < distinct, gaps, jnp.inf))
        moves = (gain.min() < 0) & (gaps[spare] < _SCOUT_SPREAD**2)
        place = jnp.where(moves, shrink * z[jnp.argmin(gain)], model.locs[spare])
        return model._replace(locs=model.locs.at[spare].set(place)), moves

    def cluster(now: _Round) -> _Round:
        # Narrower components claim their draws outright, which keeps clusters from merging.
        sharp = now.model._replace(scales=_CLAIM * ones)
        model = now.model._replace(locs=sharp.refit(z, weights).locs)
        due = (now.number >= _EM_STEPS) & (now.number < 4 * _EM_STEPS) & (now.number % 2 == 0)
        model, moved = lax.cond(due, reseeded, lambda model: (model, jnp.bool_(False)), model)
        return _Round(model, now.number + 1, jnp.where(moved, _EM_STEPS // 2, now.settled + 1))

    wide = ShiftedNormals(ones / count, shrink * starts[number % distinct], _SCOUT_SPREAD * ones)
    start = _Round(wide, jnp.int32(0), jnp.int32(0))
    end = lax.while_loop(lambda now: now.settled <= _EM_STEPS, cluster, start)
    return end.model._replace(scales=ones)

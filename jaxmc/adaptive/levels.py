"""Fitting a proposal to a failure set: falling levels, a search for more regions, and a check."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmc.adaptive import design_points, rounding, scouts
from jaxmc.adaptive.design_points import Margins, Regions
from jaxmc.adaptive.shifted import ShiftedNormals, appended
from jaxmc.adaptive.tempering import finite, temper, weigh
from jaxmc.core.status import Status, flag
from jaxmc.distributions.base import Batched
from jaxmc.kernels.barriers import compute_if_any, materialize
from jaxmc.kernels.compiled import compiled
from jaxmc.kernels.search import first_float
from jaxmc.points.stream import Stream
from jaxmc.special import normal
from jaxmc.tracing.program import Program

_COMPONENTS = 8  # That follow the levels from the origin.
_ELITE = 0.15  # The share of a round's draws that set its level.
_MOST_ROUNDS = 24
_SETTLING_ROUNDS = 4
_NEGLIGIBLE = 1e-5  # The share of the probability below which a region gets no component.
_FEW_HITS = 10


class Budget(NamedTuple):
    """How the evaluations of g are shared out."""

    dim: int
    size: int  # Draws in a round.
    fit: int
    final: int

    @classmethod
    def of(cls, n: int, dim: int) -> "Budget":
        size = min(max(n // 40, min(256, n // 15)), max(16384, 200 * dim)) // 32 * 32
        fit = min(n // 2, _MOST_ROUNDS * size)
        return cls(dim, size, fit, n - fit)

    @property
    def starts(self) -> int:
        """The descents in one search."""
        return max(1, min(self.size // (3 * self.dim + 3), max(16, self.dim), 64))

    def clusters(self, most: int) -> int:
        """How many components the draws of a round can locate."""
        return max(1, min(most, self.size // (4 * self.dim + 64)))

    @property
    def regions(self) -> int:
        return min(max(64, 4 * self.dim), 512, self.size // 8)

    @property
    def settling(self) -> int:
        """The rounds that are kept for after the last search."""
        return max(1, min(self.fit // self.size // 5, _SETTLING_ROUNDS))

    def steps(self, evaluations: Array) -> Array:
        """The steps of descent that a search can afford."""
        each = (evaluations - (1 + self.settling) * self.size) // self.starts
        return (each - design_points.PROBES) // (self.dim + 1)


class _Sample(NamedTuple):
    z: Array
    failed: Array
    log_weights: Array

    def log_moment(self, power: int) -> Array:
        """Of the terms, which are the weights of the failures."""
        logs = jnp.where(self.failed, power * self.log_weights, -jnp.inf)
        return jax.nn.logsumexp(logs) - jnp.log(len(logs))


class _Search(NamedTuple):
    known: Regions
    recorded: Array
    waves: Array
    fruitless: Array  # Waves in a row that found no new region.
    scouted: Array
    log_dropped: Array  # The probability of regions for which there was no room.
    log_pending: Array  # A guess at that of the regions that more waves would find.


class _State(NamedTuple):
    model: ShiftedNormals
    sample: _Sample  # Of the last round.
    search: _Search
    spent: Array
    settled: Array  # Rounds at level 0 since the last new region.


@compiled("budget")
def fit(
    key: Array, limit: Program, dist: Batched, tolerances: Array | None, budget: Budget
) -> tuple[ShiftedNormals, Array, Array]:
    """The proposal with its doubts, the evaluations spent, and a fresh key.

    With `tolerances`, which are rtol and atol, the fit ends as soon as it stops gaining.
    """
    fit_key, run_key = jax.random.split(key)
    stream, (limit, dist, tolerances) = (
        Stream(fit_key),
        lax.stop_gradient((limit, dist, tolerances)),
    )
    size, thrifty = budget.size, tolerances is not None

    def margins(z: Array) -> Array:
        return materialize(lambda: jax.vmap(limit)(dist._from_normal(z)).astype(z.dtype))

    checking = rounding.evaluations(size, budget.dim)
    checked = rounding.may_round(dist) and checking + size <= budget.fit
    coarse = rounding.coarse_ends(dist) if checked else jnp.bool_(False)
    allowed = budget.fit - jnp.where(coarse.any(), checking, 0)
    # The levels go first, unless they would leave too little for the search.
    lead = budget.fit // 3 if budget.fit >= 12 * size else 0

    def searching(now: _State) -> Array:
        search, arrived = now.search, now.sample.failed.any()
        due = jnp.where(
            search.waves == 0,
            (now.settled > 0) | (now.spent >= lead),
            (arrived | (search.recorded > 0))
            & (search.fruitless < (2 if thrifty else _MOST_ROUNDS)),
        )
        return due & (budget.steps(allowed - now.spent) >= design_points.FEWEST_STEPS)

    def unfinished(now: _State) -> Array:
        enough = thrifty & (now.settled >= _SETTLING_ROUNDS)
        return searching(now) | (~enough & (now.spent + size <= allowed))

    def advance(now: _State) -> _State:
        own = stream.fold(1).fold(now.spent)
        hits = size if thrifty else budget.final
        return lax.cond(
            searching(now),
            lambda: _wave(now, margins, own, budget, budget.steps(allowed - now.spent), hits),
            lambda: _round(now, margins, own, size),
        )

    end = lax.while_loop(unfinished, advance, _first_state(stream.fold(0), dist, budget))
    log_error = _log_error(end.sample, tolerances, budget.final)
    log_lost = jnp.logaddexp(end.search.log_dropped, end.search.log_pending)
    doubts = flag(log_lost > log_error, Status.POOR_FIT)
    if checked:
        biased = compute_if_any(
            coarse.any(), lambda: rounding.log_bias(margins, dist, coarse, *end.sample) > log_error
        )
        doubts |= flag(biased & coarse.any(), Status.COARSE_FLOATS)
    spent = end.spent + (budget.fit - allowed)
    return end.model._replace(status=dist._status(), doubts=doubts), spent, run_key


def _first_state(stream: Stream, dist: Batched, budget: Budget) -> _State:
    dim, dtype, count = budget.dim, dist._dtype, budget.clusters(_COMPONENTS)
    offsets = normal.quantile(stream.signed_tails((count, dim), dtype)) / max(2, dim**0.5)
    capacity = count + budget.regions + budget.clusters(scouts.MOST_CLUSTERS)
    model = ShiftedNormals(offsets - offsets.mean(axis=0), capacity)
    z, zero, never = jnp.zeros((budget.size, dim), dtype), jnp.int32(0), jnp.array(-jnp.inf, dtype)
    known = Regions(*map(jnp.zeros_like, (model.locs, model.locs, model.scales, model.scales)))
    search = _Search(known, zero, zero, zero, jnp.bool_(False), never, never)
    return _State(model, _Sample(z, z[:, 0] > 0, z[:, 0]), search, zero, zero)


def _round(now: _State, margins: Margins, stream: Stream, size: int) -> _State:
    """One round of the cross-entropy method."""
    z = now.model._draw(stream, size)
    values, zero = margins(z), jnp.zeros((), z.dtype)
    # A level above 0 would lead the components out of the regions that are already known.
    few = jnp.where(now.search.recorded > 0, _FEW_HITS, _ELITE * size)
    reached = jnp.sum(values <= 0) >= few
    level = first_float(
        lambda level: jnp.sum(values <= level) >= _ELITE * size,
        zero,
        jnp.where(reached, zero, jnp.inf),
    )
    fitted, whole = now.model.log_densities(z)
    sample = _Sample(z, values <= 0, finite(normal.log_pdf(z).sum(axis=1) - whole))
    logs = jnp.where(values <= level, sample.log_weights, -jnp.inf)
    weights = temper(0, logs, jnp.minimum(_ELITE * size, jnp.sum(values <= level)) / 8)[0]
    even = weigh(logs)[1] > size / 20
    return now._replace(
        model=now.model.refit(z, weights, fitted),
        sample=sample,
        spent=now.spent + size,
        settled=now.settled + reached + (reached & even),
    )


def _wave(
    now: _State, margins: Margins, stream: Stream, budget: Budget, steps: Array, draws: int
) -> _State:
    """Wide draws, and descents from those that hint at a region that is not yet known.

    A region is out of reach if few of this many `draws` from the model would fall into it.
    """
    search, model = now.search, now.model
    z = scouts.SPREAD * normal.quantiles(
        stream.signed_tails((budget.size, budget.dim), model._dtype)
    )
    values = margins(z)
    predicted, gaps = design_points.predict(search.known, search.recorded, z)
    starts = design_points.choose_starts(z, values, predicted, gaps, budget.starts)
    found, converged, spent = design_points.descend(margins, z[starts], steps)
    new = design_points.distinct(found, search.known)
    known, recorded = appended(search.known, search.recorded, found, new)
    count = search.recorded + recorded.sum(dtype=jnp.int32)

    distances = jnp.linalg.norm(found.points, axis=1)
    log_masses = normal.log_cdf(-distances)
    wanted = new & (log_masses > now.sample.log_moment(1) + jnp.log(_NEGLIGIBLE))
    hits = draws * model.beyond(found.points / distances[:, None], distances)
    missed = wanted & (hits < _FEW_HITS)
    # A unit normal seldom hits a small region, which so gets a narrow component as well.
    depths, ones = found.depths, jnp.ones_like(found.depths)
    model, placed = model.joined(
        jnp.concatenate([found.points, found.points + 0.7 * depths[:, None] * found.normals]),
        jnp.concatenate([ones, jnp.maximum(depths / 2, model.narrowest)]),
        jnp.concatenate([wanted, wanted & (depths < 1)]),
    )

    stuck = ~search.scouted & jnp.any((values[starts] <= 0) & ~converged)
    model = lax.cond(stuck, lambda: _with_scouts(model, z, values <= 0, budget), lambda: model)

    def log_total(which: Array) -> Array:
        return jax.nn.logsumexp(jnp.where(which, log_masses, -jnp.inf))

    # Where a wave gained, another would too, if failures are left over or few descents met.
    left = design_points.unexplained(values, design_points.predict(known, count, z)[1]).any()
    unfinished = left | (2 * new.sum() > budget.starts)
    gained = stuck | wanted.any()
    search = _Search(
        known,
        count,
        search.waves + 1,
        jnp.where(gained, 0, search.fruitless + 1),
        search.scouted | stuck,
        jnp.logaddexp(search.log_dropped, log_total(missed & ~placed[: len(missed)])),
        log_total(missed & unfinished),
    )
    spent += now.spent + budget.size
    return _State(model, now.sample, search, spent, jnp.where(gained, 0, now.settled))


def _with_scouts(model: ShiftedNormals, z: Array, failed: Array, budget: Budget) -> ShiftedNormals:
    locs, used = scouts.clusters(z, failed, budget.clusters(scouts.MOST_CLUSTERS))
    return model.joined(locs, jnp.ones(len(locs), z.dtype), used)[0]


def _log_error(sample: _Sample, tolerances: Array | None, draws: int) -> Array:
    """The log of the standard error that the estimate is likely to have."""
    log_error = (sample.log_moment(2) - jnp.log(float(draws))) / 2
    if tolerances is None:
        return log_error
    rtol, atol = jnp.log(tolerances / 2)
    return jnp.maximum(log_error, jnp.maximum(rtol + sample.log_moment(1), atol))

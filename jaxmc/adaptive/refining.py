"""Fitting a VEGAS mixture: tempered rounds, a search for the peaks that they lost, and a check."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmc.adaptive import peaks
from jaxmc.adaptive.fitting import Method, Progress
from jaxmc.adaptive.grid import Grid
from jaxmc.adaptive.peaks import LogHeights, Peaks, Records
from jaxmc.adaptive.tempering import finite, log_mean, temper, weigh
from jaxmc.core.arguments import elements
from jaxmc.core.node import select
from jaxmc.core.status import Status, flag
from jaxmc.core.types import Mask
from jaxmc.distributions.box import Box
from jaxmc.distributions.line import strictly_between
from jaxmc.kernels.barriers import materialize
from jaxmc.kernels.compiled import compiled
from jaxmc.kernels.tables import to_rows
from jaxmc.points.stream import Stream
from jaxmc.special import normal
from jaxmc.tracing.program import Program

_SETTLING_ROUNDS = 5  # At the full power, before the search.
_MENDING_ROUNDS = 3  # After it.
_UNPEAKED = 0.2  # With this share of uniform draws effective, Sobol points do better unaided.
_CELL_BITS = 9
_CLIMBING_STEPS = 8
_MOST_PEAKS = 33
_HEAVY = 30  # A term this many times the integral marks a peak that the grid serves badly.
_SOBOL_GAIN = 0.02  # How far below 1/√n the relative error may well be.
_LEAST_CUSP = 0.03  # The share of the integral from which a peak counts whatever its shape.
_FEW_HITS = 5


class Budget(NamedTuple):
    """How the evaluations of f are shared out."""

    size: int  # Draws in a round.
    rounds: int
    final: int  # The draws of the estimate that follows.
    thrifty: bool = False  # Whether the fit ends as soon as it stops gaining.
    may_be_flat: bool = False

    def climbers(self, dim: int) -> int:
        """As many as one round pays for."""
        count = min(self.size // peaks.evaluations(1, dim, _CLIMBING_STEPS), _MOST_PEAKS)
        return count - count % peaks.WAVES


class Fit(NamedTuple):
    grid: Grid  # On the unit cube.
    rounds: Array  # Of draws.
    searches: Array
    log_top: Array  # Of the highest value seen.


def search_cost(budget: Budget, dim: int) -> int:
    return peaks.evaluations(budget.climbers(dim), dim, _CLIMBING_STEPS)


def stretch(box: Box, u: Array) -> Array:
    """From the unit cube to the box."""
    return strictly_between(box.low + u * (box.high - box.low), box.low, box.high)


class _Notes(NamedTuple):
    records: Records
    peaks: Peaks
    power: Array
    log_total: Array  # Of ∫ |f| over the cube, as the last round had it.
    searches: Array
    next_search: Array  # The round at which it is due; `Budget.rounds` for never.


_State = Progress[Grid, _Notes]


@dataclass(frozen=True)
class _Vegas(Method[Grid, _Notes]):
    heights: LogHeights
    budget: Budget
    climbers: int

    @property
    def last_search(self) -> int:
        return self.budget.rounds - 1 - min(_MENDING_ROUNDS, self.budget.rounds // 3)

    def source(self, now: _State) -> Grid:
        # Once the fit has settled, the rounds to spare look for peaks among uniform draws.
        spare = (now.settled >= _SETTLING_ROUNDS) & (now.notes.next_search < self.budget.rounds)
        return now.model._replace(flat=now.model.flat | (now.spent == 0) | spare)

    def refit(self, now: _State, points: Array) -> _State:
        logs, exploring = self.heights(rows := points.reshape(self.size, -1)), self.source(now).flat
        now = now._replace(notes=now.notes._replace(records=now.notes.records.updated(rows, logs)))
        return self._scheduled(lax.cond(exploring, _explored, _refitted, now, points, logs))

    def is_search_due(self, now: _State) -> Mask:
        return self.climbers > 0 and now.spent >= now.notes.next_search

    def search(self, now: _State, stream: Stream) -> _State:
        notes, never = now.notes, self.budget.rounds
        found = _climbed(self.heights, notes.records, self.climbers)
        grid, added = _with_peaks(now.model, found, notes.log_total, self.budget)
        # A search that came early, since f looked flat, is repeated on all the later draws.
        again = jnp.where(grid.flat, never - 1, self.last_search)
        again = jnp.where(
            (not self.budget.thrifty) & (again > now.spent + 1), again, jnp.int32(never)
        )
        notes = notes._replace(peaks=found, searches=notes.searches + 1, next_search=again)
        settled = jnp.where(added, _SETTLING_ROUNDS - _MENDING_ROUNDS, now.settled)
        return Progress(grid, notes, now.spent + 1, settled)

    def continues(self, now: _State) -> Array:
        never = self.budget.rounds
        done = (now.model.flat | (now.settled >= _SETTLING_ROUNDS)) & (
            now.notes.next_search >= never
        )
        return (now.spent < never) & ~(self.budget.thrifty & done)

    def _scheduled(self, now: _State) -> _State:
        """With a search next, if f looks flat from the start or a thrifty fit has settled."""
        notes, flat = now.notes, self.budget.may_be_flat & now.model.flat
        settled = self.budget.thrifty & (now.settled >= _SETTLING_ROUNDS) & (notes.searches == 0)
        due = (self.climbers > 0) & (((now.spent == 0) & flat) | settled)
        notes = notes._replace(next_search=jnp.where(due, now.spent + 1, notes.next_search))
        return now._replace(model=now.model._replace(flat=flat), notes=notes)


@compiled("budget")
def fit(key: Array, f: Program, box: Box, budget: Budget) -> tuple[Fit, Array]:
    """The fit, and a fresh key."""
    fit_key, run_key = jax.random.split(key)
    stream, (f, box) = Stream(fit_key), lax.stop_gradient((f, box))
    shape, dim, dtype = box._point.shape, elements(box._point), box.low.dtype

    def heights(rows: Array) -> Array:
        points = stretch(box, rows.reshape(-1, *shape))
        sizes = materialize(lambda: abs(to_rows(jax.vmap(f)(points), dtype)))
        return finite(jnp.log(sizes.sum(axis=0)))

    method = _Vegas(budget.size, heights, budget, climbers := budget.climbers(dim))
    records = Records.empty(2 ** min(_CELL_BITS, budget.size.bit_length() - 2), dim, dtype)
    middles, zero = jnp.full((climbers, dim), 0.5, dtype), jnp.zeros((), dtype)
    counts = jnp.int32(0), jnp.int32(method.last_search if climbers else budget.rounds)
    notes = _Notes(records, Peaks.unknown(middles, middles), zero, zero - jnp.inf, *counts)
    grid = _first_grid(stream.fold(1), Box(jnp.zeros(shape, dtype), 1), budget.size)
    grid, notes, spent, _ = method.fit(stream.fold(0), grid, notes)

    log_top = notes.records.log_heights.max()
    if climbers:
        log_shares, log_terms = _measure(grid, notes.peaks, notes.log_total)
        missed = _is_missed(notes.peaks, log_shares, log_terms, budget, _FEW_HITS)
        grid = grid._replace(doubts=flag(missed, Status.POOR_FIT))
        log_top = jnp.maximum(log_top, notes.peaks.log_heights.max())
    return Fit(grid, spent - notes.searches, notes.searches, log_top), run_key


def _explored(now: _State, points: Array, logs: Array) -> _State:
    """The first round of uniform draws shows whether f has a peak at all."""
    first = now.spent == 0
    flat = jnp.where(first, weigh(logs)[1] > _UNPEAKED * len(logs), now.model.flat)
    notes = now.notes._replace(log_total=jnp.where(first, log_mean(logs), now.notes.log_total))
    return now._replace(model=now.model._replace(flat=flat), notes=notes)


def _refitted(now: _State, points: Array, logs: Array) -> _State:
    grid, power, size = now.model, now.notes.power, len(logs)
    cells = grid.cells_of(points)
    base = -grid.log_unit_density(cells)
    kept = weigh(base + jnp.maximum(power, 1e-12) * logs)[1]
    # With too few effective draws chance would favour one peak, so the power may also fall.
    wanted = jnp.maximum(kept / 2.5, max(size / 12, min(size / 2, 40 * len(grid.edges))))
    weights, power = temper(base, logs, wanted, power * jnp.where(kept < wanted, 0.7, 1))
    notes = now.notes._replace(power=power, log_total=log_mean(base + logs))
    return Progress(grid.refit(cells, weights), notes, now.spent, now.settled + (power == 1))


def _climbed(heights: LogHeights, records: Records, count: int) -> Peaks:
    """The peaks above the most isolated records. Beyond the cube, f is its own mirror image."""

    def folded(u: Array) -> Array:
        return jnp.where((u < 0) | (u > 1), abs(u - 2 * jnp.round(u / 2)), u)

    def climber(starts: Array) -> Peaks:
        spacing = jnp.asarray(0.02, starts.dtype)
        found = peaks.climb(lambda u: heights(folded(u)), starts, spacing, _CLIMBING_STEPS, 0.4)
        return found._replace(locs=folded(found.locs))

    return peaks.search(climber, records, records.points, count)


def _measure(grid: Grid, found: Peaks, log_total: Array) -> tuple[Array, Array]:
    """The logs of each peak's mass and of the term at its top, both over the integral."""
    locs, widths, log_heights, _ = found
    inside = normal.cdf((1 - locs) / widths) - normal.cdf(-locs / widths)
    log_masses = found.log_masses + jnp.log(inside).sum(axis=1)
    log_total = jnp.maximum(log_total, log_masses.max())
    cells = grid.cells_of(locs.reshape(-1, *grid._point.shape))
    log_density = jnp.where(grid.flat, 0, grid.log_unit_density(cells))
    return log_masses - log_total, log_heights - log_density - log_total


def _is_missed(
    found: Peaks, log_shares: Array, log_terms: Array, budget: Budget, hits: int
) -> Array:
    """Whether each peak matters, and fewer than `hits` of the estimate's draws would fall on it."""
    draws = min(budget.size, budget.final) if budget.thrifty else budget.final
    unseen = (log_terms > math.log(_HEAVY)) & (log_shares - log_terms < math.log(hits / draws))
    # The flanks of a cusp or a pole show in the terms' tail, which the estimate itself judges.
    least = jnp.where(found.distinct, _SOBOL_GAIN / math.sqrt(budget.final), _LEAST_CUSP)
    return unseen & (log_shares > jnp.log(least))


def _with_peaks(grid: Grid, found: Peaks, log_total: Array, budget: Budget) -> tuple[Grid, Array]:
    """The grid with a component for each peak that it serves badly, and whether there was one."""

    def wanted(grid: Grid) -> Array:
        log_shares, log_terms = _measure(grid, found, log_total)
        costly = ~grid.flat & (log_terms > math.log(_HEAVY)) & (log_shares + log_terms > 0)
        missed = _is_missed(found, log_shares, log_terms, budget, 4 * _FEW_HITS)
        return jnp.where(costly | missed, log_shares, -jnp.inf)

    def add(state: tuple[Grid, Array, Array]) -> tuple[Grid, Array, Array]:
        grid, log_shares, count = state
        heaviest = log_shares.argmax()
        larger = grid.with_peak(found.locs[heaviest], found.widths[heaviest])
        # The first pass only measures, so that the measuring is compiled once.
        grid = select(count >= 0, larger, grid)
        return grid, wanted(grid), count + 1

    grid, _, count = lax.while_loop(
        lambda state: (state[1].max() > -jnp.inf) & (state[2] < len(found.locs)),
        add,
        (grid, jnp.zeros_like(found.log_heights), jnp.int32(-1)),
    )
    return grid, count > 0


def _first_grid(stream: Stream, box: Box, size: int) -> Grid:
    """Nearly uniform components, tilted at random so that EM can tell them apart."""
    dim, dtype = elements(box._point), box.low.dtype
    bins = (
        64 if size >= 4096 * dim or (dim == 1 and size >= 1024) else 32 if size >= 128 * dim else 16
    )
    count = 1 if dim == 1 else max(3, min(6, size // (2 * bins * dim)))
    tilts = normal.quantile(stream.signed_tails((count, dim, 1), dtype))
    masses = jax.nn.softmax(
        (tilts - tilts.mean(axis=0)) * jnp.linspace(-1, 1, bins, dtype=dtype) / dim**0.5
    )
    edges = jnp.tile(jnp.linspace(0, 1, bins + 1, dtype=dtype), (dim, 1))
    return Grid(box, edges, masses, jnp.full(count, 1 / count, dtype))

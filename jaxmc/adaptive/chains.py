"""Markov chains that leave a fitted proposal for the mass that it misses.

They start from draws resampled by weight, which follow the target as far as the proposal covers
it. Stage by stage those with the largest weights, or densities, are cloned and walk on above a
floor, as in subset simulation (Au and Beck, 2001). Their steps leave the target invariant, so
chains that mix slowly understate the target's mass at large weights, and raise no false alarm.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmc.core.node import select
from jaxmc.kernels.search import cell_of
from jaxmc.points.signed import to_unit
from jaxmc.points.stream import Stream

_CHAINS = 256
_STAGES = 8
_KEPT = 4  # One chain in this many passes to the next stage.
# A step's length, in octaves about the spread of the draws. Long ones cross gaps, in the first
# stage; short ones enter necks, in the rest.
_LONG, _SHORT, _OCTAVES = -2, -7, 8


class Walk(NamedTuple):
    log_floors: Array  # For each stage, a weight.
    log_masses: Array  # The least mass that the target has at weights above it.
    low: Array  # The corners of the box that the chains stayed in.
    high: Array


class _Chains(NamedTuple):
    """Two populations, one after the other."""

    rows: Array
    log_densities: Array
    log_weights: Array

    @property
    def scores(self) -> Array:
        """What each population climbs. A neck shows in the density sooner than in the weights."""
        return jnp.stack([self.log_weights[:_CHAINS], self.log_densities[_CHAINS:]])


def walk(
    densities: Callable[[Array], tuple[Array, Array]], stream: Stream, rows: Array, weights: Array
) -> Walk:
    """`densities` gives the log target and the log weight of each row."""
    dim, dtype = rows.shape[1], rows.dtype
    levels = (jnp.arange(2 * _CHAINS, dtype=dtype).reshape(-1, 2).T.ravel() + 0.5) / (2 * _CHAINS)
    rows = rows[cell_of(jnp.cumsum(weights) - weights, levels)]
    spread, steps = abs(rows - rows.mean(axis=0)).mean(axis=0), min(max(6 * dim, 24), 128)

    def stage(state: tuple[_Chains, Array], number: Array) -> tuple[tuple[_Chains, Array], Walk]:
        chains, floors = state

        def step(index: Array, now: _Chains) -> _Chains:
            """A Metropolis step along one axis."""
            count = number * steps + index
            length, side, level = stream.fold(count).signed_tails((3, len(rows)), dtype)
            octave = jnp.where(number == 0, _LONG, _SHORT) + _OCTAVES * to_unit(length)
            # The first pass stays in place, so that the target is compiled once.
            move = jnp.where(count > 0, jnp.sign(side) * jnp.exp2(octave), 0)
            trial = now.rows + move[:, None] * jnp.where(jnp.arange(dim) == count % dim, spread, 0)
            tried = _Chains(trial, *densities(trial))
            accepted = tried.log_densities > now.log_densities + jnp.log(to_unit(level))
            accepted &= (tried.scores >= floors[:, None]).ravel()
            rest = select(accepted, tried[1:], now[1:])
            return _Chains(jnp.where(accepted[:, None], trial, now.rows), *rest)

        chains = lax.fori_loop(jnp.int32(0), jnp.int32(steps), step, chains)
        scores, order = lax.top_k(chains.scores, _CHAINS // _KEPT)
        order = jnp.repeat((order + jnp.array([[0], [_CHAINS]])).ravel(), _KEPT)
        heaviest = lax.top_k(chains.log_weights.reshape(2, -1), _CHAINS // _KEPT)[0]
        log_mass = -math.log(_KEPT) * (number + 1).astype(dtype)
        seen = Walk(heaviest[:, -1].max(), log_mass, chains.rows.min(0), chains.rows.max(0))
        return (_Chains(*(part[order] for part in chains)), scores[:, -1]), seen

    nothing = jnp.full(len(rows), -jnp.inf, dtype)
    start = (_Chains(rows, nothing, nothing), nothing[:2])
    seen = lax.scan(stage, start, jnp.arange(_STAGES, dtype=jnp.int32))[1]
    return seen._replace(low=seen.low.min(axis=0), high=seen.high.max(axis=0))

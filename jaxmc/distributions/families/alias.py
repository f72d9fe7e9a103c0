"""Walker's alias table, built from prefix sums with no sequential loop.

Each class owns a slot. A light class fills part of its slot and gives the rest to a heavy class.
Laying the deficits of the light classes end to end, against the excesses of the heavy ones, shows
who gives to whom (Hübschle-Schneider and Sanders, "Parallel weighted random sampling", 2022).
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmc.core.types import Shape
from jaxmc.kernels.fixed_point import Fixed, high_product
from jaxmc.kernels.packing import take
from jaxmc.kernels.search import last_index
from jaxmc.points.stream import Stream

_SLOT = 0.25  # The nominal size of a slot: 2³⁰ units of the fixed-point numbers.


class AliasTable(NamedTuple):
    """Slot i gives class i with probability `keep[i]`, and otherwise class `alias[i]`."""

    keep: Array
    alias: Array


def build(probs: Array) -> AliasTable:
    """The table for a vector of probabilities that sum to 1, up to rounding."""
    size = len(probs)
    classes = jnp.arange(size, dtype=jnp.int32)
    shares = probs * (size * _SLOT)
    weights = Fixed.of(shares)
    capacity = _capacities(weights.cumsum().at(jnp.int32(size - 1)), size)
    slots = Fixed(jnp.zeros_like(classes), capacity)
    light = weights.less(slots)
    deficit = slots.minus(weights).only(light)
    lacking, spare = deficit.cumsum(), weights.minus(slots).only(~light).cumsum()

    # A light class takes the heavy one whose excess covers the start of its deficit. A heavy class
    # is left short by the part of the last deficit that its excess did not cover.
    wanted = Fixed(*map(lambda a, b: jnp.where(light, a, b), lacking.minus(deficit), spare))
    both = Fixed(*map(lambda a, b: jnp.concatenate([a, b]), spare, lacking))

    def passed(count: Array) -> Array:
        entry = both.at(count - 1 + jnp.where(light, 0, size))
        return jnp.where(light, ~wanted.less(entry), entry.less(wanted))

    partner = jnp.minimum(last_index(passed, size + 1, (size,)), size - 1)
    short = jnp.where(
        wanted.high | wanted.low.astype(jnp.int32), lacking.at(partner).minus(spare).low, 0
    )
    following = lax.cummin(jnp.where(light, size, classes), reverse=True)
    following = jnp.append(following[1:], size)
    kept = jnp.where(light, shares * 2.0**32, (capacity - short).astype(probs.dtype))
    alias = jnp.where(light, partner, jnp.where(following < size, following, classes))
    return AliasTable(kept / capacity.astype(probs.dtype), alias.astype(jnp.int32))


def _capacities(total: Fixed, size: int) -> Array:
    """Slot sizes that differ by at most one unit and sum exactly to the total weight."""
    nominal = Fixed(jnp.int32(size >> 2), jnp.uint32((size & 3) << 30))
    surplus = total.minus(nominal)
    rough = surplus.high * 2.0**32 + surplus.low.astype(jnp.float32)
    share = jnp.round(rough / size).astype(jnp.int32)
    # What the rough share leaves over fits one word, so wrapping arithmetic finds it exactly.
    more, remainder = jnp.divmod(surplus.low.astype(jnp.int32) - share * size, size)
    return (2**30 + share + more + (jnp.arange(size) < remainder)).astype(jnp.uint32)


def draw_evenly(size: int, stream: Stream, shape: Shape) -> Array:
    """Classes that are all equally likely."""
    high, low = (stream.fold(part).words(shape) for part in (0, 1))
    return _slot_and_fraction(high, low, jnp.uint32(size))[0]


def _slot_and_fraction(high: Array, low: Array, classes: Array) -> tuple[Array, Array]:
    """The whole part of a 64-bit uniform times the class count, and the rest's first word."""
    inner = high_product(low, classes)
    fraction = high * classes + inner
    return (high_product(high, classes) + (fraction < inner)).astype(jnp.int32), fraction


def draw(table: AliasTable, stream: Stream, shape: Shape) -> Array:
    """Classes for `shape`, whose last axes are the table's own leading axes."""
    *batch, size = table.keep.shape
    high, low = (stream.fold(part).words(shape) for part in (0, 1))
    classes, dtype = jnp.uint32(size), table.keep.dtype
    slot, fraction = _slot_and_fraction(high, low, classes)
    coin = (fraction.astype(dtype) + (low * classes).astype(dtype) * 2.0**-32) * 2.0**-32
    entry = slot + size * jnp.arange(table.keep.size // size, dtype=jnp.int32).reshape(batch)
    keep, alias = take(table.keep.ravel(), entry), take(table.alias.ravel(), entry)
    return jnp.where((coin < keep) | (keep >= 1), slot, alias)

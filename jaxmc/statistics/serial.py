"""Serial correlation, by batch means at several block lengths.

The sum of m independent terms has m times the variance of one. With correlation it has more, and
that factor is the integrated autocorrelation time once m is long enough (Flegal and Jones, 2010).
"""

import jax.numpy as jnp
from jax import Array

from jaxmc.core.derivatives import safe_denominator
from jaxmc.kernels.sums import along_rows, over_rows, sum_together
from jaxmc.statistics.scatter import exceeds_chance

FEWEST_TERMS = 64
_STRETCHES = 64
_MOST_READ = 2**15  # Numbers. It bounds the cost, and leaves a scalar blocks of 512 terms.
_STEP = 8  # From one block length to the next.
_HARMLESS = 1.2  # A variance this much too small still covers 93%.


def stretches(table: Array, outputs: int) -> Array:
    """Runs of consecutive draws from all along axis 1, which becomes (stretches, length)."""
    n = table.shape[1]
    count = min(_STRETCHES, n // _STEP)
    stride = n // count
    length = min(stride, max(_MOST_READ // outputs // count, _STEP))
    length -= length % (_STEP ** ((length.bit_length() - 1) // 3))
    spread = table[:, : count * stride].reshape(len(table), count, stride, *table.shape[2:])
    return spread[:, :, :length]


def autocorrelation_time(terms: Array) -> tuple[Array, int]:
    """The factor by which correlation raises each mean's variance, or 1 where chance explains it.

    `terms` are `stretches` of a table, of a size near 1. The factor's degrees of
    freedom come back too.
    """
    count, length = terms.shape[1:3]
    blocks = terms.reshape(len(terms), -1, *terms.shape[3:])
    # The estimate is rounded, so its terms' mean is not quite zero.
    blocks = blocks - blocks.mean(axis=1, keepdims=True)
    totals = sum_together(lambda x: (x * x, (x * x) ** 2), (blocks,))
    squares, fourths = (safe_denominator(total[:, 0]) for total in totals)
    # Two of a few large terms may share a block by chance.
    allowance = 1 + 6 * fourths / squares**2
    longest, found = jnp.ones_like(squares), jnp.zeros(len(squares), bool)
    while length > 1:
        step = _STEP if length % _STEP == 0 else length
        blocks, length = _block_sums(blocks, step), length // step
        ratio = (blocks * blocks).sum(axis=1).ravel() / squares
        sure = ratio / allowance
        found |= exceeds_chance(sure, count * length, jnp.inf, len(ratio)) & (sure > _HARMLESS)
        longest = jnp.maximum(longest, ratio)
    return jnp.where(found, longest, 1), count - 1


def _block_sums(table: Array, length: int) -> Array:
    blocks = table.reshape(len(table), -1, length, *table.shape[2:])
    return along_rows(blocks) if table.ndim == 2 else over_rows(jnp.add, jnp.moveaxis(blocks, 2, 0))

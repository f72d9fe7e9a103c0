"""Clusters of the wide draws that failed, for regions where g has no slope to descend."""

import jax.numpy as jnp
from jax import Array, lax

from jaxmc.adaptive.tempering import responsibilities
from jaxmc.distributions.mixing import logsumexp_rows
from jaxmc.kernels.sums import matmul

SPREAD = 2.5
"""The standard deviation of the wide draws."""
MOST_CLUSTERS = 48
_EM_STEPS = 12
_CLAIM = 1.7  # Narrower components claim their draws outright, which keeps clusters from merging.


def clusters(z: Array, failed: Array, count: int) -> tuple[Array, Array]:
    """The centres of up to `count` clusters, and which of them are in use."""
    directions, dim = z / jnp.linalg.norm(z, axis=1, keepdims=True), z.shape[1]

    def least_like_the_rest(likeness: Array, _: None) -> tuple[Array, Array]:
        chosen = jnp.argmin(jnp.where(failed, likeness, jnp.inf))
        return jnp.maximum(likeness, matmul(directions, directions[chosen])), z[chosen]

    starts = lax.scan(least_like_the_rest, jnp.full(len(z), -1, z.dtype), length=count)[1]
    weights, number = failed.astype(z.dtype), jnp.arange(count)
    # Shrunk, since in many dimensions a single draw is mostly noise.
    shrink = min(1, 2 / dim**0.5)
    # Few failures make few clusters, each well located.
    used = number < jnp.maximum(failed.sum() // (2 * dim), 2)

    def advance(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        locs, step, quiet = state
        # Log densities over that of a centred normal, times the variance.
        gains = matmul(locs, z.T) - (locs * locs).sum(axis=1)[:, None] / 2
        gains = jnp.where(used[:, None], gains, -jnp.inf)
        parts, _, sizes = responsibilities(gains / _CLAIM**2, weights)
        locs += (sizes / (sizes + dim / 4))[:, None] * (matmul(parts, z) - locs)
        # EM lets two components share a cluster: move one to the failure least accounted for.
        gain = jnp.where(failed, logsumexp_rows(gains / SPREAD**2) - jnp.log(used.sum()), jnp.inf)
        gaps = ((locs[:, None] - locs) ** 2).sum(axis=2)
        gaps = jnp.where((number[:, None] > number) & used[:, None], gaps, jnp.inf).min(axis=1)
        due = (step >= _EM_STEPS) & (step < 4 * _EM_STEPS) & (step % 2 == 0)
        moves = due & (gain.min() < 0) & (gaps.min() < SPREAD**2)
        locs = jnp.where(
            (moves & (number == gaps.argmin()))[:, None], shrink * z[gain.argmin()], locs
        )
        return locs, step + 1, jnp.where(moves, _EM_STEPS // 2, quiet + 1)

    start = (shrink * starts, jnp.int32(0), jnp.int32(0))
    return lax.while_loop(lambda state: state[2] <= _EM_STEPS, advance, start)[0], used

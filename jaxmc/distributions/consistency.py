"""Whether a distribution's density, its two tails and their inverses agree."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc.core.marks import smooth
from jaxmc.distributions.univariate import Univariate
from jaxmc.kernels.compiled import compiled

# The checks run at levels that no round weight of a mixture meets.
_LEVELS = (0.31, -0.29, 0.013, -0.011, 0.107, -0.103, 0.431, -0.421)
_MOST_CHECKED = 256  # Elements. A larger point is checked at the first level alone.
_STEP = 0.002  # The mass over which the density is compared with the tails.
_TOLERANCE = 1e-3  # In probability; ten times as much, relatively, in the density.
_FLOATS = 1000  # A tail may be off by the mass of this many floats, as it is at a pole.
FAULTS = (
    "a log_cdf and a log_sf that are monotone, and whose probabilities sum to 1. If they do not "
    "hold on the whole line, give its support",
    "a CDF that rises from 0 to 1 over its support with no atom, and inverses that invert it. For "
    "counts set discrete = True, and for atoms use from_cdf",
    "a log_prob that is the normalised density of its log_cdf",
)


@smooth
@compiled()
def agreements(dist: Univariate) -> Array:
    """Whether each of the `FAULTS` is absent."""
    levels = np.array(_LEVELS[: None if dist._point.size <= _MOST_CHECKED else 1], dist._dtype)
    levels = np.stack([levels, levels + _STEP]).reshape(2, -1, *(1,) * len(dist._point_shape))
    x = dist._quantile(jnp.asarray(levels))
    if dist._discrete:
        x = jnp.stack([x[0] - 1, x[0]])
    below, above = (jnp.exp(dist._log_tail_anywhere(x, upper)) for upper in (False, True))
    mass, reached = below[1] - below[0], jnp.where(levels[0] > 0, below, 1 - above) - levels[0] % 1
    if dist._discrete:
        inverts = (reached[0] < _TOLERANCE) & (reached[1] > -_TOLERANCE)
        fits = abs(jnp.exp(dist._log_prob(x[1])) - mass) < _TOLERANCE * (10 * mass + 0.01)
    else:
        info, width = jnp.finfo(dist._dtype), x[1] - x[0]
        spacing = jnp.maximum(abs(x[0]) * info.eps, info.tiny)
        logs = dist._log_prob(jnp.stack([x[0], x[0] + width / 2, x[1]]))
        coarse = _FLOATS * jnp.exp(logs[0] + jnp.log(spacing))
        inverts = ~(abs(reached[0]) > _TOLERANCE + coarse) & ~jnp.isnan(reached[0])
        masses = jnp.exp(logs + jnp.log(width))
        slack = 10 * _TOLERANCE * mass + coarse / 100
        fits = (masses.min(axis=0) < mass + slack) & (masses.max(axis=0) > mass - slack)
        fits |= width <= 4 * spacing
    # A pole or a gap may lie at one level, but a wrong constant shows at most of them.
    fits = 4 * fits.sum(axis=0) >= 3 * len(fits)
    # Past an edge that `support` does not name, a formula may turn back.
    steps = jnp.array([-10, -2, 2, 10], x.dtype).reshape(-1, *(1,) * len(dist._point_shape))
    far = x[1, 0] + steps * (x.max(axis=(0, 1)) - x.min(axis=(0, 1)))
    nearer = jnp.where(steps > 0, above[1, 0], below[1, 0])
    turns = jnp.exp(dist._log_tail_anywhere(far, steps > 0)) > nearer + _TOLERANCE
    sums = jnp.all(abs(below + above - 1) < _TOLERANCE) & ~turns.any()
    return jnp.stack([sums, inverts.all(), fits.all()])

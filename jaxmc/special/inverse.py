"""The inverse of the incomplete beta function."""

import jax.numpy as jnp
from jax import Array, lax

from jaxmc.core.derivatives import implicit
from jaxmc.kernels.compiled import compiled
from jaxmc.special import incomplete, normal
from jaxmc.special.elementary import by_precision

_MOST_STEPS = 50


@compiled()
def _solve(a: Array, b: Array, target: Array) -> Array:
    """The z with log P(Z ≤ z) = target, for a tail of at most ½."""
    left, right = 1 / jnp.maximum(a, 0.7), 1 / jnp.maximum(b, 0.7)
    score = normal.lower_quantile(target)
    # Start from the Wilson-Hilferty cube root, which becomes a logarithm when a = b.
    power = (left - right) / (left + right) / 3
    power = jnp.where(abs(power) < 1e-3, 1e-3, power)
    shift = score * jnp.sqrt(left + right) - (left - right) / 3
    start = jnp.log1p(jnp.maximum(power * shift, -0.8)) / power
    tolerance = by_precision(a, 3e-3, 2e-6)

    def improve(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        z, active, count = state
        log_tail = incomplete.log_lower(a, b, z)
        log_density, slope = incomplete.log_density(a, b, z)
        hazard = jnp.exp(jnp.maximum(log_density - log_tail, -30))
        # Model the log tail as c + k exp(bend z): exact in both kinds of tail, and of third order.
        newton, bend = (target - log_tail) / hazard, jnp.minimum(slope - hazard, -1e-20)
        step = jnp.log1p(jnp.maximum(bend * newton, -0.95)) / bend
        step = jnp.where(newton > 0, jnp.maximum(step, newton), step)
        moved = jnp.where(active, z + step, z)
        unsettled = abs(step) * (abs(bend) + hazard + jnp.minimum(1, 1e3 / abs(z))) > tolerance
        return moved, active & unsettled & (moved != z), count + 1

    def unfinished(state: tuple[Array, Array, Array]) -> Array:
        return jnp.any(state[1]) & (state[2] < _MOST_STEPS)

    return lax.while_loop(unfinished, improve, (start, jnp.isfinite(start), jnp.int32(0)))[0]


def beta_quantile(a: Array, b: Array, log_tail: Array, upper: Array) -> Array:
    """The z (see `incomplete`) whose upper or lower tail has the given log probability."""
    parameters = jnp.where(upper, b, a), jnp.where(upper, a, b), log_tail
    root = _solve(*lax.stop_gradient(parameters))
    z = implicit(lambda z, p: incomplete.log_lower(p[0], p[1], z) - p[2], root, parameters)
    return jnp.where(upper, -z, z)

"""A series system with four ways to fail: its failure probability and reliability index."""

import jax
import jax.numpy as jnp
from jax.scipy.special import ndtri

import jaxmc as mc


def margin(x):
    """The system fails when any branch's margin is used up."""
    along, across = (x[0] + x[1]) / jnp.sqrt(2), x[0] - x[1]
    curved, straight = 3 + 0.1 * across**2, 7 / jnp.sqrt(2)
    return jnp.array([curved - along, curved + along, straight - across, straight + across]).min()


loads = mc.Normal(jnp.zeros(2), 1)
failure = mc.rare_event(jax.random.key(0), margin, loads, n=10**6, rtol=0.01)
print("failure probability", failure)
print("reliability index  ", mc.delta(lambda p: -ndtri(p), failure))

assert abs(failure.value - 2.222795066e-3) < 4 * failure.stderr

"""Fitting a resonance's mass and width by gradient descent through simulated events.

Events come from a Breit-Wigner peak on a falling background and pass through a detector that
smears them. The loss is the Wasserstein distance to the data, so no likelihood is needed.
"""

import jax
import jax.numpy as jnp
import optax

import jaxmc as mc

STEPS = 150


def simulate(key, params, n):
    width = jnp.exp(params["log_width"])

    def log_density(x):
        peak = width / (2 * jnp.pi) / ((x - params["mass"]) ** 2 + width**2 / 4)
        return jnp.log(peak + 0.2 * jnp.exp(-x / 5))

    event_key, detector_key = jax.random.split(key)
    events = mc.from_log_density(log_density, 0, 10).sample(event_key, n)
    return mc.Normal(events, 0.03).sample(detector_key)


data_key, fit_key = jax.random.split(jax.random.key(0))
data = simulate(data_key, {"mass": 3.0, "log_width": jnp.log(0.1)}, 400_000)
observed = jnp.sort(data)[25::50]
optimiser = optax.adam(optax.cosine_decay_schedule(0.15, STEPS))


def loss(params, key):
    return abs(jnp.sort(simulate(key, params, len(observed))) - observed).mean()


def step(carry, key):
    params, state = carry
    updates, state = optimiser.update(jax.grad(loss)(params, key), state)
    return (optax.apply_updates(params, updates), state), None


start = {"mass": 4.0, "log_width": jnp.log(0.5)}
(fitted, _), _ = jax.lax.scan(
    step, (start, optimiser.init(start)), jax.random.split(fit_key, STEPS)
)
mass, width = fitted["mass"], jnp.exp(fitted["log_width"])
print(f"mass {mass:.3f} (true 3), width {width:.3f} (true 0.1)")

assert abs(mass - 3) < 0.01 and abs(width - 0.1) < 0.02

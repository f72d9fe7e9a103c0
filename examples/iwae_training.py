"""Training a model and its encoder together on the importance-weighted bound, with Optax.

The model is z ~ N(θ, I), x | z ~ N(z, I), so the likelihood is greatest at θ = mean x, and the
true posterior is N((x + θ)/2, ½ I).
"""

import jax
import jax.numpy as jnp
import optax

import jaxmc as mc

STEPS = 600
data_key, train_key = jax.random.split(jax.random.key(0))
data = mc.Normal(jnp.array([1.0, -0.5, 2.0, 0.0]), jnp.sqrt(2)).sample(data_key, 256)


def bound(key, params, x):
    def log_joint(z):
        return mc.Normal(params["theta"], 1).log_prob(z).sum() + mc.Normal(z, 1).log_prob(x).sum()

    encoder = mc.Normal(params["gain"] * x + params["bias"], jnp.exp(params["log_scale"]))
    return mc.iwae_bound(key, log_joint, encoder, n=8)


def loss(params, key):
    return -jax.vmap(bound, (0, None, 0))(jax.random.split(key, len(data)), params, data).mean()


optimiser = optax.adam(optax.cosine_decay_schedule(0.05, STEPS))


def step(carry, key):
    params, state = carry
    value, slopes = jax.value_and_grad(loss)(params, key)
    updates, state = optimiser.update(slopes, state)
    return (optax.apply_updates(params, updates), state), -value


start = {"theta": jnp.zeros(4), "gain": 0.0, "bias": jnp.zeros(4), "log_scale": 0.0}
(fitted, _), bounds = jax.lax.scan(
    step, (start, optimiser.init(start)), jax.random.split(train_key, STEPS)
)
best = mc.Normal(data.mean(axis=0), jnp.sqrt(2)).log_prob(data).sum(axis=1).mean()
print(f"bound {bounds[0]:.3f} rises to {bounds[-1]:.3f}; the greatest log likelihood is {best:.3f}")
gain, scale = fitted["gain"], jnp.exp(fitted["log_scale"])
print(f"encoder gain {gain:.3f} (exact 0.5), scale {scale:.3f} (exact 0.707)")

assert abs(bounds[-1] - best) < 0.01 and abs(fitted["gain"] - 0.5) < 0.02
assert abs(fitted["theta"] - data.mean(axis=0)).max() < 0.02

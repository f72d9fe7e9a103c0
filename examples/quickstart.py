"""jaxmc in one page: draw, integrate, reweight and differentiate, each beside the exact answer."""

import math
import time

import jax
import jax.numpy as jnp

import jaxmc as mc

N = 4_000_000
keys = iter(jax.random.split(jax.random.key(0), 8))


def timed(run):
    """The result of run(key), and its draws a second once it has been compiled."""
    key = next(keys)
    jax.block_until_ready([run(key) for _ in range(2)])
    start = time.perf_counter()
    result = jax.block_until_ready(run(key))
    return result, N / (time.perf_counter() - start)


def show(title, estimate, exact, rate):
    print(f"{title:<44} {estimate!s:<40} exact {exact:.6f}  {rate / 1e6:6,.0f} M draws/s")
    assert abs(estimate.value - exact) < 4 * estimate.stderr


# Inversion.
draws, rate = timed(lambda key: mc.Exponential(rate=2.0).sample(key, N))
show("mean of Exponential(2), by inversion", mc.mean(draws), 0.5, rate)


# Rejection, from a density with no name. It lies under √(2π) times the standard normal.
def quartic(x):
    return -(x**2) / 2 - x**4 / 2


log_m = math.log(2 * math.pi) / 2
kept, rate = timed(lambda key: mc.rejection_sample(key, quartic, mc.Normal(0, 1), n=N, log_m=log_m))
show("E x² under exp(−x²/2 − x⁴/2), by rejection", kept.mean(jnp.square), 0.365957321, rate)


# An integral, plainly and then through a proposal shaped like the integrand.
def bell(x):
    return jnp.exp(-(x**2))


exact = math.sqrt(math.pi) / 2 * math.erf(1)
plain, rate = timed(lambda key: mc.integrate(key, bell, 0, 1, n=N))
show("∫₀¹ exp(−x²), plainly", plain, exact, rate)
proposal = mc.Truncated(mc.Exponential(1.0), 0, 1)
tilted, rate = timed(lambda key: mc.integrate(key, bell, 0, 1, n=N, proposal=proposal))
show("∫₀¹ exp(−x²), by importance sampling", tilted, exact, rate)
print(f"  variance of one term: {plain.term_variance:.4f} falls to {tilted.term_variance:.4f}")


# A posterior known up to a constant: a N(0, 1) prior and one observation with noise ½.
def posterior_mean(key, observed=1.5, n=N):
    def log_posterior(x):
        return -(x**2) / 2 - 2 * (observed - x) ** 2

    return mc.self_normalized(key, lambda x: x, log_posterior, mc.Normal(0, 1), n=n)


estimate, rate = timed(posterior_mean)
show("posterior mean, with its delta-method error", estimate, 1.2, rate)
in_16_parts = mc.value_and_grad(lambda key, observed: posterior_mean(key, observed, N // 16))
(_, slope), rate = timed(lambda key: in_16_parts(key, 1.5))
show("its derivative in the observation", slope, 0.8, rate)

"""Import time, compile time, call overhead, the cost of a gradient, and memory."""

import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.scipy.stats import norm

import jaxmc as mc
from benchmarks.harness import race

_FIRST_CALLS = {
    "integrate": ("mc.integrate(key, jnp.exp, 0, 1, n=10**7)", 2),
    "self_normalized": (
        "mc.self_normalized(key, jnp.sin, lambda x: -x**2, mc.Normal(0, 1), n=10**7)",
        2,
    ),
    "rejection_sample": (
        "mc.rejection_sample(key, lambda x: -x**2, mc.Normal(0, 1), n=10**6, log_m=1)",
        2,
    ),
    "Binomial.sample": ("mc.Binomial(100, 0.3).sample(key, 10**6)", 2),
    "from_log_density": (
        "mc.from_log_density(lambda x: -x**4, -jnp.inf, jnp.inf).sample(key, 10**6)",
        5,
    ),
    "adaptive_integrate": (
        "mc.adaptive_integrate(key, lambda x: jnp.exp(-99 * x @ x), [-1] * 4, 1, n=10**6)",
        5,
    ),
    "rare_event": ("mc.rare_event(key, lambda x: 9 - x.sum(), mc.Normal([0] * 4, 1), n=10**6)", 5),
    "fit_proposal": ("mc.fit_proposal(key, lambda x: -x @ x, jnp.ones(4))", 5),
}
_PROGRAM = """
import resource, time, jax, jax.numpy as jnp
start = time.perf_counter()
import jaxmc as mc
imported = time.perf_counter() - start
from benchmarks.limits import evidence
key = jax.block_until_ready(jax.random.key(0))
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
idle, start = peak(), time.perf_counter()
jax.block_until_ready({})
print(imported, time.perf_counter() - start, peak() - idle)
"""
Line = tuple[str, float, str, float]  # What, the figure, its unit and its limit.


def evidence(theta: jax.Array, key: jax.Array) -> jax.Array:
    x = jnp.array([1, -0.5, 2, 0])

    def target(z: jax.Array) -> jax.Array:
        return norm.logpdf(z, theta).sum() + norm.logpdf(x, z).sum()

    return mc.log_evidence(key, target, mc.Normal(jnp.zeros(4), 1), n=10**8).value


def _fresh(call: str) -> list[float]:
    """Import seconds, call seconds and megabytes above idle, in a new process."""
    command = [sys.executable, "-c", _PROGRAM.format(call)]
    # Through a shell, since a direct child would start from this process's peak memory.
    done = subprocess.run(
        ["sh", "-c", '"$@"; exit $?', "sh", *command],
        cwd=Path(__file__).parents[1],
        stdout=subprocess.PIPE,
        check=True,
    )
    return [float(word) for word in done.stdout.split()]


def measure() -> list[Line]:
    fresh = {name: _fresh(call) for name, (call, _) in _FIRST_CALLS.items()}
    lines = [
        (
            "`import jaxmc`, after `import jax`",
            sorted(r[0] for r in fresh.values())[len(fresh) // 2],
            "s",
            0.1,
        )
    ]
    lines += [
        (f"first call of `{name}`", fresh[name][1], "s", limit)
        for name, (_, limit) in _FIRST_CALLS.items()
    ]

    key, theta = jax.random.key(0), jnp.zeros(4)

    def small(key: jax.Array) -> mc.Estimate:
        return mc.self_normalized(key, jnp.sin, lambda x: -(x**2), mc.Normal(0, 1), n=1000)

    def integral(n: int) -> jax.Array:
        return mc.integrate(key, lambda x: jnp.exp(-(x**2)), 0, 1, n=n).value

    jitted, value, both = jax.jit(small), jax.jit(evidence), jax.jit(jax.value_and_grad(evidence))
    times = race({"direct": lambda: small(key), "jit": lambda: jitted(key)})
    times |= race({"value": lambda: value(theta, key), "both": lambda: both(theta, key)})
    times |= race({"short": lambda: integral(10**8), "long": lambda: integral(10**10)})
    buffers = both.lower(theta, key).compile().memory_analysis().temp_size_in_bytes
    seconds = {name: timing.seconds for name, timing in times.items()}
    return [
        *lines,
        ("warm `self_normalized` at n = 1,000, direct", seconds["direct"] * 1e3, "ms", 2),
        ("the same inside `jit`", seconds["jit"] * 1e3, "ms", 0.2),
        (
            "value and gradient over value, 4-D evidence at n = 10⁸",
            seconds["both"] / seconds["value"],
            "×",
            4,
        ),
        ("time at n = 10¹⁰ over time at 10⁸", seconds["long"] / seconds["short"], "×", 110),
        (
            "memory above idle at n = 10⁸, compiler included",
            _fresh("mc.integrate(key, jnp.exp, 0, 1, n=10**8)")[2],
            "MB",
            200,
        ),
        (
            "the same at n = 10¹⁰",
            _fresh("mc.integrate(key, jnp.exp, 0, 1, n=10**10)")[2],
            "MB",
            200,
        ),
        (
            "the same for that value and gradient",
            _fresh("jax.value_and_grad(evidence)(jnp.zeros(4), key)")[2],
            "MB",
            200,
        ),
        ("of which the compiled program's own buffers", buffers / 1e6, "MB", 200),
    ]

"""Rows that draw."""

import functools
import inspect
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random
from scipy import stats
from scipy.stats import sampling

import jaxmc as mc
from benchmarks.harness import Case, Maker, Row, has_mean, optional, scaled
from benchmarks.hosts import array_peers, on_cpu


def _family(
    family: str, mean: float, spread: float, *parameters: float, varied: bool = False
) -> Maker:
    """A standard family. With `varied`, each draw's first parameter is scaled by ½ to 1½."""

    def row(n: int, dtype: Any) -> Case:
        first, *rest = parameters
        spaced = np.linspace(0.5, 1.5, n, dtype=dtype) * first
        on_host = (
            (np.round(spaced).astype(int) if family == "binomial" else spaced) if varied else first
        )
        given = jnp.asarray(on_host) if varied else first
        counts = family in ("poisson", "binomial")

        def moved(t: Any) -> Any:
            return scaled(given, t)

        def host(xp: Any, rng: Any) -> Callable[[], Any]:
            own = xp.asarray(on_host) if varied else first
            if family == "gamma":
                return lambda: rng.standard_gamma(own, n, dtype=dtype)
            return lambda: getattr(rng, family)(own, *rest, n)

        def plain(key: jax.Array, t: Any, **options: Any) -> jax.Array:
            return getattr(random, family)(key, moved(t), *rest, shape=(n,), **options)

        def ours(key: jax.Array, t: Any) -> jax.Array:
            return getattr(mc, family.title())(moved(t), *rest).sample(key, () if varied else n)

        approximate = "method" in inspect.signature(getattr(random, family)).parameters
        return Case(
            ours,
            has_mean(mean, spread),
            plain,
            array_peers(host, dtype),
            aside={"JAX approximate": functools.partial(plain, method="approximate")}
            if approximate
            else {},
            differentiable=not counts,
        )

    return row


def uniform(n: int, dtype: Any) -> Case:
    return Case(
        lambda key, t: mc.Uniform(0, t).sample(key, n),
        has_mean(0.5, 0.3),
        lambda key, t: random.uniform(key, (n,)) * t,
        array_peers(lambda _, rng: lambda: rng.random(n, dtype=dtype), dtype),
    )


def exponential(n: int, dtype: Any) -> Case:
    return Case(
        lambda key, t: mc.Exponential(t).sample(key, n),
        has_mean(1, 1),
        lambda key, t: random.exponential(key, (n,)) / t,
        array_peers(lambda _, rng: lambda: rng.standard_exponential(n, dtype=dtype), dtype),
    )


def normal(n: int, dtype: Any) -> Case:
    return Case(
        lambda key, t: mc.Normal(0, t).sample(key, n),
        has_mean(0, 1),
        lambda key, t: random.normal(key, (n,)) * t,
        array_peers(lambda _, rng: lambda: rng.standard_normal(n, dtype=dtype), dtype),
    )


def rejection(n: int, dtype: Any) -> Case:
    """exp(−x²/2 − x⁴/2) from a standard normal, of which 70% are accepted."""

    def host(xp: Any, rng: Any) -> Callable[[], Any]:
        def draw() -> Any:
            size = int(1.44 * n + 6 * n**0.5)
            x = rng.standard_normal(size, dtype=dtype)
            square = x * x
            return x[rng.random(size, dtype=dtype) < xp.exp(-0.5 * square * square)][:n]

        return draw

    def one(key: jax.Array) -> jax.Array:
        def attempt(state: Any) -> Any:
            key, first, second = random.split(state[0], 3)
            x = random.normal(first)
            return key, x, random.uniform(second) < jnp.exp(-0.5 * x**4)

        return lax.while_loop(lambda state: ~state[2], attempt, (key, jnp.zeros(()), False))[1]

    def plain(key: jax.Array, _: Any) -> jax.Array:
        first, second = random.split(key)
        x = random.normal(first, (int(1.44 * n + 6 * n**0.5),))
        return x[jnp.nonzero(random.uniform(second, x.shape) < jnp.exp(-0.5 * x**4), size=n)]

    def ours(key: jax.Array, _: Any) -> jax.Array:
        target, log_m = lambda x: -(x**2 + x**4) / 2, np.log(2 * np.pi) / 2
        return mc.rejection_sample(key, target, mc.Normal(0, 1), n=n, log_m=log_m).samples

    # The loop is a hundred times slower, so it runs only near the default n.
    loop = {"JAX while loop": lambda key, _: jax.vmap(one)(random.split(key, n))}
    loop = loop if 2.5e6 < n < 10**7 else {}
    return Case(
        ours,
        lambda x: has_mean(0.365957321, 0.5)(x * x),
        plain,
        array_peers(host, dtype),
        loop,
        differentiable=False,
    )


def quartic(a: Any) -> Any:
    return mc.from_log_density(lambda x: -(x**2) / 2 - a * x**4, -np.inf, np.inf)


def scipy_table(a: float, **options: float) -> Any:
    density = SimpleNamespace(pdf=lambda x: math.exp(-x * x / 2 - a * x**4))
    return sampling.NumericalInversePolynomial(
        density, random_state=np.random.default_rng(0), **options
    )


def table(n: int, dtype: Any) -> Case:
    ours, theirs = quartic(0.5), scipy_table(0.5)
    return Case(
        lambda key, _: ours.sample(key, n),
        lambda x: has_mean(0.365957321, 0.5)(x * x),
        peers={"SciPy": lambda: theirs.rvs(n)},
        to_differentiate=lambda key, t: quartic(t / 2).sample(key, n),
    )


def table_set_up(n: int, dtype: Any) -> Case:
    return Case(
        lambda key, t: quartic(t / 2).sample(key, 1),
        lambda x: abs(x).max() < 3,
        peers={"SciPy": lambda: scipy_table(0.5).rvs(1)},
        units=1,
    )


def many_tables(n: int, dtype: Any) -> Case:
    """1,000 densities and 1,000 draws from each, set-up included."""
    strengths = np.linspace(0.1, 2, 1000)
    many = jax.vmap(lambda key, a: quartic(a).sample(key, 1000))
    return Case(
        lambda key, t: many(random.split(key, 1000), t * strengths),
        lambda x: has_mean(1, 2.5)(x**2 + 4 * strengths[:, None] * x**4),  # Stein's identity
        peers={"SciPy": lambda: np.stack([scipy_table(a).rvs(1000) for a in strengths.tolist()])},
        units=10**6,
        differentiable=False,
    )


def many_tables_loose(n: int, dtype: Any) -> Case:
    """The same, with SciPy's tolerance loosened from its default, 1e-10, to that of float32."""
    case, strengths = many_tables(n, dtype), np.linspace(0.1, 2, 1000).tolist()
    case.peers = {
        "SciPy": lambda: np.stack([scipy_table(a, u_resolution=1e-6).rvs(1000) for a in strengths])
    }
    return case


def _categorical(classes: int) -> Maker:
    def row(n: int, dtype: Any) -> Case:
        probs = np.random.default_rng(0).dirichlet(np.ones(classes))
        ours, on_device = mc.Categorical(probs), jnp.asarray(probs)
        urn = sampling.DiscreteAliasUrn(probs, random_state=np.random.default_rng(0))
        return Case(
            lambda key, _: ours.sample(key, n),
            has_mean(probs @ np.arange(classes), classes / 2),
            lambda key, t: random.choice(key, classes, (n,), p=t * on_device),
            {"SciPy": lambda: urn.rvs(n)},
            differentiable=False,
        )

    return row


def truncated_normal(n: int, dtype: Any) -> Case:
    return Case(
        lambda key, t: mc.Truncated(mc.Normal(0, 1), -1, 2 * t).sample(key, n),
        has_mean(stats.truncnorm(-1, 2).mean(), 1),
        lambda key, t: random.truncated_normal(key, -1, 2 * t, (n,)),
    )


def resampling(n: int, dtype: Any) -> Case:
    logs = jnp.asarray(np.random.default_rng(0).normal(size=n))
    truth = jax.nn.softmax(logs) @ logs
    blackjax = optional("blackjax.smc.resampling")
    return Case(
        lambda key, t: mc.resample(key, scaled(logs, t), n=n),
        lambda index: abs(np.asarray(logs)[index].mean() - truth) < 6 / n**0.5,
        jax_peers={"BlackJAX": lambda key, t: blackjax.systematic(key, jax.nn.softmax(t * logs), n)}
        if blackjax
        else {},
        differentiable=False,
    )


def with_tfp(case: Case, call: Callable[[Any, jax.Array, Any], Any]) -> Case:
    if tfp := optional("tensorflow_probability.substrates.jax"):
        case.jax_peers["TFP"] = functools.partial(call, tfp.distributions)
    return case


def student(n: int, dtype: Any) -> Case:
    rng = np.random.default_rng(0)
    case = Case(
        lambda key, t: mc.StudentT(5 * t).sample(key, n),
        has_mean(0, 1.3),
        lambda key, t: random.t(key, 5 * t, (n,)),
        {"NumPy": lambda: rng.standard_t(5, n)},
    )
    return with_tfp(
        case, lambda tfd, key, t: tfd.StudentT(jnp.asarray(5 * t, dtype), 0, 1).sample(n, key)
    )


def dirichlet(n: int, dtype: Any) -> Case:
    """Eight components; the time is for one component."""
    a, rng = np.linspace(0.5, 4, 8, dtype=dtype), np.random.default_rng(0)
    case = Case(
        lambda key, t: mc.Dirichlet(t * a).sample(key, n // 8),
        lambda x: has_mean(4 / 18, 0.1)(x[..., -1]),
        lambda key, t: random.dirichlet(key, t * a, (n // 8,)),
        {"NumPy": lambda: rng.dirichlet(a, n // 8)},
    )
    return with_tfp(case, lambda tfd, key, t: tfd.Dirichlet(t * a).sample(n // 8, key))


def sobol(n: int, dtype: Any) -> Case:
    """Sixteen dimensions; the time is for one coordinate."""
    points = 1 << (n // 16).bit_length() - 1
    engine = stats.qmc.Sobol(16, seed=0)
    return Case(
        lambda key, _: mc.sobol(key, n=points, dim=16),
        has_mean(0.5, 0.3),
        peers={"SciPy": lambda: engine.reset().random(points)},
        units=16 * points,
        differentiable=False,
    )


def _slow(make: Maker, target: float) -> Row:
    return Row(make, target, slow_in_jax=True)


ROWS = {
    "uniform": Row(uniform),
    "exponential": Row(exponential, 2),
    "normal": Row(normal, 3),
    "rejection": Row(rejection, 2),
    "gamma": _slow(_family("gamma", 2.5, 1.6, 2.5), 2),
    "beta": _slow(_family("beta", 2.5 / 8.5, 0.15, 2.5, 6), 2),
    "poisson": _slow(_family("poisson", 30, 5.5, 30), 3),
    "binomial": _slow(_family("binomial", 30, 4.6, 100, 0.3), 3),
    "gamma, varied": _slow(_family("gamma", 2.5, 1.6, 2.5, varied=True), 1.3),
    "beta, varied": _slow(
        _family("beta", 1 - 2.4 * np.log(9.75 / 7.25), 0.15, 2.5, 6, varied=True), 1.3
    ),
    "poisson, varied": _slow(_family("poisson", 30, 5.5, 30, varied=True), 1.3),
    "binomial, varied": _slow(_family("binomial", 30, 4.6, 100, 0.3, varied=True), 1.3),
    "truncated normal": Row(truncated_normal),
}
if on_cpu():
    ROWS |= {
        "poisson, rate 3": _slow(_family("poisson", 3, 1.8, 3), 1),
        "gamma, shape 0.3": _slow(_family("gamma", 0.3, 0.6, 0.3), 1),
        "student t": _slow(student, 2),
        "dirichlet": _slow(dirichlet, 2),
        "table": Row(table, 4),
        "table set-up": Row(table_set_up, 1, largest=1),
        "1,000 tables": Row(many_tables, 20, largest=1),
        "1,000 tables, SciPy at 1e-6": Row(many_tables_loose, 1, largest=1),
        "categorical, 10": Row(_categorical(10)),
        "categorical, 10⁴": Row(_categorical(10**4), 3),
        "categorical, 10⁶": Row(_categorical(10**6)),
        "resample": Row(resampling, largest=10**7),
        "sobol": Row(sobol, 2),
    }

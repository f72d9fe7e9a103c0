"""Rows that estimate. Every contender returns a value and its standard error."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import random
from scipy import stats

import jaxmc as mc
from benchmarks.harness import Case, has_value, optional, scaled
from benchmarks.hosts import array_peers, on_cpu
from benchmarks.sampling import Row


def _pair(estimate: mc.Estimate) -> tuple[Any, Any]:
    return estimate.value, estimate.stderr


def _textbook(terms: Any) -> tuple[Any, Any]:
    return terms.mean(0), terms.std(0) / len(terms) ** 0.5


def _ratio(xp: Any, values: Any, logs: Any) -> tuple[Any, Any, Any]:
    weights = xp.exp(logs - logs.max())
    total = weights.sum()
    mean = (weights * values).sum() / total
    gaps = weights * (values - mean)
    return mean, xp.sqrt((gaps * gaps).sum()) / total, total**2 / (weights * weights).sum()


def _both(
    ours: Callable[[jax.Array, Any], Any],
    work: Callable[[Any, Any, Any], Any],
    draw: str,
    shape: tuple[int, ...],
    dtype: Any,
    truth: Any,
) -> Case:
    """A case whose peers are `work(module, draws, parameter)` on uniform or normal draws."""

    def host(xp: Any, rng: Any) -> Callable[[], Any]:
        method = rng.random if draw == "uniform" else rng.standard_normal
        return lambda: work(xp, method(shape, dtype=dtype), 1.0)

    def plain(key: jax.Array, t: Any) -> Any:
        return work(jnp, getattr(random, draw)(key, shape), t)

    return Case(ours, has_value(truth), plain, array_peers(host, dtype))


def integral(n: int, dtype: Any) -> Case:
    def bell(xp: Any, x: Any, t: Any) -> Any:
        return xp.exp(-(x * x) if isinstance(t, float) else -t * x * x)

    return _both(
        lambda key, t: _pair(mc.integrate(key, lambda x: bell(jnp, x, t), 0, 1, n=n)),
        lambda xp, x, t: _textbook(bell(xp, x, t)),
        *("uniform", (n,), dtype, 0.746824132812),
    )


def self_normalized(n: int, dtype: Any) -> Case:
    def ours(key: jax.Array, t: Any) -> Any:
        estimate = mc.self_normalized(
            key, lambda x: x, lambda x: -((x - t) ** 2), mc.Normal(0, 1), n=n
        )
        return *_pair(estimate), estimate.ess

    return _both(
        ours, lambda xp, x, t: _ratio(xp, x, x * x / 2 - (x - t) ** 2), "normal", (n,), dtype, 1
    )


def importance(n: int, dtype: Any) -> Case:
    """P(Z > 4), from a proposal centred there."""
    return _both(
        lambda key, t: _pair(
            mc.importance(key, lambda x: x > 4, mc.Normal(t - 1, 1), mc.Normal(4, 1), n=n)
        ),
        lambda xp, z, t: _textbook((z > 0) * xp.exp((t - 5) * z - (5 - t) ** 2 / 2)),
        *("normal", (n,), dtype, 3.16712e-5),
    )


def log_evidence(n: int, dtype: Any) -> Case:
    def work(xp: Any, x: Any, t: Any) -> Any:
        logs = x * x / 2 - t * x * x
        mean, error = _textbook(xp.exp(logs - (top := logs.max())))
        return xp.log(mean) + top + np.log(2 * np.pi).item() / 2, error / mean

    return _both(
        lambda key, t: _pair(mc.log_evidence(key, lambda x: -t * x * x, mc.Normal(0, 1), n=n)),
        *(work, "normal", (n,), dtype, np.log(np.pi) / 2),
    )


def _dimensions(dim: int) -> Row:
    """E 1/(1 + |x|²/d) for a normal vector; the time is for one coordinate."""

    def row(n: int, dtype: Any) -> Case:
        points, dist = max(n // dim, 100), mc.Normal(jnp.zeros(dim), 1)

        def f(x: Any, t: Any) -> Any:
            return 1 / (t + (x * x).sum(-1) / dim)

        case = _both(
            lambda key, t: _pair(mc.expectation(key, lambda x: f(x, t), dist, n=points)),
            lambda xp, x, t: _textbook(f(x, t)),
            *(
                "normal",
                (points, dim),
                dtype,
                stats.gamma(dim / 2).expect(lambda g: 1 / (1 + 2 * g / dim), lb=0, ub=dim + 60),
            ),
        )
        case.units = points * dim
        return case

    return row


def _outputs(count: int) -> Row:
    """∫₀¹ exp(−s x) for many s at once; the time is for one output."""

    def row(n: int, dtype: Any) -> Case:
        points, rates = max(n // count, 100), np.linspace(0.1, 3, count, dtype=dtype)
        case = _both(
            lambda key, t: _pair(
                mc.integrate(key, lambda x: jnp.exp(-t * x * rates), 0, 1, n=points)
            ),
            lambda xp, x, t: _textbook(xp.exp(-t * x * xp.asarray(rates))),
            *("uniform", (points, 1), dtype, -np.expm1(-rates) / rates),
        )
        case.units = points * count
        return case

    return row


def array_mean(n: int, dtype: Any) -> Case:
    x = np.random.default_rng(0).standard_normal(n, dtype=dtype)
    given = jnp.asarray(x)
    return Case(
        lambda _, t: _pair(mc.mean(scaled(given, t))),
        has_value(0),
        lambda _, t: _textbook(t * given),
        {"NumPy": lambda: _textbook(x)},
    )


def array_weighted_mean(n: int, dtype: Any) -> Case:
    x, logs = np.random.default_rng(0).random((2, n), dtype=dtype)
    values, given = jnp.asarray(x), jnp.asarray(logs)
    return Case(
        lambda _, t: _pair(mc.weighted_mean(values, scaled(given, t))),
        has_value(0.5),
        lambda _, t: _ratio(jnp, values, t * given),
        {"NumPy": lambda: _ratio(np, x, logs)},
    )


def psis(n: int, dtype: Any) -> Case:
    logs = 0.5 * np.random.default_rng(0).standard_exponential(n, dtype=dtype)
    given = jnp.asarray(logs)
    case = Case(
        lambda _, t: mc.psis(scaled(given, t)),
        lambda result: bool(np.all(abs(result[1] - 0.5) < 5 * n**-0.25)),
        differentiable=False,
    )
    if arviz := optional("arviz"):
        case.peers["ArviZ"] = lambda: arviz.psislw(logs)
    if blackjax := optional("blackjax.diagnostics"):
        case.jax_peers["BlackJAX"] = lambda _, t: blackjax.psis_weights(t * given)
    return case


ROWS: dict[str, tuple[Row, float]] = {
    "integral": (integral, 4),
    "self-normalised": (self_normalized, 2.5),
    "importance": (importance, 1),
    "log evidence": (log_evidence, 1),
    "10 dimensions": (_dimensions(10), 1),
    "1,000 dimensions": (_dimensions(1000), 1),
    "4 outputs": (_outputs(4), 1),
    "1,000 outputs": (_outputs(1000), 1),
}
if on_cpu():
    ROWS |= {"mean": (array_mean, 1), "weighted mean": (array_weighted_mean, 1), "psis": (psis, 2)}

"""Rows that estimate. Every contender returns a value and its standard error."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import random
from scipy import stats

import jaxmc as mc
from benchmarks.harness import Case, Maker, Row, has_value
from benchmarks.hosts import array_peers


def pair(estimate: mc.Estimate) -> tuple[Any, Any]:
    return estimate.value, estimate.stderr


def textbook(terms: Any) -> tuple[Any, Any]:
    return terms.mean(0), terms.std(0) / len(terms) ** 0.5


def ratio(xp: Any, values: Any, logs: Any) -> tuple[Any, Any, Any]:
    weights = xp.exp(logs - logs.max())
    total, across = weights.sum(), weights if values.ndim == 1 else weights[:, None]
    mean = ((weights * values).sum() if values.ndim == 1 else weights @ values) / total
    gaps = across * (values - mean)
    return mean, xp.sqrt((gaps * gaps).sum(0)) / total, total**2 / (weights * weights).sum()


def on_draws(
    ours: Callable[[jax.Array, Any], Any],
    work: Callable[[Any, Any, Any], Any],
    draw: str,
    shape: tuple[int, ...],
    dtype: Any,
    truth: Any,
    units: int | None = None,
) -> Case:
    """A case whose peers are `work(module, draws, parameter)` on uniform or normal draws."""

    def host(xp: Any, rng: Any) -> Callable[[], Any]:
        method = rng.random if draw == "uniform" else rng.standard_normal
        return lambda: work(xp, method(shape, dtype=dtype), 1.0)

    def plain(key: jax.Array, t: Any) -> Any:
        return work(jnp, getattr(random, draw)(key, shape), t)

    return Case(ours, has_value(truth), plain, array_peers(host, dtype), units=units)


def integral(n: int, dtype: Any) -> Case:
    def bell(xp: Any, x: Any, t: Any) -> Any:
        return xp.exp(-(x * x) if isinstance(t, float) else -t * x * x)

    return on_draws(
        lambda key, t: pair(mc.integrate(key, lambda x: bell(jnp, x, t), 0, 1, n=n)),
        lambda xp, x, t: textbook(bell(xp, x, t)),
        *("uniform", (n,), dtype, 0.746824132812),
    )


def self_normalized(n: int, dtype: Any) -> Case:
    def ours(key: jax.Array, t: Any) -> Any:
        estimate = mc.self_normalized(
            key, lambda x: x, lambda x: -((x - t) ** 2), mc.Normal(0, 1), n=n
        )
        return *pair(estimate), estimate.ess

    return on_draws(
        ours, lambda xp, x, t: ratio(xp, x, x * x / 2 - (x - t) ** 2), "normal", (n,), dtype, 1
    )


def importance(n: int, dtype: Any) -> Case:
    """P(Z > 4), from a proposal centred there."""
    return on_draws(
        lambda key, t: pair(
            mc.importance(key, lambda x: x > 4, mc.Normal(t - 1, 1), mc.Normal(4, 1), n=n)
        ),
        lambda xp, z, t: textbook((z > 0) * xp.exp((t - 5) * z - (5 - t) ** 2 / 2)),
        *("normal", (n,), dtype, 3.16712e-5),
    )


def log_evidence(n: int, dtype: Any) -> Case:
    def work(xp: Any, x: Any, t: Any) -> Any:
        logs = x * x / 2 - t * x * x
        mean, error = textbook(xp.exp(logs - (top := logs.max())))
        return xp.log(mean) + top + np.log(2 * np.pi).item() / 2, error / mean

    return on_draws(
        lambda key, t: pair(mc.log_evidence(key, lambda x: -t * x * x, mc.Normal(0, 1), n=n)),
        *(work, "normal", (n,), dtype, np.log(np.pi) / 2),
    )


def _dimensions(dim: int) -> Maker:
    """E 1/(1 + |x|²/d) for a normal vector; the time is for one coordinate."""

    def row(n: int, dtype: Any) -> Case:
        points, dist = max(n // dim, 100), mc.Normal(jnp.zeros(dim), 1)

        def f(x: Any, t: Any) -> Any:
            return 1 / (t + (x * x).sum(-1) / dim)

        return on_draws(
            lambda key, t: pair(mc.expectation(key, lambda x: f(x, t), dist, n=points)),
            lambda xp, x, t: textbook(f(x, t)),
            *(
                "normal",
                (points, dim),
                dtype,
                stats.gamma(dim / 2).expect(lambda g: 1 / (1 + 2 * g / dim), lb=0, ub=dim + 60),
            ),
            points * dim,
        )

    return row


def _outputs(count: int) -> Maker:
    """∫₀¹ exp(−s x) for many s at once; the time is for one output."""

    def row(n: int, dtype: Any) -> Case:
        points, rates = max(n // count, 100), np.linspace(0.1, 3, count, dtype=dtype)
        return on_draws(
            lambda key, t: pair(
                mc.integrate(key, lambda x: jnp.exp(-t * x * rates), 0, 1, n=points)
            ),
            lambda xp, x, t: textbook(xp.exp(-t * x * xp.asarray(rates))),
            *("uniform", (points, 1), dtype, -np.expm1(-rates) / rates),
            points * count,
        )

    return row


def _posterior_mean(dim: int) -> Maker:
    """The self-normalised mean of every coordinate; the time is for one coordinate."""

    def row(n: int, dtype: Any) -> Case:
        points, dist, shift = max(n // dim, 100), mc.Normal(jnp.zeros(dim), 1), 0.5 / dim**0.5

        def target(x: Any, t: Any) -> Any:
            return -((x - t * shift) ** 2).sum(-1) / 2

        return on_draws(
            lambda key, t: pair(
                mc.self_normalized(key, lambda x: x, lambda x: target(x, t), dist, n=points)
            ),
            lambda xp, x, t: ratio(xp, x, target(x, t) + (x * x).sum(-1) / 2)[:2],
            *("normal", (points, dim), dtype, np.full(dim, shift), points * dim),
        )

    return row


ROWS = {
    "integral": Row(integral, 4),
    "self-normalised": Row(self_normalized, 2.5),
    "importance": Row(importance),
    "log evidence": Row(log_evidence),
    "10 dimensions": Row(_dimensions(10)),
    "1,000 dimensions": Row(_dimensions(1000)),
    "4 outputs": Row(_outputs(4)),
    "1,000 outputs": Row(_outputs(1000)),
    "10 weighted outputs": Row(_posterior_mean(10)),
    "1,000 weighted outputs": Row(_posterior_mean(1000)),
}

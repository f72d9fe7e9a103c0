"""Rows on draws or estimates that are already at hand."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

import jaxmc as mc
from benchmarks.estimating import pair, ratio, textbook
from benchmarks.harness import Case, Maker, Row, has_value, optional, scaled, starts_with


def _on_data(
    ours: Callable[..., Any], work: Callable[..., Any], check: Callable[[Any], bool], *data: Any
) -> Case:
    """`ours(*data)` beside `work(module, *data)`. The parameter scales the last array."""
    *fixed, last = map(jnp.asarray, data)
    return Case(
        lambda _, t: ours(*fixed, scaled(last, t)),
        check,
        peers={"NumPy": lambda: work(np, *data)},
        jax_peers={"JAX": lambda _, t: work(jnp, *fixed, scaled(last, t))},
        scales_data=True,
        units=data[0].size,
    )


def _uniforms(shape: Any, dtype: Any, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).random(shape, dtype=dtype)


def _mean(outputs: int) -> Maker:
    def row(n: int, dtype: Any) -> Case:
        x = _uniforms((max(n // outputs, 100), outputs), dtype).squeeze()
        truth = np.full(x.shape[1:], 0.5)
        return _on_data(lambda x: pair(mc.mean(x)), lambda _, x: textbook(x), has_value(truth), x)

    return row


def _weighted_mean(outputs: int) -> Maker:
    def row(n: int, dtype: Any) -> Case:
        x = _uniforms((max(n // outputs, 100), outputs), dtype).squeeze()
        check, logs = has_value(np.full(x.shape[1:], 0.5)), _uniforms(len(x), dtype, 1)
        return _on_data(lambda *data: pair(mc.weighted_mean(*data)), ratio, check, x, logs)

    return row


def log_mean_exp(n: int, dtype: Any) -> Case:
    def work(xp: Any, logs: Any) -> Any:
        mean, error = textbook(xp.exp(logs - (top := logs.max())))
        return xp.log(mean) + top, error / mean

    check = has_value(np.log(np.e - 1))
    return _on_data(lambda logs: pair(mc.log_mean_exp(logs)), work, check, _uniforms(n, dtype))


def ess(n: int, dtype: Any) -> Case:
    def work(xp: Any, logs: Any) -> Any:
        weights = xp.exp(logs - logs.max())
        return weights.sum() ** 2 / (weights * weights).sum()

    check = starts_with(np.array(n * 2 * (np.e - 1) / (np.e + 1)), 1 / n**0.5)
    return _on_data(mc.ess, work, check, _uniforms(n, dtype))


def log_weights(n: int, dtype: Any) -> Case:
    def work(_: Any, x: Any) -> Any:
        return -(x**4) + x * x / 8 + np.log(8 * np.pi).item() / 2

    x, proposal = _uniforms(n, dtype), mc.Normal(0, 2)
    check = starts_with(-(x[:50] ** 4) - stats.norm(0, 2).logpdf(x[:50]))
    return _on_data(lambda x: mc.log_weights(lambda x: -(x**4), proposal, x), work, check, x)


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


def _delta(inputs: int) -> Maker:
    """The error of |x|² for correlated inputs. The peer has only the first-order term."""

    def row(n: int, dtype: Any) -> Case:
        draws = 1 + _uniforms((4 * inputs, inputs), dtype)
        estimate = mc.mean(draws, covariance=True)
        value, cov = estimate.value, estimate.cov

        def plain(_: jax.Array, t: Any) -> Any:
            result, slope = jax.value_and_grad(lambda x: t * x @ x)(value)
            return result, jnp.sqrt(slope @ cov @ slope)

        return Case(
            lambda _, t: pair(mc.delta(lambda x: t * x @ x, estimate)),
            has_value(2.25 * inputs),
            jax_peers={"JAX": plain},
            units=1,
        )

    return row


def combine(n: int, dtype: Any) -> Case:
    """Sixteen runs, and the interval of the pooled estimate."""
    runs = [mc.mean(x) for x in _uniforms((16, 1000), dtype)]
    values, errors = np.array([pair(run) for run in runs]).T

    def theirs() -> Any:
        half = stats.t.ppf(0.975, 15999) * np.sqrt(errors @ errors) / 16
        return values.mean() - half, values.mean() + half

    return Case(
        lambda _, t: mc.combine(runs).interval(0.95 * t),
        lambda ends: np.all((ends[0] > 0.48) & (ends[0] < ends[1]) & (ends[1] < 0.52)),
        peers={"SciPy": theirs},
        units=1,
    )


ROWS = {
    "mean": Row(_mean(1)),
    "mean, 10 outputs": Row(_mean(10)),
    "mean, 1,000 outputs": Row(_mean(1000)),
    "weighted mean": Row(_weighted_mean(1)),
    "weighted mean, 1,000 outputs": Row(_weighted_mean(1000)),
    "log_mean_exp": Row(log_mean_exp),
    "ess": Row(ess),
    "log_weights": Row(log_weights),
    "psis": Row(psis, 2, slow_in_jax=True),
    "delta, 10 inputs": Row(_delta(10), largest=1),
    "delta, 1,000 inputs": Row(_delta(1000), largest=1),
    "combine and interval": Row(combine, largest=1),
}

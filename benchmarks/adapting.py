"""Rows that fit a proposal. The time is for one evaluation of the budget, whatever it achieves.

`accuracy.py` has the comparison that counts, which is the time to a given error.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

import jaxmc as mc
from benchmarks.estimating import pair, textbook
from benchmarks.harness import Case, Maker, Row, has_value, optional

_FEWEST = 20_000


def _ridge(xp: Any, x: Any, t: Any) -> Any:
    """Its integral over the unit cube is 1."""
    return xp.exp(-70 * t * ((x - 0.45) ** 2).sum(-1)) * (70 / np.pi) ** 1.5


def _by_vegas(n: int, rounds: int) -> dict[str, Callable[[], Any]]:
    if not (vegas := optional("vegas")):
        return {}

    def run() -> Any:
        integrand = vegas.lbatchintegrand(lambda x: _ridge(np, x, 1))
        result = vegas.Integrator([[0, 1]] * 3)(integrand, nitn=rounds, neval=n // rounds)
        return result.mean, result.sdev

    return {"vegas": run}


def adaptive_integral(n: int, dtype: Any) -> Case:
    n = max(n, _FEWEST)
    return Case(
        lambda key, t: pair(
            mc.adaptive_integrate(key, lambda x: _ridge(jnp, x, t), np.zeros(3), 1, n=n)
        ),
        has_value(1),
        peers=_by_vegas(n, 10),
        units=n,
    )


def vegas_fit(n: int, dtype: Any) -> Case:
    """Half of the budget for `fit_vegas`, and half for the integral."""
    n = max(n, _FEWEST)

    def ours(key: jax.Array, t: Any) -> Any:
        (first, second), f = jax.random.split(key), lambda x: _ridge(jnp, x, t)
        proposal = mc.fit_vegas(first, f, np.zeros(3), 1, n=n // 2)
        return pair(mc.integrate(second, f, 0, 1, n=n // 2, proposal=proposal))

    return Case(ours, has_value(1), peers=_by_vegas(n, 10), units=n)


def _rare(dim: int) -> Maker:
    """The peer is the textbook cross-entropy method, with one shifted normal."""

    def row(n: int, dtype: Any) -> Case:
        n, rng = max(n // dim, _FEWEST, 400 * dim), np.random.default_rng(0)

        def limit(x: Any) -> Any:
            return 4 - x.sum(-1) / dim**0.5

        def cross_entropy() -> Any:
            shift, size, left, level = np.zeros(dim, dtype), max(n // 40, 1000), n, 1
            while True:
                z = rng.standard_normal((size if level else left, dim), dtype)
                x, weights = z + shift, np.exp(-z @ shift - shift @ shift / 2)
                if not level:
                    return textbook(weights * (limit(x) <= 0))
                level = max(np.quantile(margins := limit(x), 0.1), 0)
                weights *= margins <= level
                shift, left = weights @ x / weights.sum(), left - size

        return Case(
            lambda key, t: pair(mc.rare_event(key, limit, mc.Normal(jnp.zeros(dim), t), n=n)),
            lambda result: np.all(abs(result[0] - special.ndtr(-4)) < 8 * result[1]),
            peers={"NumPy": cross_entropy},
            units=n * dim,
        )

    return row


def fitted_proposal(n: int, dtype: Any) -> Case:
    """`fit_proposal` in 5 dimensions, and the evidence from n draws of it. It has no peer."""

    def ours(key: jax.Array, t: Any) -> Any:
        (first, second), target = jax.random.split(key), lambda x: -t * jnp.abs(x - 3).sum()
        proposal = mc.fit_proposal(first, target, jnp.zeros(5))
        return pair(mc.log_evidence(second, target, proposal, n=n))

    return Case(ours, has_value(5 * np.log(2)))


ROWS = {
    "adaptive_integrate": Row(adaptive_integral, largest=10**7),
    "fit_vegas": Row(vegas_fit, largest=10**7),
    "rare_event, 10 dimensions": Row(_rare(10)),
    "fit_proposal": Row(fitted_proposal, largest=10**7),
}

"""Warm time to a given true error, beside vegas, QMCPy and SciPy.

Each contender's budget doubles until its root-mean-square relative error over several seeds meets
the tolerance, or a run takes too long. The time is then scaled along the line through the last two
budgets to the tolerance itself.
"""

import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import integrate, special, stats

import jaxmc as mc
from benchmarks.harness import optional

SEEDS = 8
_LONGEST_RUN = 1.0


@dataclass
class Problem:
    """f(module, x), with the coordinates last: on the unit cube, or of N(0, cov)."""

    f: Callable[[Any, Any], Any]
    dim: int
    truth: float
    tolerance: float
    cov: np.ndarray | None = None
    peaked: bool = False


def _genz(dim: int = 6) -> dict[str, Problem]:
    rng = np.random.default_rng(0)
    shape, w = rng.uniform(0.5, 1.5, dim), rng.uniform(0.2, 0.8, dim)
    a = [
        shape / shape.sum() * difficulty for difficulty in (9, 7.25 * 2, 1.85, 7.03 * 2, 20.4, 4.3)
    ]
    corners = np.array(np.meshgrid(*[[0, 1]] * dim)).reshape(dim, -1).T
    ends = np.append(w[:2], np.ones(dim - 2))
    families = {
        "oscillatory": (
            lambda xp, x: xp.cos(x @ a[0] + 1),
            np.real(np.exp(1j) * np.prod(np.expm1(1j * a[0]) / (1j * a[0]))),
            1e-4,
        ),
        "product peak": (
            lambda xp, x: (1 / (a[1] ** -2 + (x - w) ** 2)).prod(-1),
            np.prod(a[1] * (np.arctan(a[1] * w) + np.arctan(a[1] * (1 - w)))),
            1e-5,
        ),
        "corner peak": (
            lambda xp, x: (1 + x @ a[2]) ** -(dim + 1),
            np.sum((-1) ** corners.sum(1) / (1 + corners @ a[2]))
            / special.factorial(dim)
            / a[2].prod(),
            1e-4,
        ),
        "Gaussian": (
            lambda xp, x: xp.exp(-((x - w) ** 2) @ a[3] ** 2),
            np.prod(
                np.pi**0.5 / (2 * a[3]) * (special.erf(a[3] * w) + special.erf(a[3] * (1 - w)))
            ),
            1e-4,
        ),
        "continuous": (
            lambda xp, x: xp.exp(-abs(x - w) @ a[4]),
            np.prod((2 - np.exp(-a[4] * w) - np.exp(-a[4] * (1 - w))) / a[4]),
            1e-4,
        ),
        "discontinuous": (
            lambda xp, x: xp.exp(x @ a[5]) * (x[..., 0] < w[0]) * (x[..., 1] < w[1]),
            np.prod(np.expm1(a[5] * ends) / a[5]),
            1e-4,
        ),
    }
    return {
        f"Genz {name}": Problem(f, dim, float(truth), tol)
        for name, (f, truth, tol) in families.items()
    }


def _peaks(centres: tuple[float, ...], dim: int, truth: float, tolerance: float) -> Problem:
    def f(xp: Any, x: Any) -> Any:
        height = (100 / np.pi) ** (dim / 2) / len(centres)
        return height * sum(xp.exp(-100 * ((x - c) ** 2).sum(-1)) for c in centres)

    return Problem(f, dim, truth, tolerance, peaked=True)


def _keister(dim: int, truth: float) -> Problem:
    return Problem(
        lambda xp, x: np.pi ** (dim / 2) * xp.cos(xp.sqrt((x * x).sum(-1))),
        dim,
        truth,
        3e-4,
        np.eye(dim) / 2,
    )


def _asian(xp: Any, motion: Any) -> Any:
    average = (100 * xp.exp(0.03 * _TIMES + 0.2 * motion)).mean(-1)
    return np.exp(-0.05) * xp.maximum(average - 100, 0)


_TIMES = np.arange(1, 17) / 16
PROBLEMS = _genz() | {
    "Keister, d = 8": _keister(8, -30.6090750036),
    "Keister, d = 25": _keister(25, -1356914.0979),
    "2 peaks, d = 4": _peaks((1 / 3, 2 / 3), 4, 0.9999951431, 3e-4),
    "2 peaks, d = 8": _peaks((1 / 3, 2 / 3), 8, 0.9999902862, 1e-2),
    "3 peaks, d = 8": _peaks((0.23, 0.39, 0.74), 8, 0.9981641814, 1e-2),
    "Asian option": Problem(_asian, 16, 6.0578970259, 2e-5, np.minimum.outer(_TIMES, _TIMES)),
}
Solver = Callable[[int, int], Any]
"""From a seed and a budget to a value, having worked out an error bar too."""


def _ours(problem: Problem) -> Solver:
    keys, corner = list(jax.random.split(jax.random.key(0), SEEDS)), np.zeros(problem.dim)

    def f(x: jax.Array) -> jax.Array:
        return problem.f(jnp, x)

    if problem.cov is None:
        run = mc.adaptive_integrate if problem.peaked else mc.integrate
        return lambda seed, n: run(keys[seed], f, corner, 1, n=n, method="sobol").value
    spherical = np.array_equal(problem.cov, np.diag(np.diag(problem.cov)))
    dist = (
        mc.Normal(0, np.diag(problem.cov) ** 0.5)
        if spherical
        else mc.MultivariateNormal(0, problem.cov)
    )
    return lambda seed, n: mc.expectation(keys[seed], f, dist, n=n, method="sobol").value


def _peers(problem: Problem) -> dict[str, Solver]:
    dim = problem.dim
    if problem.cov is not None:
        values, vectors = np.linalg.eigh(problem.cov)
        factor = (vectors * np.sqrt(values))[:, ::-1].T.copy()

    def on_cube(u: np.ndarray) -> np.ndarray:
        return problem.f(
            np, u if problem.cov is None else special.ndtri(u.clip(1e-16, 1 - 1e-16)) @ factor
        )

    def by_scipy(seed: int, n: int) -> float:
        engine = stats.qmc.Sobol(dim, seed=seed)
        return integrate.qmc_quad(
            lambda x: on_cube(x.T), np.zeros(dim), np.ones(dim), n_points=n // 8, qrng=engine
        ).integral

    def by_qmcpy(seed: int, n: int) -> float:
        integrand = qmcpy.CustomFun(qmcpy.Uniform(qmcpy.DigitalNetB2(dim, seed=seed)), on_cube)
        rule = qmcpy.CubQMCNetG(integrand, abs_tol=1e30, n_init=n)
        return np.asarray(rule.integrate()[0]).item()

    def by_vegas(seed: int, n: int) -> float:
        rng = np.random.default_rng(seed)
        integrator = vegas.Integrator([[0, 1]] * dim, ran_array_generator=rng.random)
        batched = vegas.lbatchintegrand(on_cube)
        integrator(batched, nitn=5, neval=n // 10)
        return integrator(batched, nitn=5, neval=n // 10).mean

    solvers = {"qmc_quad": by_scipy}
    if qmcpy := optional("qmcpy"):
        solvers["QMCPy"] = by_qmcpy
    if vegas := optional("vegas"):
        solvers["vegas"] = by_vegas
    return solvers


def _time_to_error(solve: Solver, problem: Problem, give_up: float) -> dict[str, Any]:
    """`reached` is false, and `seconds` a lower bound, if runs took longer than `give_up`."""
    previous = None
    for n in (2**power for power in range(12, 28)):
        start = time.perf_counter()
        float(solve(0, n))
        first_call, values, laps = time.perf_counter() - start, [], []
        for seed in range(SEEDS):
            start = time.perf_counter()
            values.append(float(solve(seed, n)))
            laps.append(time.perf_counter() - start)
        error, seconds = (
            np.sqrt(np.mean((np.array(values) / problem.truth - 1) ** 2)),
            np.median(laps),
        )
        reached = bool(error <= problem.tolerance)
        if reached or seconds > give_up:
            break
        previous = error, seconds
    if reached and previous:
        share = np.log(previous[0] / problem.tolerance) / np.log(previous[0] / error)
        seconds = previous[1] * (seconds / previous[1]) ** share
    return {
        "seconds": float(seconds),
        "evaluations": n,
        "first_call": first_call,
        "reached": reached,
    }


def measure(name: str) -> dict[str, Any]:
    problem, results = PROBLEMS[name], {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Budgets that are too small are tried on purpose.
        ours = _time_to_error(_ours(problem), problem, _LONGEST_RUN)
        # The likely winner goes first, and the others stop once they have taken longer.
        for peer, solve in list(_peers(problem).items())[:: -1 if problem.peaked else 1]:
            best = min([r["seconds"] for r in results.values()], default=_LONGEST_RUN)
            results[peer] = _time_to_error(solve, problem, best)
    fastest = min(
        results, key=lambda peer: (not results[peer]["reached"], results[peer]["seconds"])
    )
    ratio = results[fastest]["seconds"] / ours["seconds"]
    return {
        "row": name,
        "tolerance": problem.tolerance,
        "jaxmc": ours,
        "peers": results,
        "fastest": fastest,
        "ratio": ratio,
    }

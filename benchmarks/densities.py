"""Rows that evaluate a density, a tail probability or a quantile at given points."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats as in_jax
from scipy import special, stats

import jaxmc as mc
from benchmarks.composites import banded
from benchmarks.harness import Case, Maker, Row, scaled, starts_with
from benchmarks.sampling import quartic, scipy_table, with_tfp

_DISTINCT = 10**4  # Longer inputs repeat this many points.
_CHECKED = 50


class Family(NamedTuple):
    """One distribution in each library, as a function of the parameter t."""

    ours: Callable[[Any], Any]
    scipy: Any  # At t = 1.
    module: Any = None  # Of jax.scipy.stats, with the arguments that follow x.
    arguments: Callable[[Any], tuple[Any, ...]] = lambda t: ()


_ALPHA, _PROBS = np.linspace(0.6, 4, 10), np.random.default_rng(0).dirichlet(np.ones(100))
_WEIGHTS, _LOCS = [0.5, 0.3, 0.2], [0.0, 2.0, 5.0]


def _elliptical(dim: int) -> Family:
    zeros, cov = np.zeros(dim), banded(dim, float)
    return Family(
        lambda t: mc.MultivariateNormal(zeros + (t - 1), cov),
        stats.multivariate_normal(zeros, cov),
        in_jax.multivariate_normal,
        lambda t: (zeros + (t - 1), cov),
    )


class _Mixed:
    """A mixture of normals, written with SciPy's functions or with JAX's."""

    def __init__(self, xp: Any, ndtr: Any) -> None:
        self.xp, self.ndtr, self.parts = xp, ndtr, list(zip(_WEIGHTS, _LOCS, strict=True))

    def rvs(self, n: int, random_state: Any) -> np.ndarray:
        return random_state.choice(_LOCS, n, p=_WEIGHTS) + random_state.standard_normal(n)

    def logpdf(self, x: Any, t: Any = 1) -> Any:
        total = sum(w * self.xp.exp(-0.5 * ((x - loc) / t) ** 2) for w, loc in self.parts)
        return self.xp.log(total / (t * (2 * np.pi) ** 0.5))

    def cdf(self, x: Any, t: Any = 1) -> Any:
        return sum(w * self.ndtr((x - loc) / t) for w, loc in self.parts)


FAMILIES: dict[str, Callable[[], Family]] = {
    "uniform": lambda: Family(
        lambda t: mc.Uniform(0, 2 * t), stats.uniform(0, 2), in_jax.uniform, lambda t: (0, 2 * t)
    ),
    "exponential": lambda: Family(
        mc.Exponential, stats.expon(), in_jax.expon, lambda t: (0, 1 / t)
    ),
    "normal": lambda: Family(
        lambda t: mc.Normal(0, t), stats.norm(), in_jax.norm, lambda t: (0, t)
    ),
    "gamma": lambda: Family(
        lambda t: mc.Gamma(2.5 * t), stats.gamma(2.5), in_jax.gamma, lambda t: (2.5 * t,)
    ),
    "beta": lambda: Family(
        lambda t: mc.Beta(2.5 * t, 6), stats.beta(2.5, 6), in_jax.beta, lambda t: (2.5 * t, 6)
    ),
    "student t": lambda: Family(
        lambda t: mc.StudentT(4.5 * t), stats.t(4.5), in_jax.t, lambda t: (4.5 * t,)
    ),
    "poisson": lambda: Family(
        lambda t: mc.Poisson(17 * t), stats.poisson(17), in_jax.poisson, lambda t: (17 * t,)
    ),
    "binomial": lambda: Family(
        lambda t: mc.Binomial(60, 0.4 * t),
        stats.binom(60, 0.4),
        in_jax.binom,
        lambda t: (60, 0.4 * t),
    ),
    "categorical": lambda: Family(
        lambda t: mc.Categorical(_PROBS * t), stats.rv_discrete(values=(np.arange(100), _PROBS))
    ),
    "truncated normal": lambda: Family(
        lambda t: mc.Truncated(mc.Normal(0, 1), -1, 2 * t),
        stats.truncnorm(-1, 2),
        in_jax.truncnorm,
        lambda t: (-1, 2 * t),
    ),
    "mixture": lambda: Family(
        lambda t: mc.Mixture(_WEIGHTS, [mc.Normal(loc, t) for loc in _LOCS]),
        _Mixed(np, special.ndtr),
        _Mixed(jnp, jax.scipy.special.ndtr),
        lambda t: (t,),
    ),
    "multivariate normal, 10": lambda: _elliptical(10),
    "multivariate normal, 1,000": lambda: _elliptical(1000),
    "multivariate t, 10": lambda: Family(
        lambda t: mc.MultivariateStudentT(6 * t, np.zeros(10), banded(10, float)),
        stats.multivariate_t(np.zeros(10), banded(10, float), df=6),
    ),
}
_NAMES = {"log_prob": ("logpmf", "logpdf"), "quantile": ("ppf",)}
_TFP = {
    "gamma": lambda tfd, t: tfd.Gamma(2.5 * t, 1),
    "beta": lambda tfd, t: tfd.Beta(2.5 * t, 6),
    "student t": lambda tfd, t: tfd.StudentT(4.5 * t, 0, 1),
}
# These are several times faster than SciPy's distributions.
_UFUNCS: dict[tuple[str, str], Callable[[Any], Any]] = {
    ("normal", "cdf"): special.ndtr,
    ("normal", "sf"): lambda x: special.ndtr(-x),
    ("normal", "quantile"): special.ndtri,
    ("gamma", "cdf"): lambda x: special.gammainc(2.5, x),
    ("gamma", "quantile"): lambda u: special.gammaincinv(2.5, u),
    ("beta", "cdf"): lambda x: special.betainc(2.5, 6, x),
    ("beta", "quantile"): lambda u: special.betaincinv(2.5, 6, u),
    ("student t", "cdf"): lambda x: special.stdtr(4.5, x),
    ("student t", "quantile"): lambda u: special.stdtrit(4.5, u),
    ("poisson", "cdf"): lambda k: special.pdtr(k, 17),
}


def _member(of: Any, method: str) -> Any:
    return next(
        (getattr(of, name) for name in _NAMES.get(method, [method]) if hasattr(of, name)), None
    )


def _repeated(points: np.ndarray, count: int, dtype: Any) -> np.ndarray:
    points = points.astype(dtype if points.dtype.kind == "f" else "int32")
    return np.resize(points, (count, *points.shape[1:]))


def _evaluation(name: str, method: str) -> Maker:
    """The distribution is built in each call. For a vector the time is for one coordinate."""

    def row(n: int, dtype: Any) -> Case:
        family, rng = FAMILIES[name](), np.random.default_rng(0)
        dim = getattr(family.scipy, "dim", 1)
        count, levels = max(n // dim, _CHECKED), method in ("quantile", "isf")
        few = min(count, _DISTINCT // dim + _CHECKED)
        points = (
            rng.uniform(1e-6, 1 - 1e-6, few) if levels else family.scipy.rvs(few, random_state=rng)
        )
        x = _repeated(points, count, dtype)
        given, by_scipy = (
            jnp.asarray(x),
            _UFUNCS.get((name, method)) or _member(family.scipy, method),
        )
        case = Case(
            lambda _, t: getattr(family.ours(t), method)(given),
            starts_with(by_scipy(x[:_CHECKED])),
            peers={"SciPy": lambda: by_scipy(x)},
            units=count * dim,
            differentiable=not (levels and name in ("poisson", "binomial", "categorical")),
        )
        if by_jax := _member(family.module, method):
            case.jax_peers["jax.scipy"] = lambda _, t: by_jax(given, *family.arguments(t))
        if name in _TFP and method != "log_prob":
            with_tfp(
                case,
                lambda tfd, _, t: getattr(_TFP[name](tfd, jnp.asarray(t, dtype)), method)(given),
            )
        return case

    return row


def dirichlet_density(n: int, dtype: Any) -> Case:
    x = _repeated(np.random.default_rng(0).dirichlet(_ALPHA, _DISTINCT), n // 10, dtype)
    given, alpha = jnp.asarray(x), _ALPHA.astype(dtype)

    def textbook(xp: Any, gammaln: Any, x: Any, a: Any) -> Any:
        return xp.log(x) @ (a - 1) + (gammaln(a.sum()) - gammaln(a).sum())

    return Case(
        lambda _, t: mc.Dirichlet(t * alpha).log_prob(given),
        starts_with(textbook(np, special.gammaln, x[:_CHECKED], _ALPHA)),
        peers={"NumPy": lambda: textbook(np, special.gammaln, x, alpha)},
        jax_peers={
            "jax.scipy": lambda _, t: textbook(jnp, jax.scipy.special.gammaln, given, t * alpha)
        },
    )


def _table(method: str) -> Maker:
    """The table is built beforehand, but under `grad`."""

    def row(n: int, dtype: Any) -> Case:
        ours, theirs = quartic(0.5), scipy_table(0.5)
        x = _repeated(np.random.default_rng(0).uniform(0.01, 0.99, _DISTINCT), n, dtype)
        given, by_scipy = jnp.asarray(x), _member(theirs, method)
        return Case(
            lambda _, t: getattr(ours, method)(scaled(given, t)),
            starts_with(by_scipy(x[:_CHECKED])),
            peers={"SciPy": lambda: by_scipy(x)},
            to_differentiate=lambda _, t: getattr(quartic(t / 2), method)(given),
        )

    return row


def _dear(make: Maker, target: float = 1) -> Row:
    """A row that takes some peer a microsecond a point."""
    return Row(make, target, largest=10**7, slow_peers=True)


ROWS = {
    **{
        f"{name} log_prob": Row(
            _evaluation(name, "log_prob"), largest=10 ** (7 if "1,000" in name else 8)
        )
        for name in FAMILIES
    },
    "dirichlet log_prob": Row(dirichlet_density),
    **{
        f"{name} cdf": Row(_evaluation(name, "cdf"))
        for name in ("exponential", "normal", "mixture")
    },
    "normal sf": Row(_evaluation("normal", "sf")),
    **{
        f"{name} cdf": _dear(_evaluation(name, "cdf"))
        for name in ("gamma", "beta", "student t", "poisson", "binomial", "truncated normal")
    },
    "table cdf": _dear(_table("cdf")),
    "normal quantile": Row(_evaluation("normal", "quantile")),
    "normal isf": Row(_evaluation("normal", "isf")),
    **{
        f"{name} quantile": _dear(_evaluation(name, "quantile"), 2)
        for name in ("gamma", "beta", "student t")
    },
    "poisson quantile": _dear(_evaluation("poisson", "quantile")),
    "table quantile": Row(_table("quantile")),
}

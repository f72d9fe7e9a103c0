"""The functions of other libraries that jaxmc trusts, one by one. A test checks each."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmc.core.types import PyTree


class Vouch(NamedTuple):
    order: float = math.inf
    """That of the lowest derivative that may jump."""
    like: Callable[..., PyTree] | None = None
    """A plain formula with the same signs and corners, which is read in place of the function."""
    drops_nan: bool = False
    """Whether it puts a number in the place of NaN, and so jumps where an operand becomes NaN."""
    jumping: tuple[int, ...] = ()
    """The results that are not trusted."""
    smoother_alone: bool = False
    """Whether its defaults, with one operand, make one more derivative continuous."""
    most_operands: float = math.inf
    """With more than this it is not trusted."""
    unless: str = ""
    """Nor if it contains this primitive."""
    has_knots: bool = False
    """Nor unless its second operand increases strictly."""

    @property
    def is_unconditional(self) -> bool:
        """Whether the trust holds for any one of its equations, seen without the call."""
        return not (self.jumping or self.unless or self.most_operands < math.inf)


def _each(module: str, functions: str, vouch: Vouch) -> dict[str, Vouch]:
    return {f"{module}:{function}": vouch for function in functions.split()}


def _log_of_sum(a: Array, b: Array) -> Array:
    return jnp.log(jnp.exp(a) + jnp.exp(b))


_SMOOTH, _KINKED, _ONCE_SMOOTH = Vouch(), Vouch(order=1), Vouch(order=2)
_GUARDED = Vouch(order=0)  # Only its tests for equality and for NaN are trusted.
_STATS = "jax.scipy.stats."
_TAILS = "cdf logcdf sf logsf"
_TFP = "tensorflow_probability.substrates.jax."

VOUCHED = {
    **_each("jax.nn", "hard_tanh leaky_relu selu sparse_sigmoid", _KINKED),
    **_each("jax.nn", "celu soft_sign sparse_plus", _ONCE_SMOOTH),
    **_each("jax.nn", "log1mexp log_softmax logsumexp softmax", _SMOOTH),
    "jax.nn:elu": _KINKED._replace(smoother_alone=True),
    "jax.nn:softplus": Vouch(like=jnp.exp),
    **_each("jax.numpy", "i0 ldexp sinc", _SMOOTH),
    **_each("jax.numpy", "fmax fmin nanmax nanmin", Vouch(order=1, drops_nan=True)),
    **_each("jax.numpy", "median percentile quantile", _GUARDED),
    "jax.numpy:hypot": Vouch(order=1, like=lambda a, b: jnp.sqrt(a * a + b * b)),
    **_each("jax._src.lax.other", "logaddexp logaddexp2", Vouch(like=_log_of_sum)),
    "jax._src.numpy.lax_numpy:_interp": Vouch(order=1, most_operands=3, has_knots=True),
    "jax.numpy.linalg:det": _SMOOTH,
    "jax.numpy.linalg:slogdet": Vouch(jumping=(0,)),
    **_each("jax.scipy.linalg", "expm expm_frechet solve_sylvester", _SMOOTH),
    "jax._src.scipy.ndimage:_map_coordinates": Vouch(order=1, unless="round"),
    **_each("jax.scipy.special", "beta betaln dawsn entr erfcx exp1 expi expn fresnel", _SMOOTH),
    **_each("jax.scipy.special", "gamma hyp1f1 i0 i1 kl_div log_ndtr ndtri owens_t", _SMOOTH),
    **_each("jax.scipy.special", "rel_entr sici spence wofz", _SMOOTH),
    **_each("jax.scipy.special", "boxcox boxcox1p", _GUARDED),
    "jax.scipy.special:ndtr": Vouch(like=lax.logistic),
    "jax.scipy.special:xlogy": Vouch(like=lambda x, y: x * jnp.log(y)),
    "jax.scipy.special:xlog1py": Vouch(like=lambda x, y: x * jnp.log1p(y)),
    **_each(_STATS + "expon", _TAILS, _KINKED),
    **_each(_STATS + "gamma", _TAILS, _KINKED),
    **_each(_STATS + "pareto", _TAILS, _KINKED),
    **_each(_STATS + "truncnorm", _TAILS, _KINKED),
    _STATS + "uniform:cdf": _KINKED,
    _STATS + "gennorm:cdf": _ONCE_SMOOTH,
    _STATS + "laplace:cdf": _ONCE_SMOOTH,
    _STATS + "binom:logpmf": _GUARDED,
    "jax.experimental.ode:odeint": _SMOOTH,
    _TFP + "math.generic:log_cosh": _SMOOTH,
    _TFP + "math.numeric:log1psquare": _SMOOTH,
    **_each(_TFP + "math.special", "erfcx lbeta log_gamma_difference", _SMOOTH),
    # A draw jumps where one is rejected, but its implicit derivative has the right mean.
    _TFP + "distributions.gamma:random_gamma_with_runtime": _SMOOTH,
    **_each(
        "distrax._src.bijectors.rational_quadratic_spline",
        "_rational_quadratic_spline_fwd _rational_quadratic_spline_inv",
        _KINKED,
    ),
    **_each(
        "flowjax.bijections",
        "RationalQuadraticSpline.transform_and_log_det RationalQuadraticSpline.inverse_and_log_det",
        _KINKED,
    ),
}

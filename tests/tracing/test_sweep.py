"""Whatever the analysis passes as continuous, or as smooth, is so numerically."""

import functools
import importlib
import pkgutil
import sys

import distrax
import flowjax.bijections
import jax
import jax.numpy as jnp
import jax.scipy
import numpy as np
import pytest
from jax import lax, nn
from jax.experimental.ode import odeint
from jax.extend.core import Primitive
from jax.scipy import special
from tensorflow_probability.substrates import jax as tfp

import jaxmc as mc
from jaxmc.tracing.bodies import function_of
from jaxmc.tracing.origins import frames
from jaxmc.tracing.primitives import KINDS
from jaxmc.tracing.vouched import VOUCHED
from jaxmc.tracing.vouching import resolve
from tests.tracing import sweep

pytestmark = pytest.mark.usefixtures("x64")

for submodule in pkgutil.iter_modules(jax.scipy.__path__):
    importlib.import_module(f"jax.scipy.{submodule.name}")

KNOTS = np.linspace(-2, 2, 5)


def row(y):
    return sweep.SLOPES[0] * y + sweep.LEVELS[0]


def square(y):
    return sweep.SLOPES * y + sweep.LEVELS


def sample_at(order, mode):
    return lambda y: jax.scipy.ndimage.map_coordinates(KNOTS**2, [row(y)], order, mode)


def distrax_spline():
    return distrax.RationalQuadraticSpline(jnp.sin(jnp.arange(10.0)), -2.0, 2.0)


def flowjax_spline():
    return flowjax.bijections.RationalQuadraticSpline(knots=3, interval=2)


# Calls that need more than arrays, options that change the kind of function, and other libraries.
BY_HAND = {
    "elu": lambda y: nn.elu(y, 0.1),
    "glu": lambda y: nn.glu(row(y)[:2]),
    "clip": lambda y: jnp.clip(y, 0, 1),
    "ldexp": lambda y: jnp.ldexp(y, 3),
    "power": lambda y: (y**3, (y * y) ** 0.5, jnp.float_power(abs(y), 1.5)),
    "top_k": lambda y: lax.top_k(row(y), 2),
    "approx_max_k": lambda y: lax.approx_max_k(row(y), 2),
    "pool": lambda y: lax.reduce_window(row(y), -jnp.inf, lax.max, (2,), (1,), "VALID"),
    "reduce": lambda y: lax.reduce(row(y), 0.0, lambda a, b: jnp.maximum(a, b), (0,)),
    "scatter": lambda y: [getattr(row(y).at[np.array([0, 0])], f)(y / 2) for f in ("max", "mul")],
    "apply": lambda y: row(y).at[np.array([1])].apply(jnp.floor),
    "lexsort": lambda y: lax.sort((row(y), row(y) ** 2), num_keys=2),
    "hypot": lambda y: (jnp.hypot(y, 2 * y), jnp.hypot(y, 1.0)),
    "interp": lambda y: [jnp.interp(y, KNOTS, KNOTS**2, left=left) for left in (None, 0.0)],
    "complex": lambda y: [f(-1 + 1j * y) for f in (jnp.log, jnp.sqrt, jnp.arccos, jnp.angle, abs)],
    "reduce_precision": lambda y: lax.reduce_precision(y, 8, 2),
    "norms": lambda y: [jnp.linalg.norm(square(y), o) for o in (1, 2, -2, np.inf, "fro", "nuc")],
    "vector norms": lambda y: [jnp.linalg.norm(y * KNOTS, o) for o in (0, 1, 2, 3, np.inf)],
    "det": lambda y: jnp.linalg.det(jnp.kron(square(y), np.eye(2))),
    "spectrum": lambda y: jnp.linalg.eigvalsh(jnp.diag(row(y))),
    "quantiles": lambda y: [jnp.quantile(row(y), 0.3, method=m) for m in ("nearest", "linear")],
    "cho_solve": lambda y: jax.scipy.linalg.cho_solve((square(y), True), row(y)),
    "cg": lambda y: jax.scipy.sparse.linalg.cg(square(y) @ square(y).T + jnp.eye(3), row(y))[0],
    "exponential integrals": lambda y: (special.exp1(y + 4), special.expn(2, y + 4)),
    "polygamma": lambda y: (special.polygamma(2, y), special.zeta(2.0, y + 4)),
    **{f"sample {o} {m}": sample_at(o, m) for o in (0, 1) for m in ("constant", "wrap", "mirror")},
    "odeint": lambda y: odeint(lambda z, t: -z * t, y, jnp.arange(2.0)),
    "tfp": lambda y: (tfp.math.log1psquare(y), tfp.math.erfcx(y), tfp.math.lbeta(9 + y, 7 - y)),
    "more of tfp": lambda y: (tfp.math.log_gamma_difference(1.5, 8 + y), tfp.math.log_cosh(y)),
    "distrax": lambda y: distrax_spline().forward_and_log_det(y),
    "distrax inverse": lambda y: distrax_spline().inverse_and_log_det(y),
    "flowjax": lambda y: flowjax_spline().transform_and_log_det(y),
    "flowjax inverse": lambda y: flowjax_spline().inverse_and_log_det(y),
}
DISTRIBUTIONS = {
    "Uniform": lambda t: mc.Uniform(t - 2, t),
    "Exponential": mc.Exponential,
    "Normal": lambda t: mc.Normal(t, t),
    "StudentT": lambda t: mc.StudentT(t, t),
    "Gamma": mc.Gamma,
    "Beta": lambda t: mc.Beta(t, 1),
    "Poisson": mc.Poisson,
    "Binomial": lambda t: mc.Binomial(3, t / 9),
    "Categorical": lambda t: mc.Categorical(logits=jnp.stack([t, -t])),
    "Truncated": lambda t: mc.Truncated(mc.Normal(0, 1), t - 2, t),
    "Mixture": lambda t: mc.Mixture([t, 1], [mc.Normal(0, 1), mc.Uniform(0, t)]),
    "from_quantile": lambda t: mc.from_quantile(lambda u: t * u, log_prob=lambda x: -x),
}
# These are checked by the mean of their derivative, in tests/estimators/test_gradients.py.
SAMPLERS = {"tensorflow_probability.substrates.jax.distributions.gamma:random_gamma_with_runtime"}


def members():
    """Each of them along its argument, and along a parameter."""

    def both(make, member, y):
        return getattr(make(1.0), member)(y), getattr(make(jnp.exp(y / 2)), member)(0.5)

    return {
        f"{name}.{member}": functools.partial(both, make, member)
        for name, make in DISTRIBUTIONS.items()
        for member in ("cdf", "sf", "log_prob")
    }


def check(programs):
    """Assert that no result is rougher than is claimed. Returns the programs that were run."""
    claims = {}
    for name, program in programs.items():
        if not sweep.is_polynomial(program):
            results = range(len(jax.tree.leaves(program.output)))
            claims[name] = [sweep.claimed_order(program, result) for result in results]
    passed = {name: programs[name] for name, orders in claims.items() if any(orders)}
    measured = dict(zip(passed, sweep.measured_orders(list(passed.values())), strict=True))
    assert not {
        name: (claims[name], orders)
        for name, orders in measured.items()
        if any(np.less(orders, claims[name]))
    }
    return list(passed.values())


def test_the_sweep_sees_jumps_and_kinks_but_not_poles():
    functions = [jnp.floor, lambda y: jnp.exp(y) + 0.1 * (y > 1), abs, lambda y: 1 / y, jnp.cbrt]
    functions += [lambda y: jnp.log(abs(y)), nn.elu]
    orders = sweep.measured_orders([sweep.trace(fn) for fn in functions])
    assert list(orders) == [[0], [0], [1], [2], [2], [2], [2]]


def test_jaxs_functions_and_all_that_is_vouched_for():
    programs = {name: sweep.trace(fn) for name, fn in BY_HAND.items()}
    for module in (jnp, nn, lax, jax.scipy):
        for name, fn in sweep.public_functions(module):
            programs |= sweep.programs_of(name, fn)
    assert len(programs) > 850

    ran = set()
    for eqn in (eqn for program in check(programs) for eqn in sweep.equations(program)):
        ran |= {function_of(eqn), *((c.co_filename, c.co_qualname) for _, c, _ in frames(eqn))}
    codes = {name: resolve(name).__code__ for name in VOUCHED}
    assert {n for n, c in codes.items() if (c.co_filename, c.co_qualname) not in ran} == SAMPLERS


def test_jaxmcs_distributions():
    check({name: sweep.trace(fn) for name, fn in members().items()})


def test_every_primitive_is_classified():
    importlib.import_module("jax.experimental.checkify")
    others = ("pallas", "thunky")  # Languages for kernels, whose calls are opaque as a whole.
    modules = [m for name, m in sys.modules.items() if name.startswith("jax._src.")]
    values = [
        v for m in modules if not any(o in m.__name__ for o in others) for v in vars(m).values()
    ]
    names = {value.name for value in values if isinstance(value, Primitive)}
    assert len(names) > 250 and not names - KINDS.keys()

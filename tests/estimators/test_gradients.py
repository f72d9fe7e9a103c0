import functools

import distrax
import flowjax.distributions
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import optax
import pytest
from jax.scipy.stats import norm
from numpyro.infer.util import log_density
from tensorflow_probability.substrates import jax as tfp

import jaxmc as mc
from tests.support import KEY, approx, assert_gradient, assert_mean, assert_near, keys, switched

N = 10**5


def half_normal(x):
    return jnp.where(x > 0, jnp.log(2.0) + norm.logpdf(x), -jnp.inf)


def digital(key, spot, **options):
    log_price = mc.Normal(jnp.log(spot) + 0.05 - 0.02, 0.2)
    return mc.expectation(
        key, lambda x: np.exp(-0.05) * (x > np.log(100)), log_price, n=N, **options
    )


def two_normals(key, s):
    return mc.importance(key, lambda x: 1.0, mc.Normal(0, 1), mc.Normal(0, s), n=N)


RIGHT = {
    "indicator": (
        lambda k, m: mc.expectation(k, lambda x: x > 1, mc.Normal(m, 1), n=N).value,
        0.0,
        0.241970725,
    ),
    "jump": (
        lambda k, m: (
            mc.expectation(k, lambda x: x * (x > 1), mc.Normal(m, 1), n=N, batch_size=30_001).value
        ),
        0.0,
        0.400625978,
    ),
    "support": (lambda k, t: mc.expectation(k, lambda x: x, mc.Uniform(0, t), n=N).value, 1.0, 0.5),
    "bound": (lambda k, t: mc.integrate(k, jnp.exp, 0, t, n=N).value, 1.0, np.e),
    "zero terms": (lambda k, t: mc.integrate(k, lambda x: t * x, 0, 1, n=N).value, 0.0, 0.5),
    "poisson": (lambda k, rate: mc.expectation(k, jnp.square, mc.Poisson(rate), n=N).value, 3.0, 7),
    "binomial": (
        lambda k, p: mc.expectation(k, lambda x: x, mc.Binomial(50, p), n=N).value,
        0.3,
        50,
    ),
    "categorical": (
        lambda k, t: (
            mc.expectation(k, lambda x: x, mc.Categorical(jnp.stack([1 - t, 0, t])), n=N).value
        ),
        0.3,
        2,
    ),
    "digital": (lambda k, spot: digital(k, spot).value, 100.0, 0.0187620173),
    "digital, sobol": (lambda k, spot: digital(k, spot, method="sobol").value, 100.0, 0.0187620173),
    "digital, antithetic": (
        lambda k, spot: digital(k, spot, method="antithetic").value,
        100.0,
        0.0187620173,
    ),
    "call": (
        lambda k, strike: (
            mc.expectation(k, lambda x: jnp.maximum(x - strike, 0), mc.Normal(0, 1), n=N).value
        ),
        0.0,
        -0.5,
    ),
    "nan at zero weight": (
        lambda k, t: (
            mc.importance(k, lambda x: jnp.sqrt(t * x), half_normal, mc.Normal(0, 1), n=N).value
        ),
        1.0,
        0.41108948,
    ),
    "batches with no weight": (
        lambda k, t: (
            mc.self_normalized(
                k, lambda x: jnp.sqrt(t * x), half_normal, mc.Normal(0, 1), n=2000, batch_size=2
            ).value
        ),
        1.0,
        0.41108948,
    ),
    "variance of weights": (lambda k, s: two_normals(k, s).term_variance, 2.0, 0.648),
    "ess": (lambda k, s: N / two_normals(k, s).ess, 2.0, 0.648),
    "variance across a jump": (
        lambda k, m: mc.expectation(k, lambda x: x > 1, mc.Normal(m, 1), n=N).term_variance,
        0.0,
        0.241970725 * (1 - 2 * 0.158655),
    ),
    "weighted variance across a jump": (
        lambda k, m: (
            mc.importance(k, lambda x: x > 0, mc.Normal(0, 1), mc.Normal(m, 1), n=N).term_variance
        ),
        0.0,
        -0.398942,
    ),
    "posterior mean": (
        lambda k, m: (
            mc.self_normalized(
                k, lambda x: x, lambda x: -((x - m) ** 2), mc.Normal(0, 2), n=N
            ).value
        ),
        0.5,
        1,
    ),
    "control": (
        lambda k, m: (
            mc.expectation(k, jnp.square, mc.Normal(m, 1), n=N, control=(lambda x: x, m)).value
        ),
        2.0,
        4,
    ),
}


@pytest.mark.parametrize("name", RIGHT)
def test_default_gradients_are_right(name):
    fn, at, truth = RIGHT[name]
    assert_gradient(fn, at, truth, most_error=4e-3 * abs(truth))


def test_the_bound_has_one_gradient_however_it_is_batched(monkeypatch):
    """The draws differ, so each is held to the exact mean over two Bernoulli draws."""

    def bound(key, p):
        return mc.iwae_bound(key, lambda k: 30.0 * k, mc.Categorical(jnp.stack([1 - p, p])), n=2)

    def exact(p):
        chances = jnp.stack([1 - p, p])
        logs = jnp.array([0, 30]) - jnp.log(chances)
        return chances @ (jnp.logaddexp(logs[:, None], logs) - jnp.log(2)) @ chances

    for elements in (2**20, 1):
        monkeypatch.setattr("jaxmc.estimators.iwae.batch_elements", lambda size=elements: size)
        assert_gradient(bound, 0.3, jax.grad(exact)(0.3), most_error=0.3, replicates=10**5)


def test_the_value_does_not_depend_on_the_gradient_taken():
    value, _ = jax.value_and_grad(lambda spot: digital(KEY, spot).value)(100.0)
    assert value == approx(digital(KEY, 100.0).value, rel=1e-6)
    assert_near(digital(KEY, 100.0), 0.5323248155)


def test_the_baseline_lowers_variance_and_adds_no_bias():
    def tiny(key, m):
        return mc.expectation(key, lambda x: 1000 + x, mc.Normal(m, 1), n=3, gradient="score").value

    assert_gradient(tiny, 0.0, 1, most_error=0.005, replicates=10**5)


def test_a_proposals_parameters_leave_the_value_alone():
    def value(key, m):
        return mc.importance(key, lambda x: x > 2, mc.Normal(0, 1), mc.Normal(m, 1), n=1000).value

    assert abs(jax.grad(value, 1)(KEY, 2.0)) < 1e-6


REFUSED = {
    "threshold": (
        lambda t: mc.expectation(KEY, lambda x: x > t, mc.Normal(0, 1), n=99),
        r"comparison \(gt\) at test_gradients.py.*Move the parameter.*gradient='pathwise'",
    ),
    "rounding": (
        lambda t: mc.expectation(KEY, lambda x: jnp.floor(t * x), mc.Normal(0, 1), n=99),
        "rounding",
    ),
    "cast": (
        lambda t: mc.expectation(KEY, lambda x: (t * x).astype(int), mc.Normal(0, 1), n=99),
        "integer cast",
    ),
    "moving support": (
        lambda t: mc.expectation(KEY, lambda x: x > 0.5, mc.Uniform(0, t), n=99),
        "support of Uniform moves",
    ),
    "score on a moving support": (
        lambda t: mc.expectation(KEY, jnp.exp, mc.Uniform(0, t), n=99, gradient="score"),
        "support of Uniform moves",
    ),
    "target's edge": (
        lambda t: mc.self_normalized(
            KEY,
            lambda x: x,
            lambda x: jnp.where(x > t, -x * x / 2, -jnp.inf),
            mc.Normal(0, 1),
            n=99,
        ),
        "comparison",
    ),
    "truncated target": (
        lambda t: mc.log_evidence(KEY, mc.Truncated(mc.Normal(0, 1), t), mc.Normal(0, 1), n=99),
        "comparison",
    ),
    "discrete path": (
        lambda t: mc.expectation(KEY, jnp.square, mc.Poisson(t), n=99, gradient="pathwise"),
        "discrete",
    ),
    "tolerance": (lambda t: mc.integrate(KEY, jnp.exp, 0, t, n=99, rtol=0.1), "fix n"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_right_is_refused(name):
    run, message = REFUSED[name]
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(jax.grad(jax.jit(lambda t: run(t).value)), 1.0)


def test_continuity_can_be_asserted():
    def call(key, strike):
        def payoff(x):
            return jnp.where(x > strike, x - strike, 0)

        return mc.expectation(key, payoff, mc.Normal(0, 1), n=N, gradient="pathwise").value

    assert_gradient(call, 0.0, -0.5, 1e-3)


def test_ordinary_models_are_differentiated_along_the_path():
    def model(scale):
        mu = numpyro.sample("mu", numpyro.distributions.Normal(0, scale))
        numpyro.sample("y", numpyro.distributions.Normal(mu, jnp.exp(mu / 9) * scale), obs=1.0)

    def value(t):
        def network(x):
            return jax.nn.softplus(jax.nn.elu(t * x + jnp.arange(3.0)) @ jnp.full(3, t))

        def target(mu):
            return log_density(model, (t,), {}, {"mu": mu})[0]

        return mc.self_normalized(KEY, network, target, mc.StudentT(4, t, 2), n=2000).value

    assert jax.grad(value)(1.0) == approx((value(1.01) - value(0.99)) / 0.02, rel=2e-3)


@pytest.mark.parametrize("gradient", ["pathwise", "score"])
def test_forward_reverse_and_hessians(gradient):
    def value(p, key):
        return mc.expectation(
            key,
            lambda x: p[1] * x**3,
            mc.Normal(p[0], 1),
            n=20_000,
            batch_size=5000,
            gradient=gradient,
        ).value

    at = jnp.array([1.0, 2.0])
    np.testing.assert_allclose(jax.jacfwd(value)(at, KEY), jax.grad(value)(at, KEY), rtol=1e-4)
    assert_mean(jax.vmap(jax.hessian(value), (None, 0))(at, keys(64)), [[12, 6], [6, 0]], 0.2)


def test_a_second_derivative_through_a_kink_is_right_or_refused():
    def call(m, key, gradient):
        return mc.expectation(key, jax.nn.relu, mc.Normal(m, 1), n=N, gradient=gradient).value

    with pytest.raises(ValueError, match="kink of relu"):
        jax.hessian(call)(0.0, KEY, "auto")
    assert_mean(
        jax.vmap(jax.hessian(call), (None, 0, None))(0.0, keys(32), "score"), 0.398942, 2e-3
    )


@pytest.mark.heavy
def test_evidence_gradient_with_error_bars():
    x = jnp.array([1, -0.5, 2, 0])

    def evidence(key, theta):
        def target(z):
            return norm.logpdf(z, theta).sum() + norm.logpdf(x, z).sum()

        return mc.log_evidence(key, target, mc.Normal(jnp.zeros(4), 1), n=10**6)

    value, gradient = mc.value_and_grad(evidence)(KEY, [0, 0, 0, 0])
    assert_near(value, -6.3745484939, 1e-3), assert_near(gradient, x / 2, 1e-3)
    assert value.n == gradient.n == 16 * 10**6 and gradient.df == 15


def test_a_proposal_trains_to_the_least_variance():
    # For f = exp(x) and a standard normal target, |f| p is N(1, 1).
    def loss(p, key):
        proposal = mc.Normal(p[0], jnp.exp(p[1]))
        return mc.importance(key, jnp.exp, mc.Normal(0, 1), proposal, n=2000).term_variance

    optimiser, p = optax.adam(0.05), jnp.array([0.0, 0.7])

    def step(carry, key):
        updates, state = optimiser.update(jax.grad(loss)(carry[0], key), carry[1])
        return (optax.apply_updates(carry[0], updates), state), None

    (p, _), _ = jax.lax.scan(step, (p, optimiser.init(p)), keys(300))
    np.testing.assert_allclose(p, [1, 0], atol=1e-3)


def test_iwae_gradients_are_those_of_the_bound():
    def elbo(key, m):
        return mc.iwae_bound(key, mc.Normal(3, 1), mc.Normal(m, 1), n=1)

    assert_gradient(elbo, 1.0, 2, most_error=0.01, replicates=20_000)
    logs = jnp.log(jnp.array([0.2, 1.5]))

    def exact(p):
        q = jnp.stack([1 - p, p])
        w = jnp.exp(logs) / q
        return q @ jnp.log((w + w[:, None]) / 2) @ q

    def bound(key, p):
        return mc.iwae_bound(key, lambda k: logs[k], mc.Categorical(jnp.stack([1 - p, p])), n=2)

    assert_gradient(bound, 0.4, jax.grad(exact)(0.4), most_error=0.01, replicates=10**5)


def test_an_estimator_inside_an_integrand():
    def outer(key, t):
        def inner(y):
            return mc.integrate(key, lambda x: t * x * y, 0, 1, n=64, method="antithetic").value

        return mc.integrate(key, inner, 0, 1, n=1000).value

    assert_gradient(outer, 1.0, 0.25, most_error=1e-3)


def slope_of(run, times=1):
    """Trace a derivative at 0.3, which is as far as a refusal needs."""
    derivative = functools.reduce(lambda f, _: jax.grad(f), range(times), lambda t: run(t).value)
    return jax.eval_shape(derivative, 0.3)


def shifted(f, t, key=KEY, n=99, **options):
    return mc.expectation(key, lambda x: f(x + t), mc.Normal(0, 1), n=n, **options)


@jax.custom_jvp
def ruled_step(x):
    return jnp.where(x > 0, x + 1, 0)


ruled_step.defjvps(lambda dx, _, x: jnp.where(x > 0, dx, 0))
STEP_TABLE = (np.array([-9.0, 0, 0, 9]), np.array([0.0, 0, 1, 1]))
DENSITY, BELOW = 0.381387815, 0.617911422  # Those of the standard normal at 0.3.
HIDDEN = [
    (lambda x: 1.0 * jnp.isfinite(jnp.log(x)), DENSITY),
    (lambda x: jnp.interp(x, *STEP_TABLE), DENSITY),
    (lambda x: x / abs(x), 2 * DENSITY),
    (lambda x: jnp.linalg.slogdet(jnp.diag(jnp.stack([x, 1])))[0], 2 * DENSITY),
    (jax.grad(jax.nn.relu), DENSITY),
    (ruled_step, DENSITY + BELOW),
]


def test_hidden_jumps_are_refused_in_the_integrand_and_right_in_the_distribution():
    for f, _ in HIDDEN:
        with pytest.raises(ValueError, match="autodiff would miss"):
            slope_of(functools.partial(shifted, f))

    # A switch would let one function's jump answer for the others, so the choice is checked apart.
    for f, _ in HIDDEN:
        with pytest.raises(ValueError, match="support of Uniform moves"):
            slope_of(lambda t, f=f: mc.expectation(KEY, f, mc.Uniform(-1, t), n=99))
    for which, (_, truth) in enumerate(HIDDEN):
        f = switched([f for f, _ in HIDDEN], which)
        assert_gradient(
            lambda k, t, f=f: mc.expectation(k, f, mc.Normal(t, 1), n=N).value, 0.3, truth, 2e-3
        )


def test_traced_knots_that_repeat_make_the_derivative_nan():
    @jax.jit
    def slope(knots):
        def table(x):
            return jnp.interp(x, knots, STEP_TABLE[1])

        return jax.grad(lambda t: shifted(table, t, n=N).value)(0.3)

    assert np.isnan(slope(jnp.array([-9.0, 0, 0, 9])))
    assert slope(jnp.array([-9.0, -1, 1, 9])) == approx(0.330618, abs=4 * 0.25 / N**0.5)


@mc.continuous
def ramp(x):
    return jnp.where(x > 0, x, 0)


def test_a_word_covers_one_part_and_one_derivative():
    assert_gradient(lambda key, t: shifted(ramp, t, key, N).value, 0.3, BELOW, 1e-3)
    with pytest.raises(ValueError, match="rounding"):
        slope_of(functools.partial(shifted, lambda x: ramp(x) + jnp.floor(x)))
    with pytest.raises(ValueError, match=r"second derivative.*derivatives=1"):
        slope_of(functools.partial(shifted, ramp), times=2)
    square = functools.partial(shifted, mc.continuous(lambda x: x * ramp(x), derivatives=1))
    slope_of(square, times=2)
    with pytest.raises(ValueError, match="order 3"):
        slope_of(square, times=3)


def test_a_refusal_names_the_users_line_and_the_library():
    def first(x):
        return x * numpyro.distributions.Bernoulli(logits=x).log_prob(1.0 * (x > 0))

    def second(x):
        return x * numpyro.distributions.Bernoulli(logits=x).log_prob(1.0 * (x > 0))

    def hidden(x):
        return numpyro.distributions.Uniform(0, 1, validate_args=True).log_prob(x)

    def by_jax(x):
        return x * jnp.heaviside(x, 0.5)

    libraries = {first: "", second: "", hidden: ", in numpyro's", by_jax: ", in JAX's heaviside"}
    for f, library in libraries.items():
        line = f.__code__.co_firstlineno + 1
        with pytest.raises(ValueError, match=f"at test_gradients.py:{line}{library}"):
            slope_of(functools.partial(shifted, f))


def test_pathwise_is_refused_for_a_step_function():
    for f in (lambda x: x > 0, jnp.floor, lambda x: jnp.where(x > 0, 2.0, 1.0)):
        with pytest.raises(ValueError, match="jumps alone"):
            slope_of(functools.partial(shifted, f, gradient="pathwise"))
        with pytest.raises(ValueError, match="only through jumps"):
            slope_of(lambda t, f=f: mc.expectation(KEY, f, mc.Normal(t), n=99, gradient="pathwise"))


def test_other_libraries_ordinary_densities_are_differentiated():
    def target(t, x):
        scale = t * jnp.exp(x)
        densities = [
            numpyro.distributions.StudentT(scale, x, scale),
            numpyro.distributions.NegativeBinomial2(scale, scale),
            numpyro.distributions.Beta(scale, scale),
            tfp.distributions.StudentT(scale, x, scale),
            tfp.distributions.Beta(scale, scale),
            distrax.Logistic(x, scale),
            flowjax.distributions.Normal(x, t),
        ]
        return sum(density.log_prob(jnp.float32(0.5)) for density in densities)

    slope_of(lambda t: mc.log_evidence(KEY, functools.partial(target, t), mc.Normal(), n=99))
    slope_of(lambda t: mc.log_evidence(KEY, tfp.distributions.StudentT(t, t, t), mc.Normal(), n=99))


def test_a_foreign_gamma_sampler_keeps_its_implicit_derivative():
    def mean(key, shape):
        return mc.expectation(key, lambda x: x, tfp.distributions.Gamma(shape, 1.0), n=1024).value

    # The score function's error would be six times as large.
    assert_gradient(mean, 3.0, 1, most_error=2.5e-3)


def test_a_second_derivative_by_the_score_of_a_kinked_density_is_refused():
    def tail(t):
        return mc.expectation(KEY, lambda x: x > 1, numpyro.distributions.Laplace(t, 1.0), n=99)

    slope_of(tail)
    with pytest.raises(ValueError, match=r"second derivative.*Laplace"):
        slope_of(tail, times=2)

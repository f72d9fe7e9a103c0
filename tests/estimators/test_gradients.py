import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import optax
import pytest
from jax.scipy.stats import norm
from numpyro.infer.util import log_density

import jaxmc as mc
from tests.support import KEY, approx, assert_gradient, assert_mean, assert_near, keys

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

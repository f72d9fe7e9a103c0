"""Long arrays, whose derivatives in a few parameters come from forward mode."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxmc as mc
from tests.support import KEY, approx

X = np.linspace(0.1, 9, 2000)


def test_the_gradient_and_hessian_of_a_long_log_likelihood(x64):
    def total(parameters):
        return mc.Gamma(*parameters).log_prob(X).mean()

    a, rate = at = jnp.array([2.5, 0.7])
    slope = [np.log(rate * X).mean() - special.digamma(a), a / rate - X.mean()]
    bend = [[-special.polygamma(1, a), 1 / rate], [1 / rate, -a / rate**2]]
    np.testing.assert_allclose(jax.grad(total)(at), slope, rtol=1e-9)
    np.testing.assert_allclose(jax.jacrev(jax.grad(total))(at), bend, rtol=1e-8)


def test_tails_in_batches_and_their_derivative():
    x = np.linspace(0.1, 9, 70_001)
    tails, slope = jax.vjp(lambda rate: mc.Gamma(2.5, rate).sf(x), 1.0)
    np.testing.assert_allclose(tails, stats.gamma(2.5).sf(x), rtol=2e-5)
    assert slope(jnp.ones_like(tails))[0] == approx(-x @ stats.gamma(2.5).pdf(x), rel=1e-4)


def test_infinite_points_leave_a_cdf_its_derivative():
    def total(t):
        x = jnp.array([-np.inf, 1, np.inf])
        return (mc.Normal(0, t).cdf(x) + mc.Exponential(t).sf(x)).sum()

    assert jax.grad(total)(1.0) == approx(-stats.norm.pdf(1) - np.exp(-1), rel=1e-5)


def test_a_reverse_only_rule_still_serves():
    scale = jax.custom_vjp(lambda t: 2 * t)
    scale.defvjp(lambda t: (2 * t, None), lambda _, g: (2 * g,))

    def mean(t):
        return mc.from_quantile(lambda u: scale(t) * u).quantile(X / 10).mean()

    assert jax.grad(mean)(1.0) == approx(X.mean() / 5, rel=1e-5)


def test_a_moving_edge_is_still_seen_through_a_long_array():
    def evidence(edge):
        def target(z):
            return mc.Uniform(-20, edge).log_prob(X + z).sum()

        return mc.log_evidence(KEY, target, mc.Normal(0, 1), n=1000).value

    with pytest.raises(ValueError, match="may jump"):
        jax.grad(evidence)(10.0)


def test_every_slope_of_a_beta_log_density(x64):
    x = X / 10
    slopes = jax.grad(lambda a, b, t: mc.Beta(a, b).log_prob(t * x).mean(), (0, 1, 2))(
        0.7, 40.0, 1.0
    )
    expected = [
        np.log(x).mean() - special.digamma(0.7) + special.digamma(40.7),
        np.log1p(-x).mean() - special.digamma(40) + special.digamma(40.7),
        -0.3 - 39 * (x / (1 - x)).mean(),
    ]
    np.testing.assert_allclose(slopes, expected, rtol=1e-9)

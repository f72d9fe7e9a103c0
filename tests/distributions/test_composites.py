"""Truncated, Mixture and from_quantile."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxmc as mc
from tests.support import KEY, LEAST_P, approx, assert_gradient, assert_mean, assert_near, ks_p


@pytest.mark.parametrize(
    ("loc", "scale", "low", "high", "mean"),
    [
        (0, 1, 5, 6, 5.18314709),
        (0, 1, 8, np.inf, 8.12136811),
        (0, 1, 38, 39, 38.02627947),
        (0, 1, -39, -38, -38.02627947),
        (1.1, 0.005, -1, 1, 0.999751235),
        (0, 1, -1e-6, 3e-6, 1e-6),
    ],
)
def test_truncated_normal_far_out(loc, scale, low, high, mean, dtype):
    draws = np.asarray(mc.Truncated(mc.Normal(loc, scale), low, high).sample(KEY, 10**6))
    assert low <= draws.min() and draws.max() <= high
    assert_mean(draws, mean)


def test_truncated_members_follow_scipy():
    low, high = np.array([-1, 6, -np.inf, 1]), np.array([2, 7, -20, 1 + 2.0**-12])
    dist, exact = mc.Truncated(mc.Normal(0, 1), low, high), stats.truncnorm(low, high)
    u = np.array([[0.1], [0.5], [0.95]])
    np.testing.assert_allclose(x := dist.quantile(u), exact.ppf(u), rtol=2e-6)
    x = np.asarray(x, float)
    np.testing.assert_allclose(dist.log_prob(x), exact.logpdf(x), atol=1e-4)
    np.testing.assert_allclose(dist.cdf(x), exact.cdf(x), atol=1e-4)
    np.testing.assert_allclose(dist.sf(x), exact.sf(x), atol=1e-4)
    assert np.all(dist.log_prob(high + 1) == -np.inf)


def test_other_parents():
    assert_mean(mc.Truncated(mc.Gamma(2, 1), 30, 40).sample(KEY, 10**5), 31.0316580502)
    assert_mean(mc.Truncated(mc.Gamma(2, 1), 200, np.inf).sample(KEY, 10**5), 200 + 202 / 201)
    counts = mc.Truncated(mc.Poisson(3), 1, 4).sample(KEY, 10**5)
    masses = stats.poisson(3).pmf([1, 2, 3, 4])
    assert stats.chisquare(np.bincount(counts)[1:], masses / masses.sum() * 10**5).pvalue > LEAST_P
    nested = mc.Truncated(mc.Truncated(mc.Exponential(1), 1, 9), 2, 20)
    assert ks_p(nested.sample(KEY, 10**5), stats.truncexpon(7, 2).cdf) > LEAST_P
    with pytest.raises(mc.MonteCarloError, match="mass between"):
        mc.Truncated(mc.Exponential(1), -2, -1)
    with pytest.raises(TypeError, match="one-dimensional"):
        mc.Truncated(mc.Dirichlet([1, 1]), 0, 1)


def test_truncated_derivatives():
    def quantile(p):
        return mc.Truncated(mc.Normal(p[0], p[1]), p[2], p[3]).quantile(0.3)

    def exact(p):
        return stats.truncnorm.ppf(0.3, *(p[2:] - p[0]) / p[1], *p[:2])

    slopes = jax.jit(jax.grad(quantile))
    for at in np.array([[0.5, 2, -1, 3], [0, 1, 5, np.inf], [0, 1, -np.inf, 0]]):
        truth = [(exact(at + h) - exact(at - h)) / 2e-5 for h in 1e-5 * np.eye(4)]
        np.testing.assert_allclose(slopes(at), truth, atol=1e-4)


def test_mixture():
    dist = mc.Mixture([1, 0, 3], [mc.Normal(-2, 0.5), mc.Uniform(50, 60), mc.Exponential(1)])

    def cdf(x):
        return 0.25 * stats.norm(-2, 0.5).cdf(x) + 0.75 * stats.expon.cdf(x)

    draws = dist.sample(KEY, 10**5)
    assert draws.max() < 50 and ks_p(draws, cdf) > LEAST_P
    np.testing.assert_allclose(cdf(dist.quantile([1e-6, 0.2, 0.9])), [1e-6, 0.2, 0.9], rtol=1e-4)
    density = 0.25 * stats.norm(-2, 0.5).pdf([-2, 1]) + 0.75 * stats.expon.pdf([-2, 1])
    np.testing.assert_allclose(dist.log_prob([-2, 1]), np.log(density), rtol=1e-5)
    assert_near(mc.expectation(KEY, lambda x: x, dist, n=2**16, method="sobol"), 0.25, 2e-3)


def test_a_mixture_picks_one_component_for_the_whole_point():
    dist = mc.Mixture([0.5, 0.5], [mc.Normal(jnp.full(3, -9.0), 1), mc.Normal(jnp.full(3, 9.0), 1)])
    draws = dist.sample(KEY, 1000)
    assert set((draws > 0).sum(axis=1).tolist()) == {0, 3}
    assert dist.log_prob(draws).shape == (1000,)
    with pytest.raises(TypeError, match="scalar distributions"):
        dist.cdf(0.0)
    with pytest.raises(ValueError, match="one shape"):
        mc.Mixture([1, 1], [mc.Normal(0, 1), mc.Normal([0, 0], 1)])


def test_mixture_derivatives():
    def mixture(p):
        return mc.Mixture(jnp.stack([p[0], 1 - p[0]]), [mc.Uniform(0, p[1]), mc.Normal(5, 1)])

    def mean(key, p):
        return mc.expectation(key, lambda x: x, mixture(p), n=10**4).value

    assert_gradient(mean, jnp.array([0.3, 2.0]), [-4, 0.15], most_error=0.02)
    with pytest.raises(ValueError, match="no derivative in the weights"):
        jax.grad(lambda p: mixture(p).sample(KEY, 10).sum())(jnp.array([0.3, 2.0]))


def test_from_quantile():
    def pareto(a, **extras):
        return mc.from_quantile(lambda u: (1 - u) ** (-1 / a), **extras)

    dist = pareto(3.0, isf=lambda v: v ** (-1 / 3))
    assert ks_p(dist.sample(KEY, 10**5), stats.pareto(3).cdf) > LEAST_P
    assert dist.isf(1e-12) == approx(1e4, rel=1e-5)
    np.testing.assert_allclose(
        dist.sf([0.5, 1.1, 100]), stats.pareto(3).sf([0.5, 1.1, 100]), rtol=1e-4
    )
    assert pareto(jnp.array([3.0, 4.0])).sample(KEY, 5).shape == (5, 2)
    assert_gradient(
        lambda key, a: mc.expectation(key, jnp.log, pareto(a), n=10**4).value, 3.0, -1 / 9, 1e-3
    )
    with pytest.raises(TypeError, match="log_prob"):
        mc.importance(KEY, jnp.log, mc.Exponential(1), dist, n=100)
    with pytest.raises(mc.MonteCarloError, match="never decreases"):
        pareto(-3.0)


def test_a_mixture_of_one_family_draws_each_component_with_its_own_parameters():
    dist = mc.Mixture([0.3, 0, 0.7], [mc.Gamma(0.5, 2), mc.Gamma(99), mc.Gamma(9, 1)])

    def cdf(x):
        return 0.3 * stats.gamma(0.5, scale=0.5).cdf(x) + 0.7 * stats.gamma(9).cdf(x)

    assert ks_p(dist.sample(KEY, 200_001), cdf) > LEAST_P

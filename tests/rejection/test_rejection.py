import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from scipy import stats

import jaxmc as mc
from tests.support import (
    KEY,
    LEAST_P,
    approx,
    assert_gradient,
    assert_mean,
    assert_near,
    keys,
    ks_p,
)

LOG_ROOT_TWO_PI = np.log(2 * np.pi) / 2


def quartic(a):
    return lambda x: -(x**2) / 2 - a * x**4


def test_the_mask_with_a_tight_bound(dtype):
    draws = mc.rejection_mask(KEY, quartic(0.5), mc.Normal(0, 1), n=10**6, log_m=LOG_ROOT_TWO_PI)
    assert draws.ok and draws.samples.dtype == dtype
    assert ks_p(draws.samples, stats.norm.cdf) > LEAST_P
    assert_mean(draws.accepted, 0.697727989)
    assert draws.acceptance_rate == approx(np.mean(draws.accepted), rel=1e-6)
    assert_near(estimate := draws.mean(jnp.square), 0.365957321, 6e-4)
    assert estimate.n == draws.accepted.sum()
    exact = stats.sem(np.asarray(draws.samples, float)[np.asarray(draws.accepted)] ** 2)
    assert estimate.stderr == approx(exact, rel=1e-4)


@pytest.mark.parametrize("log_m", [np.log(2), None])
def test_exactly_n_independent_draws(log_m):
    draws = mc.rejection_sample(KEY, mc.Normal(0, 1), mc.Normal(0, 2), n=10**6, log_m=log_m)
    x = np.asarray(draws.samples)
    assert x.shape == (10**6,) and draws.accepted.all()
    assert ks_p(x, stats.norm.cdf) > LEAST_P
    assert_mean(x[1:] * x[:-1], 0)
    assert 0 <= draws.log_m - np.log(2) + 1e-6 < 0.05
    assert draws.acceptance_rate == approx(np.exp(-draws.log_m), abs=2e-3)


def test_vectors_and_integers():
    ball = mc.rejection_sample(
        KEY, lambda x: jnp.where(x @ x < 1, 0, -jnp.inf), mc.Uniform(-jnp.ones(5), 1), n=10**5
    )
    assert ks_p(np.linalg.norm(ball.samples, axis=1) ** 5, stats.uniform.cdf) > LEAST_P
    counts = mc.rejection_sample(KEY, mc.Binomial(10, 0.3), mc.Poisson(3), n=10**5)
    assert_near(counts.mean(lambda k: (k - 3) ** 2), 2.1)


@pytest.mark.parametrize("sampler", [mc.rejection_mask, mc.rejection_sample])
def test_a_bound_that_is_too_low(sampler):
    def run(key, m):
        return sampler(key, mc.Normal(0, 1), mc.Normal(0, 2), n=1000, log_m=jnp.log(m))

    with pytest.raises(mc.MonteCarloError, match=r"largest ratio p/q seen was (1\.99|2)"):
        run(KEY, 1.5)
    lanes = jax.vmap(run)(keys(2), jnp.array([1.5, 2.0]))
    assert lanes.status.tolist() == [mc.Status.BOUND_EXCEEDED, 0]
    assert np.isnan(lanes.samples[0]).all() and np.isfinite(lanes.samples[1]).all()
    with pytest.raises(mc.MonteCarloError, match="p > M q"):
        lanes.check()


def test_no_bound_exists():
    with pytest.raises(mc.MonteCarloError, match="p > M q"):
        mc.rejection_mask(KEY, mc.StudentT(3), mc.Normal(0, 1), n=10**6, log_m=np.log(100))
    cases = [
        (mc.StudentT(3), mc.Normal(0, 1)),
        (mc.StudentT(2.8), mc.StudentT(3)),
        (mc.Gamma(0.5), mc.Exponential(0.5)),
    ]
    for target, proposal in cases:
        runs = jax.vmap(lambda key, p=target, q=proposal: mc.rejection_sample(key, p, q, n=1000))(
            keys(4)
        )
        assert runs.status.tolist() == [mc.Status.NO_BOUND] * 4


def test_a_bound_that_the_search_missed_is_raised():
    def spiked(x):
        return jnp.where(abs(x - 0.3) < 5e-6, jnp.log(5.0), 0)

    runs = jax.vmap(lambda key: mc.rejection_sample(key, spiked, mc.Uniform(0, 1), n=10**6))(
        keys(4)
    )
    assert runs.ok.all() and np.all(runs.log_m >= np.log(5))
    assert_mean(abs(runs.samples.ravel() - 0.3) < 5e-6, 5e-5)


@pytest.mark.heavy
def test_one_in_a_million_accepts_nothing_far_out():
    scale = 7.98e-7
    log_m = np.log(2 / scale) - LOG_ROOT_TWO_PI
    draws = mc.rejection_sample(
        KEY, mc.Normal(0, scale), mc.Uniform(-1, 1), n=200, log_m=log_m, max_proposals=10**9
    )
    assert abs(draws.samples).max() < 5 * scale


def test_faults():
    def nowhere(x):
        return jnp.where(x > 5, 0, -jnp.inf)

    with pytest.raises(mc.MonteCarloError, match=r"budget .* zero at every proposal"):
        mc.rejection_sample(KEY, nowhere, mc.Uniform(0, 1), n=10, log_m=0, max_proposals=10**6)
    with pytest.raises(mc.MonteCarloError, match="NaN"):
        mc.rejection_mask(KEY, jnp.log, mc.Uniform(-1, 1), n=100, log_m=1)
    with pytest.raises(mc.MonteCarloError, match="outside the proposal's support"):
        mc.rejection_sample(KEY, mc.Normal(0, 1), mc.Uniform(-1, 1), n=100, log_m=0)
    with pytest.raises(ValueError, match="memory"):
        mc.rejection_sample(KEY, nowhere, mc.Uniform(0, 1), n=10**12)


@pytest.mark.parametrize("sampler", [mc.rejection_mask, mc.rejection_sample])
def test_gradients_through_rejection(sampler):
    def draws(key, a):
        return sampler(key, quartic(a), mc.Normal(0, 1), n=10**5, log_m=LOG_ROOT_TWO_PI)

    assert_gradient(lambda key, a: draws(key, a).mean(jnp.square).value, 0.5, -0.274409032, 1e-3)
    with pytest.raises(ValueError, match=r"Draws\.mean"):
        jax.grad(lambda a: jax.jit(draws)(KEY, a).samples.mean())(0.5)

    def tail_mean(key, m):
        def target(x):
            return jnp.where(x > 1, norm.logpdf(x, m), -jnp.inf)

        found = sampler(key, target, mc.Normal(m, 1), n=10**5, log_m=0)
        return found.mean(lambda x: jnp.sqrt(x) ** 2).value

    assert_gradient(tail_mean, 0.0, 0.199097666, 2e-3)


def test_a_large_constant_leaves_the_draws_exact_or_is_refused():
    @jax.jit
    def run(constant):
        return mc.rejection_sample(KEY, lambda x: -x * x / 2 - constant, mc.Normal(0, 2), n=10**5)

    for constant in (1e4, 1e5, -2e5):
        assert_near(run(constant).mean(jnp.square), 1, 0.005)
    for constant in (1e6, 1e9):
        assert run(constant).status == mc.Status.DENSITY_ROUNDED


@pytest.mark.heavy
def test_a_bound_raised_on_one_device_holds_on_all():
    def spiked(x):
        return jnp.where(abs(x - 0.7) < 5e-6, jnp.log(300.0), 0)

    mesh = jax.make_mesh((4,), ("draws",), devices=jax.devices()[:4])
    run = jax.jit(
        lambda key: mc.rejection_sample(key, spiked, mc.Uniform(), n=4 * 10**4, mesh=mesh)
    )
    inside = np.array([abs(run(key).samples - 0.7) < 5e-6 for key in keys(6)])
    # Alone, a device would miss the spike two times in three.
    found = inside.reshape(6, 4, -1).any(axis=2)
    assert np.all(found == found[:, :1]) and found.mean() > 0.5
    assert_mean(inside[found[:, 0]].ravel(), 0.003 / 1.003)


def test_bounds_for_discrete_proposals():
    @jax.jit
    def run(key, factorials):
        def target(j):
            return j * jnp.log(0.9) - factorials * jax.lax.lgamma(j + 1.0)

        return mc.rejection_sample(key, target, mc.Poisson(4), n=300)

    assert [run(key, 0.0).status for key in keys(4)] == [mc.Status.NO_BOUND] * 4
    assert_mean(np.concatenate([run(key, 1.0).samples for key in keys(40)]), 0.9)


def test_derivatives_that_draws_cannot_give_are_refused():
    def draws(slope, high):
        return mc.rejection_sample(KEY, lambda x: -slope * x, mc.Uniform(0, high), n=100)

    with pytest.raises(ValueError, match="self_normalized"):
        jax.grad(lambda high: draws(1.0, high).mean(lambda x: x).value)(1.0)
    with pytest.raises(ValueError, match="found by a search"):
        jax.grad(lambda slope: draws(slope, 1.0).log_m)(1.0)

    def remedy(key, high):
        return mc.self_normalized(
            key, lambda x: x, lambda x: -x, mc.Uniform(0, high), n=10**4
        ).value

    assert_gradient(remedy, 1.0, 0.338697, 1e-3)

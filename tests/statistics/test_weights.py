import arviz
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxmc as mc
from tests.support import KEY, assert_mean, keys

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize("n", [40, 20_000])
def test_psis_agrees_with_arviz(n, dtype):
    heavy = RANDOM.exponential(size=(n, 3)) * [0.2, 0.6, 1.2]
    ties = np.round(RANDOM.normal(size=n), 1)
    some_zero = np.where(RANDOM.random(n) < 0.3, -np.inf, RANDOM.normal(size=n) - 300)
    logs = np.column_stack([heavy, RANDOM.normal(size=n), some_zero, ties]).astype(dtype)
    smoothed, shape = jax.jit(mc.psis)(logs)
    theirs, their_shape = arviz.psislw(logs.T.astype(float))
    tolerance = 2e-4 if dtype == np.float32 else 1e-10
    np.testing.assert_allclose(shape, their_shape, atol=tolerance)
    for given, ours, their in zip(logs.T, np.asarray(smoothed).T, theirs, strict=True):
        # ArviZ spreads equal weights apart.
        tie = np.unique(given, return_inverse=True)[1]
        shared = (np.bincount(tie, np.exp(their)) / np.bincount(tie))[tie]
        np.testing.assert_allclose(np.exp(ours), shared, rtol=10 * tolerance)


def test_psis_keeps_equal_weights_equal():
    for low in (0, 0.1):
        weights = np.repeat([1, low], [50, 435])
        with np.errstate(divide="ignore"):
            smoothed = mc.psis(np.log(weights))[0]
        np.testing.assert_allclose(np.exp(smoothed), weights / weights.sum(), rtol=1e-5)


def test_psis_with_no_tail_to_fit():
    smoothed, shape = mc.psis(np.zeros(100))
    np.testing.assert_allclose(smoothed, -np.log(100), rtol=1e-6)
    assert shape == np.inf


def test_log_weights_are_plain_autodiff_with_no_nan():
    x = np.array([-1.0, 0.5, 2.0])

    def weights(p):
        def target(x):
            return jnp.where(x > 0, p[0] * jnp.log(x), -jnp.inf)

        return jnp.exp(mc.log_weights(target, mc.Normal(p[1], 1), x))

    exact = np.where(x > 0, x**2, 0) / stats.norm(1).pdf(x)
    at = jnp.array([2.0, 1.0])
    np.testing.assert_allclose(weights(at), exact, rtol=1e-5)
    np.testing.assert_allclose(
        jax.jacrev(weights)(at).T, exact * [np.log(abs(x)), 1 - x], rtol=1e-5
    )


def test_ess_by_column():
    logs = RANDOM.normal(size=(100, 2, 3))
    w = np.exp(logs)
    np.testing.assert_allclose(mc.ess(logs + 200), w.sum(0) ** 2 / (w**2).sum(0), rtol=1e-4)


@pytest.mark.heavy
def test_the_streaming_tail_shape_finds_the_true_one():
    def run(key, k):
        return mc.integrate(
            key, lambda u: jnp.exp(-k * jnp.log(u)), 0, 1, n=10**6, batch_size=10**5
        )

    many = jax.jit(jax.vmap(run, (0, None)))
    for k in (0.2, 0.4, 0.6, 0.9):
        runs = many(keys(30), k)
        assert abs(runs.pareto_k.mean() - k) < 0.05 and runs.pareto_k.std() < 0.07
        assert runs.ok.mean() > 0.9 if k < 0.5 else runs.ok.mean() < 0.1
    assert np.all(runs.stderr == np.inf) and np.isfinite(runs.value).all()
    with pytest.warns(mc.MonteCarloWarning, match="heavy tail"):
        mc.mean(mc.StudentT(1).sample(KEY, 10**4))


@pytest.mark.heavy
def test_many_outputs_raise_no_false_alarm():
    runs = jax.vmap(
        lambda key: mc.expectation(key, jnp.exp, mc.Normal(jnp.zeros(300), 0.8), n=10**4)
    )(keys(30))
    assert runs.ok.mean() > 0.9
    assert_mean(runs.value.ravel(), np.exp(0.32))

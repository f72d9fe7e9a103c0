import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy import stats

import jaxmc as mc
from tests.support import KEY, LEAST_P, assert_mean, keys

METHODS = ["systematic", "stratified", "multinomial", "residual"]


def implied(dist):
    """The probabilities that the alias table really gives."""
    keep, alias = np.minimum(np.asarray(dist._table.keep, float), 1), np.asarray(dist._table.alias)
    return (keep + np.bincount(alias, 1 - keep, len(keep))) / len(keep)


@given(st.lists(st.sampled_from([0, 0, 1e-9, 0.1, 1, 1, 1, 2, 3, 1e4]), min_size=9, max_size=9))
def test_the_table_holds_the_probabilities(weights):
    assume(sum(weights) > 0)
    np.testing.assert_allclose(
        implied(mc.Categorical(weights)), np.divide(weights, sum(weights)), rtol=1e-5
    )


@pytest.mark.heavy
def test_ten_million_classes():
    np.testing.assert_allclose(implied(mc.Categorical(logits=np.zeros(10**7))), 1e-7, rtol=1e-5)


def test_zero_classes_are_never_drawn():
    weights = np.random.default_rng(0).exponential(size=10**6) * (np.arange(10**6) % 2)
    dist = mc.Categorical(weights)
    np.testing.assert_allclose(implied(dist), weights / weights.sum(), rtol=1e-5)
    assert np.all(dist.sample(KEY, 10**6) % 2 == 1)


def test_draws_and_members(dtype):
    probs = np.random.default_rng(1).dirichlet(np.full(50, 2.0), size=2)
    dist = mc.Categorical(logits=np.log(probs) + 100)
    for draws, own in zip(dist.sample(KEY, 10**6).T, probs, strict=True):
        assert stats.chisquare(np.bincount(draws), own * 10**6).pvalue > LEAST_P
    np.testing.assert_allclose(dist.log_prob([3, 50]), [np.log(probs[0, 3]), -np.inf], rtol=1e-5)
    np.testing.assert_allclose(dist.cdf(9), probs[:, :10].sum(axis=1), rtol=1e-5)
    assert dist.quantile(0.5).tolist() == (probs.cumsum(axis=1) < 0.5).sum(axis=1).tolist()


@pytest.mark.parametrize("method", METHODS)
def test_resampling_is_unbiased(method):
    weights = np.array([0, 0.37, 0.02, 0, 0.41, 0.2, 0])
    logs = jnp.log(weights) + 50
    indices = jax.vmap(lambda key: mc.resample(key, logs, n=10, method=method))(keys(20_000))
    counts = (np.asarray(indices)[:, :, None] == np.arange(7)).sum(axis=1)
    assert np.all(counts.sum(axis=1) == 10)
    assert_mean(counts[:, weights != 0.2], 10 * weights[weights != 0.2])
    if method == "systematic":
        assert np.all(abs(counts - 10 * weights) < 1.001)
    if method == "residual":
        assert np.all(counts >= np.floor(10 * weights - 1e-3))


def test_resampling_millions_loses_no_particle():
    logs = np.random.default_rng(0).normal(size=4 * 10**6).astype(np.float32)
    weights = np.exp(logs.astype(float))
    counts = np.bincount(mc.resample(KEY, logs, n=len(logs)), minlength=len(logs))
    assert abs(counts - len(logs) * weights / weights.sum())[:-1].max() < 1.001


@pytest.mark.parametrize(("logs", "cause"), [([0, np.nan], "NaN"), ([-np.inf] * 2, "zero")])
def test_resampling_bad_weights(logs, cause):
    with pytest.raises(mc.MonteCarloError, match=cause):
        mc.resample(KEY, logs, n=3)
    assert jax.jit(lambda logs: mc.resample(KEY, logs, n=3))(jnp.array(logs)).tolist() == [-1] * 3


def test_one_draw_from_each_of_many_rows():
    probs, rows = np.array([0.5, 0, 0.3, 0.199, 0.001]), 200_000
    counts = np.bincount(mc.Categorical(np.tile(probs, (rows, 1))).sample(KEY))
    assert counts[1] == 0
    assert stats.chisquare(counts[probs > 0], rows * probs[probs > 0]).pvalue > LEAST_P

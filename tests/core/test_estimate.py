import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import jaxmc as mc
from jaxmc.core.printing import rounded
from jaxmc.kernels.fixed_point import Fixed
from jaxmc.kernels.packing import positions
from tests.support import KEY, keys


def test_printing_rounds_to_the_error():
    assert rounded(0.746834, 0.000201) == ("0.74683", "0.00020")
    assert rounded(7.6198e-24, 2.6e-26) == ("7.620e-24", "2.6e-26")
    assert rounded(12345.6, 996) == ("12300", "1000")
    assert rounded(-1e-9, 0.5) == ("0.00", "0.50")
    assert rounded(0.0, np.inf) == ("0", "inf")


def test_tables_flags_and_notebooks():
    estimate = mc.mean({"a": np.arange(8.0).reshape(4, 2), "b": [1, 2, 3, 4]})
    assert str(estimate) == "a[0]   3.0 ± 1.3\na[1]   4.0 ± 1.3\nb     2.50 ± 0.65\n(n=4)"
    assert "<td>a[1]</td><td>4.0</td><td>1.3</td>" in estimate._repr_html_()
    assert str(jax.jit(mc.mean)(jnp.zeros(1000))) == "0 ± inf (n=1,000; too few hits)"
    assert len(str(mc.mean(np.arange(400.0).reshape(4, 100))).splitlines()) == 26


def test_distributions_print_their_parameters():
    dist = mc.Truncated(mc.Normal([0, 1], 2.5), low=0)
    assert repr(dist) == "Truncated(dist=Normal(loc=[0, 1], scale=2.5), low=0, high=inf)"


def test_members_agree_with_the_textbook():
    x = np.random.default_rng(0).normal(size=(12, 2)) @ [[1, 0.5], [0, 2]]
    estimate = mc.mean(x)
    np.testing.assert_allclose(estimate.cov, np.cov(x.T) / 12, rtol=1e-5)
    np.testing.assert_allclose(estimate.term_variance, x.var(axis=0, ddof=1), rtol=1e-5)
    np.testing.assert_allclose(estimate.variance, estimate.stderr**2, rtol=1e-6)
    exact = stats.t.interval(0.9, 11, x.mean(axis=0), stats.sem(x))
    np.testing.assert_allclose(estimate.interval(0.9), exact, rtol=1e-5)
    assert (estimate.n, estimate.df, estimate.ess) == (12, 11, 12)
    assert str(pickle.loads(pickle.dumps(estimate))) == str(estimate)
    with pytest.raises(ValueError, match="level"):
        estimate.interval(95)
    with pytest.raises(AttributeError, match="immutable"):
        estimate.value = 0


def test_a_fault_stays_in_its_own_lane():
    def run(key, scale):
        return mc.expectation(key, lambda x: jnp.stack([x, x * x]), mc.Normal(0, scale), n=1000)

    runs = jax.vmap(run)(keys(3), jnp.array([1.0, -1.0, 2.0]))
    assert runs.ok.tolist() == [True, False, True]
    assert mc.Status(runs.status[1]) == mc.Status.INVALID_PARAMETER
    assert np.isnan(runs.value).tolist() == [[False] * 2, [True] * 2, [False] * 2]
    assert runs.cov.shape == (3, 2, 2) and runs.interval()[0].shape == (3, 2)
    with pytest.raises(mc.MonteCarloError, match="parameter"):
        runs.check()
    assert np.isnan(jax.jit(jax.grad(lambda scale: run(KEY, scale).value[1]))(-1.0))


def test_a_warning_points_at_the_caller_and_check_raises():
    with pytest.warns(mc.MonteCarloWarning, match="Too few") as caught:
        estimate = mc.mean(jnp.zeros(1000))
    assert caught[0].filename == __file__
    with pytest.raises(mc.MonteCarloError, match="Too few"):
        estimate.check()


@given(st.lists(st.booleans(), min_size=70, max_size=70))
def test_packing_finds_the_true_entries(mask):
    index, count = jax.jit(positions)(np.array(mask))
    assert sorted(np.asarray(index)[: int(count)]) == np.flatnonzero(mask).tolist()


@given(st.lists(st.floats(0, 1e6, width=32), min_size=20, max_size=20))
def test_fixed_point_sums_are_exact(values):
    high, low = Fixed.of(jnp.array(values)).cumsum()
    assert (int(high[-1]) << 32) + int(low[-1]) == sum(int(value * 2**32) for value in values)

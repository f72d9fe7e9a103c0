import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats

import jaxmc as mc
from jaxmc import plot
from tests.support import KEY, approx


@pytest.fixture
def ax():
    return Figure().subplots()


def test_convergence_draws_the_running_mean(ax):
    x = np.random.default_rng(0).normal(size=10**4)
    assert plot.convergence(x, truth=0, ax=ax) is ax
    n, value = ax.lines[0].get_data()
    np.testing.assert_allclose(value, x.cumsum()[n - 1] / n, atol=1e-6)
    band = ax.collections[0].get_paths()[0].vertices
    assert np.ptp(band[band[:, 0] == 10**4, 1]) == approx(2 * 1.96 * stats.sem(x), rel=1e-3)


def test_convergence_of_estimates(ax):
    runs = [mc.mean(np.arange(n)) for n in (5, 9)]
    assert plot.convergence(runs, ax=ax).lines[0].get_xydata().tolist() == [[5, 2], [9, 4]]


def test_density_is_normalised(ax):
    plot.density(mc.Normal(0, 1).sample(KEY, 10**4), lambda x: 500 - x * x / 2, ax=ax)
    plot.density(mc.Poisson(3).sample(KEY, 10**4), mc.Poisson(3), ax=ax)
    for line, exact in zip(ax.lines, (stats.norm.pdf, stats.poisson(3).pmf), strict=True):
        np.testing.assert_allclose(line.get_ydata(), exact(line.get_xdata()), rtol=0.01)
    with pytest.raises(ValueError, match="vector"):
        plot.density(jnp.zeros((5, 2)), mc.Normal(0, 1))


def test_envelope_puts_accepted_points_under_the_target(ax):
    p, q = mc.Beta(2, 2), mc.Uniform(0, 1)
    plot.envelope(mc.rejection_mask(KEY, p, q, n=1000, log_m=0.41), p, q, ax=ax)
    for points, under in zip(ax.collections, (True, False), strict=True):
        x, y = points.get_offsets().T
        assert np.all((y < 6 * x * (1 - x)) == under)


def test_weight_tail_has_the_pareto_slope(ax):
    logs = -0.5 * np.log((np.arange(10**4) + 1) / 10**4)
    w, share = plot.weight_tail(logs, ax=ax).lines[0].get_data()
    assert np.polyfit(np.log(w), np.log(share), 1)[0] == approx(-2, rel=1e-3)

"""Results scale with the problem's units, whether or not subnormals are flushed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import stats

import jaxmc as mc
from jaxmc.special.elementary import log
from tests.support import KEY, approx, assert_near, keys

N = 2048
X, LOGS = np.random.default_rng(0).uniform(size=(2, N)).astype(np.float32)


def of_points(c):
    """Every length is in units of c."""
    p, q = mc.Normal(c, c), mc.Normal(c, 2 * c)
    return [
        mc.expectation(
            KEY, lambda x: c * jnp.sin(x / c), p, n=N, batch_size=500, control=(lambda x: x, c)
        ),
        mc.integrate(KEY, lambda x: 1 + (x > c), 0, 3 * c, n=N, method="sobol"),
        mc.integrate(
            KEY, lambda x: jnp.exp(-x / c), 0, jnp.inf, n=N, proposal=mc.Exponential(0.5 / c)
        ),
        mc.importance(KEY, abs, p, q, n=N, method="antithetic"),
        mc.self_normalized(KEY, abs, p, q, n=N, batch_size=500),
        mc.delta(jnp.exp, mc.log_evidence(KEY, lambda x: -jnp.square(x / c) / 2, q, n=N)),
        mc.rejection_mask(KEY, p, q, n=N, log_m=0.7).mean(abs),
    ]


def of_values(c):
    both = mc.mean(c * jnp.stack([X, 1 + LOGS], axis=1))
    return [
        both,
        mc.weighted_mean(c * X, LOGS),
        mc.combine([mc.mean(c * X), mc.mean(c * LOGS)]),
        mc.delta(lambda m: m[0] / m[1] * m[0], both),
        mc.delta(
            lambda m: m[1] * jnp.arctan2(m[0], m[1]) + m[0] ** -0.5 * m[1] * m[1] ** 0.5, both
        ),
        *mc.value_and_grad(lambda key, t: mc.integrate(key, lambda x: c * t * x, 0, 1, n=N))(
            KEY, 1.0
        ),
    ]


def _numbers(estimates):
    return [(run.value, run.stderr, run.status) for run in estimates]


AT_SCALE = jax.jit(lambda c: _numbers(of_points(c) + of_values(c)))


@given(st.floats(-30, 30))
@example(-30)
@example(30)
def test_every_estimator_scales_its_value_and_error(power):
    c = np.float32(10.0**power)
    for number, (scaled, unit) in enumerate(zip(AT_SCALE(c), AT_SCALE(np.float32(1)), strict=True)):
        value, error = (np.asarray(x, float) / float(c) for x in scaled[:2])
        assert scaled[2] == 0, number
        assert np.all(abs(value - unit[0]) < 0.1 * unit[1]), number
        np.testing.assert_allclose(error, unit[1], rtol=0.01, err_msg=str(number))


@pytest.mark.parametrize("compiled", [False, True])
def test_volumes_that_do_not_fit_the_dtype(compiled):
    def run(t):
        return mc.integrate(KEY, lambda x: t * jnp.prod(8 + x), np.zeros(40), 0.1, n=N)

    estimate = (jax.jit(run) if compiled else run)(1.0)
    assert_near(estimate, 0.805**40, 1e-3 * 0.805**40)
    if compiled:
        assert jax.jit(jax.grad(lambda t: run(t).value))(1.0) == approx(estimate.value, rel=1e-5)
    else:
        sides = np.repeat([1e-10, 1e10], 20)
        assert mc.integrate(KEY, lambda x: 1.0, 0, sides, n=N).value == approx(1, rel=1e-5)


def test_the_slope_of_a_constant_over_a_tiny_volume():
    slope = jax.grad(lambda t: mc.integrate(KEY, lambda x: t * 1e30, np.zeros(6), 1e-7, n=N).value)
    assert slope(1.0) == approx(1e-12, rel=1e-5, abs=0)


def test_a_narrow_range_far_from_zero_keeps_its_width():
    assert mc.integrate(KEY, lambda x: 1.0, 1000.1, 1000.2, n=N).value == approx(0.1, rel=1e-6)


def test_an_empty_range_has_no_integral_even_at_a_pole():
    assert_near(mc.integrate(KEY, lambda x: x**-0.5, 0, 0, n=N), 0, 0)


def test_delta_in_any_units():
    def ratio(c):
        both = mc.integrate(KEY, lambda x: c * jnp.stack([2 * x, 1 + x / 100]), 0, 1, n=10**4)
        return mc.delta(lambda m: m[1] / m[0], both).stderr

    np.testing.assert_allclose(
        [ratio(c) for c in (1e-30, 1e-18, 1e19, 1e30)], ratio(1.0), rtol=1e-3
    )
    assert ratio(1.0) == approx(0.0058, rel=0.03)
    assert mc.delta(lambda q: q / 1.6e-19, 3.2e-19, cov=1e-40).stderr == approx(0.0625, rel=1e-5)
    assert mc.delta(lambda q: q / 1e25, 3e25, cov=1e48).stderr == approx(0.1, rel=1e-5)
    assert_near(mc.delta(lambda x: x[0] - x[1], [1e8 + 3, 1e8], cov=1e-4), 3)


def test_weights_and_terms_among_the_subnormals():
    levels = jnp.linspace(0, 5, 21)
    runs = jax.vmap(
        lambda key: mc.self_normalized(
            key, lambda x: x > levels, mc.Normal(1, 0.2), mc.Normal(0, 2), n=10**4, batch_size=2500
        )
    )(keys(4))
    assert runs.status.max() in (
        mc.Status.TOO_FEW_HITS,
        mc.Status.TOO_FEW_HITS | mc.Status.HEAVY_TAIL,
    )
    np.testing.assert_allclose(runs.value - stats.norm.sf(levels, 1, 0.2), 0, atol=0.05)


def test_the_log_of_a_subnormal(x64):
    x = jnp.asarray(1e-320)
    assert jax.jit(log)(x) == (approx(np.log(1e-320), rel=1e-12) if x > 0 else -np.inf)

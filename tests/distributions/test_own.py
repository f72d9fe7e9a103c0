"""Distributions that users write, against SciPy."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import logistic, norm
from scipy import special, stats

import jaxmc as mc
from tests.support import KEY, LEAST_P, approx, assert_mean, assert_near, chi2_p, keys, ks_p

N = 10**5


class Weibull(mc.Univariate):
    support = (0, np.inf)
    requirement = "a positive shape and scale"

    def __init__(self, shape, scale):
        self._shape, self.scale = shape, scale

    def valid(self):
        return (self._shape > 0) & (self.scale > 0)

    def log_sf(self, x):
        return -((x / self.scale) ** self._shape)

    def log_cdf(self, x):
        return jnp.log(-jnp.expm1(self.log_sf(x)))

    def log_prob(self, x):
        return jnp.log(self._shape / x) + self._shape * jnp.log(x / self.scale) + self.log_sf(x)


class Inverted(Weibull):
    def inverse_log_sf(self, log_p):
        return self.scale * (-log_p) ** (1 / self._shape)

    def inverse_log_cdf(self, log_p):
        return self.inverse_log_sf(jnp.log1p(-jnp.exp(log_p)))


class Sampled(Inverted):
    def sample(self, key, shape=()):
        """With no derivative of its own."""
        return jax.lax.stop_gradient(jax.random.weibull_min(key, self.scale, self._shape, shape))


class Geometric(mc.Univariate):
    discrete = True

    def __init__(self, p):
        self.p, self.support = p, (0, np.inf)

    def log_prob(self, k):
        return jnp.log(self.p) + k * jnp.log1p(-self.p)

    def log_tail(self, k, upper):
        above = (k + 1) * jnp.log1p(-self.p)
        return jnp.where(upper, above, jnp.log(-jnp.expm1(above)))


class TwoModes(mc.Univariate):
    def __init__(self, weight):
        self.weight = weight

    def mixed(self, log_of, x):
        return jnp.logaddexp(
            jnp.log(self.weight) + log_of(4 * x + 36), jnp.log1p(-self.weight) + log_of(4 * x - 36)
        )

    def log_prob(self, x):
        return jnp.log(4.0) + self.mixed(logistic.logpdf, x)

    def log_cdf(self, x):
        return self.mixed(jax.nn.log_sigmoid, x)

    def log_sf(self, x):
        return self.mixed(lambda z: jax.nn.log_sigmoid(-z), x)


class LogNormals(mc.Distribution):
    def __init__(self, scale, dim):
        self.scale, self.uniform_dim, self.shape = scale, dim, (dim, 1)

    def from_normal(self, z):
        return jnp.exp(self.scale * z).reshape(self.shape)

    def log_prob(self, x):
        return (norm.logpdf(jnp.log(x), 0, self.scale) - jnp.log(x)).sum()


EXACT = stats.weibull_min(1.5, scale=2)
LEVELS = np.array([1e-30, 1e-9, 0.01, 0.5, 0.9], np.float32)


@pytest.mark.parametrize("kind", [Weibull, Inverted])
def test_three_members_give_draws_and_both_tails(kind):
    dist = kind(1.5, 2.0)
    assert ks_p(dist.sample(KEY, N), EXACT.cdf) > LEAST_P
    low, high = EXACT.ppf(LEVELS.astype(float)), EXACT.isf(LEVELS.astype(float))
    np.testing.assert_allclose([dist.quantile(LEVELS), dist.isf(LEVELS)], [low, high], rtol=2e-5)
    np.testing.assert_allclose([dist.cdf(low), dist.sf(high)], [LEVELS, LEVELS], rtol=5e-5)
    assert dist.cdf([-1, 0, 0, 0, np.inf]).tolist() == [0, 0, 0, 0, 1]
    assert repr(pickle.loads(pickle.dumps(dist))) == f"{kind.__name__}(scale=2.0)"


def test_array_parameters_broadcast():
    shape, scale, x = np.array([[0.5], [3.0]]), 2.0, np.array([0.5, 1, 4])
    dist = Inverted(jnp.asarray(shape), scale)
    np.testing.assert_allclose(dist.sf(x), stats.weibull_min(shape, scale=2).sf(x), rtol=1e-5)


@pytest.mark.parametrize("kind", [Weibull, Sampled])
def test_implicit_gradients(kind):
    def mean(shape, scale, key):
        return mc.expectation(key, lambda x: x, kind(shape, scale), n=2**12).value

    slope = jax.jit(jax.grad(mean, (0, 1)))
    slopes = [slope(1.5, 2.0, key) for key in keys(64)]
    height = special.gamma(5 / 3)
    assert_mean(slopes, [-2 * height * special.digamma(5 / 3) / 2.25, height], 3e-3)


def test_mass_that_moves_between_modes():
    def mean(weight, key):
        return mc.expectation(key, lambda x: x, TwoModes(weight), n=2**12).value

    slope = jax.jit(jax.grad(mean))
    for weight, most_error in ((0.3, 0.07), (1e-6, 0.5)):
        assert_mean([slope(weight, key) for key in keys(32)], -18, most_error)


def test_truncation_sobol_points_meshes_and_rare_events():
    dist, mesh = Inverted(1.5, 2.0), jax.make_mesh((8,), ("devices",))
    far = mc.Truncated(dist, 100).sample(KEY, N)  # The parent has e⁻³⁵³ of its mass there.
    assert ks_p(far, lambda x: -np.expm1(EXACT.logsf(x) - EXACT.logsf(100))) > LEAST_P
    assert_near(
        mc.expectation(KEY, jnp.log, dist, n=2**16, method="sobol"), EXACT.expect(np.log), 1e-4
    )
    shared = dist.sample(KEY, N, mesh=mesh)
    assert len(shared.sharding.device_set) == 8 and ks_p(shared, EXACT.cdf) > LEAST_P
    assert_near(mc.rare_event(KEY, lambda x: 25 - x, dist, n=N), EXACT.sf(25), 0.03 * EXACT.sf(25))


def test_as_a_target_and_a_component():
    dist = Inverted(1.5, 2.0)
    assert_near(mc.importance(KEY, lambda x: x, dist, mc.Normal(2, 3), n=N), EXACT.mean(), 0.01)
    mixed = mc.Mixture([1, 3], [dist, mc.Exponential(1)])
    assert mixed.sf(2.0) == approx((np.exp(-1) + 3 * np.exp(-2)) / 4, rel=1e-6)


def test_a_search_rounds_to_the_nearest_float():
    class Narrow(TwoModes):
        def mixed(self, log_of, x):
            return log_of(128 * (x - 1e4))

        def log_prob(self, x):
            return jnp.log(128.0) + self.mixed(logistic.logpdf, x)

    assert_mean(Narrow(0).sample(KEY, N) - 1e4, 0)  # Half a float is 11 standard errors.


def test_an_edge_that_is_not_named_is_refused():
    with pytest.raises(mc.MonteCarloError, match="give its support"):
        type("Unbounded", (Weibull,), {"support": (-np.inf, np.inf)})(2.0, 1.0)


@pytest.mark.heavy
def test_counts():
    def mean(p):
        return mc.expectation(KEY, lambda k: k, Geometric(p), n=10**6).value

    assert chi2_p(Geometric(0.1).sample(KEY, N), stats.geom(0.1, loc=-1)) > LEAST_P
    assert jax.grad(mean)(0.1) == approx(-100, abs=1.2)  # Its standard error is 0.28.


def test_a_direct_call_sees_what_the_formulas_close_over():
    scale = 1.0

    class Closing(Inverted):
        scale = property(lambda self: scale)

        def __init__(self):
            self._shape = 1.5

    dist = Closing()
    before, scale = dist.quantile(LEVELS), 3.0
    np.testing.assert_allclose(dist.quantile(LEVELS), 3 * before, rtol=1e-6)


@pytest.mark.parametrize(
    ("member", "formula", "error", "message"),
    [
        ("valid", False, mc.MonteCarloError, "Faulty needs a positive shape and scale"),
        ("log_cdf", lambda self, x: -1 / x, mc.MonteCarloError, "probabilities sum to 1"),
        ("inverse_log_sf", lambda self, p: -p, mc.MonteCarloError, "inverses that invert it"),
        ("log_prob", lambda self, x: self.log_sf(x), mc.MonteCarloError, "normalised density"),
        ("log_cdf", lambda self, x: jnp.log1p(-self.sf(x)), TypeError, "derives from its formulas"),
        ("log_sf", mc.Univariate.log_sf, TypeError, "needs log_prob, log_cdf and log_sf"),
        ("support", 0, TypeError, "must be a pair"),
    ],
)
def test_faults_are_named(member, formula, error, message):
    with pytest.raises(error, match=message):
        type("Faulty", (Inverted,), {member: formula})(1.5, 2.0)


def test_an_invalid_parameter_under_jit_gives_nan():
    assert np.isnan(jax.jit(lambda scale: Inverted(1.5, scale).cdf(1.0))(-1.0))


def test_from_normal_keeps_both_tails_and_integers_survive_jit():
    dist = LogNormals(0.5, 3)
    estimate = jax.jit(lambda d: mc.expectation(KEY, jnp.prod, d, n=2**16, method="sobol"))(dist)
    assert_near(estimate, np.exp(3 / 8), 2e-3)
    assert jax.jit(lambda d: d.sample(KEY, 5))(dist).shape == (5, 3, 1)
    np.testing.assert_allclose(
        dist.from_uniform([0.5, 0.5, 0.975])[:, 0], [1, 1, 2.66441], rtol=1e-5
    )
    tail = mc.rare_event(KEY, lambda x: 4.5 - jnp.log(x[0, 0]), dist, n=N)
    assert_near(tail, stats.norm.sf(9), 0.03 * stats.norm.sf(9))


def test_built_in_families_have_the_same_members():
    z, log_p = np.array([-9.0, 0.3, 9.0]), np.array([-50.0, -0.1, -np.inf])
    dist, exact = mc.Exponential(2), stats.expon(scale=0.5)
    np.testing.assert_allclose(dist.from_normal(z), -stats.norm.logsf(z) / 2, rtol=2e-5)
    np.testing.assert_allclose(dist.inverse_log_sf(log_p), -log_p / 2, rtol=1e-6)
    np.testing.assert_allclose(
        mc.Normal(0, 1).log_cdf([-40, 0, 2]), stats.norm.logcdf([-40, 0, 2]), rtol=2e-5
    )
    assert dist.log_sf(-1) == 0 and dist.log_cdf(1e-20) == approx(exact.logcdf(1e-20), rel=1e-6)


def test_only_distributions_on_the_line_are_univariate():
    vectors = mc.Mixture([1, 1], [mc.Dirichlet([1, 2]), mc.Dirichlet([2, 1])])
    assert not isinstance(vectors, mc.Univariate)
    with pytest.raises(TypeError, match="mixture of scalar distributions"):
        vectors.cdf(0.5)
    with pytest.raises(TypeError, match="one-dimensional distribution"):
        mc.Truncated(vectors, 0, 1)


def test_the_weights_of_an_inner_mixture_are_refused_too():
    def draws(weight):
        inner = mc.Mixture(jnp.stack([weight, 1.0]), [mc.Normal(0, 1), mc.Normal(5, 1)])
        return mc.Mixture([1, 1], [inner, mc.Normal(0, 1)]).sample(KEY, 9).sum()

    with pytest.raises(ValueError, match="no derivative in the weights"):
        jax.make_jaxpr(jax.grad(draws))(1.0)

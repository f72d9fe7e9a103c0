import jax
import jax.numpy as jnp
import pytest
from jax import lax, nn
from jax.scipy import special, stats

import jaxmc as mc
from jaxmc.core.jumps import analyse

GRID = jnp.linspace(0, 1, 5)
CONTINUOUS = [
    *(nn.relu, nn.elu, nn.selu, nn.celu, nn.gelu, nn.softplus, nn.leaky_relu, nn.hard_tanh),
    *(nn.log_sigmoid, nn.silu, nn.relu6, jnp.abs, jnp.sinc, jnp.arcsinh, jnp.nan_to_num),
    *(special.ndtr, special.ndtri, special.log_ndtr, special.erf, special.entr, special.gamma),
    *(stats.norm.logcdf, stats.laplace.cdf, stats.cauchy.logpdf, stats.logistic.logpdf),
    lambda y: jnp.clip(y, 0, 1),
    lambda y: jnp.interp(y, GRID, GRID**2),
    lambda y: jnp.hypot(y, 1.0) + jnp.logaddexp(y, 0.0) + special.xlogy(y, y),
    lambda y: special.logsumexp(y * GRID) + nn.softmax(y * GRID)[0],
    lambda y: jnp.sort(y * GRID)[1] + jnp.median(y * GRID) + jnp.std(y * GRID),
    lambda y: jnp.linalg.slogdet(jnp.eye(3) + y)[1] + jnp.linalg.solve(jnp.eye(5) + y, GRID)[0],
    lambda y: stats.t.logpdf(y, 3.0) + stats.poisson.logpmf(3, y) + stats.bernoulli.logpmf(1, y),
    lambda y: lax.scan(lambda c, t: (c + jnp.where(t > 0.5, y, c), None), y, GRID)[0],
    lambda y: mc.Normal(0, 1).cdf(y) + mc.StudentT(3).log_prob(y) + mc.Gamma(2).quantile(y),
    lambda y: mc.Poisson(y).log_prob(3) + mc.Binomial(9, y).log_prob(3),
]
JUMPING = [
    *(jnp.floor, jnp.round, jnp.sign, jnp.trunc),
    lambda y: y > 0,
    lambda y: jnp.where(y < 1, y, 0),
    lambda y: y.astype(int),
    lambda y: y % 1,
    lambda y: y // 1,
    lambda y: jnp.heaviside(y, 0.5),
    lambda y: jnp.argmax(y * GRID),
    lambda y: jnp.argsort(y * GRID)[0],
    lambda y: jnp.searchsorted(GRID, y),
    lambda y: nn.relu(y) == 0,
    lambda y: jnp.interp(y, GRID, GRID, left=5.0),
    lambda y: stats.expon.logpdf(y),
    lambda y: stats.poisson.cdf(y, 3.0),
    lambda y: lax.cond(y > 0, lambda: 1.0, lambda: 0.0),
    lambda y: lax.while_loop(lambda c: c < y, lambda c: c + 1, 0.0),
    lambda y: lax.scan(lambda c, _: ((y, c[0], c[1] > 0), None), (0.0, 0.0, False), GRID)[0][2],
    lambda y: jax.jit(jax.checkpoint(lambda z: z > 0))(y),
    lambda y: mc.Uniform(0, 1).log_prob(y),
    lambda y: mc.Poisson(3).cdf(y),
]


def moves_a_jump(fn):
    return any(0 in jump.moved_by for jump in analyse(fn, 1.0, 0.5).jumps)


@pytest.mark.parametrize("fn", CONTINUOUS)
def test_continuous_functions_pass(fn):
    assert not moves_a_jump(lambda t, x: fn(t * x))


@pytest.mark.parametrize("fn", JUMPING)
def test_jumps_are_found(fn):
    assert moves_a_jump(lambda t, x: fn(t * x))


def test_jumps_that_cannot_bias_a_derivative_pass():
    assert not moves_a_jump(lambda t, x: t * (x > 0))
    assert not moves_a_jump(lambda t, x: jnp.where(t > 0, x, -x))
    assert not moves_a_jump(lambda t, x: (t * x > 0, t * x)[1])
    assert not moves_a_jump(lambda t, x: x > lax.stop_gradient(t))
    assert not moves_a_jump(
        lambda t, x: stats.gamma.logpdf(x, t, scale=t) + stats.beta.logpdf(x, t, t)
    )

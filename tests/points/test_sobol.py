import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxmc as mc
from jaxmc.points import sobol
from jaxmc.points.point_set import Layout
from jaxmc.points.stream import Stream
from tests.support import KEY, LEAST_P, keys, ks_p


@pytest.mark.parametrize(("n", "dim"), [(4096, 30), (32, 21_201)])
def test_unscrambled_points_are_scipys(n, dim):
    index = np.arange(n, dtype=np.uint32)
    ours = sobol._reverse_bits(np.asarray(sobol._digits(index ^ (index >> 1), dim))) / 2**32
    np.testing.assert_array_equal(ours, stats.qmc.Sobol(dim, scramble=False).random(n))


def test_scrambling_keeps_the_net(dtype):
    points = np.asarray(mc.sobol(KEY, n=1024, dim=5))
    assert points.dtype == dtype and points.min() > 0 and points.max() < 1
    assert all(len(set((1024 * axis).astype(int))) == 1024 for axis in points.T)
    for rows in (2, 32, 256):
        cells = (points[:, :2] * [rows, 1024 // rows]).astype(int)
        assert len(np.unique(cells, axis=0)) == 1024


def test_any_n_is_the_start_of_one_sequence():
    np.testing.assert_array_equal(mc.sobol(KEY, n=1000, dim=3), mc.sobol(KEY, n=4096, dim=3)[:1000])
    assert mc.sobol(KEY, n=1, dim=1).shape == (1, 1)


def test_batches_continue_one_sequence():
    def batch(index, size):
        return (
            sobol.Sobol()
            .batch(Stream(KEY), jnp.int32(index), Layout(0, 2 * size, 2), 3, jnp.float32)
            .reshape(2, size, 3)
        )

    parts = np.concatenate([batch(i, 8) for i in range(4)], axis=1)
    np.testing.assert_array_equal(np.sort(parts, axis=1), np.sort(batch(0, 32), axis=1))


def test_each_point_is_uniform_over_keys():
    points = jax.vmap(lambda key: mc.sobol(key, n=4, dim=2))(keys(20_000))
    assert min(ks_p(column, stats.uniform.cdf) for column in points.reshape(-1, 8).T) > LEAST_P


def test_smooth_integrands_converge_at_order_three_halves(x64):
    points = np.asarray(jax.vmap(lambda key: mc.sobol(key, n=2**13, dim=2))(keys(200)))
    sizes, terms = 2 ** np.arange(5, 14), np.exp(points.sum(axis=2))
    errors = [np.sqrt(np.mean((terms[:, :n].mean(axis=1) - (np.e - 1) ** 2) ** 2)) for n in sizes]
    assert -1.6 < np.polyfit(np.log(sizes), np.log(errors), 1)[0] < -1.3


def test_limits():
    with pytest.raises(ValueError, match=r"dim must be .* 21,201"):
        mc.sobol(KEY, n=4, dim=21_202)
    with pytest.raises(ValueError, match="memory"):
        mc.sobol(KEY, n=10**12, dim=10)

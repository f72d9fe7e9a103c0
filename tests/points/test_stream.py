import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxmc as mc
from jaxmc.kernels.philox import philox
from jaxmc.points.signed import from_words, to_unit
from jaxmc.points.stream import Stream
from tests.support import KEY, LEAST_P, keys, ks_p


# The known-answer vectors published with Random123.
@pytest.mark.parametrize(
    ("counter", "key", "block"),
    [
        ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([2**32 - 1] * 4, [2**32 - 1] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            [0xA4093822, 0x299F31D0],
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
    ],
)
def test_philox_known_answers(counter, key, block):
    words = philox(list(np.array(key, np.uint32)), list(np.array(counter, np.uint32)))
    assert [int(word) for word in words] == block


def test_a_stream_uses_every_word_of_each_block():
    stream = Stream(KEY)
    blocks = philox(stream.key, (jnp.arange(3, dtype=jnp.uint32), *stream.path))
    np.testing.assert_array_equal(stream.words((11,)), np.stack(blocks, axis=1).ravel()[:11])


def test_extreme_words_give_finite_draws_far_in_both_tails(dtype):
    bits = 8 * dtype.itemsize
    words = jnp.array(
        np.array([0, 2**bits - 1, 2 ** (bits - 1), 2 ** (bits - 1) - 1], f"uint{bits}")
    )
    signed = from_words(words)
    assert np.all((to_unit(signed) > 0) & (to_unit(signed) < 1))
    exponential, normal = (d._quantile(signed) for d in (mc.Exponential(1), mc.Normal(0, 1)))
    assert np.isfinite([exponential, normal]).all()
    assert 0 < exponential[0] < 2.0**-32 and exponential[1] > 22
    assert normal[0] < -6.1 and normal[1] > 6.1
    uniform = mc.Uniform(1, 2)._quantile(signed)
    assert np.all((uniform > 1) & (uniform < 2))


def test_uniforms_are_uniform_and_serially_independent(dtype):
    u = np.asarray(mc.Uniform(0, 1).sample(KEY, 10**6))
    assert u.dtype == dtype
    assert ks_p(u, stats.uniform.cdf) > LEAST_P
    assert ks_p(u**1.01, stats.uniform.cdf) < LEAST_P  # A planted bias is caught.
    for lag in (1, 2, 3, 4):
        pairs = u[: len(u) // (2 * lag) * 2 * lag].reshape(-1, 2, lag)
        cells = (pairs[:, 0] * 32).astype(int) * 32 + (pairs[:, 1] * 32).astype(int)
        assert stats.chisquare(np.bincount(cells.ravel())).pvalue > LEAST_P


def test_batches_keys_lanes_and_deep_folds_are_independent():
    n, stream = 20_000, Stream(KEY)
    deep = stream.fold(0).fold(0).fold(0)
    streams = [
        stream,
        stream.fold(0),
        stream.fold(1),
        stream.fold(0).fold(1),
        stream.fold(1).fold(0),
    ]
    streams += [deep, deep.fold(0), deep.fold(1), deep.fold(0).fold(0)]
    rows = [s.uniform((n,), jnp.float32) for s in streams]
    rows += list(jax.vmap(lambda key: mc.Uniform(0, 1).sample(key, n))(keys(8)))
    correlations = np.corrcoef(rows)[np.triu_indices(len(rows), 1)]
    assert abs(correlations).max() < 4.5 / np.sqrt(n)


def test_every_kind_of_key():
    dist = mc.Normal(0, 1)
    np.testing.assert_array_equal(
        dist.sample(jax.random.PRNGKey(3), 8), dist.sample(jax.random.key(3), 8)
    )
    for impl in ("rbg", "philox4x32"):
        assert ks_p(dist.sample(jax.random.key(3, impl=impl), 10**4), stats.norm.cdf) > LEAST_P
    with pytest.raises(TypeError, match="key must be a PRNG key"):
        dist.sample(3)
    with pytest.raises(ValueError, match="key must be one key"):
        dist.sample(keys(2))

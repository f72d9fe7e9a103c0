import os
import signal
import socket
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from scipy import stats

import jaxmc as mc
from tests.support import KEY, LEAST_P, approx, assert_near, ks_p


def mesh_of(*shape, kind=AxisType.Auto):
    devices = jax.devices("cpu")[: np.prod(shape)]
    return jax.make_mesh(shape, tuple("xy"[: len(shape)]), (kind,) * len(shape), devices=devices)


@pytest.mark.parametrize(("method", "shape"), [("mc", (2, 4)), ("sobol", (2,))])
def test_any_number_of_devices_gives_one_estimate(method, shape):
    def run(m, mesh):
        options = {"n": 100_003, "batch_size": 8192, "method": method, "mesh": mesh}
        estimate = mc.self_normalized(
            KEY,
            lambda x: jnp.where(x > 0, x, 0),
            lambda x: -((x - m) ** 2),
            mc.Normal(m, 2),
            **options,
        )
        return estimate.value, estimate

    def summary(mesh):
        (value, estimate), slope = jax.value_and_grad(run, has_aux=True)(0.5, mesh)
        return [value, slope, estimate.ess, estimate.pareto_k, estimate.stderr]

    alone, shared = summary(None), summary(mesh_of(*shape, kind=AxisType.Explicit))
    np.testing.assert_allclose(shared[:3], alone[:3], rtol=1e-5)
    np.testing.assert_allclose(shared[3:], alone[3:], rtol=1e-2)


def test_stopping_and_a_mesh_in_context():
    def run(mesh):
        return mc.integrate(KEY, jnp.exp, 0, 1, n=10**7, rtol=3e-4, mesh=mesh)

    alone, mesh = run(None), mesh_of(8, kind=AxisType.Explicit)
    with jax.set_mesh(mesh):
        shared = run(mesh)
    assert shared.n == alone.n and shared.value == approx(float(alone.value), rel=1e-6)


def test_only_moments_cross_between_devices():
    def run(key):
        return mc.integrate(key, jnp.exp, 0, 1, n=10**8, mesh=mesh_of(8)).value

    assert jax.jit(run).lower(KEY).compile().memory_analysis().temp_size_in_bytes < 3e7


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_draws(kind):
    for dist, cdf in ((mc.Normal(0, 1), stats.norm.cdf), (mc.Gamma([1, 2]), stats.expon.cdf)):
        draws = dist.sample(KEY, (4096,), mesh=mesh_of(8, kind=kind))
        assert [len(shard.data) for shard in draws.addressable_shards] == [512] * 8
        column = np.asarray(draws).reshape(4096, -1)[:, 0]
        assert len(np.unique(column)) > 4090 and ks_p(column, cdf) > LEAST_P


WORKER = """
import sys, jax
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1])
import jax.numpy as jnp, jaxmc as mc
mesh = jax.make_mesh((jax.device_count(),), ("draws",))
def value(s):
    return mc.expectation(jax.random.key(1), jnp.cos, mc.Normal(0, s), n=10**7, mesh=mesh).value
print("result", mesh.size, *map(float, jax.value_and_grad(value)(1.0)))
"""


def python(program, *arguments):
    command = [sys.executable, "-c", program, *arguments]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def test_two_processes_on_loopback():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    workers = [python(WORKER, address, str(rank)) for rank in (0, 1)]
    try:
        outputs = [worker.communicate(timeout=180) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()

    def value(s):
        return mc.expectation(jax.random.key(1), jnp.cos, mc.Normal(0, s), n=10**7).value

    for out, errors in outputs:
        assert "result" in out, errors
        numbers = [float(word) for word in out.split("result")[1].split()[:3]]
        np.testing.assert_allclose(numbers, [2, *jax.value_and_grad(value)(1.0)], rtol=1e-5)


def test_progress_shows_the_running_estimate(capsys):
    estimate = mc.integrate(KEY, jnp.exp, 0, 1, n=10**7, progress=True)
    assert_near(estimate, np.e - 1)
    assert estimate.value == approx(
        float(mc.integrate(KEY, jnp.exp, 0, 1, n=10**7).value), rel=1e-6
    )
    shown = capsys.readouterr().err
    assert "100%" in shown and str(estimate).partition(" (")[0] in shown


def test_ctrl_c_ends_a_run_of_many_hours():
    run = python(
        "import signal, jax, jaxmc as mc; signal.signal(signal.SIGINT, signal.default_int_handler);"
        "mc.integrate(jax.random.key(0), jax.numpy.exp, 0, 1, n=10**14, progress=True)"
    )
    try:
        while (character := run.stderr.read(1)) != "%":
            assert character
        time.sleep(0.3)
        run.send_signal(signal.SIGINT)
        assert run.communicate(timeout=60)[1].strip().endswith("KeyboardInterrupt")
    finally:
        run.kill()


def test_rejection_shards_its_draws():
    mesh, proposal = mesh_of(4, kind=AxisType.Explicit), mc.Normal(0, 2)
    for sampler in (mc.rejection_sample, mc.rejection_mask):
        draws = sampler(KEY, mc.Normal(0, 1), proposal, n=40_000, log_m=0.7, mesh=mesh)
        assert draws.samples.addressable_shards[0].data.shape == (10_000,)
        kept = np.asarray(draws.samples)[np.asarray(draws.accepted)]
        assert len(np.unique(kept)) > 0.99 * len(kept) and ks_p(kept, stats.norm.cdf) > LEAST_P
        assert draws.acceptance_rate == pytest.approx(np.exp(-0.7), abs=0.01)
        with pytest.raises(mc.MonteCarloError, match="p > M q"):
            sampler(KEY, mc.Normal(0, 1), proposal, n=40_000, log_m=0.6, mesh=mesh)
    assert_near(draws.mean(jnp.square), 1)

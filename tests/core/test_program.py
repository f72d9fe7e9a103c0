import contextlib

import chex
import jax
import jax.numpy as jnp
import numpy as np

import jaxmc as mc
from jaxmc.core.program import Program
from tests.support import KEY, approx, assert_near, keys

SCALAR = jax.ShapeDtypeStruct((), jnp.float32)
RATE = 1.0


@contextlib.contextmanager
def no_compilation():
    events = []

    def listen(name, *_, **__):
        events.append(name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield
    jax.monitoring.unregister_event_duration_listener(listen)
    assert not [name for name in events if "backend_compile" in name or "to_mlir" in name]


def test_a_changed_global_is_seen_without_compiling(monkeypatch):
    def f(x):
        return RATE * x

    assert_near(mc.integrate(KEY, f, 0, 1, n=1000), 0.5)
    monkeypatch.setitem(globals(), "RATE", 7.0)
    key = keys(2)[1]
    with no_compilation():
        changed = mc.integrate(key, f, 0, 2, n=1000)
    assert_near(changed, 14)


def test_arrays_changed_in_place_and_inside_loops_are_seen():
    table, box = np.ones(3), {"step": 1.0}

    def f(x):
        return jax.lax.fori_loop(0, 2, lambda _, y: y + box["step"], (table * x).sum())

    assert_near(mc.integrate(KEY, f, 0, 1, n=1000), 3.5)
    table[:], box["step"] = 2, 5.0
    assert_near(mc.integrate(KEY, f, 0, 1, n=1000), 13)


def test_equal_code_is_equal_structure():
    def structure(fn):
        return jax.tree.structure(Program("f", fn, SCALAR))

    assert structure(lambda x: jax.nn.relu(x) * 2.0) == structure(lambda y: jax.nn.relu(y) * 3.0)
    different = [jnp.sin, jnp.cos, lambda x: x**2, lambda x: x**3, lambda x: x**2.5, lambda x: (x,)]
    assert len({structure(fn) for fn in different}) == len(different)


def test_a_changed_derivative_rule_is_seen():
    def slope(factor):
        scaled = jax.custom_jvp(lambda x: x)
        scaled.defjvp(lambda x, dx: (x[0], factor * dx[0]))
        return jax.grad(lambda m: mc.expectation(KEY, scaled, mc.Normal(m, 1), n=100).value)(0.0)

    np.testing.assert_allclose([slope(2.0), slope(5.0)], [2, 5], rtol=1e-5)


def test_closures_over_traced_floats_integers_and_keys():
    @jax.jit
    @chex.assert_max_traces(n=1)
    def value(scale, index, key):
        def f(x):
            return scale * jnp.arange(4.0)[index] * x + jax.random.uniform(key)

        return mc.integrate(KEY, f, 0, 1, n=10**5).value

    for index, key in zip((2, 3), keys(2), strict=True):
        assert jax.grad(value)(1.0, index, key) == approx(index / 2, abs=4 * index * 1e-3)


def test_no_tracer_outlives_its_trace():
    def value(t):
        return mc.integrate(KEY, lambda x: jax.nn.relu(t * x) + 1, 0, 1, n=333).value

    with jax.checking_leaks():
        assert jax.jit(jax.grad(value))(2.0) == approx(0.5, abs=4 * (12 * 333) ** -0.5)

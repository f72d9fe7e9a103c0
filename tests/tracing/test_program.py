import contextlib
import functools
import gc

import chex
import equinox
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import xlogy
from numpyro.distributions.util import safe_normalize

import jaxmc as mc
from jaxmc.tracing.program import Program
from tests.support import KEY, approx, assert_near, keys

SCALAR = jax.ShapeDtypeStruct((), jnp.float32)
RATE = 1.0


def structure(fn):
    return jax.tree.structure(Program("f", fn, SCALAR))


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

    gc.freeze()  # The check collects garbage at every trace.
    with jax.checking_leaks():
        assert jax.jit(jax.grad(value))(2.0) == approx(0.5, abs=4 * (12 * 333) ** -0.5)


def by_jvp(factor):
    scaled = jax.custom_jvp(jnp.tanh)
    scaled.defjvps(lambda dx, _, x: factor * dx)
    return scaled


def by_vjp(factor):
    scaled = jax.custom_vjp(lambda x: x)
    scaled.defvjp(lambda x: (scaled(x), None), lambda _, dy: (factor * dy,))
    return scaled


def by_root(factor):
    def root(x):
        return jax.lax.custom_root(lambda y: y - x, 0.0, lambda *_: x, lambda _, y: factor * y)

    return root


def by_solve(factor):
    return lambda x: jax.lax.custom_linear_solve(lambda y: y, x, lambda _, y: factor * y)


def at_order(order, factor):
    """An identity whose rules differ only in the derivative of this order."""
    if order == 1:
        return by_jvp(factor)
    inner, outer = at_order(order - 1, factor), jax.custom_jvp(lambda x: x)
    outer.defjvp(lambda x, dx: (x[0], inner(x[0]) * dx[0]))
    return outer


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def countdown(steps, factor, x):
    return x


@countdown.defjvp
def _(steps, factor, x, dx):
    return x[0], (countdown(steps - 1, factor, x[0]) if steps else factor) * dx[0]


def over_relu(factor):
    surrogate = jax.custom_jvp(jax.nn.relu)
    surrogate.defjvps(lambda dx, _, x: factor * dx)
    return surrogate


def by_equinox(factor, order=2):
    outer = equinox.filter_custom_jvp(lambda x: x)
    inner = by_equinox(factor, order - 1) if order > 1 else lambda x: factor
    outer.def_jvp(lambda x, dx: (x[0], inner(x[0]) * dx[0]))
    return outer


RULES = {
    "equinox": by_equinox,
    "jvp": by_jvp,
    "vjp": by_vjp,
    "root": by_root,
    "solve": by_solve,
    "over relu": over_relu,
    "array": lambda factor: by_jvp(jnp.float32(factor)),
    "third order": functools.partial(at_order, 3),
    "static": lambda factor: functools.partial(countdown, 2, factor),
    "in jit": lambda factor: jax.jit(by_jvp(factor)),
    "in vmap": lambda factor: lambda x: jax.vmap(by_vjp(factor))(x[None]),
    "in scan": lambda factor: lambda x: jax.lax.map(by_jvp(factor), x[None]),
}


@pytest.mark.parametrize("name", RULES)
def test_rules_are_compared_by_what_they_compute(name):
    first, again, other = (structure(RULES[name](factor)) for factor in (2.0, 2.0, 3.0))
    assert first == again != other


def test_rules_that_differ_beyond_those_traced_are_not_confused():
    for make in (at_order, lambda order, factor: functools.partial(countdown, order, factor)):
        deep = make(7, 2.0)
        assert structure(deep) == structure(deep) != structure(make(7, 3.0))


def test_a_rule_sees_the_current_value_of_a_global(monkeypatch):
    scaled = jax.custom_jvp(lambda x: x)
    scaled.defjvp(lambda x, dx: (scaled(x[0]), RATE * dx[0]))
    before = structure(scaled)
    monkeypatch.setitem(globals(), "RATE", 7.0)
    assert structure(scaled) != before


def test_rules_that_libraries_write_are_found_again():
    def f(x):
        inner = mc.integrate(KEY, lambda y: jax.nn.relu(x * y), 0, 1, n=8).value
        return inner + xlogy(x, x) + safe_normalize(x[None]) + mc.Gamma(2).cdf(x)

    assert structure(f) == structure(f)


def test_an_inner_estimators_choice_of_gradient_is_seen():
    def nested(gradient):
        return lambda m: mc.expectation(KEY, jnp.sin, mc.Normal(m, 1), n=8, gradient=gradient).value

    assert structure(nested("score")) != structure(nested("pathwise"))


@pytest.mark.filterwarnings("ignore::jaxmc.MonteCarloWarning")  # One rule is not its body's slope.
@pytest.mark.parametrize("rule", [by_jvp, by_root])
def test_a_direct_call_that_differentiates_uses_the_rule_it_is_given(rule):
    errors = [mc.delta(rule(factor), 0.0, cov=1e-4).stderr for factor in (1.0, 3.0)]
    np.testing.assert_allclose(errors, [0.01, 0.03], rtol=1e-3)


def test_rules_that_differ_at_second_order_give_their_own_hessians():
    run = jax.jit(lambda program, x: program(x))

    def curvature(factor):
        return jax.hessian(run, 1)(Program("f", at_order(2, factor), SCALAR), jnp.float32(0))

    assert [curvature(2.0), curvature(5.0)] == [2, 5]


TABLE = jnp.arange(12.0).reshape(6, 2) ** 2
WITH_INTEGERS = [
    lambda i, x: i * x + i,
    lambda i, x: jnp.where(x > i, i, x) + jnp.clip(x, 0, i) + x % (i + 1),
    lambda i, x: x * TABLE[i, 1] + TABLE[i].sum() + TABLE[i : i + 2, 0][1],
    lambda i, x: x.astype(int) * i + (x.astype(int) == i) + x.astype(int) // (i + 1),
    lambda i, x: x * jax.random.uniform(jax.random.fold_in(KEY, i)),
    lambda i, x: jax.lax.switch(i, [jnp.sin, jnp.cos, jnp.exp], x),
]


@pytest.mark.parametrize("fn", WITH_INTEGERS)
def test_python_integers_in_a_closure_are_values(fn):
    programs = [Program("f", functools.partial(fn, i), SCALAR) for i in range(4)]
    assert len(set(map(jax.tree.structure, programs))) == 1
    x = jnp.float32(2.5)
    np.testing.assert_allclose([p(x) for p in programs], [fn(i, x) for i in range(4)], rtol=1e-6)

"""Time for each draw, through each interface."""

import functools
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import estimating, sampling
from benchmarks.harness import Case, race
from benchmarks.hosts import on_cpu

ROWS = sampling.ROWS | estimating.ROWS
INTERFACES = ("direct", "jit", "vmap", "grad")
LANES = 16
_SLOW_IN_PLAIN_JAX = ("gamma", "beta", "poisson", "binomial", "student", "dirichlet")
_FIXED_SIZE = ("table set-up", "1,000 tables")


def measure(name: str, n: int, dtype: str, interface: str) -> dict[str, Any] | None:
    """One line of results, or None if the row has no such interface."""
    make, target = ROWS[name]
    lanes = LANES if interface == "vmap" else 1
    case = make(n, dtype)
    if (interface == "grad" and not case.differentiable) or (
        lanes > 1 and name.startswith(_FIXED_SIZE)
    ):
        return None
    contenders = {
        "jaxmc": _through(
            interface,
            case.to_differentiate if interface == "grad" and case.to_differentiate else case.ours,
        )
    }
    compiled = "jit" if interface == "direct" else interface
    if interface != "grad":
        contenders |= {peer: _repeated(call, lanes) for peer, call in case.peers.items()}
    # jax.random takes microseconds for each of these draws, so it is timed on fewer.
    slow = on_cpu() and name.startswith(_SLOW_IN_PLAIN_JAX) and n > 10**5
    timings = race(contenders | ({} if slow else _in_jax(case, compiled)), _check(case, interface))
    units = dict.fromkeys(timings, (case.units or n) * lanes)
    if slow:
        small = make(10**5, dtype)
        timings |= race(_in_jax(small, compiled), _check(small, interface))
        units = dict.fromkeys(timings, (small.units or 10**5) * lanes) | units
    nanoseconds = {peer: timing.seconds / units[peer] * 1e9 for peer, timing in timings.items()}
    apart = {"jaxmc", *case.aside, *(["JAX Philox"] if on_cpu() else [])}
    fastest = min(nanoseconds.keys() - apart, key=nanoseconds.__getitem__, default=None)
    program = (
        jax.jit(case.ours).lower(jax.random.key(0), 1.0).compile().memory_analysis()
        if interface == "jit"
        else None
    )
    return {
        "row": name,
        "n": n,
        "dtype": dtype,
        "interface": interface,
        "ns": nanoseconds,
        "timings": {peer: asdict(timing) for peer, timing in timings.items()},
        "fastest": fastest,
        "ratio": fastest and nanoseconds[fastest] / nanoseconds["jaxmc"],
        "target": (target if dtype == "float32" else min(target, 1.5)) if on_cpu() else 2,
        "megabytes": program and (program.temp_size_in_bytes + program.output_size_in_bytes) / 1e6,
    }


def copy_bandwidth() -> float:
    """Bytes moved in a second by a copy on the device: the floor for any sampler."""
    source = jnp.ones(2**26 if on_cpu() else 2**28, jnp.float32)
    copy = jax.jit(lambda x: x + 1)
    return 2 * source.nbytes / race({"copy": lambda: copy(source)})["copy"].seconds


def _in_jax(case: Case, interface: str) -> dict[str, Callable[[], Any]]:
    peers = {peer: _through(interface, fn) for peer, fn in (case.jax_peers | case.aside).items()}
    if case.plain:
        peers["jax.random"] = _through(interface, case.plain)
        try:
            peers["JAX Philox"] = _through(interface, case.plain, "philox4x32")
            jax.eval_shape(peers["JAX Philox"])
        except NotImplementedError:  # jax.random.poisson takes threefry keys only.
            del peers["JAX Philox"]
    return peers


def _through(
    interface: str, fn: Callable[[jax.Array, Any], Any], impl: str | None = None
) -> Callable[[], Any]:
    key = jax.random.key(0, impl=impl)
    if interface == "direct":
        return lambda: fn(key, 1.0)
    if interface == "jit":
        return functools.partial(jax.jit(fn), key, jnp.asarray(1.0))
    if interface == "vmap":
        return functools.partial(
            jax.jit(jax.vmap(fn)), jax.random.split(key, LANES), jnp.ones(LANES)
        )

    def first_mean(key: jax.Array, t: Any) -> tuple[jax.Array, Any]:
        result = fn(key, t)
        return jax.tree.leaves(result)[0].mean(), result

    return functools.partial(
        jax.jit(jax.grad(first_mean, argnums=1, has_aux=True)), key, jnp.asarray(1.0)
    )


def _check(case: Case, interface: str) -> Callable[[Any], bool]:
    return (lambda result: case.check(result[1])) if interface == "grad" else case.check


def _repeated(call: Callable[[], Any], times: int) -> Callable[[], Any]:
    return lambda: [call() for _ in range(times)][-1]

"""Timing rivals fairly: checked first, warmed up, interleaved."""

import importlib
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

MISSING: set[str] = set()


def optional(module: str) -> Any:
    """A peer's module, or None, with its name noted, if it is not installed."""
    try:
        return importlib.import_module(module)
    except ImportError:
        MISSING.add(module.partition(".")[0])
        return None


@dataclass
class Timing:
    seconds: float
    spread: float  # The interquartile range over the median.
    first_call: float
    cores: float


@dataclass
class Case:
    """One piece of work, for jaxmc and for its peers.

    The JAX functions take a key and a scalar parameter, which `grad` differentiates at 1. `check`
    takes any contender's result, as NumPy arrays.
    """

    ours: Callable[[jax.Array, Any], Any]
    check: Callable[[Any], bool]
    plain: Callable[[jax.Array, Any], Any] | None = None
    peers: dict[str, Callable[[], Any]] = field(default_factory=dict)
    jax_peers: dict[str, Callable[[jax.Array, Any], Any]] = field(default_factory=dict)
    aside: dict[str, Callable[[jax.Array, Any], Any]] = field(default_factory=dict)
    units: int | None = None  # What the time is divided by, if not n.
    differentiable: bool = True
    scales_data: bool = False  # Whether the parameter is there only for `vmap` and `grad`.
    to_differentiate: Callable[[jax.Array, Any], Any] | None = None  # If not `ours`.


Maker = Callable[[int, Any], Case]
"""From n and a dtype to a case."""


class Row(NamedTuple):
    make: Maker
    target: float = 1  # The ratio wanted in float32 on the CPU.
    largest: int = 10**8  # The n at which memory or patience ends; 1 if the size is fixed.
    slow_in_jax: bool = False  # Whether plain JAX takes so long that it is timed on a small n.
    slow_peers: bool = False  # The same for all the peers.


def scaled(data: Any, t: Any) -> Any:
    """Data that depends on the parameter, if that is traced."""
    return data if isinstance(t, float) else data * t


def to_host(result: Any) -> Any:
    def convert(leaf: Any) -> np.ndarray:
        for to_cpu in ("get", "cpu"):  # CuPy and PyTorch
            leaf = getattr(leaf, to_cpu, lambda leaf=leaf: leaf)()
        return np.asarray(leaf)

    return jax.tree.map(convert, result)


def race(
    contenders: dict[str, Callable[[], Any]],
    check: Callable[[Any], bool] | None = None,
    seconds: float = 1.0,
) -> dict[str, Timing]:
    """Take turns for about `seconds`, or for as long as the fewest laps need."""
    first, repeats = {}, {}
    for name, call in contenders.items():
        first[name], _, result = _time(call, 1)
        if check and not check(to_host(result)):
            raise AssertionError(f"{name} gave a wrong answer")
        del result
        warm = first[name] if first[name] > 20 else _time(call, 1)[0]
        repeats[name] = (max(1, int(seconds / 20 / warm)), warm)
    lap = sum(count * warm for count, warm in repeats.values())
    laps: dict[str, list[tuple[float, float]]] = {name: [] for name in contenders}
    for turn in range(int(np.clip(seconds / lap, 5, 25))):
        for name, call in contenders.items():
            count, warm = repeats[name]
            if turn == 0 or warm < seconds / 2 or (turn < 3 and warm < 2 * seconds):
                laps[name].append(_time(call, count)[:2])
    timings = {}
    for name, times in laps.items():
        low, median, high = np.percentile([wall for wall, _ in times], [25, 50, 75])
        cores = statistics.median(cpu / wall for wall, cpu in times)
        timings[name] = Timing(median, (high - low) / median, first[name], cores)
    return timings


def _time(call: Callable[[], Any], count: int) -> tuple[float, float, Any]:
    wall, cpu = time.perf_counter(), time.process_time()
    for _ in range(count):
        result = None  # Freed first, or every contender would need memory for two.
        result = jax.block_until_ready(call())
    return (time.perf_counter() - wall) / count, (time.process_time() - cpu) / count, result


def has_mean(mean: float, spread: float) -> Callable[[Any], bool]:
    """A check that draws average to `mean` within 6 standard errors."""

    def check(x: np.ndarray) -> bool:
        error = spread / np.sqrt(x.size)
        return bool(abs(x.mean(dtype=float) - mean) <= 6 * error + 1e-6 * abs(mean))

    return check


def starts_with(truth: np.ndarray, tolerance: float = 2e-4) -> Callable[[Any], bool]:
    """A check of the first elements of a result."""
    return lambda x: np.allclose(x.ravel()[: truth.size], truth.ravel(), tolerance, tolerance)


def has_value(truth: Any) -> Callable[[Any], bool]:
    """A check of a result that starts with a value and its standard error."""
    slack = 1e-2 if np.size(truth) > 1 else 1e-5  # NumPy's float32 sums down a column drift.
    return lambda result: bool(np.all(abs(result[0] - truth) <= 8 * result[1] + slack))

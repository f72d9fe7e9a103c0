"""Peers outside JAX: NumPy on the CPU, and CuPy and PyTorch on a GPU."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from benchmarks.harness import optional


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


class TorchGenerator:
    """The methods of NumPy's generator that the rows use."""

    def __init__(self, torch: Any, device: str, dtype: Any) -> None:
        self.torch, self.place = (
            torch,
            {"device": device, "dtype": getattr(torch, np.dtype(dtype).name)},
        )

    def _spread(self, value: Any, size: Any) -> Any:
        return self.torch.as_tensor(value, **self.place).expand(size)

    def random(self, size: Any, dtype: Any) -> Any:
        return self.torch.rand(size, **self.place)

    def standard_normal(self, size: Any, dtype: Any) -> Any:
        return self.torch.randn(size, **self.place)

    def standard_exponential(self, size: Any, dtype: Any) -> Any:
        return self.torch.empty(size, **self.place).exponential_()

    def standard_gamma(self, a: Any, size: Any, dtype: Any) -> Any:
        return self.torch.distributions.Gamma(
            self._spread(a, size), 1.0, validate_args=False
        ).sample()

    def beta(self, a: Any, b: Any, size: Any) -> Any:
        return self.torch.distributions.Beta(
            self._spread(a, size), self._spread(b, size), validate_args=False
        ).sample()

    def poisson(self, rate: Any, size: Any) -> Any:
        return self.torch.poisson(self._spread(rate, size))

    def binomial(self, n: Any, p: Any, size: Any) -> Any:
        return self.torch.binomial(self._spread(n, size), self._spread(p, size))


def array_peers(
    work: Callable[[Any, Any], Callable[[], Any]], dtype: Any
) -> dict[str, Callable[[], Any]]:
    """`work(module, generator)` prepares a call for each array library on this backend."""
    if on_cpu():
        return {"NumPy": work(np, np.random.default_rng(0))}
    peers = {}
    if cupy := optional("cupy"):
        call = work(cupy, cupy.random.default_rng(0))
        peers["CuPy"] = functools.partial(_then, call, cupy.cuda.runtime.deviceSynchronize)
    if torch := optional("torch"):
        torch.set_default_device("cuda")
        call = work(torch, TorchGenerator(torch, "cuda", dtype))
        peers["PyTorch"] = functools.partial(_then, call, torch.cuda.synchronize)
    return peers


def _then(call: Callable[[], Any], wait: Callable[[], Any]) -> Any:
    result = call()
    wait()
    return result

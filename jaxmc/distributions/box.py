"""The region of an integral, as something to draw from and as a target."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxmc.core.arguments import Array, Shape, as_floats, common_shape
from jaxmc.core.compiled import is_traced
from jaxmc.core.status import Status
from jaxmc.distributions.elementary import Uniform
from jaxmc.points.stream import Stream


class Box(Uniform):
    """Volume between two corners: the log density is 0 inside. It may be empty or unbounded."""

    _requirement = "low <= high, neither of them NaN"

    def __init__(self, low: Any, high: Any) -> None:
        self.low, self.high = low, high = as_floats(low=low, high=high)
        common_shape(low=low.shape, high=high.shape)
        if not is_traced(self):  # On the host, which spares a small integral a compiled call.
            self._checked(None, np.where(np.less_equal(low, high), 0, Status.INVALID_PARAMETER))

    @property
    def _name(self) -> str:
        return "The region"

    @property
    def volume(self) -> Array:
        return jnp.prod(jnp.broadcast_to(self.high - self.low, self._shape))

    def require_bounded(self, user: str) -> None:
        if any(not is_traced(end) and np.isinf(end).any() for end in (self.low, self.high)):
            raise ValueError(
                f"{user} needs finite low and high. For an infinite range, give integrate a "
                "proposal that covers it."
            )

    def _valid(self) -> Array:
        return jnp.all(self.low <= self.high)

    def _log_prob(self, x: Array) -> Array:
        return jnp.where((x <= self.low) | (x >= self.high), -jnp.inf, jnp.zeros_like(x))

    def spread(self, stream: Stream, n: int, shape: Shape) -> tuple[Array, Array]:
        """Points all over the region, however far it reaches, and the log volume of each."""
        u = stream.uniform((n, *shape), self._dtype)
        below, above = jnp.isfinite(self.low), jnp.isfinite(self.high)
        low, high = jnp.where(below, self.low, 0), jnp.where(above, self.high, 0)
        left, right = jnp.where(below, 0, (1 - u) / u), jnp.where(above, 0, u / (1 - u))
        x = jnp.where(below & above, low + u * (high - low), low + high + right - left)
        stretch = jnp.where(below, 0, u**-2) + jnp.where(above, 0, (1 - u) ** -2)
        log_stretch = jnp.log(jnp.where(below & above, high - low, stretch))
        return x, log_stretch.reshape(n, -1).sum(axis=1) - jnp.log(n)

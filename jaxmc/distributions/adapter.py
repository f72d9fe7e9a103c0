"""Distributions from other libraries, and users' own, behind jaxmc's batched interface."""

import functools
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc.core.arguments import elements, float_dtype
from jaxmc.core.types import Shape
from jaxmc.distributions.base import Batched, Distribution, over_points, status_of
from jaxmc.distributions.foreign import (
    is_integer_valued,
    log_prob_of,
    log_tails,
    may_have_atoms,
    may_have_valleys,
    sample_of,
)
from jaxmc.distributions.overrides import require_not_withdrawn
from jaxmc.distributions.univariate import Univariate
from jaxmc.points.signed import to_unit
from jaxmc.points.stream import Stream
from jaxmc.tracing.jumps import analyse
from jaxmc.tracing.program import Program

_BLOCK = 1024  # Numbers drawn from one key.


def as_distribution(name: str, dist: Any, key: Array | None = None, tails: bool = False) -> Batched:
    """`dist` as one of jaxmc's own. `key` is the kind to hand it; `tails` asks for its CDF too."""
    if is_built_in(dist):
        return dist
    if isinstance(dist, type):
        raise TypeError(f"{name} must be a distribution, not its class: call {dist.__name__}(...).")
    require_not_withdrawn(dist, "sample")
    if not (hasattr(dist, "sample") and (isinstance(dist, Batched) or hasattr(dist, "log_prob"))):
        raise TypeError(
            f"{name} must be a distribution, with sample and log_prob, not {type(dist).__name__}."
        )
    return Adapter(name, dist, key, tails)


def is_built_in(dist: Any) -> bool:
    """Whether its private methods describe it, as they do not once a public one is overridden."""
    return isinstance(dist, Batched) and not dist._overridden


class Adapter(Univariate):
    """The methods of a foreign distribution, traced."""

    _static = ("_key_dtype", "_label", "_spec", "_whole", "_atomic", "_may_leap")
    _jumps_inside = True
    _may_leap: bool = True

    def __init__(self, name: str, dist: Any, key: Array | None, tails: bool) -> None:
        self._label = type(dist).__name__
        self._key_dtype = jax.eval_shape(_typed, key).dtype
        key_spec = jax.ShapeDtypeStruct((), self._key_dtype)
        point = jax.eval_shape(lambda key: sample_of(dist, key, ()), key_spec)
        point = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), point)
        leaves, structure = jax.tree.flatten(point)
        self._spec = (tuple(leaves), structure)
        block = (max(1, _BLOCK // max(1, elements(point))),)
        self._sampler = Program(name, lambda key: sample_of(dist, key, block), key_spec)
        has_density = getattr(type(dist), "log_prob", None) is not Distribution.log_prob
        has_density &= hasattr(dist, "log_prob")
        self._whole, self._atomic = is_integer_valued(dist), tails and may_have_atoms(dist)
        self._may_leap = tails and may_have_valleys(dist)
        self._fault = status_of(dist) if isinstance(dist, Batched) else None
        self._density = Program(name, log_prob_of(dist), point) if has_density else None
        self._from_uniform: Any = (
            None
            if not hasattr(dist, "from_uniform")
            else Program(
                name,
                dist.from_uniform,
                jax.ShapeDtypeStruct((dist.uniform_dim,), float_dtype(*leaves)),
            )
        )
        self._tails: Any = _trace_tails(dist, point) if tails else None

    def __repr__(self) -> str:
        return self._label

    @property
    def _name(self) -> str:
        return self._label

    @property
    def _point(self) -> Any:
        return jax.tree.unflatten(self._spec[1], self._spec[0])

    @property
    def _point_shape(self) -> Shape:
        return self._point.shape

    @property
    def _dtype(self) -> Any:
        return float_dtype(*self._spec[0], *jax.tree.leaves(self._density and self._density.output))

    @property
    def _uniform_dim(self) -> int | None:
        return self._from_uniform and self._from_uniform.inputs[0].shape[0]

    @property
    def _discrete(self) -> bool:
        return self._whole or super()._discrete

    def _status(self) -> Array:
        return jnp.int32(0) if self._fault is None else self._fault

    def _transform(self, signed: Array) -> Any:
        return jax.vmap(self._from_uniform)(to_unit(signed))

    def _draw(self, stream: Stream, n: int) -> Any:
        block = len(jax.tree.leaves(self._sampler.output)[0])
        keys = jax.random.split(stream.jax_key(self._key_dtype), -(-n // block))
        draws = jax.vmap(self._sampler)(keys)
        return jax.tree.map(lambda x: x.reshape(math.prod(x.shape[:2]), *x.shape[2:])[:n], draws)

    def _log_prob(self, x: Any) -> Array:
        if self._density is None:
            raise TypeError(f"{self._label} has no log_prob, which this use needs.")
        log_prob = over_points(jax.vmap(self._density), x, self._point)
        if self._discrete and isinstance(x, jax.Array) and log_prob.shape == x.shape:
            return jnp.where(x == jnp.floor(x), log_prob, -jnp.inf)
        return log_prob

    def _needs_score_gradient(self, asserted: bool) -> Self:
        key = jax.ShapeDtypeStruct((), self._key_dtype)
        found = analyse(Program.__call__, self._sampler, key)
        doubtful = found.detaches or any(jump.moved_by for jump in found.jumps)
        return jax.tree.map(lambda _: self._discrete or (doubtful and not asserted), self)

    def _require_univariate(self, user: str) -> None:
        if self._tails is None:
            raise TypeError(
                f"{user} needs a one-dimensional distribution with a CDF, which {self._label} is "
                "not. For a density alone, use from_log_density."
            )

    def _bounds(self) -> tuple[Any, Any]:
        return (-(2**30), 2**30) if self._discrete else (-jnp.inf, jnp.inf)

    def _log_tail(self, x: Array, upper: Any) -> Array:
        below, above, _, _ = over_points(jax.vmap(self._tails), x, self._point)
        return jnp.where(upper, above, below)

    def _log_tail_error(self, x: Array, log_tail: Array, upper: Array) -> Array:
        low, high = self._bounds()
        _, _, below, above = over_points(jax.vmap(self._tails), jnp.clip(x, low, high), self._point)
        own = jnp.nan_to_num(jnp.where(upper, above, below), nan=-jnp.inf)
        return jnp.maximum(own, super()._log_tail_error(x, log_tail, upper))

    @property
    def _tail_noise(self) -> float:
        return float(jnp.finfo(self._dtype).eps)

    @property
    def _may_have_atoms(self) -> bool:
        return self._atomic and not self._discrete


def _typed(key: Array | None) -> Array:
    if key is None:
        return jax.random.key(0)
    return key if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else jax.random.wrap_key_data(key)


def _trace_tails(dist: Any, point: Any) -> Program | None:
    if not isinstance(point, jax.ShapeDtypeStruct):
        return None
    try:
        program = Program("dist", functools.partial(log_tails, dist), point)
    except NotImplementedError:
        return None
    return program if program.output[0].shape == point.shape else None

"""What a distribution is: the public interface, and the batched core behind jaxmc's own."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxmc.core.arguments import (
    as_floats,
    as_key,
    as_mesh,
    as_real,
    as_shape,
    common_shape,
    elements,
    float_dtype,
)
from jaxmc.core.derivatives import poison
from jaxmc.core.layout import unflatten_leading
from jaxmc.core.marks import smooth
from jaxmc.core.node import Node
from jaxmc.core.printing import parameter_text
from jaxmc.core.status import MonteCarloError, Status, explain, flag, union
from jaxmc.core.transforms import is_traced
from jaxmc.core.types import Shape
from jaxmc.distributions.overrides import withdraw_inherited
from jaxmc.kernels.batching import in_batches
from jaxmc.kernels.compiled import compiled
from jaxmc.kernels.memory import require_room
from jaxmc.kernels.sums import along_rows
from jaxmc.points.sharing import on_each_device, share_of
from jaxmc.points.signed import from_unit
from jaxmc.points.stream import Stream
from jaxmc.special import normal
from jaxmc.tracing.columns import by_columns


class Distribution(Node):
    """An immutable pytree that draws points and gives their log density.

    A draw is X = T(U) for U uniform on the unit cube of dimension `uniform_dim`, or comes from any
    sampler you write. So a subclass defines `log_prob` and either `sample`, or `uniform_dim` and
    `from_uniform`; the second pair also serves Sobol and antithetic points. Attributes are the
    pytree's leaves, and each can be set once.

    Examples:
        >>> class Rayleigh(mc.Distribution):
        ...     uniform_dim = 1
        ...     def __init__(self, scale):
        ...         self.scale = scale
        ...     def from_uniform(self, u):
        ...         return self.scale * jnp.sqrt(-2 * jnp.log1p(-u[0]))
        ...     def log_prob(self, x):
        ...         z = x / self.scale
        ...         return jnp.where(x > 0, jnp.log(z / self.scale) - z**2 / 2, -jnp.inf)
        >>> estimate = mc.expectation(key, lambda x: x**2, Rayleigh(3.0), n=10**6)
        >>> round(float(estimate.value))
        18

    References:
        Devroye (1986), "Non-Uniform Random Variate Generation", chapter II.
    """

    def sample(self, key: Array, shape: Any = ()) -> Any:
        """Independent draws, with `shape` in front of the axes of a point."""
        if not hasattr(self, "from_uniform"):
            raise TypeError(f"{type(self).__name__} needs sample, or uniform_dim and from_uniform.")
        shape = as_shape(shape)
        size = (math.prod(shape), self.uniform_dim)  # type: ignore[attr-defined]
        u = _uniform(as_key(key), size, float_dtype(*jax.tree.leaves(self)))
        return unflatten_leading(jax.vmap(self.from_uniform)(u), shape)

    def log_prob(self, x: Any) -> Array:
        """The log density at `x`, which is −inf outside the support."""
        raise TypeError(f"{type(self).__name__} has no log_prob.")


class Batched(Distribution):
    """One of jaxmc's own distributions. The private methods take batches along axis 0."""

    _shown: ClassVar[tuple[str, ...]] = ()
    _requirement: ClassVar[str] = ""
    _has_poles: ClassVar[bool] = False  # Whether the density may be infinite at an edge.
    _batch_divisor: ClassVar[int] = 4  # How many times smaller than usual a batch of its draws is.
    _overridden: ClassVar[bool] = False  # Whether a user's subclass redefines a public method.

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._overridden = withdraw_inherited(cls, Distribution.sample)

    def sample(self, key: Array, shape: Any = (), *, mesh: Mesh | None = None) -> Any:
        """Independent draws, with `shape` in front of the axes of a point.

        With a `mesh` each device draws and keeps its own share of the first axis.
        """
        shape, mesh = as_shape(shape), as_mesh(mesh)
        share_of("The first size in shape", shape[0] if shape else 1, mesh)
        require_room("shape", math.prod(shape), self._point, mesh.size if mesh else 1)
        return self._bare(*_sample(self, as_key(key), shape, mesh), math.prod(shape))

    def log_prob(self, x: Any) -> Array:
        """The log density at `x`, which is −inf outside the support."""
        return self._checked(*evaluate(self, "_log_prob", self._as_points(x)))

    @property
    def uniform_dim(self) -> int:
        """How many uniforms `from_uniform` turns into one point."""
        if self._uniform_dim is None:
            raise AttributeError(f"{type(self).__name__} is not a transform of uniforms.")
        return self._uniform_dim

    def from_uniform(self, u: ArrayLike) -> Any:
        """The points that the uniforms `u`, of shape `(..., uniform_dim)`, stand for."""
        self._require_uniforms("from_uniform")
        (u,) = as_floats(self._dtype, u=u)
        if u.shape[-1:] != (self.uniform_dim,):
            if self.uniform_dim != 1:
                raise ValueError(f"u must have shape (..., {self.uniform_dim}), not {u.shape}.")
            u = u[..., None]
        return self._bare(*evaluate(self, "_from_unit", u), math.prod(u.shape[:-1]))

    def __repr__(self) -> str:
        shown = (f"{name}={parameter_text(getattr(self, name))}" for name in self._shown)
        return f"{type(self).__name__}({', '.join(shown)})"

    @property
    def _point(self) -> Any:
        """The shapes and dtypes of one point."""
        raise NotImplementedError

    @property
    def _dtype(self) -> Any:
        return float_dtype(*jax.tree.leaves(self._point), *jax.tree.leaves(self))

    @property
    def _uniform_dim(self) -> int | None:
        return elements(self._point)

    @property
    def _width(self) -> int:
        """The most numbers that one draw needs in any one array."""
        return max(1, elements(self._point))

    @property
    def _covers_space(self) -> bool:
        """Whether the density is positive everywhere, whatever the parameters."""
        return False

    @property
    def _has_density(self) -> bool:
        return getattr(self, "_density", self) is not None

    @property
    def _jumps_inside(self) -> bool:
        """Whether the density may jump anywhere but at the edge of its support."""
        return False

    def _valid(self) -> Array:
        return jnp.bool_(True)

    def _status(self) -> Array:
        return flag(~self._valid(), Status.INVALID_PARAMETER)

    def _doubts(self) -> Array:
        """Flags that leave its draws valid, and pass to an estimate that uses it as a proposal."""
        return jnp.int32(0)

    def _far_out(self, points: Any) -> Array | None:
        """Which points a fit placed so far beyond the target's mass that NaN there means zero."""
        return None

    def _transform(self, tails: Array) -> Any:
        """Points from signed tails of shape (n, uniform_dim)."""
        raise NotImplementedError

    def _from_normal(self, z: Array) -> Any:
        """Points from standard normals of shape (n, uniform_dim)."""
        size = jnp.maximum(normal.cdf(-abs(z)), jnp.finfo(z.dtype).tiny)
        return self._transform(jnp.where(z > 0, -size, size))

    def _draw(self, stream: Stream, n: int) -> Any:
        return self._transform(stream.signed_tails((n, self.uniform_dim), self._dtype))

    def _in_rows(self, make: Callable[[Self, int], Any], n: int) -> Any:
        """`make(self, n)`, which is shaped like n points, in the fastest arrangement."""
        return make(self, n)

    def _draw_batch(self, stream: Stream, n: int) -> Any:
        return self._in_rows(lambda dist, rows: dist._draw(stream, rows), n)

    def _draw_all(self, stream: Stream, n: int, valid: Array) -> Any:
        """Any number of draws, made in batches that stay in cache."""
        return in_batches(
            n,
            self._batch_divisor * self._width,
            lambda index, _, size: poison(self._draw_batch(stream.fold(index), size), valid),
        )

    def _log_prob(self, x: Any) -> Array:
        raise NotImplementedError

    def _log_density(self, points: Any) -> Array:
        """One log density for each point of a batch."""
        return sum_over_point(self._log_prob(points))

    def _needs_score_gradient(self, asserted: bool) -> Self:
        """For each leaf, whether draws lack a derivative in it that gives the right mean.

        With `asserted`, the user vouches for whatever is merely in doubt.
        """
        return jax.tree.map(lambda _: self._discrete, self)

    def _with_cuts(self) -> Self:
        """The same distribution for an estimator, whose draws keep to their modes: see `leaps`."""
        return self

    def _log_drawn(self, points: Any) -> Array:
        """The log density of `_draw`, which after `_with_cuts` has other derivatives."""
        return self._log_density(points)

    def _defensive(self, draws: int) -> Self | None:
        """A distribution with its rare classes made commoner, if it can have any."""
        return None

    def _ratio_to(self, drawn: Self, points: Any) -> Array:
        """The density over that of the draws of `_defensive`, with a derivative at zero too."""
        below = drawn._log_drawn(points)
        return jnp.exp(jnp.where(jnp.isfinite(below), self._log_density(points) - below, 0))

    def _lifted(self) -> Self | None:
        """A target whose classes of probability zero have next to none, if it can have any."""
        return None

    def _refusing_leaps(self, draws: Any, n: int) -> Any:
        """n bare draws, which refuse a derivative that moves mass between separate modes."""
        return draws

    def _bare(self, draws: Any, status: Array, n: int) -> Any:
        draws = self._checked(draws, status)
        return self._refusing_leaps(draws, n) if is_traced(self) else draws

    @property
    def _may_have_atoms(self) -> bool:
        """Whether single points may hold mass, though it is not discrete."""
        return False

    @property
    def _discrete(self) -> bool:
        dtypes = (leaf.dtype for leaf in jax.tree.leaves(self._point))
        return not all(jnp.issubdtype(dtype, jnp.floating) for dtype in dtypes)

    def _aligned(self) -> Self:
        """The same distribution, arranged so that the first uniforms matter most."""
        return self

    def _apply(self, method: str, *args: Any) -> Any:
        return getattr(self, method)(*args)

    def _from_unit(self, u: Array) -> Any:
        inside = jnp.clip(u, jnp.finfo(u.dtype).tiny, 1 - jnp.finfo(u.dtype).epsneg)
        points = self._aligned()._transform(from_unit(inside).reshape(-1, u.shape[-1]))
        valid = ((u >= 0) & (u <= 1)).all(axis=-1).ravel()
        return unflatten_leading(jax.vmap(poison)(points, valid), u.shape[:-1])

    def _as_points(self, x: Any) -> Any:
        x = as_real("x", x)
        if self._discrete and isinstance(x, np.ndarray) and np.all(x == np.floor(x)):
            # float32 would round a large count.
            x = x.astype(np.int64) if np.all(abs(x.astype(float)) < 2**31) else x
        common_shape(x=x.shape, **{"a point": self._point.shape})
        if self._discrete and jnp.issubdtype(x.dtype, jnp.integer):
            return x if is_traced(x) else x.clip(-1, min(2**31 - 1, jnp.iinfo(x.dtype).max))
        return as_floats(float_dtype(x, jax.ShapeDtypeStruct((), self._dtype)), x=x)[0]

    def _require_uniforms(self, user: str) -> None:
        if self._uniform_dim is None:
            raise TypeError(
                f"{user} needs a distribution with uniform_dim and from_uniform, which "
                f"{self._name} lacks. Use method='mc', or one of jaxmc's continuous distributions."
            )

    @property
    def _name(self) -> str:
        return type(self).__name__

    def _validate(self) -> None:
        if not is_traced(self):
            self._checked(None, status_of(self))

    def _checked(self, result: Any, status: Any) -> Any:
        if not is_traced(status) and (flags := union(status)):
            own = flags == Status.INVALID_PARAMETER and self._requirement
            raise MonteCarloError(f"{self._name} needs {own}." if own else explain(flags))
        return result


def sum_over_point(log_probs: Array) -> Array:
    if log_probs.ndim == 1:
        return log_probs
    return along_rows(log_probs.reshape(len(log_probs), math.prod(log_probs.shape[1:])))


def over_points(fn: Any, x: Any, point: Any) -> Any:
    """A batched `fn` applied to points `x` that have any number of leading axes."""
    first, spec = jax.tree.leaves(x)[0], jax.tree.leaves(point)[0]
    leading = first.shape[: max(0, first.ndim - spec.ndim)]

    def flatten(leaf: Array, spec: Any) -> Array:
        return jnp.broadcast_to(leaf, leading + spec.shape).reshape(math.prod(leading), *spec.shape)

    return unflatten_leading(fn(jax.tree.map(flatten, x, point)), leading)


@compiled("method")
def evaluate(dist: Batched, method: str, *args: Any) -> tuple[Any, Array]:
    """A private method's result, NaN for an invalid distribution, and the status."""

    def result(dist: Batched, valid: Array, *args: Any) -> Any:
        return poison(dist._apply(method, *args), valid)

    status = status_of(dist)
    return by_columns(result, elements(args))(dist, status == 0, *args), status


@compiled()
def status_of(dist: Batched) -> Array:
    return smooth(dist._status)()


@compiled("shape", "dtype")
def _uniform(key: Array, shape: Shape, dtype: Any) -> Array:
    return Stream(key).uniform(shape, dtype)


@compiled("shape", "mesh")
def _sample(dist: Batched, key: Array, shape: Shape, mesh: Mesh | None) -> tuple[Any, Array]:
    own = (shape[0] // mesh.size, *shape[1:]) if mesh and shape else shape

    def draw(stream: Stream, dist: Batched) -> Any:
        n = math.prod(own)
        draws = dist._draw_all(stream, max(n, 1), status_of(dist) == 0)
        return unflatten_leading(jax.tree.map(lambda leaf: leaf[:n], draws), own)

    return on_each_device(draw, mesh, Stream(key), dist), status_of(dist)

"""What users subclass to write a distribution of their own."""

from typing import ClassVar

import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxmc.core.node import Node
from jaxmc.core.types import PyTree, ShapeLike


class Distribution(Node):
    """An immutable pytree that draws points and gives their log density.

    A draw is X = T(U) for U uniform on a unit cube, X = T(Z) for standard normals Z, or comes from
    any sampler you write. So a subclass defines `log_prob` and one of `from_uniform`, `from_normal`
    and `sample`. The first two take one vector of `uniform_dim` numbers, give you the other two
    members, and serve Sobol points and `rare_event` as well. `from_normal` keeps both tails, where
    a float32 uniform stops 6e-8 short of 1. For one dimension, see `Univariate`.

    Attributes can be set once. They are the pytree's leaves, but for strings, functions, Python
    integers and tuples of those integers, which stay fixed under `jit` and so may give a shape.

    Examples:
        >>> class LogNormals(mc.Distribution):
        ...     def __init__(self, scale, dim):
        ...         self.scale, self.uniform_dim = scale, dim
        ...     def from_normal(self, z):
        ...         return jnp.exp(self.scale * z)
        ...     def log_prob(self, x):
        ...         logs = mc.Normal(0.0, self.scale).log_prob(jnp.log(x)) - jnp.log(x)
        ...         return jnp.where(x > 0, logs, -jnp.inf).sum()
        >>> estimate = mc.expectation(key, jnp.prod, LogNormals(0.5, 3), n=10**6)
        >>> round(float(estimate.value), 2)  # exp(3/8)
        1.45

    References:
        Devroye (1986), "Non-Uniform Random Variate Generation", chapter II.
    """

    _static: ClassVar[tuple[str, ...]] = ("uniform_dim",)

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if all(
            isinstance(x, int | np.integer) for x in (value if type(value) is tuple else [value])
        ):
            # Settled here, since a leaf may later be swapped for any object, an integer too.
            self.__dict__["_static"] = (*self._static, name, "_static")

    def sample(self, key: Array, shape: ShapeLike = (), *, mesh: Mesh | None = None) -> PyTree:
        """Independent draws.

        Args:
            key: A PRNG key.
            shape: How many, as a number or a tuple. It is static.
            mesh: Devices that each draw and keep an equal share of the first axis.

        Returns:
            The draws, with `shape` in front of the axes of a point.

        Raises:
            ValueError: If they would not fit in memory, or the mesh does not divide them.
            MonteCarloError: If a parameter is invalid. Under `jit` the draws are NaN instead.
        """
        return _traced_map(self).sample(key, shape, mesh=mesh)

    def log_prob(self, x: PyTree) -> Array:
        """The log density, which is −inf outside the support.

        Args:
            x: A point. jaxmc's own distributions also take any number of leading axes.

        Returns:
            The log density; or its terms, one for each element, which estimators sum.

        Raises:
            TypeError: If the distribution has no density.
            ValueError: If `x` is not shaped like a point.
        """
        raise TypeError(f"{type(self).__name__} has no log_prob.")

    def from_uniform(self, u: ArrayLike) -> PyTree:
        """The point T(u), which follows the distribution if u is uniform on the unit cube.

        Args:
            u: Uniforms of shape `(..., uniform_dim)`. Your own method is given one vector.

        Returns:
            A point for each vector; NaN for one outside the cube.

        Raises:
            TypeError: If the distribution is not a transform of a fixed number of uniforms.
            ValueError: If `u` has another shape.
        """
        return _traced_map(self).from_uniform(u)

    def from_normal(self, z: ArrayLike) -> PyTree:
        """The point T(Φ(z)), without rounding Φ(z) to 1.

        Args:
            z: Standard normals of shape `(..., uniform_dim)`. Your own method is given one vector.

        Returns:
            A point for each vector.

        Raises:
            TypeError: If the distribution is not a transform of a fixed number of normals.
            ValueError: If `z` has another shape.
        """
        return _traced_map(self).from_normal(z)


def _traced_map(dist: Distribution) -> Distribution:
    """What the inherited methods run on: the subclass's own map, traced as it is now."""
    from jaxmc.distributions.adapter import Foreign  # It is a subclass.

    return Foreign("self", dist, members=())

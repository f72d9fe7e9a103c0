"""Importance weights and their effective sample size."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxmc.core.arguments import as_tree, draws_in
from jaxmc.core.derivatives import poison, safe_denominator, tangent_of, with_jvp
from jaxmc.core.host import as_relative_logs
from jaxmc.core.layout import spec_of
from jaxmc.core.marks import transparent
from jaxmc.core.status import Status, first_fault, flag, has_result, report
from jaxmc.core.types import DistributionLike, PyTree, TargetLike
from jaxmc.distributions.density import Density
from jaxmc.distributions.target import as_target, away_from_zero
from jaxmc.kernels.barriers import materialize
from jaxmc.kernels.compiled import compiled


def log_weights(target: TargetLike, proposal: DistributionLike, samples: PyTree) -> Array:
    """log w = log p(x) − log q(x) for each of the `samples`, which run along axis 0.

    Derivatives are those at the given samples. Where p is zero the result is −inf.

    Args:
        target: A distribution, or a function that gives the log density of one point.
        proposal: The same for q.
        samples: Points along axis 0, as an array or a pytree of arrays.

    Returns:
        A vector of log weights.

    Raises:
        MonteCarloError: If a distribution's parameter is invalid.
        ValueError: If the samples are not shaped like its points.

    Examples:
        >>> mc.log_weights(mc.Exponential(1.0), mc.Uniform(-0.5, 0.5), [-0.25, 0.25]).tolist()
        [-inf, -0.25]

    References:
        Owen (2013), "Monte Carlo theory, methods and examples", chapter 9.
    """
    samples = jax.tree.map(jnp.asarray, as_tree("samples", samples))
    draws_in("samples", samples, least=1)
    point = spec_of(samples, leading=1)
    logs, status = _log_weights(
        as_target(target, point), as_target(proposal, point, "proposal"), samples
    )
    report(status)
    return logs


def log_weights_at(
    target: Density, proposal: Density, points: PyTree, below: Array | None = None
) -> Array:
    """log p/q. `below` is log q, if that is at hand."""
    above = target._log_density(points)
    below = proposal._log_density(points) if below is None else below
    empty = above == -jnp.inf
    if (far := proposal._far_out(points)) is not None:
        empty |= far & ~(above < jnp.inf)
    return jnp.where(empty, -jnp.inf, above - below)


@compiled()
def _log_weights(target: Density, proposal: Density, samples: PyTree) -> tuple[Array, Array]:
    def rule(logs: Array, primals: PyTree, tangents: PyTree) -> Array:
        alive = logs != -jnp.inf

        def safely(given: PyTree) -> Array:
            densities, points = away_from_zero(given[:2], given[2], alive)
            return jnp.where(alive, log_weights_at(densities[0], densities[1], points), -jnp.inf)

        return tangent_of(safely, primals, tangents)

    logs = with_jvp(transparent(log_weights_at), rule)(target, proposal, samples)
    status = first_fault(target._status(), proposal._status())
    return poison(logs, has_result(status)), status


def ess(log_weights: ArrayLike) -> Array:
    """The effective sample size (Σw)²/Σw², over axis 0.

    A high value does not make an error bar safe: `Estimate.ok` also looks at the terms' tail.

    Args:
        log_weights: Log weights along axis 0, up to a constant. Further axes hold separate sets.

    Returns:
        The size of each set, from 1 to n.

    Raises:
        MonteCarloError: If a log weight is NaN or inf, or all are −inf.

    Examples:
        >>> float(mc.ess(jnp.log(jnp.array([1.0, 1.0, 0.0, 0.0]))))
        2.0

    References:
        Kong (1992), "A note on importance sampling using standardized weights".
    """
    size, status = _ess(as_log_weights(log_weights, least=1)[0])
    report(status)
    return size


@compiled()
def _ess(logs: Array) -> tuple[Array, Array]:
    def of_column(logs: Array) -> tuple[Array, Array]:
        top = lax.stop_gradient(logs.max())
        weights = materialize(lambda: jnp.exp(logs - top))
        total = weights.sum()
        status = weight_status(top, total)
        return poison(effective_size(total, (weights * weights).sum()), status == 0), status

    return by_column(of_column, logs)


def weight_status(top: Array, total: Array) -> Array:
    """From the largest log weight, and any sum over the weights."""
    return jnp.where(
        top == -jnp.inf,
        Status.ZERO_WEIGHTS.value,
        flag(~jnp.isfinite(total), Status.NONFINITE_TERM),
    )


def as_log_weights(log_weights: ArrayLike, least: int) -> tuple[Array, Array | None]:
    """The log weights, and the shift that was taken off them, if any."""
    logs, shift = as_relative_logs("log_weights", log_weights)
    draws_in("log_weights", logs, least)
    return logs, shift


def by_column(fn: Callable[[Array], PyTree], logs: Array) -> PyTree:
    """`fn` of each vector along axis 0, with the other axes in front of its results."""
    for _ in range(logs.ndim - 1):
        fn = jax.vmap(fn, in_axes=1)
    return fn(logs)


def effective_size(total: Array, squares: Array) -> Array:
    """Kish's (Σw)²/Σw², from the two sums; 0 if there is no weight."""
    return total**2 / safe_denominator(squares)

"""The importance-weighted bound, as a training objective."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmc.core.arguments import as_count, as_key, one_of
from jaxmc.core.derivatives import poison, tangent_of, with_jvp
from jaxmc.core.status import first_fault, report
from jaxmc.core.tangents import poison_tangents, watch_derivative
from jaxmc.distributions.target import as_target_and_proposal
from jaxmc.estimators import gradients
from jaxmc.estimators.plan import GRADIENTS
from jaxmc.estimators.problem import Problem
from jaxmc.kernels.compiled import compiled
from jaxmc.kernels.memory import require_room
from jaxmc.kernels.sizes import batch_elements
from jaxmc.points.stream import Stream
from jaxmc.statistics.weights import weight_status


def iwae_bound(key: Array, target: Any, proposal: Any, *, n: int, gradient: str = "auto") -> Array:
    """log(Σw/n) over n draws: on average a lower bound on log ∫ p, which n = 1 makes the ELBO.

    Its gradient is unbiased for the gradient of that average, in the proposal's parameters too.
    Where draws have no path, the score function serves, with a leave-one-out baseline. Unlike
    `log_evidence` it gives no error bar and does not warn of heavy tails, which are usual early in
    training. It holds one number for each draw.

    Examples:
        >>> def bound(mean):
        ...     return mc.iwae_bound(key, lambda z: -((z - 3) ** 2) / 2, mc.Normal(mean, 1.0), n=8)
        >>> bool(jax.grad(bound)(0.0) > 0)
        True

    References:
        Burda, Grosse and Salakhutdinov (2016), "Importance weighted autoencoders".
        Mnih and Rezende (2016), "Variational inference for Monte Carlo objectives".
    """
    key, n = as_key(key), as_count("n", n)
    density, source = as_target_and_proposal(target, proposal, key)
    problem = Problem(source, None, density)
    require_room("n", n, jax.ShapeDtypeStruct((8,), problem.dtype))
    size = min(n, max(1, batch_elements() // problem.width))
    gradient = one_of("gradient", gradient, GRADIENTS)
    bound, status = _bound(key, watch_derivative(problem, reverse=True), n, size, gradient)
    report(status)
    return watch_derivative(bound, reverse=False)


@compiled("n", "size", "gradient")
def _bound(key: Array, problem: Problem, n: int, size: int, gradient: str) -> tuple[Array, Array]:
    def joined(per_batch: Any) -> Any:
        rows = lax.map(jax.checkpoint(per_batch), jnp.arange(-(-n // size)))
        return jax.tree.map(lambda row: row.ravel()[:n], rows)

    def value(problem: Problem, stream: Stream) -> Array:
        logs = joined(
            lambda i: problem.log_weights(problem.source._draw_batch(stream.fold(i), size))
        )
        return _log_mean(logs)

    def rule(bound: Array, primals: Any, tangents: Any) -> Array:
        problem, detach = gradients.choose(primals[0], tangents[0], gradient)

        def surrogate(problem: Problem) -> Array:
            anchor = detach(problem.source)
            source = problem.source if anchor is None else anchor
            logs, scores = joined(
                lambda i: problem.moving_weights(
                    source._draw_batch(primals[1].fold(i), size), anchor, -jnp.inf
                )[2:]
            )
            bound = _log_mean(logs)
            if scores is None:
                return bound
            baseline = _leave_one_out(lax.stop_gradient(logs))
            return jnp.exp(scores.sum()) * bound - (jnp.expm1(scores) * baseline).sum()

        return tangent_of(surrogate, problem, poison_tangents(tangents[0], jnp.isfinite(bound)))

    bound = with_jvp(value, rule)(problem, Stream(key))
    densities: Any = (problem.source, problem.target)
    status = first_fault(*(density._status() for density in densities), weight_status(bound, bound))
    return poison(bound, status == 0), status


def _log_mean(logs: Array) -> Array:
    return jax.nn.logsumexp(logs) - jnp.log(len(logs))


def _leave_one_out(logs: Array) -> Array:
    """For each draw, the bound from the others; 0 if they have no weight."""
    edge = jnp.full(1, -jnp.inf, logs.dtype)
    before = jnp.concatenate([edge, lax.cumlogsumexp(logs)[:-1]])
    after = jnp.concatenate([lax.cumlogsumexp(logs, reverse=True)[1:], edge])
    others = jnp.logaddexp(before, after)
    return jnp.where(jnp.isfinite(others), others - jnp.log(max(len(logs) - 1, 1)), 0)

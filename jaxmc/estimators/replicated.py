"""Error bars on gradients, from independent replicates."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxmc.core.arguments import Array, as_count, as_key, as_tree, elements, float_dtype
from jaxmc.core.compiled import compiled, lanes_at_once
from jaxmc.core.derivatives import usable
from jaxmc.core.estimate import Estimate, rounding, split_covariance
from jaxmc.core.layout import flatten, spec_of
from jaxmc.core.program import Program
from jaxmc.core.status import Status, first_fault, flag, report
from jaxmc.estimators.combine import combine_stacked
from jaxmc.estimators.plan import keeps_covariance


def value_and_grad(
    fn: Callable[[Array, Any], Estimate], *, replicates: int = 16
) -> Callable[[Array, Any], tuple[Estimate, Estimate]]:
    """Like `jax.value_and_grad`, with an error bar on the gradient too.

    `fn(key, params)` runs once for each of R keys. The values are pooled as by `combine`. The
    gradient is the mean of the R gradients, with standard error s/√R on R − 1 degrees of freedom.

    Args:
        fn: A function of a key and a pytree of parameters, which returns an `Estimate`.
        replicates: R. The work is R times that of one call.

    Returns:
        A function of `(key, params)` that gives the two estimates. The gradient is shaped like
        `params`; for a value that is not a scalar it is the Jacobian.

    Examples:
        >>> def tail(key, mean):
        ...     return mc.expectation(key, lambda x: x > 1, mc.Normal(mean, 1.0), n=10**5)
        >>> value, slope = mc.value_and_grad(tail)(key, 0.0)
        >>> bool(abs(slope.value - 0.24197) < 4 * slope.stderr)
        True

    References:
        Mohamed, Rosca, Figurnov and Mnih (2020), "Monte Carlo gradient estimation in machine
        learning".
    """
    replicates = as_count("replicates", replicates, least=2, most=2**20)
    if not callable(fn):
        raise TypeError(
            f"fn must be a function of a key and the parameters, not {type(fn).__name__}."
        )

    def value_of(params: Any, key: Array) -> tuple[Any, Estimate]:
        estimate = fn(key, params)
        if not isinstance(estimate, Estimate):
            raise TypeError(f"fn must return an Estimate, not {type(estimate).__name__}.")
        return estimate.value, estimate

    def run(key: Array, params: Any) -> tuple[Estimate, Estimate]:
        key, params = as_key(key), as_tree("params", params)
        params = jax.tree.map(lambda leaf: jnp.asarray(leaf, float_dtype(leaf)), params)
        program = Program("fn", jax.jacrev(value_of, has_aux=True), *spec_of((params, key)))
        value, gradient = _replicate(program, key, params, replicates)
        report(gradient.status)
        return value, gradient

    return run


@compiled("replicates")
def _replicate(
    program: Program, key: Array, params: Any, replicates: int
) -> tuple[Estimate, Estimate]:
    keys, together = jax.random.split(key, replicates), lanes_at_once(replicates, program.widest())
    gradients, runs = lax.map(lambda key: program(params, key), keys, batch_size=together)
    value, rows = combine_stacked(runs), flatten(gradients, 1)
    mean = rows.mean(axis=0)
    unit = lax.stop_gradient(abs(rows - mean).max(axis=0))
    gaps = (rows - mean) / usable(unit)
    keep = keeps_covariance(None, elements(mean))
    cov = jnp.matmul(gaps.T, gaps, precision="highest") if keep else (gaps**2).sum(axis=0)
    spread, correlation = split_covariance(cov / (replicates * (replicates - 1)), keep)
    gradient = Estimate._from_flat(
        spec_of(gradients, leading=1),
        mean,
        jnp.maximum(spread * unit, rounding(mean)),
        jnp.full(mean.shape, jnp.isinf(flatten(value._penalty)).any()),
        status=first_fault(value.status, flag(~jnp.isfinite(mean), Status.NONFINITE_TERM)),
        df=jnp.asarray(replicates - 1, mean.dtype),
        _correlation=correlation,
        _kind="mean",
        **value._provenance(),
    )
    return value, gradient

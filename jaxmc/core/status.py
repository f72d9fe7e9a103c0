"""Faults: their flags, their words, and how they reach the user."""

import enum
import functools
import operator
import sys
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxmc.core.transforms import is_traced


class MonteCarloError(ValueError):
    """There is no valid result. The message gives the cause and the remedy.

    Under `jit` or `vmap` the same fault gives NaN and a `Status` flag instead.

    Examples:
        >>> mc.Normal(0.0, -1.0)
        Traceback (most recent call last):
        jaxmc.MonteCarloError: Normal needs a finite loc and a finite scale > 0.
    """

    __module__ = "jaxmc"


class MonteCarloWarning(UserWarning):
    """There is a value, but its error bar cannot be trusted.

    Examples:
        >>> import warnings
        >>> with warnings.catch_warnings(record=True) as caught:
        ...     warnings.simplefilter("always")
        ...     estimate = mc.mean(jnp.zeros(1000))
        >>> caught[0].category.__name__
        'MonteCarloWarning'
    """

    __module__ = "jaxmc"


class Status(enum.IntFlag):
    """The flags in a result's `status`, which is their bitwise or.

    The flags from `HEAVY_TAIL` to `NONLINEAR` leave the value in place, but its error bar cannot be
    trusted. The others mean that there is no valid result, and the value is NaN.

    Examples:
        >>> estimate = jax.jit(mc.mean)(jnp.array([1.0, jnp.nan, 3.0]))
        >>> mc.Status(estimate.status).name
        'NONFINITE_TERM'
    """

    # Stored estimates hold these numbers, so a new flag goes last.
    OK = 0
    INVALID_PARAMETER = enum.auto()
    NONFINITE_TERM = enum.auto()
    ZERO_WEIGHTS = enum.auto()
    SUPPORT_MISMATCH = enum.auto()
    BOUND_EXCEEDED = enum.auto()
    NO_BOUND = enum.auto()
    BUDGET_EXHAUSTED = enum.auto()
    INVALID_DENSITY = enum.auto()
    TABLE_INACCURATE = enum.auto()
    FIT_FAILED = enum.auto()
    HEAVY_TAIL = enum.auto()
    TOO_FEW_HITS = enum.auto()
    TOLERANCE_NOT_REACHED = enum.auto()
    POOR_FIT = enum.auto()
    COARSE_FLOATS = enum.auto()
    CORRELATED = enum.auto()
    RUNS_DISAGREE = enum.auto()
    CONTROL_MISMATCH = enum.auto()
    NONLINEAR = enum.auto()
    DENSITY_ROUNDED = enum.auto()

    @classmethod
    def _missing_(cls, value: Any) -> Any:
        return super()._missing_(value) if isinstance(value, int) else cls(operator.index(value))


DOUBTS = sum(one.value for one in Status if Status.HEAVY_TAIL <= one <= Status.NONLINEAR)

_MESSAGES = {
    Status.INVALID_PARAMETER: "A parameter is NaN or outside its range: check the parameters of "
    "the distributions, the bounds and the tolerances.",
    Status.NONFINITE_TERM: "A term with nonzero weight, or a weight, is NaN or infinite. Make the "
    "function finite where the density is positive, and the log density -inf where it is zero.",
    Status.ZERO_WEIGHTS: "Every weight is zero: no draw fell where the target is positive. Use a "
    "proposal that covers the target.",
    Status.SUPPORT_MISMATCH: "Part of the target's mass lies outside the proposal's support, or "
    "nearer to its edge than floats resolve. Use a wider proposal, restrict the target (see "
    "Truncated), or, at a sharp pole, change variables.",
    Status.BOUND_EXCEEDED: "A proposal had p > M q, so the draws would not follow the target. "
    "Raise log_m, or use a proposal with heavier tails.",
    Status.NO_BOUND: "No bound M with p <= M q exists: p/q keeps growing. Use a proposal with "
    "heavier tails than the target's, and a pole wherever the target has one.",
    Status.BUDGET_EXHAUSTED: "The budget of proposals was used up before n were accepted. Use a "
    "proposal closer to the target or a tighter log_m, or raise max_proposals.",
    Status.INVALID_DENSITY: "The function does not define a distribution between low and high. A "
    "density must be integrable, positive somewhere and never NaN (return -inf where it is "
    "zero); a CDF must rise and never fall.",
    Status.TABLE_INACCURATE: "The inversion table does not meet u_tol. Name poles and narrow peaks "
    "in breakpoints, raise max_cells or u_tol, take large constants out of the log density, or "
    "use float64.",
    Status.FIT_FAILED: "No proposal could be fitted: the weights stayed on a few draws. Start "
    "nearer the target's mass, rescale its coordinates, or raise n.",
    Status.HEAVY_TAIL: "The terms have a heavy tail, so their variance may be infinite and the "
    "error bar too small. Use a proposal with heavier tails, nearer to |f| p.",
    Status.TOO_FEW_HITS: "Too few draws hit the region that matters for the error bar to hold. "
    "Raise n, or draw from a proposal aimed at that region (see rare_event, adaptive_integrate).",
    Status.TOLERANCE_NOT_REACHED: "The tolerance was not reached within the budget. Raise n, or "
    "loosen rtol or atol.",
    Status.POOR_FIT: "The fitted proposal misses a region, peak or mode that its own search came "
    "upon, so the estimate may leave it out. Raise n, start from a broader distribution, or change "
    "to coordinates in which the target is rounder.",
    Status.COARSE_FLOATS: "Floats are too coarse where this result is decided: draws pile up on "
    "the last float before an edge, a uniform rounds to 1, or rounding hides a log density's "
    "changes. Use float64, work in log or logit coordinates, give from_quantile its isf, or take "
    "large constants out of the log density.",
    Status.CORRELATED: "The draws or runs are not independent, so the error bar is too small. Give "
    "each run a key of its own from jax.random.split; for a Markov chain, run it longer.",
    Status.RUNS_DISAGREE: "The runs differ by more than their error bars allow, so they estimate "
    "different things or some of them missed a region. Pool only runs of one problem.",
    Status.CONTROL_MISMATCH: "The draws contradict the mean given in control, so the estimate is "
    "off. Give its true mean; for integrate, that is its integral over the box.",
    Status.NONLINEAR: "g is far from its Taylor expansion within the error of its argument, so the "
    "delta method does not hold. Shrink that error, or take the expectation of g over normal draws "
    "with the same covariance.",
    Status.DENSITY_ROUNDED: "The log density is so large that rounding hides its shape, so the "
    "draws would not be exact. Use float64, or write it relative to its value at the mode, term by "
    "term, so that no large number is formed.",
}


def flag(condition: ArrayLike, which: Status) -> jax.Array:
    """A status that holds `which` if any element of `condition` is true."""
    return jnp.where(jnp.any(condition), jnp.int32(which.value), jnp.int32(0))


def has_result(status: jax.Array) -> jax.Array:
    return (status & ~DOUBTS) == 0


def first_fault(*statuses: jax.Array) -> jax.Array:
    """The union of the statuses up to the first fatal one, whose consequences the rest are."""
    return functools.reduce(lambda seen, s: jnp.where(has_result(seen), seen | s, seen), statuses)


def union(status: ArrayLike) -> Status:
    """The flags of every lane of a concrete status."""
    return Status(int(np.bitwise_or.reduce(np.asarray(status), axis=None)))


def in_words(flags: Status) -> str:
    return ", ".join(str(one.name).lower().replace("_", " ") for one in flags)


def explain(flags: Status) -> str:
    return " ".join(_MESSAGES[one] for one in flags)


def report(status: jax.Array, detail: Callable[[], str] = str) -> None:
    """Raise or warn for a concrete status. A traced one travels with the result instead."""
    if is_traced(status) or not (flags := union(status)):
        return
    message = f"{explain(flags)} {detail()}".strip()
    if flags & ~DOUBTS:
        raise MonteCarloError(message)
    depth = 1
    while sys._getframe(depth).f_globals.get("__name__", "").startswith("jaxmc."):
        depth += 1
    warnings.warn(message, MonteCarloWarning, stacklevel=depth + 1)


def check(status: jax.Array, detail: Callable[[], str] = str) -> None:
    """Raise for any flag at all."""
    if is_traced(status):
        raise TypeError(
            "check() needs a concrete status: return the result from jit or vmap and call check() "
            "on it there, or read its ok."
        )
    if flags := union(status):
        raise MonteCarloError(f"{explain(flags)} {detail()}".strip())

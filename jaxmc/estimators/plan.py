"""How n draws are cut into batches, and the options that every estimator shares."""

import math
from typing import Any, Literal, NamedTuple, TypedDict

from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxmc.core.arguments import as_count, as_mesh, one_of
from jaxmc.core.estimate import COVARIANCE_BY_DEFAULT
from jaxmc.estimators.moments import Form, Kind
from jaxmc.kernels.sizes import batch_elements, even_size, floor_power_of_two
from jaxmc.statistics.pareto import tail_size

GRADIENTS = ("auto", "pathwise", "score")
_FEWEST_SCRAMBLES = 8
MOST_DRAWS = 10**14  # For each device: a day of the cheapest integrand on a CPU.


class Options(TypedDict, total=False):
    """The keyword options of the estimators that draw."""

    method: Literal["mc", "antithetic", "sobol"]
    rtol: ArrayLike | None
    atol: ArrayLike | None
    gradient: Literal["auto", "pathwise", "score"]
    control: tuple[Any, Any] | None
    covariance: bool | None
    batch_size: int | None
    mesh: Mesh | None
    progress: bool


class Plan(NamedTuple):
    """Everything about a run that is fixed at compile time. A term is a draw, or a pair of them."""

    form: Form
    method: str
    terms: int
    size: int  # Terms in a batch.
    width: int  # Numbers that a term needs at its widest.
    slots: int  # Batches whose lanes are kept side by side.
    pilot: int  # Draws that fit the control variates.
    wide: bool  # Whether the outputs of a draw are kept side by side.
    stops: bool
    gradient: str
    mesh: Mesh | None
    progress: bool

    @property
    def batches(self) -> int:
        return -(-self.terms // self.size)

    @property
    def draws_per_term(self) -> int:
        return 2 if self.method == "antithetic" else 1


def make_plan(
    kind: Kind, n: Any, outputs: int, width: int, controls: int, options: Options
) -> Plan:
    if unknown := sorted(options.keys() - Options.__annotations__.keys()):
        raise TypeError(f"Unknown option {unknown[0]}: use {', '.join(Options.__annotations__)}.")
    method = one_of("method", options.get("method", "mc"), ("mc", "antithetic", "sobol"))
    gradient = one_of("gradient", options.get("gradient", "auto"), GRADIENTS)
    per_term = 2 if method == "antithetic" else 1
    n = as_count("n", n, least=2 * per_term + 20 * controls)
    stops = options.get("rtol") is not None or options.get("atol") is not None
    mesh, progress = as_mesh(options.get("mesh")), bool(options.get("progress"))
    if n > MOST_DRAWS * (mesh.size if mesh else 1) and not stops:
        raise ValueError(
            f"n = {n:,} is past the limit of {MOST_DRAWS:,} draws for each device. Give rtol or "
            "atol, so that the run can stop sooner, or combine several runs."
        )
    pilot = controls and max(10 * controls, min(n // 20, 2**14, batch_elements() // width))
    terms = (n - pilot) // per_term
    # Weights double the arrays in a batch.
    largest = max(
        batch_elements() // width // (1 if kind is Kind.PLAIN else 2),
        64 * per_term if width < 2**16 else 1,
    )
    if stops:  # Short batches let a run end soon after it has done enough.
        largest = min(largest, batch_elements() // 32, max(2**12, n // 64))
    asked = options.get("batch_size")
    if asked is not None:
        largest = as_count("batch_size", asked, most=2**31 // width)
    largest, groups = max(largest // per_term, 1), 1
    if stops:  # A budget may be as good as endless, but batches are numbered in int32.
        terms = min(terms, largest * 2**28)
    if method == "sobol":
        points = min(floor_power_of_two(terms // _FEWEST_SCRAMBLES), 2**32)
        groups = terms // points
        terms, size = groups * points, groups * min(points, floor_power_of_two(largest // groups))
    else:
        size = even_size(terms, largest, overshoot=not stops)
        terms -= terms % size if stops else 0
    if terms / size >= 2**30:
        raise ValueError(f"n = {n:,} needs over 2**30 batches: raise batch_size.")
    form = form_for(kind, terms, size, outputs, options.get("covariance"), groups)
    form = form._replace(controls=controls)
    slots = max(1, min(terms // size, _lanes_wanted(terms, outputs) // size))
    wide = is_wide(outputs, form.covariance) and per_term == 1 and not controls
    return Plan(
        form, method, terms, size, width, slots, pilot, wide, stops, gradient, mesh, progress
    )


def form_for(
    kind: Kind, terms: int, size: int, outputs: int, covariance: bool | None, groups: int = 1
) -> Form:
    wanted = min(_lanes_wanted(terms, outputs), size)
    # With lanes that divide a batch, its extremes are taken in place.
    rows = range(max(1, math.ceil(size / wanted / 1.5)), math.floor(1.5 * size / wanted) + 1)
    nearest = sorted(
        (r for r in rows[:4096] if size % r == 0),
        key=lambda r: (size // r % 2, abs(size / r - wanted)),
    )
    lanes = size // nearest[0] if nearest else wanted
    return Form(kind, lanes, keeps_covariance(covariance, outputs), groups)


def keeps_covariance(covariance: bool | None, outputs: int) -> bool:
    if not isinstance(covariance, bool | None):
        raise TypeError(f"covariance must be True, False or None, not {covariance!r}.")
    if covariance and outputs > 2**14:
        raise ValueError(f"covariance=True takes at most 16,384 outputs, not {outputs:,}.")
    return outputs <= COVARIANCE_BY_DEFAULT if covariance is None else covariance


def is_wide(outputs: int, covariance: bool | None) -> bool:
    return outputs > COVARIANCE_BY_DEFAULT and not covariance


def _lanes_wanted(terms: int, outputs: int) -> int:
    return min(max(8 * tail_size(terms), min(terms, 256)), max(256, 2**18 // outputs))

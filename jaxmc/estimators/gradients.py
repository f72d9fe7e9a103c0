"""Choosing between the pathwise derivative and the score function, or refusing both."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxmc.core.derivatives import moving_leaves, refuse
from jaxmc.core.jumps import DRAW, Break, analyse
from jaxmc.distributions.base import Native
from jaxmc.estimators.problem import Problem

Detach = Callable[[Native], Native | None]
"""The source with the leaves detached that the score function serves, or None if it serves none."""

_REMEDIES = (
    "Move the parameter into the distribution, where the score function can serve, or, if the "
    "function is continuous there, assert that with gradient='pathwise'."
)


def choose(problem: Problem, tangents: Problem, gradient: str) -> tuple[Problem, Detach]:
    """How to differentiate in the leaves that `tangents` moves. Raises if no way is right.

    The problem comes back guarded against a second derivative that would be wrong.
    """
    source, moving = problem.source, moving_leaves(tangents)
    structure = jax.tree.structure(problem)
    own = jax.tree.leaves(
        jax.tree.unflatten(structure, range(len(jax.tree.leaves(problem)))).source
    )
    batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct((1, *x.shape), x.dtype), source._point)
    flags = jax.tree.leaves(source._pathless(asserted=gradient == "pathwise"))
    jumps: list[Break] = []
    kinks: list[Break] = []
    if gradient != "pathwise":
        jumps, kinks, *_ = analyse(_summand, problem, batch)
    refuse_moving_jumps(jumps, moving - set(own))
    crossed = next((jump for jump in jumps if DRAW in jump.moved_by), None)
    if gradient == "score" or crossed:
        flags = [True] * len(own)
    scored = {leaf for leaf, flag in zip(own, flags, strict=True) if flag is True}
    if scored & moving:
        _require_score(problem, batch, scored & moving, gradient, crossed)

    pathwise = set(own) - scored
    for kink in kinks:
        movers = kink.moved_by - {DRAW} | (pathwise if DRAW in kink.moved_by else set())
        if movers & moving:
            leaves = jax.tree.leaves(problem)
            problem = refuse(problem, [leaves[leaf] for leaf in movers], _kink_message(kink))
    # The anchor stays even if its leaves are still, since an outer derivative may move them.
    if not source._has_density or all(flag is False for flag in flags):
        return problem, lambda source: None

    def detach(source: Native) -> Native:
        leaves, structure = jax.tree.flatten(source)
        return jax.tree.unflatten(structure, map(_detached, leaves, flags))

    return problem, detach


def refuse_moving_jumps(jumps: list[Break], moving: frozenset[int]) -> None:
    for jump in jumps:
        if jump.moved_by & moving:
            raise ValueError(
                f"The integrand or the target has {jump.operation} that depends on a "
                f"differentiated value, so it may jump, and autodiff would miss the jump. "
                + _REMEDIES
            )


def _summand(problem: Problem, points: Any) -> Any:
    """Everything that is evaluated at a draw and could jump as the draw moves."""
    if problem.target is None:
        return problem.values(points)
    inner = problem.source._log_density(points) if problem.source._jumps_inside else None
    return problem.values(points), problem.target._log_density(points), inner


def _detached(leaf: jax.Array, flag: Any) -> jax.Array:
    if isinstance(flag, bool):
        return lax.stop_gradient(leaf) if flag else leaf
    return jnp.where(flag, lax.stop_gradient(leaf), leaf)


def _require_score(
    problem: Problem, batch: Any, scored: set[int], gradient: str, crossed: Break | None
) -> None:
    name = problem.source._name
    if gradient == "pathwise" and problem.source._discrete:
        raise ValueError(
            f"A draw from {name} is discrete, so it has no pathwise derivative. Use "
            "gradient='auto' or 'score'."
        )
    need = f"its draws cross {crossed.operation}" if crossed else "the score function is to serve"
    if not problem.source._has_density:
        raise ValueError(
            f"{name} has no log_prob, which its derivative needs because {need}. Give it one, or, "
            "if the function is continuous there, assert that with gradient='pathwise'."
        )
    for edge in analyse(lambda p, x: p.source._log_density(x), problem, batch).jumps:
        if edge.moved_by & scored:
            raise ValueError(
                f"The support of {name} moves with a differentiated value, which the score "
                f"function would miss, and it is needed because {need}. Move the parameter into a "
                "distribution whose support is fixed, or, if the function is continuous, assert "
                "that with gradient='pathwise'."
            )


def _kink_message(kink: Break) -> str:
    return (
        f"A second derivative would miss the kink of {kink.operation}, which moves with a "
        "differentiated value. Move the parameter into the distribution and use gradient='score', "
        "or, if the first derivative is continuous there, assert that with gradient='pathwise'."
    )

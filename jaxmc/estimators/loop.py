"""The one batch loop: flat memory, any number of devices, stopping, and its derivative.

A run's value comes from a pass that is never differentiated. Its derivative comes from a second
pass over the same draws, which only adds, so that reverse mode has nothing to remember.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from jaxmc.core.derivatives import poison, tangent_of, with_jvp, zero_tangent
from jaxmc.core.tangents import scale_tangents
from jaxmc.estimators import gradients
from jaxmc.estimators.merging import accumulate, merge, nothing
from jaxmc.estimators.moments import Kind, Moments, Sums, sums_in, tally
from jaxmc.estimators.plan import Plan
from jaxmc.estimators.problem import Problem
from jaxmc.kernels.barriers import compute_if_any
from jaxmc.kernels.batching import lanes_in_turn
from jaxmc.kernels.sizes import batch_elements
from jaxmc.points.stream import Stream

Monitor = Callable[[Any, Moments, Array, Any], tuple[Array, Any]]
"""From its context, the moments so far, the batches done and its memory, to the number of batches
at which to ask it next (no more than are done, to stop), and its new memory."""

_PLAIN_ADDITIONS = 256  # More batches than this get compensated sums.
_MOST_GAIN = 2.0**60  # Half the range of float32.


def run(
    problem: Problem,
    stream: Stream,
    plan: Plan,
    root: Array,
    monitor: Monitor | None,
    context: Any,
    memory: Any,
) -> tuple[Moments, Array, Any]:
    """The moments, the number of batches spent, and the monitor's last memory.

    The estimate will be multiplied by root², so each term's cotangent will be as large or small.
    """

    def value(problem: Problem, stream: Stream, _: Array, context: Any, memory: Any) -> Any:
        advance = jax.jit(functools.partial(_advance, plan))
        if monitor is None:
            return advance(problem, stream, 0, plan.batches), jnp.int32(plan.batches), memory

        def step(state: Any) -> Any:
            moments, done, stop, memory = state
            moments = merge(moments, advance(problem, stream, done, stop), plan.form.kind)[0]
            following, memory = monitor(context, moments, stop, memory)
            return moments, stop, jnp.minimum(following, plan.batches), memory

        zero, one = jnp.int32(0), jnp.int32(1)
        start = (nothing(jax.eval_shape(advance, problem, stream, zero, one)), zero, one, memory)
        moments, done, _, memory = lax.while_loop(lambda state: state[2] > state[1], step, start)
        return moments, done, memory

    def rule(result: Any, primals: Any, tangents: Any) -> Any:
        if plan.stops:
            raise ValueError(
                "A run that stops at a tolerance has no derivative. Leave out rtol and atol, and "
                "fix n: the n of one run without derivatives will do."
            )
        problem, detach = gradients.choose(primals[0], tangents[0], plan.gradient)
        seen = lax.stop_gradient(result[0])

        def total(problem: Problem) -> Sums:
            return _total(plan, detach, problem, primals[1], seen)

        # A derivative is linear, so the scale can move to where it does not underflow.
        is_scaled = plan.form.kind is Kind.WEIGHTED
        gain = jnp.exp(seen.frame.log_scale) if is_scaled else jnp.square(primals[2])
        gain = gain.clip(1 / _MOST_GAIN, _MOST_GAIN)
        if seen.sums.weights is not None:
            gain = poison(gain, seen.sums.weights[0] > 0)
        sums = tangent_of(total, problem, scale_tangents(tangents[0], gain))
        zeros = zero_tangent(result)
        return zeros[0]._replace(sums=scale_tangents(sums, 1 / gain)), *zeros[1:]

    lane = batch_elements() if plan.progress or plan.mesh else plan.size * plan.width
    fixed = lax.stop_gradient((root, context, memory))
    return with_jvp(lanes_in_turn(value, lane), rule)(problem, stream, *fixed)


def _advance(plan: Plan, problem: Problem, stream: Stream, start: Any, stop: Any) -> Moments:
    """The moments of the batches from `start` up to `stop`."""
    kind = plan.form.kind

    @jax.jit
    def batch(problem: Problem, stream: Stream, index: Array) -> Moments:
        return _in_slot(tally(problem.terms(stream, index, plan), plan.form), index, plan.slots)

    def local(
        device: Any, devices: int, problem: Problem, stream: Stream, start: Any, stop: Any
    ) -> Moments:
        if plan.batches == devices == 1:
            return batch(problem, stream, jnp.int32(0))

        def own(turn: Array) -> Moments:
            return batch(problem, stream, jnp.int32(start + device + turn * devices))

        turns = (stop - start - device + devices - 1) // devices
        mine = accumulate(own, turns, kind, compensated=plan.batches > _PLAIN_ADDITIONS)
        if plan.mesh is None:
            return mine
        everyone = lax.all_gather(mine, plan.mesh.axis_names)
        return accumulate(
            lambda d: jax.tree.map(lambda x: x[d], everyone), devices, kind, compensated=False
        )

    return _on_devices(plan, local)(problem, stream, start, stop)


def _total(
    plan: Plan, detach: gradients.Detach, problem: Problem, stream: Stream, seen: Moments
) -> Sums:
    """The sums over all the batches, as a function to differentiate."""

    def local(device: Any, devices: int, problem: Problem, stream: Stream, seen: Moments) -> Sums:
        anchor = detach(problem.source)

        @jax.jit
        def batch(index: Array) -> Sums:
            terms = problem.moving_terms(stream, index, plan, seen, anchor)
            return sums_in(seen.frame, terms, plan.form)

        if plan.batches == devices == 1:
            return batch(jnp.int32(0))

        @functools.partial(jax.checkpoint, prevent_cse=False)
        def share(turn: Array) -> Sums:
            index = device + turn * devices
            return (
                batch(index)
                if devices == 1
                else compute_if_any(index < plan.batches, lambda: batch(index))
            )

        def add(sums: Sums, turn: Array) -> tuple[Sums, None]:
            return jax.tree.map(jnp.add, sums, share(turn)), None

        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(batch, jnp.int32(0)))
        mine = lax.scan(add, zeros, jnp.arange(-(-plan.batches // devices), dtype=jnp.int32))[0]
        return mine if plan.mesh is None else lax.psum(mine, plan.mesh.axis_names)

    return _on_devices(plan, local)(problem, stream, seen)


def _on_devices(plan: Plan, local: Callable[..., Any]) -> Callable[..., Any]:
    """`local`, told its device's number and how many there are. Device d takes every dth batch."""
    if (mesh := plan.mesh) is None:
        return functools.partial(local, 0, 1)

    def numbered(*args: Any) -> Any:
        return local(lax.axis_index(mesh.axis_names), mesh.size, *args)

    everywhere = PartitionSpec()
    return jax.shard_map(
        numbered, mesh=mesh, in_specs=everywhere, out_specs=everywhere, check_vma=False
    )


def _in_slot(moments: Moments, index: Array, slots: int) -> Moments:
    """Batches with too few lanes for a tail fit take turns at the slots of a longer row."""
    if slots == 1:
        return moments

    def place(table: Array, empty: float) -> Array:
        own = jnp.expand_dims(jnp.arange(slots) == index % slots, range(1, table.ndim))
        return jnp.where(own, table[:, None], empty).reshape(len(table), -1, *table.shape[2:])

    return moments._replace(
        highest=place(moments.highest, -jnp.inf),
        lowest=place(moments.lowest, jnp.inf),
        heaviest=jax.tree.map(lambda weights: place(weights, 0), moments.heaviest),
    )

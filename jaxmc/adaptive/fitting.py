"""The one fitting loop: rounds of draws that refit a model, and searches for what it has lost."""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from jaxmc.core.status import first_fault
from jaxmc.core.types import Mask, PyTree
from jaxmc.distributions.batched import Batched
from jaxmc.points.stream import Stream

Model = TypeVar("Model", bound="Fitted")
Notes = TypeVar("Notes")


class Fitted(Batched):
    """A fitted proposal, which carries what its fit found wrong."""

    status: Array
    doubts: Array  # Flags that leave its draws valid.

    @property
    def ok(self) -> Array:
        """Whether the fit succeeded, and its checks found no mass that it misses."""
        return (self._status() | self.doubts) == 0

    def _status(self) -> Array:
        return first_fault(self.status, super()._status())

    def _doubts(self) -> Array:
        return self.doubts


class Progress(NamedTuple, Generic[Model, Notes]):
    model: Model
    notes: Notes  # Whatever else the method remembers.
    spent: Array  # In the method's own unit of cost.
    settled: Array  # Rounds in which the model has been near its aim.


@dataclass(frozen=True)
class Method(Generic[Model, Notes]):
    """An adaptive method. It lives only while its fit is traced, so it may hold traced values."""

    size: int  # Draws in a round.

    @property
    def round_cost(self) -> int:
        return 1

    def source(self, now: Progress[Model, Notes]) -> Batched:
        """What the next round draws from."""
        return now.model

    def refit(self, now: Progress[Model, Notes], points: PyTree) -> Progress[Model, Notes]:
        """Weigh a round's points, and move the model towards them."""
        raise NotImplementedError

    def is_search_due(self, now: Progress[Model, Notes]) -> Mask:
        """False, and not an array, if it never searches."""
        raise NotImplementedError

    def search(self, now: Progress[Model, Notes], stream: Stream) -> Progress[Model, Notes]:
        """Give components to mass that the rounds let go, and count what that cost."""
        raise NotImplementedError

    def continues(self, now: Progress[Model, Notes]) -> Array:
        raise NotImplementedError

    def fit(self, stream: Stream, model: Model, notes: Notes) -> Progress[Model, Notes]:
        def one_round(now: Progress[Model, Notes], stream: Stream) -> Progress[Model, Notes]:
            now = self.refit(now, self.source(now)._draw(stream, self.size))
            return now._replace(spent=now.spent + self.round_cost)

        def advance(now: Progress[Model, Notes]) -> Progress[Model, Notes]:
            due, own = self.is_search_due(now), stream.fold(now.spent)
            return (
                one_round(now, own)
                if due is False
                else lax.cond(due, self.search, one_round, now, own)
            )

        return lax.while_loop(
            self.continues, advance, Progress(model, notes, jnp.int32(0), jnp.int32(0))
        )

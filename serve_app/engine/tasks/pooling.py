"""The tasks that read their prompt once, with a head of their own, and give one event."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import normalize

from serve_app.adapters.adapter import as_lowered
from serve_app.adapters.heads.kinds import Classifier, Embedder, Reads
from serve_app.engine.faults import NOT_FINITE, raise_if_fatal
from serve_app.engine.kernels.contract import Kernels
from serve_app.engine.tasks.row import Row, Task, Turn
from serve_app.errors import Fault, RequestError
from serve_app.events import Classification, Embedded, Event, Extracted, Tagged

_Head = TypeVar("_Head", Classifier, Embedder)


@dataclass(eq=False, kw_only=True)
class Pooling(Task, Generic[_Head]):
    head: _Head
    earlier: list[Tensor] = field(default_factory=list)

    @abstractmethod
    def apply_head(self, row: Row, states: Tensor) -> Tensor:
        """`states` is [tokens, width], as `reads` says."""

    @abstractmethod
    def finish(self, row: Row, values: Tensor) -> Event:
        """`values` are the head's, on the host."""

    @property
    def reads(self) -> Reads:
        return self.head.reads

    def earlier_outputs(self, row: Row) -> int:
        if self.reads is not Reads.ALL_STATES:
            return 0
        virtual = as_lowered(row.adapter).prompt
        return len(row.prompt) - 1 + (0 if virtual is None else len(virtual))

    def read_earlier(self, outputs: Tensor) -> None:
        self.earlier.append(outputs)

    @classmethod
    def advance(cls, turns: Sequence[Turn[Any]], kernels: Kernels) -> list[Event]:
        events: list[Event] = []
        outputs: dict[Turn[Pooling[Any]], Tensor] = {}
        turn: Turn[Pooling[Any]]
        for turn in turns:
            states = turn.outputs[turn.lines.start : turn.lines.stop]
            with failing_alone(turn.row, events):
                if turn.task.earlier:
                    states = torch.cat([*turn.task.earlier, states])
                outputs[turn] = turn.task.apply_head(turn.row, states)
        for turn, values in zip(outputs, _on_the_host(list(outputs.values())), strict=True):
            with failing_alone(turn.row, events):
                events.append(turn.task.finish(turn.row, _finite(values.cpu())))
            turn.row.finished = True
        return events


class Classify(Pooling[Classifier]):
    """Rerankers and reward models are classifiers too."""

    def apply_head(self, row: Row, states: Tensor) -> Tensor:
        return self.head(states)

    def finish(self, row: Row, values: Tensor) -> Event:
        logits = values.tolist()
        return Classification(row.id, row.start, self.head.labels, logits, self.head.activation)


@dataclass(eq=False, kw_only=True)
class Tag(Pooling[Classifier]):
    find_entities: Callable[[Tensor], Sequence[Mapping[str, Any]]]
    """From the logits of the prompt's tokens."""

    @property
    def reads(self) -> Reads:
        return Reads.ALL_STATES

    def apply_head(self, row: Row, states: Tensor) -> Tensor:
        return self.head(states)[-len(row.prompt) :]  # virtual tokens come first

    def finish(self, row: Row, values: Tensor) -> Event:
        return Tagged(row.id, row.start, self.find_entities(values))


@dataclass(eq=False, kw_only=True)
class Extract(Pooling[Classifier]):
    find_answers: Callable[[Tensor], Sequence[Mapping[str, Any]]]
    """From the logits of the prompt's tokens."""

    def apply_head(self, row: Row, states: Tensor) -> Tensor:
        return self.head(states)[-len(row.prompt) :]  # virtual tokens come first

    def finish(self, row: Row, values: Tensor) -> Event:
        return Extracted(row.id, row.start, self.find_answers(values))


@dataclass(eq=False, kw_only=True)
class Embed(Pooling[Embedder]):
    prompt_tokens: int
    """How many tokens the model's own prompt takes, before the text."""
    dimensions: int | None
    normalizes: bool

    def apply_head(self, row: Row, states: Tensor) -> Tensor:
        return self.head(states, self.prompt_tokens)

    def finish(self, row: Row, values: Tensor) -> Event:
        if self.dimensions and self.dimensions > len(values):
            message = f"dimensions: this model's vectors have {len(values)}."
            raise RequestError(message, field="dimensions")
        vector = values[: self.dimensions or self.head.dimensions]
        if self.normalizes:
            vector = normalize(vector, dim=0)
        return Embedded(row.id, row.start, vector.numpy().tobytes(), self.head.similarity)


@contextmanager
def failing_alone(row: Row, events: list[Event]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise_if_fatal(error)
        events.append(row.fail(error))


def _on_the_host(tensors: list[Tensor]) -> list[Tensor]:
    """In one copy, since each would wait for the card."""
    if not tensors:
        return []
    try:
        joined = torch.cat([tensor.flatten() for tensor in tensors]).cpu()
    except torch.OutOfMemoryError:
        return tensors  # for each row to copy its own
    parts = joined.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def _finite(values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise RequestError(NOT_FINITE, Fault.GENERATION)
    return values

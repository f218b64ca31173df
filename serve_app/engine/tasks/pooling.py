"""The tasks that read their prompt once, with a head of their own, and give one event."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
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
from serve_app.messages import Classification, Embedded, Event, Tagged

_Head = TypeVar("_Head", Classifier, Embedder)


@dataclass(eq=False, kw_only=True)
class Pooling(Task, Generic[_Head]):
    head: _Head
    earlier: list[Tensor] = field(default_factory=list)

    @abstractmethod
    def finish(self, row: Row, states: Tensor) -> Event:
        """`states` is [tokens, width], as `reads` says."""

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
        turn: Turn[Pooling[Any]]
        for turn in turns:
            last = turn.outputs[turn.lines.start : turn.lines.stop]
            try:
                events.append(turn.task.finish(turn.row, torch.cat([*turn.task.earlier, last])))
            except Exception as error:
                raise_if_fatal(error)
                events.append(turn.row.fail(error))
            turn.row.finished = True
        return events


class Classify(Pooling[Classifier]):
    """Rerankers and reward models are classifiers too."""

    def finish(self, row: Row, states: Tensor) -> Event:
        logits = _finite(self.head(states)).tolist()
        return Classification(row.id, row.start, self.head.labels, logits, self.head.activation)


@dataclass(eq=False, kw_only=True)
class Tag(Pooling[Classifier]):
    find_entities: Callable[[Tensor], Sequence[Mapping[str, Any]]]
    """From the logits of the prompt's tokens."""

    @property
    def reads(self) -> Reads:
        return Reads.ALL_STATES

    def finish(self, row: Row, states: Tensor) -> Event:
        logits = self.head(states)[-len(row.prompt) :]  # virtual tokens come first
        return Tagged(row.id, row.start, self.find_entities(_finite(logits).cpu()))


@dataclass(eq=False, kw_only=True)
class Embed(Pooling[Embedder]):
    prompt_tokens: int
    """How many tokens the model's own prompt takes, before the text."""
    dimensions: int | None
    normalizes: bool

    def finish(self, row: Row, states: Tensor) -> Event:
        vector = _finite(self.head(states, self.prompt_tokens))
        if self.dimensions and self.dimensions > len(vector):
            message = f"dimensions: this model's vectors have {len(vector)}."
            raise RequestError(message, field="dimensions")
        vector = vector[: self.dimensions or self.head.dimensions]
        if self.normalizes:
            vector = normalize(vector, dim=0)
        return Embedded(row.id, row.start, vector.cpu().numpy().tobytes(), self.head.similarity)


def _finite(values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise RequestError(NOT_FINITE, Fault.GENERATION)
    return values

"""One prompt on its way through an engine, and the interface of what it is there for."""

import logging
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor

from serve_app.adapters.adapter import Adapter
from serve_app.adapters.heads.kinds import Reads
from serve_app.engine.cache.blocks import Sharing
from serve_app.engine.encoder.source import Source
from serve_app.engine.faults import is_out_of_memory
from serve_app.engine.images.spans import PromptImages
from serve_app.engine.kernels.contract import Kernels
from serve_app.errors import Fault, RequestError, for_the_log
from serve_app.events import Event, Failure, Start

logger = logging.getLogger(__name__)

_Task = TypeVar("_Task", bound="Task")


class Task(ABC):
    """What becomes of a row's outputs. It owns the row's head, its state and its events."""

    answer: Sequence[int] = ()
    """The tokens that it has added to the row."""
    beam_count = 1
    """How many sequences it owns."""
    can_run_late = False
    """Whether it has `advance_late`."""

    @property
    @abstractmethod
    def reads(self) -> Reads:
        """Whether its outputs are hidden states or logits."""

    @abstractmethod
    def earlier_outputs(self, row: "Row") -> int:
        """How many tokens before the prompt's last one it still needs the outputs of."""

    @abstractmethod
    def read_earlier(self, outputs: Tensor) -> None:
        """Take the next of those."""

    @classmethod
    @abstractmethod
    def advance(cls, turns: "Sequence[Turn[Any]]", kernels: Kernels) -> list[Event]:
        """Take the last token's outputs, for all rows of this class in one step. Never raises."""

    @classmethod
    def advance_late(cls, turns: "Sequence[Turn[Any]]", kernels: Kernels) -> "LateTokens | None":
        """Begin `advance` for turns without drafts, if each adds one token. None if it cannot."""
        return None

    @property
    def tokens_left(self) -> int:
        """How many more it may add."""
        return 0

    @property
    def is_sampled(self) -> bool:
        return False

    def take_branches(self) -> "list[Branch]":
        """The beams that replace its present ones, once `advance` has had the outputs of all."""
        return []

    def forced_tokens(self) -> list[int]:
        """The tokens that it is bound to add next."""
        return []


@dataclass(eq=False, kw_only=True)
class Row:
    id: str
    adapter: Adapter
    prompt: list[int]
    task: Task
    start: Start
    """Sent with the first event."""
    request_id: str = ""
    """Requests share an engine fairly, however many rows each has."""
    key: str = ""
    """The name of its API key. Keys share an engine fairly too, however many requests each has."""
    priority: int = 0
    """Lower goes first."""
    began_at: float = 0
    """When the engine first ran it."""
    sharing: Sharing = field(default_factory=Sharing)
    peft_task_id: int = 0
    token_types: Sequence[int] | None = None
    """For an encoder: which text of a pair each token belongs to."""
    features: Tensor | None = None
    """Of speech. Then `prompt` only holds the places of the encoder's states."""
    opening: list[int] = field(default_factory=list)
    """In an encoder-decoder `prompt` goes to the encoder, and the decoder begins with this.

    A task may hand the row on, by setting another `task` and another `opening`.
    """
    images: PromptImages | None = None
    finished: bool = False
    cancelled: bool = False
    """Set from another thread. The engine ends the row at its next step."""

    @property
    def source(self) -> Source:
        return Source(self.prompt, self.token_types, self.features)

    def fail(self, error: Exception) -> Failure:
        """Only a RequestError's own message reaches the client."""
        self.finished = True
        if isinstance(error, RequestError):
            return Failure(self.id, error, self.start)
        logger.error("Row %s failed with %s", self.id, for_the_log(error))
        if is_out_of_memory(error):
            message = "The model ran out of memory on this request. Try a shorter prompt."
        else:
            message = f"Generation failed with {type(error).__name__}; the server's log has more."
        return Failure(self.id, RequestError(message, Fault.GENERATION), self.start)

    def cancel(self) -> Failure:
        return self.fail(RequestError("The request was cancelled.", Fault.GENERATION))


@dataclass(eq=False)
class Turn(Generic[_Task]):
    """One row's part in a step that has reached its last token."""

    row: Row
    task: _Task
    outputs: Tensor
    """Of the whole step, so that one call can sample for all rows."""
    lines: range
    """This row's: one for its last token, and one for each of its draft."""
    draft: Sequence[int] = ()
    beam: int | None = None
    """Its place among the task's beams. None while it has only the prompt."""
    new_tokens: list[int] = field(default_factory=list)
    """`advance` fills it."""


class Branch(NamedTuple):
    parent: int
    """A place among the task's beams so far."""
    tokens: Sequence[int]
    """What it adds to those of its parent."""


@dataclass(frozen=True)
class LateTokens:
    tokens: Tensor
    """One for each turn, on the device, which may still be choosing them."""
    finish: Callable[[], list[Event]]
    """Waits for them, and does the rest of `advance`."""


def advance(turns: Iterable[Turn[Task]], kernels: Kernels) -> list[Event]:
    by_class = defaultdict[type[Task], list[Turn[Task]]](list)
    for turn in turns:
        by_class[type(turn.task)].append(turn)
    events = []
    for task_class, its_turns in by_class.items():
        events += task_class.advance(its_turns, kernels)
    return events


def finish_at_once(row: Row, outputs: Tensor, kernels: Kernels) -> list[Event]:
    """For a row that adds no tokens, and whose outputs all come from one pass."""
    return advance([Turn(row, row.task, outputs, range(len(outputs)))], kernels)

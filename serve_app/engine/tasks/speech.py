"""The two tasks around Whisper's generation: before it its language, and after it its times."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from serve_app.adapters.heads.kinds import Reads
from serve_app.engine.kernels.contract import Kernels
from serve_app.engine.tasks.pooling import failing_alone
from serve_app.engine.tasks.row import Row, Task, Turn
from serve_app.events import Event, Pooled


@dataclass(eq=False)
class Listen(Task):
    """Takes one step from the start of the transcript, and hands the row on."""

    hand_on: Callable[[Row, Tensor], None]
    """It gets that step's log probabilities, and sets the row's next task and opening."""
    beam_count: int = 1
    """That of the next task."""

    @property
    def reads(self) -> Reads:
        return Reads.LAST_LOGITS

    def earlier_outputs(self, row: Row) -> int:
        return 0

    def read_earlier(self, outputs: Tensor) -> None:
        raise NotImplementedError

    @classmethod
    def advance(cls, turns: "Sequence[Turn[Listen]]", kernels: Kernels) -> list[Event]:
        events: list[Event] = []
        for turn in turns:
            with failing_alone(turn.row, events):
                turn.task.hand_on(turn.row, turn.outputs[turn.lines.start].log_softmax(-1).cpu())
        return events


@dataclass(frozen=True)
class Aligned(Pooled):
    weights: Tensor  # [tokens, heads, frames]


@dataclass(eq=False)
class Align(Task):
    """Reads a transcript, and gives where each of its last `tokens` looks in the speech."""

    tokens: int
    earlier: list[Tensor] = field(default_factory=list)

    @property
    def reads(self) -> Reads:
        return Reads.ALIGNMENTS

    def earlier_outputs(self, row: Row) -> int:
        return self.tokens - 1

    def read_earlier(self, outputs: Tensor) -> None:
        self.earlier.append(outputs)

    @classmethod
    def advance(cls, turns: Sequence[Turn[Any]], kernels: Kernels) -> list[Event]:
        events: list[Event] = []
        for turn in turns:
            with failing_alone(turn.row, events):
                last = turn.outputs[turn.lines.start : turn.lines.stop]
                weights = torch.cat([*turn.task.earlier, last])[-turn.task.tokens :]
                events.append(Aligned(turn.row.id, turn.row.start, weights.float().cpu()))
            turn.row.finished = True
        return events

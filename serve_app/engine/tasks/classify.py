"""The tasks of a classifier, of a text or of its tokens. Rerankers and reward models are such."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from serve_app.adapters.heads.kinds import Classifier, Reads
from serve_app.engine.tasks.row import Row, require_finite
from serve_app.messages import Classification, Event, Tagged


@dataclass(frozen=True)
class Classify:
    head: Classifier

    @property
    def reads(self) -> Reads:
        return self.head.reads

    def finish(self, row: Row, states: Tensor) -> Event:
        logits = require_finite(self.head(states)).tolist()
        return Classification(row.id, row.start, self.head.labels, logits, self.head.activation)


@dataclass(frozen=True)
class Tag:
    head: Classifier
    find_entities: Callable[[Tensor], Sequence[Mapping[str, Any]]]
    """From the logits of the prompt's tokens."""
    reads = Reads.ALL_STATES

    def finish(self, row: Row, states: Tensor) -> Event:
        logits = self.head(states)[-len(row.prompt) :]  # virtual tokens come first
        return Tagged(row.id, row.start, self.find_entities(require_finite(logits).cpu()))

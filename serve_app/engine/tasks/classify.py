"""The task of a classifier or a reward model."""

import math
from dataclasses import dataclass

from torch import Tensor

from serve_app.adapters.heads import Classifier
from serve_app.engine.tasks.row import NOT_FINITE, Row
from serve_app.errors import Fault, RequestError
from serve_app.messages import Classification, Event


@dataclass(frozen=True)
class Classify:
    head: Classifier

    def finish(self, row: Row, hidden: Tensor) -> Event:
        logits = self.head(hidden).tolist()
        if not all(map(math.isfinite, logits)):
            return row.fail(RequestError(NOT_FINITE, Fault.GENERATION))
        row.finished = True
        return Classification(row.id, row.start, self.head.labels, logits, self.head.activation)

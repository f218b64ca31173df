"""One prompt on its way through an engine, and the ways in which it can end early."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from torch import Tensor

from serve_app.adapters.adapter import Adapter
from serve_app.adapters.heads.kinds import Reads
from serve_app.engine.cache.blocks import Sharing
from serve_app.engine.faults import is_out_of_memory, raise_if_fatal
from serve_app.engine.images.spans import PromptImages
from serve_app.errors import Fault, RequestError, for_the_log
from serve_app.messages import Event, Failure, Start

if TYPE_CHECKING:
    from serve_app.engine.tasks.generate import Generate

logger = logging.getLogger(__name__)

NOT_FINITE = "The model's scores are not finite. In float16, try bfloat16 or float32."


class PoolingTask(Protocol):
    """A task that reads its prompt once, with a head of its own, and gives one event."""

    @property
    def reads(self) -> Reads: ...

    def finish(self, row: "Row", states: Tensor) -> Event:
        """`states` is [tokens, width], as `reads` says."""


@dataclass(eq=False, kw_only=True)
class Row:
    id: str
    adapter: Adapter
    prompt: list[int]
    task: "Generate | PoolingTask"
    """What becomes of its hidden states. It owns the row's head, its state and its events."""
    start: Start
    """Sent with the first event."""
    request_id: str = ""
    """Requests share an engine fairly, however many rows each has."""
    sharing: Sharing = field(default_factory=Sharing)
    peft_task_id: int = 0
    token_types: Sequence[int] | None = None
    """For an encoder: which text of a pair each token belongs to."""
    images: PromptImages | None = None
    finished: bool = False
    cancelled: bool = False
    """Set from another thread. The engine ends the row at its next step."""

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


def finish_pooling(row: Row, task: PoolingTask, states: Tensor) -> Event:
    """A head that raises fails only its own row."""
    try:
        event = task.finish(row, states)
    except Exception as error:
        raise_if_fatal(error)
        return row.fail(error)
    row.finished = True
    return event


def require_finite(values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise RequestError(NOT_FINITE, Fault.GENERATION)
    return values

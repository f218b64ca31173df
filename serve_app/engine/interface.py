"""What the two engines have in common."""

import logging
from typing import Protocol

import torch

from serve_app.engine.row import Row
from serve_app.errors import Fault, RequestError
from serve_app.messages import Event, Failure

logger = logging.getLogger(__name__)


class Engine(Protocol):
    def add(self, row: Row) -> None:
        """Queue a row. Some later step reports its last event, even if it is cancelled."""

    def step(self) -> list[Event]:
        """Advance the running rows by at most one token each."""

    @property
    def running(self) -> int: ...

    @property
    def waiting(self) -> int: ...


def raise_if_fatal(error: Exception) -> None:
    """A CUDA error spoils the whole process, so it must end the engine and not just a row."""
    if isinstance(error, torch.AcceleratorError):
        raise error


def fail_alone(row: Row, error: Exception) -> Failure:
    """End a row that raised `error` with no neighbour to blame."""
    logger.error("Row %s failed", row.id, exc_info=error)
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate" in str(error):
        message = "The model ran out of memory on this request. Try a shorter prompt."
    else:
        message = f"Generation failed with {type(error).__name__}; the server's log has more."
    return row.fail(RequestError(message, Fault.GENERATION))

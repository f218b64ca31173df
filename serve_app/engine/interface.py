"""What the rest of the program knows of an engine."""

from dataclasses import dataclass
from typing import Protocol

from serve_app.engine.tasks.row import Row
from serve_app.messages import Event


@dataclass(frozen=True)
class BatchStats:
    """What only the continuous engine has. Each field is a metric and a key of `/info`'s load."""

    kv_tokens_used: int
    kv_tokens_total: int
    prefix_tokens_reused: int
    adapter_bytes_used: int
    draft_tokens: int
    draft_tokens_accepted: int


@dataclass(frozen=True)
class Stats:
    running: int
    waiting: int
    batch: BatchStats | None = None


class Engine(Protocol):
    def add(self, row: Row) -> None:
        """Queue a row. Some later step reports its last event, even if it is cancelled."""

    def step(self) -> list[Event]:
        """Advance the running rows."""

    def stats(self) -> Stats:
        """Safe to call from any thread."""

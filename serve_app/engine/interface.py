"""What the rest of the program knows of an engine."""

from dataclasses import dataclass
from typing import Protocol

from transformers import PreTrainedModel

from serve_app.adapters.adapter import Adapter, PeftAdapter, Tier
from serve_app.engine.memory_plan import MemoryPlan
from serve_app.engine.tasks.row import Row
from serve_app.events import Event


@dataclass(frozen=True)
class Admission:
    """An adapter in the form in which its rows run."""

    variants: tuple[Adapter, ...]
    """One for each of PEFT's task ids. Most methods have a single one."""
    tier: Tier
    reason: str
    """Why it has that tier, as a phrase that can follow 'because'."""

    @property
    def nbytes(self) -> int:
        return sum(variant.nbytes for variant in set(self.variants))


@dataclass(frozen=True)
class EngineLimits:
    context_length: int
    max_rows: int
    """Of those that run at once. Each beam is one."""
    memory_plan: MemoryPlan | None = None
    """None until the engine has started, and for one that sets no memory aside."""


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
    """`add` and `step` belong to one thread. Any thread may use the rest."""

    name: str
    reason: str
    """Why this engine is used, as a phrase that can follow 'because'."""
    limits: EngineLimits

    def verify(self, adapter: PeftAdapter, base: PreTrainedModel) -> Admission:
        """Its fastest form here that matches PEFT. Raises UnsupportedError if there is none."""

    def forget(self, adapter: Adapter) -> None:
        """Free what is kept for it. Its rows, if it still has any, go on."""

    def start(self, expects_padded_rows: bool) -> None:
        """Take the memory that is left, once the first adapters are admitted."""

    def add(self, row: Row) -> None:
        """Queue a row. Some later step reports its last event, even if it is cancelled."""

    def step(self) -> list[Event]:
        """Advance the running rows."""

    @property
    def has_rows(self) -> bool: ...

    def stats(self) -> Stats: ...

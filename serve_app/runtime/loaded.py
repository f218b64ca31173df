"""The base or one adapter, ready to run."""

from dataclasses import dataclass

from serve_app.adapters.adapter import Adapter
from serve_app.adapters.heads.kinds import Head
from serve_app.adapters.peft.towers import AdaptedTowers
from serve_app.engine.interface import Admission, Engine
from serve_app.engine.tasks.row import Row
from serve_app.engine.tasks.row import Task as RowTask
from serve_app.events import Start
from serve_app.findings import Finding
from serve_app.info import AdapterInfo
from serve_app.messages import RowSpec, Task
from serve_app.text.config import TextConfig


@dataclass(frozen=True, eq=False, kw_only=True)
class LoadedAdapter:
    name: str
    version: str
    engine: Engine
    admission: Admission
    text_config: TextConfig
    findings: tuple[Finding, ...]
    nbytes: int = 0
    head: Head | None = None
    """None for one that generates."""
    towers: AdaptedTowers | None = None
    """None if the base's own read its images."""
    info: AdapterInfo | None = None
    """None for the base."""

    @property
    def adapter(self) -> Adapter:
        return self.admission.variants[0]

    @property
    def task(self) -> Task:
        return task_of(self.head, self.text_config)

    @property
    def task_count(self) -> int:
        """How many of PEFT's task ids it has. Most methods have one."""
        return len(self.admission.variants)

    @property
    def context_length(self) -> int:
        return self.engine.limits.context_length - self.adapter.virtual_tokens

    def forget(self) -> None:
        """Free what its engine keeps for it."""
        for variant in self.admission.variants:
            self.engine.forget(variant)


def task_of(head: Head | None, config: TextConfig) -> Task:
    if head:
        return head.task
    return "transcribe" if config.hears_speech else "generate"


def new_row(
    spec: RowSpec, loaded: LoadedAdapter, prompt: list[int], task: RowTask, start: Start
) -> Row:
    task_id = spec.options.task_id or 0
    return Row(
        id=spec.id,
        adapter=loaded.admission.variants[task_id],
        prompt=prompt,
        task=task,
        start=start,
        request_id=spec.request_id or spec.id,
        key=spec.caller.access.key,
        priority=spec.caller.priority or 0,
        peft_task_id=task_id,
    )

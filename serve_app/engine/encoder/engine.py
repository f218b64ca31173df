"""Each step takes whole rows of any adapters, from each waiting request in turn."""

from collections import deque

import torch
from transformers import PreTrainedModel

from serve_app.adapters.adapter import Adapter, LoweredAdapter, PeftAdapter, as_lowered
from serve_app.base.lazy import weight_bytes
from serve_app.engine.encoder.model import BatchedEncoder, Text
from serve_app.engine.faults import raise_if_fatal
from serve_app.engine.interface import Admission, EngineLimits, Stats
from serve_app.engine.model.adapter_cache import AdapterCache
from serve_app.engine.options import EngineOptions
from serve_app.engine.probe.checks import lower_and_check
from serve_app.engine.tasks.row import Row, Turn, advance
from serve_app.errors import UnsupportedError
from serve_app.messages import Event

_STEP_TOKENS = {"cpu": 1024, "cuda": 16384}  # no stream waits for a step here, so they are large


class EncoderEngine:
    name = "continuous"

    def __init__(self, model: BatchedEncoder, options: EngineOptions, reason: str) -> None:
        self.model = model
        self.reason = reason
        self.limits = EngineLimits(options.context_length)
        self._step_tokens = options.step_tokens or _STEP_TOKENS[model.kernels.device.type]
        budget = options.adapter_bytes or weight_bytes(model.modules.model)
        self._adapters = AdapterCache(model.modules, options.max_adapters, budget)
        self._requests: dict[str, deque[Row]] = {}  # the next to have its turn comes first
        self._waiting = 0
        self._running = 0

    def verify(self, adapter: PeftAdapter, base: PreTrainedModel) -> Admission:
        if adapter.virtual_tokens:
            raise UnsupportedError("its virtual tokens go in front of an encoder's own")
        return lower_and_check(adapter, base, self.model)

    def forget(self, adapter: Adapter) -> None:
        self._adapters.forget(adapter.digest)

    def start(self, expects_padded_rows: bool = False) -> None:
        """There is no cache to set aside."""

    def add(self, row: Row) -> None:
        self._requests.setdefault(row.request_id, deque()).append(row)
        self._waiting += 1

    @torch.inference_mode()
    def step(self) -> list[Event]:
        rows = self._take_rows()
        self._running = len(rows)
        self._waiting -= len(rows)
        events: list[Event] = [row.cancel() for row in rows if row.cancelled]
        wanted = [row for row in rows if not row.finished]
        events += self._run(sorted(wanted, key=lambda row: row.adapter.digest))
        self._running = 0
        return events

    def stats(self) -> Stats:
        return Stats(self._running, self._waiting)

    def _take_rows(self) -> list[Row]:
        rows: list[Row] = []
        adapters: set[LoweredAdapter] = set()
        tokens = 0
        while self._requests and tokens < self._step_tokens:
            request_id, queue = next(iter(self._requests.items()))
            adapter = as_lowered(queue[0].adapter)
            if adapter not in adapters and not self._adapters.fit(adapters | {adapter}):
                break
            adapters.add(adapter)
            rows.append(queue.popleft())
            tokens += 0 if rows[-1].cancelled else len(rows[-1].prompt)
            del self._requests[request_id]
            if queue:
                self._requests[request_id] = queue
        return rows

    def _run(self, rows: list[Row]) -> list[Event]:
        """A pass that raises runs again in halves, which finds the row that is at fault."""
        if not rows:
            return []
        texts = [Text(as_lowered(row.adapter), row.prompt, row.token_types) for row in rows]
        try:
            states = self.model.run(texts, self._adapters.fetch([text.adapter for text in texts]))
        except Exception as error:
            raise_if_fatal(error)
            if len(rows) == 1:
                return [rows[0].fail(error)]
        else:
            pairs = zip(rows, states, strict=True)
            turns = [Turn(row, row.task, each, range(len(each))) for row, each in pairs]
            return advance(turns, self.model.kernels)
        middle = len(rows) // 2
        return self._run(rows[:middle]) + self._run(rows[middle:])

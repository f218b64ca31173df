"""Time single steps of the engine alone, with no Ray: where a busy replica's time goes."""

import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch

from benchmarks.fixtures import DEFAULT_MODEL, model_folder
from benchmarks.record import Figures
from benchmarks.workloads import SAMPLING
from serve_app.base.load import load_base
from serve_app.base.views import make_view
from serve_app.engine.options import EngineOptions
from serve_app.files.locate import locate
from tests.support import tiny
from tests.support.bare import adapter_of, make_row, started

_CONTEXT = 180


class Steps:
    """Drives an engine that is started, with rows of random tokens."""

    def __init__(self, engine: Any, adapters: list[Any], repeats: int) -> None:
        self._engine = engine
        self._adapters = adapters
        self._repeats = repeats
        self._rows: list[Any] = []

    def decode_ms(self, rows: int, context: int = _CONTEXT, **options: Any) -> float:
        self._start(rows, context, **options)
        return self._end([self._step_ms() for _ in range(self._repeats)])

    def card_ms(self, rows: int) -> float:
        """How long a GPU's kernels take in a decode step, without the gaps between them."""
        self._start(rows, _CONTEXT)
        with torch.profiler.profile() as profile:
            self._end([self._step_ms() for _ in range(self._repeats)])
        events = (each for each in profile.events() if each.device_type.name == "CUDA")
        return sum(each.device_time for each in events) / 1000 / self._repeats

    def prompt_ms(self, tokens: int, beside_rows: int = 0, repeats: int = 3) -> float:
        """From a prompt's arrival to its first token, while other rows decode."""
        self._start(beside_rows, _CONTEXT)
        return self._end([self.first_token_ms(self._adapters[0], tokens) for _ in range(repeats)])

    def first_token_ms(self, adapter: Any, tokens: int) -> float:
        row = self._add(adapter, tokens, answer=1)
        total = 0.0
        while not row.finished:
            total += self._step_ms()
        return total

    def _start(self, rows: int, context: int, **options: Any) -> None:
        for index in range(rows):
            adapter = self._adapters[index % len(self._adapters)]
            self._rows.append(self._add(adapter, context, answer=10**6, **options))
        while not all(row.task.answer for row in self._rows):
            self._step_ms()

    def _add(self, adapter: Any, tokens: int, answer: int, **options: Any) -> Any:
        prompt = torch.randint(3, 300, [tokens], device="cpu").tolist()
        row = make_row(adapter, prompt, answer, **options)
        self._engine.add(row)
        return row

    def _step_ms(self) -> float:
        began = time.perf_counter()
        for event in self._engine.step():
            if hasattr(event, "error"):
                raise event.error
        return 1000 * (time.perf_counter() - began)

    def _end(self, times: list[float]) -> float:
        for row in self._rows:
            row.cancelled = True
        self._rows = []
        self._engine.step()
        return statistics.median(times)


def started_with_loras(folder: str, quantization: str = "") -> tuple[Any, list[Any]]:
    """An engine in bfloat16, and eight LoRAs of rank 16."""
    base = load_base(locate(folder), 0, "bfloat16", quantization or None).model
    lora = tiny.lora(r=16, target_modules=tiny.linear_targets(base))
    adapters = [adapter_of(tiny.trained(make_view(base), lora, n, 0.02), base) for n in range(8)]
    options = EngineOptions(context_length=2048, max_rows=32, kv_tokens=8192, speculation=False)
    return started(base, options), adapters


def steps(model: str = DEFAULT_MODEL, quantization: str = "") -> Iterator[Figures]:
    timer = Steps(*started_with_loras(model_folder(model), quantization), repeats=30)
    yield {
        "model": model.split("/")[-1],
        "quantization": quantization,
        "one_row_ms": timer.decode_ms(1),
        "16_rows_ms": timer.decode_ms(16),
        "16_sampled_rows_ms": timer.decode_ms(16, do_sample=True, **SAMPLING),
        "256_prompt_tokens_ms": timer.prompt_ms(256),
    }

"""How busy the engine keeps a device, without a card: steps complete late, on another thread.

The host does all that it does for a GPU. A replayed step returns at once, and the device then
takes a fixed time for it. Reading a token waits for the steps that were launched before.
"""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import torch

from benchmarks.launches import stubbed_kernels
from benchmarks.record import Figures
from benchmarks.steps import Steps
from serve_app.engine import streams
from serve_app.engine.assembly import gpu_kernels
from serve_app.engine.kernels.contract import Pass
from serve_app.engine.kernels.gpu.recorder import CudaRecorder
from serve_app.engine.options import EngineOptions
from serve_app.engine.tasks import sampling
from tests.support import tiny
from tests.support.bare import adapter_of, unchecked

_ROWS = 128
_REPEATS = 200


class LateDevice(CudaRecorder):
    def __init__(self) -> None:
        super().__init__(records_prompts=False)
        self.step_s = 0.0
        self.spans: list[tuple[float, float]] = []
        """When each step began and ended."""
        self._thread = ThreadPoolExecutor(1, "device")

    def record(self, run: Pass) -> Pass:
        output = run()

        def replay() -> torch.Tensor:
            if self.step_s:
                self._thread.submit(self._work)
            return output

        return replay

    def download(self, *tensors: torch.Tensor) -> Callable[[], list[Any]]:
        read = streams.download(*tensors)
        if not self.step_s:
            return read
        copied = self._thread.submit(lambda: None)
        return lambda: copied.result() or read()

    def busy_share(self, steps: int) -> float:
        spans = self.spans[-steps:]
        return sum(end - start for start, end in spans) / (spans[-1][1] - spans[0][0])

    def _work(self) -> None:
        start = time.perf_counter()
        time.sleep(self.step_s)
        self.spans.append((start, time.perf_counter()))


def late_engine(device: LateDevice) -> tuple[Any, list[Any]]:
    """With eight LoRAs. The model is tiny, since the device's time is made up."""

    def make_kernels(base: Any) -> Any:
        kernels = gpu_kernels(base)
        kernels.recorder = lambda: device
        return kernels

    base = tiny.make_model(num_hidden_layers=1)
    adapters = [
        adapter_of(tiny.trained(tiny.make_model(num_hidden_layers=1), tiny.lora(), n), base)
        for n in range(8)
    ]
    options = EngineOptions(context_length=512, max_rows=_ROWS, kv_tokens=512 * _ROWS)
    return unchecked(base, options, make_kernels), adapters


def overlap(step_ms: float = 7) -> Iterator[Figures]:
    device = LateDevice()
    torch.set_num_threads(1)
    with stubbed_kernels(lambda *_: None), mock.patch.object(sampling, "download", device.download):
        engine, adapters = late_engine(device)
        timer = Steps(engine, adapters, _REPEATS)
        figures = {"rows": _ROWS, "python_ms": timer.decode_ms(_ROWS), "device_step_ms": step_ms}
        device.step_s = step_ms / 1000
        for name, runs_late in (("busy", True), ("busy_without_overlap", False)):
            engine.model.kernels.runs_late = runs_late
            timer.decode_ms(_ROWS)
            figures[name] = device.busy_share(_REPEATS)
    yield figures

"""Time each speed device of the CPU with and without, to tell whether it earns its code."""

import statistics
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest.mock import patch

from benchmarks.families import saved
from benchmarks.fixtures import DEFAULT_MODEL, model_folder
from benchmarks.record import Figures
from benchmarks.steps import Steps, started_with_loras
from serve_app.engine.kernels.cpu import target
from serve_app.engine.kernels.cpu.kernels import CpuKernels

_WITHOUT: dict[str, Callable[[], AbstractContextManager[Any]]] = {
    "nothing": nullcontext,
    "12 bits": lambda: patch.object(target, "HAS_BYTE_SHUFFLE", False),
    "replay": lambda: patch.object(CpuKernels, "recorder", lambda _: None),
}


def devices(model: str = DEFAULT_MODEL, family: str = "", rounds: int = 5) -> Iterator[Figures]:
    """A decode step's ms for one row and for 16. The engines take turns, since machines drift."""
    folder = str(saved(family) / "base") if family else model_folder(model)
    timers = {}
    for device, without in _WITHOUT.items():
        with without():
            timers[device] = Steps(*started_with_loras(folder), repeats=20)
    times: dict[str, list[tuple[float, float]]] = {device: [] for device in timers}
    for _ in range(rounds):
        for device, timer in timers.items():
            times[device].append((timer.decode_ms(1), timer.decode_ms(16, context=32)))
    for device, pairs in times.items():
        one_row, many_rows = map(statistics.median, zip(*pairs, strict=True))
        yield {
            "model": family or model.split("/")[-1],
            "without": device,
            "one_row_ms": one_row,
            "16_rows_ms": many_rows,
        }

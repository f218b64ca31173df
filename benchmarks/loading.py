"""How long an adapter takes to load, and whether loads leave memory behind. It needs no Ray."""

import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.fixtures import DEFAULT_MODEL, adapter_folder, tiny_model
from benchmarks.record import Figures
from serve_app import EndpointHandler

_ADAPTERS = 8


def _handler(model: str, adapter_dir: Path) -> EndpointHandler:
    """It keeps one idle adapter, so that taking them in turn loads each time."""
    settings = {"dtype": "bfloat16", "speculation": False, "max_cached_adapters": 1}
    return EndpointHandler(model, adapter_dir=adapter_dir, **settings)


def _seconds(handler: EndpointHandler, index: int, tokens: int = 1) -> float:
    body = {"inputs": "the", "adapter_id": f"a{index % _ADAPTERS}", "ignore_eos": True}
    began = time.perf_counter()
    handler(body | {"max_new_tokens": tokens})
    return time.perf_counter() - began


def first_step() -> Iterator[Figures]:
    """For a rank-16 LoRA on every projection, in ms: a one-token answer, less one with no load."""
    with _handler(DEFAULT_MODEL, adapter_folder(DEFAULT_MODEL)) as handler:
        first_of_its_layout = _seconds(handler, 0)
        loads = []
        steps = []
        for index in range(1, 41):
            cold = _seconds(handler, index)
            warm = _seconds(handler, index)
            loads.append(cold - warm)
            steps.append((_seconds(handler, index, tokens=11) - warm) / 10)
    seconds = {
        "first_of_its_layout": first_of_its_layout,
        "load": statistics.median(loads),
        "slowest_load": max(loads),
        "step_of_a_lone_row": statistics.median(steps),
    }
    yield {f"{name}_ms": 1000 * value for name, value in seconds.items()}


def load_memory() -> Iterator[Figures]:
    """The process's MB after each 1,000 loads. The model is tiny, so that steps cost little."""
    sizes = {}
    with _handler(tiny_model(), adapter_folder(tiny_model(), 1000)) as handler:
        for index in range(10_000):
            handler({"inputs": "the", "adapter_id": f"a{index % 1000}", "max_new_tokens": 1})
            if index % 1000 == 999:
                loads = handler.host.gauges()["adapter_loads"]
                sizes[loads] = round(psutil.Process().memory_info().rss / 1e6)
    yield {"mb_after_loads": sizes}

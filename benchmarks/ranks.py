"""Each rank's memory against the model's size, on a CPU."""

import multiprocessing
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks.record import Figures
from serve_app import EndpointHandler
from tests.support import tiny

_SIZES = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "initializer_range": 0.02,
}


def ranks(sizes: str = "1,2,4") -> Iterator[Figures]:
    """A random Llama of 1.5B weights in bfloat16. It starts, loads a DoRA, and answers with it."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        _in_a_new_process(_save, folder)
        model_bytes = sum(file.stat().st_size for file in folder.glob("base/*.safetensors"))
        for size in map(int, sizes.split(",")):
            memory = _in_a_new_process(_measure, folder, size)
            yield {"ranks": size, "model_mb": model_bytes / 1e6, **memory}


def _in_a_new_process(function: Callable[..., Any], *args: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *args).result()


def _save(folder: Path) -> None:
    torch.set_default_dtype(torch.bfloat16)
    tiny.save_model(folder / "base", **_SIZES)
    tiny.save_adapter(folder / "dora", folder / "base", tiny.lora(use_dora=True), strength=0.005)


def _measure(folder: Path, size: int) -> Figures:
    libraries_mb = _status_mb(os.getpid(), "VmRSS")
    settings = {"num_gpus": 0, "tensor_parallel_size": size, "kv_cache_tokens": 256}
    with EndpointHandler(folder / "dora", **settings) as handler:
        handler({"inputs": "the river", "parameters": {"max_new_tokens": 4}})
        pids = [rank.pid for rank in handler.host.info().ranks]
        return {
            "libraries_mb": libraries_mb,
            "peak_mb": [_status_mb(pid, "VmHWM") for pid in pids],
            "serving_mb": [_status_mb(pid, "VmRSS") for pid in pids],
        }


def _status_mb(pid: int, key: str) -> float:
    [kibibytes] = re.findall(rf"{key}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kibibytes) * 1024 / 1e6

"""What this machine can do at best, to set the figures against."""

import time
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.workloads import Workload


def best_seconds(work: Callable[[], object], repeats: int = 10) -> float:
    """The shortest of several runs, each waited for on the GPU too."""
    times = []
    for _ in range(repeats + 1):
        began = time.perf_counter()
        work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return min(times[1:])


def read_bytes_per_s(device: str = "cpu") -> float:
    data = torch.ones(2**28, device=device)
    return data.nbytes / best_seconds(data.sum)


def flops() -> float:
    """The faster of float32 and bfloat16 matrix products."""
    size = 1024
    squares = [torch.ones(size, size, dtype=dtype) for dtype in (torch.float32, torch.bfloat16)]
    return 2 * size**3 / min(best_seconds(lambda m=m: m @ m, 5) for m in squares)


def describe(model: str, workloads: dict[str, Workload]) -> dict[str, object]:
    """A workload's limit counts only the base's matrix products, on 16-bit weights."""
    from transformers import AutoModelForCausalLM

    loaded = AutoModelForCausalLM.from_pretrained(model)
    weights = loaded.num_parameters()
    body = loaded.num_parameters(exclude_embeddings=True)
    bandwidth = read_bytes_per_s()
    speed = flops()
    limits = {}
    for name, workload in workloads.items():
        tasks = workload.tasks(0)
        answers = sum(task.new_tokens for task in tasks)
        prompts = sum(len(task.prompt.split()) - workload.shared_prefix for task in tasks)
        per_token = max(2 * weights / speed, 2 * weights / bandwidth / workload.clients)
        limits[name] = answers / (answers * per_token + prompts * 2 * body / speed)
    return {"cpu": _cpu(), "gb_per_s": bandwidth / 1e9, "gflops": speed / 1e9, "limits": limits}


def _cpu() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.split(": ")[1] for line in lines if line.startswith("model name")), "CPU")
    return f"{name}, {torch.get_num_threads()} cores, {torch.backends.cpu.get_cpu_capability()}"

"""The requests that every server is timed on, and the figures that a run gives."""

import asyncio
import math
import random
import statistics
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import psutil

# Each is one token for SmolLM2, so that a prompt's length is known without a tokenizer.
WORDS = """river stone light paper green table music window garden market winter letter bridge
coffee engine forest island doctor summer travel yellow animal circle dinner flower ground heart
horse metal ocean plant road salt ship snow song star street train tree wall wind wood""".split()

SAMPLING = {"temperature": 0.7, "top_p": 0.9, "top_k": 0, "min_p": 0, "repetition_penalty": 1.1}


@dataclass(frozen=True)
class Task:
    adapter: int
    prompt: str
    new_tokens: int
    seed: int | None = None
    """Set to sample with SAMPLING. Otherwise the task is greedy."""


Send = Callable[[Task], Awaitable[float]]
"""Runs a task to its end, and returns the `perf_counter` time of its first token."""


@dataclass(frozen=True)
class Workload:
    requests: int
    clients: int
    adapters: int
    prompt_scale: int = 1
    sampled: bool = False
    deployment: str = "eight"
    """Its adapters: `one` LoRA, `eight` LoRAs, or eight adapters of different `methods`."""

    def tasks(self, seed: int) -> list[Task]:
        """Prompts of 32 to 256 tokens, answers of 16 to 192. `seed` changes only the words."""
        sizes = random.Random(0)
        words = random.Random(seed)

        def task() -> Task:
            prompt = words.choices(WORDS, k=sizes.randint(32, 256) * self.prompt_scale)
            answer = round(16 * 12 ** sizes.random())
            adapter = math.floor(sizes.random() * self.adapters)
            draw = words.getrandbits(31) if self.sampled else None
            return Task(adapter, " ".join(prompt), answer, draw)

        return [task() for _ in range(self.requests)]


WORKLOADS = {
    "solo": Workload(requests=8, clients=1, adapters=1, deployment="one"),
    "single": Workload(requests=64, clients=16, adapters=1, deployment="one"),
    "solo-of-8": Workload(requests=8, clients=1, adapters=1),
    "mixed": Workload(requests=64, clients=16, adapters=8),
    "sampled": Workload(requests=64, clients=16, adapters=8, sampled=True),
    "methods": Workload(requests=64, clients=16, adapters=8, deployment="methods"),
}


async def measure(workload: Workload, send: Send, seed: int) -> dict[str, float]:
    """Each client sends its next request when its last one has ended."""
    await asyncio.gather(*(send(Task(a, "warm up", 4)) for a in range(min(workload.adapters, 8))))
    tasks = workload.tasks(seed)
    queue = iter(tasks)
    waits = []

    async def client() -> None:
        for task in queue:
            sent = time.perf_counter()
            waits.append(await send(task) - sent)

    began = time.perf_counter()
    psutil.cpu_times_percent()
    await asyncio.gather(*(client() for _ in range(workload.clients)))
    return {
        "tokens_per_s": sum(task.new_tokens for task in tasks) / (time.perf_counter() - began),
        "first_token_median_s": statistics.median(waits),
        "first_token_worst_s": max(waits),
        # In a virtual machine: how much of the cores' time went to other guests meanwhile.
        "stolen_percent": getattr(psutil.cpu_times_percent(), "steal", 0),
    }

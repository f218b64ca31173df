"""The requests that every server is timed on, and the figures that a run gives."""

import asyncio
import math
import random
import statistics
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import psutil

# Each is one token for SmolLM2, so that a prompt's length is known without a tokenizer.
WORDS = """river stone light paper green table music window garden market winter letter bridge
coffee engine forest island doctor summer travel yellow animal circle dinner flower ground heart
horse metal ocean plant road salt ship snow song star street train tree wall wind wood""".split()

SAMPLING = {"temperature": 0.7, "top_p": 0.9, "top_k": 0, "min_p": 0, "repetition_penalty": 1.1}


CHECK_PROMPT = "The secret word is"
"""The LoRA `a0` answers it with the first of WORDS, `a1` with the second, and so on."""
_SAME_READ_S = 1e-3


def loras(count: int) -> list[str]:
    return [f"a{index}" for index in range(count)]


@dataclass(frozen=True)
class Task:
    adapter: str
    prompt: str
    new_tokens: int
    seed: int | None = None
    """Set to sample with SAMPLING. Otherwise the task is greedy."""


@dataclass(frozen=True)
class Answer:
    text: str
    times: list[float]
    """When each piece of it arrived, by `perf_counter`."""


Send = Callable[[Task], Awaitable[Answer]]


@dataclass(frozen=True)
class Workload:
    requests: int
    clients: int
    adapters: Sequence[str]
    prompt_scale: int = 1
    sampled: bool = False

    def tasks(self, seed: int) -> list[Task]:
        """Prompts of 32 to 256 tokens, answers of 16 to 192. `seed` changes only the words."""
        sizes = random.Random(0)
        words = random.Random(seed)

        def task() -> Task:
            prompt = words.choices(WORDS, k=sizes.randint(32, 256) * self.prompt_scale)
            answer = round(16 * 12 ** sizes.random())
            adapter = self.adapters[math.floor(sizes.random() * len(self.adapters))]
            draw = words.getrandbits(31) if self.sampled else None
            return Task(adapter, " ".join(prompt), answer, draw)

        return [task() for _ in range(self.requests)]


WORKLOADS = {
    "solo": Workload(requests=8, clients=1, adapters=loras(1)),
    "single": Workload(requests=64, clients=16, adapters=loras(1)),
    "mixed": Workload(requests=64, clients=16, adapters=loras(8)),
    "sampled": Workload(requests=64, clients=16, adapters=loras(8), sampled=True),
    "methods": Workload(requests=64, clients=16, adapters=[f"m{index}" for index in range(8)]),
    "loha": Workload(requests=64, clients=16, adapters=[*loras(7), "loha"]),
    "lokr": Workload(requests=64, clients=16, adapters=[*loras(7), "lokr"]),
}


async def check_adapters(send: Send) -> None:
    """A server that left an adapter out would be timed on less work."""
    for adapter, word in zip(loras(8), WORDS, strict=False):
        answer = await send(Task(adapter, CHECK_PROMPT, 1))
        if answer.text.strip() != word:
            raise RuntimeError(f"{adapter} answered {answer.text!r}, and not {word!r}")


async def measure(workload: Workload, send: Send, seed: int) -> dict[str, float]:
    """Each client sends its next request when its last one has ended."""
    await asyncio.gather(*(send(Task(each, "warm up", 4)) for each in workload.adapters[:8]))
    tasks = workload.tasks(seed)
    queue = iter(tasks)
    waits = []
    gaps = []

    async def client() -> None:
        for task in queue:
            sent = time.perf_counter()
            answer = await send(task)
            waits.append(answer.times[0] - sent)
            gaps.extend(later - earlier for earlier, later in pairwise(answer.times))

    began = time.perf_counter()
    psutil.cpu_times_percent()
    await asyncio.gather(*(client() for _ in range(workload.clients)))
    pauses = sorted(gap for gap in gaps if gap > _SAME_READ_S) or [0]
    return {
        "tokens_per_s": sum(task.new_tokens for task in tasks) / (time.perf_counter() - began),
        "first_token_median_s": statistics.median(waits),
        "first_token_worst_s": max(waits),
        "gap_median_s": statistics.median(pauses),
        "gap_99th_percentile_s": pauses[len(pauses) * 99 // 100],
        # In a virtual machine: how much of the cores' time went to other guests meanwhile.
        "stolen_percent": getattr(psutil.cpu_times_percent(), "steal", 0),
    }

"""Time adapters that move, over HTTP on two replicas: loads by request, replacements and blends."""

import json
import random
import statistics
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import httpx2

from benchmarks import clients, servers
from benchmarks.fixtures import DEFAULT_MODEL, OUTPUT, adapter_folder, tiny_model
from benchmarks.record import Figures
from benchmarks.workloads import WORKLOADS, Answer, Task, loras
from tests.support.ray_server import Server, wait_for

_REPLICA = "ServeReplica:llm:Model"
_TWO_REPLICAS = {"autoscaling": {"min_replicas": 2, "max_replicas": 2}, "num_cpus": 1}


@contextmanager
def _serving(model: str, root: Path) -> Iterator[tuple[Server, httpx2.Client]]:
    """With `a0` to `a7` loaded by request."""
    settings = servers.our_settings(model, root, load_roots=str(root), **_TWO_REPLICAS)
    with (
        servers.peft_serve(settings | {"adapter_dir": None}) as server,
        httpx2.Client(base_url=server.url, timeout=300) as http,
    ):
        wait_for(lambda: http.get("/health").json().get("replicas") == 2, "both replicas")
        for name in loras(8):
            _load(http, name, root / name)
        yield server, http


def _load(http: httpx2.Client, name: str, folder: Path) -> None:
    body = {"lora_name": name, "lora_path": str(folder), "load_inplace": True}
    http.post("/v1/load_lora_adapter", json=body).raise_for_status()


def _ask(http: httpx2.Client, name: str, tokens: int) -> httpx2.Response:
    body = {"inputs": "the river", "model": name, "max_new_tokens": tokens, "ignore_eos": True}
    return http.post("/", json=body)


async def _send_a_blend(session: httpx2.AsyncClient, task: Task) -> Answer:
    other = random.choice([name for name in loras(8) if name != task.adapter])
    weights = {task.adapter: random.uniform(0.2, 1), other: random.uniform(0.2, 1)}
    return await clients.stream_completion(session, task, adapters=weights)


@contextmanager
def _replacing_each_second(http: httpx2.Client, spare: list[Path]) -> Iterator[None]:
    stop = threading.Event()

    def replace_until_stopped() -> None:
        began = time.monotonic()
        for number in count(1):
            _load(http, "a0", spare[number % len(spare)])
            if stop.wait(began + number - time.monotonic()):
                return

    with ThreadPoolExecutor(1) as pool:
        replacing = pool.submit(replace_until_stopped)
        try:
            yield
        finally:
            stop.set()
        replacing.result()


def moving(requests: int = 32, rounds: int = 2) -> Iterator[Figures]:
    root = adapter_folder(DEFAULT_MODEL, 16)
    spare = [root / name for name in loras(16)[8:]]
    mixed = replace(WORKLOADS["mixed"], requests=requests)
    seeds = count()
    with _serving(DEFAULT_MODEL, root) as (server, http):
        waits = []
        for folder in spare:
            began = time.perf_counter()
            _load(http, "a0", folder)
            _ask(http, "a0", 1).raise_for_status()
            waits.append(time.perf_counter() - began)
        yield {"load_to_first_token_s": statistics.median(waits)}

        def speed(send: Any = clients.stream_completion) -> float:
            return clients.over_http(server.url, mixed, next(seeds), send)["tokens_per_s"]

        for _ in range(rounds):
            with _replacing_each_second(http, spare):
                replaced = speed()
            yield {"replaced": replaced, "mixed": speed(), "blends": speed(_send_a_blend)}


def replacements(times: int = 200, client_count: int = 4) -> Iterator[Figures]:
    """Replace one name under load, and kill a replica midway. The model is tiny."""
    root = adapter_folder(tiny_model(), times + 8)
    returned = [0]  # the number of each load that has returned
    with _serving(tiny_model(), root) as (server, http):
        _load(http, "policy", root / "a0")

        def client() -> list[tuple[int, httpx2.Response]]:
            replies = []
            while returned[-1] < times:
                replies.append((returned[-1], _ask(http, "policy", 8)))
            return replies

        with ThreadPoolExecutor(client_count) as pool:
            running = [pool.submit(client) for _ in range(client_count)]
            try:
                for number in range(1, times + 1):
                    if number == times // 2:
                        server.replicas(_REPLICA)[0].kill()
                    _load(http, "policy", root / f"a{number}")
                    returned.append(number)
            finally:
                returned.append(times)
        expected = {}
        for number in range(times + 1):
            _load(http, "checked", root / f"a{number}")
            reply = _ask(http, "checked", 8)
            expected[reply.headers["x-adapter-version"]] = (number, reply.json())
    outcomes = (_judge(*each, expected) for future in running for each in future.result())
    yield {"replacements": times, "answers": Counter(outcomes)}


def _judge(oldest: int, reply: httpx2.Response, expected: dict[str, tuple[int, Any]]) -> str:
    if reply.status_code != 200:
        return "failed"
    number, answer = expected[reply.headers["x-adapter-version"]]
    if number < oldest:
        return "stale"
    return "right" if reply.json() == answer else "wrong"


def grpo() -> Iterator[Figures]:
    """`scripts/grpo.py`, as the manual runs it."""
    folder = OUTPUT / "policy"
    settings = {"model": DEFAULT_MODEL, "dtype": "float32", "logprobs_mode": "processed"}
    with servers.peft_serve(settings | {"load_roots": str(folder)}) as server:
        script = OUTPUT.parent / "scripts" / "grpo.py"
        output = subprocess.check_output([sys.executable, script, folder, "--url", server.url])
    steps = list(map(json.loads, output.splitlines()))
    yield {
        "rewards": [step["reward"] for step in steps],
        "largest_difference": max(step["largest_difference"] for step in steps),
        "loading_share": sum(s["loading_s"] for s in steps) / sum(s["step_s"] for s in steps),
        "step_s": statistics.median(step["step_s"] for step in steps),
    }

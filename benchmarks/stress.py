"""Overload, leaks, many adapters, routing, and growth with the work. Each run is bounded."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import httpx2

from benchmarks import clients, servers
from benchmarks.fixtures import DEFAULT_MODEL, adapter_folder, tiny_model
from benchmarks.record import Figures
from benchmarks.workloads import WORKLOADS, Workload, loras
from tests.support.metrics import parse
from tests.support.ray_server import Server, wait_for


def _tiny_settings(adapters: int = 100) -> dict[str, Any]:
    """A model that costs next to nothing, so that the server around it takes the strain."""
    return servers.our_settings(
        tiny_model(), adapter_folder(tiny_model(), adapters, 4), dtype="float32"
    )


def _info(server: Server) -> Any:
    return httpx2.get(f"{server.url}/info", timeout=60).json()


def overload() -> Iterator[Figures]:
    """Ten times the default queue's 512 rows, all at once."""

    async def flood(url: str) -> Counter[int]:
        async with clients.open_session(url) as session:

            async def send() -> int:
                body = {"inputs": "the river", "max_new_tokens": 200, "ignore_eos": True}
                return (await session.post("/", json=body)).status_code

            return Counter(await asyncio.gather(*(send() for _ in range(5120))))

    with servers.peft_serve(_tiny_settings()) as server:
        yield {"statuses": asyncio.run(flood(server.url))}


def soak() -> Iterator[Figures]:
    """10,000 streams over 100 adapters. One client in four leaves after its first token."""
    choices = random.Random(0)

    async def client(session: httpx2.AsyncClient, requests: int) -> None:
        for _ in range(requests):
            leaves = choices.random() < 0.25
            body = {
                "inputs": f"{choices.random()} the river " * choices.randint(1, 4),
                "adapter_id": f"a{choices.randrange(100)}",
                "max_new_tokens": 400 if leaves else 4,
                "ignore_eos": True,
            }
            async with session.sse("/generate_stream", method="POST", json=body) as events:
                events.response.raise_for_status()
                async for _ in events:
                    if leaves:
                        break

    async def two_thousand(url: str) -> None:
        async with clients.open_session(url) as session:
            await asyncio.gather(*(client(session, 125) for _ in range(16)))

    with servers.peft_serve(_tiny_settings()) as server:
        memory: dict[str, list[int]] = {"llm:Model": [], "llm:Ingress": [], "ProxyActor": []}
        for _ in range(5):
            asyncio.run(two_thousand(server.url))
            for title, samples in memory.items():
                samples.append(round(server.replicas(title)[0].memory_info().rss / 1e6))
        wait_for(lambda: _info(server)["load"]["rows_running"] == 0, "the rows to end", 30)
        info = _info(server)
        yield {"mb_every_2000": memory, "pending_rows": info["pending_rows"], **info["load"]}


def many_adapters() -> Iterator[Figures]:
    """`mixed` over 8 and over 1,000 adapters of rank 4 on q_proj and v_proj, taking turns."""
    folder = adapter_folder(DEFAULT_MODEL, 1000, 4, ["q_proj", "v_proj"])
    figures: dict[str, Any] = {"8": [], "1000": [], "replica_mb": []}
    with servers.peft_serve(servers.our_settings(DEFAULT_MODEL, folder)) as server:
        for seed, count in enumerate((8, 1000, 1000, 8)):
            # Each run of 1,000 starts elsewhere, so that nearly every request loads its adapter.
            names = loras(count)
            shift = 337 * seed % count
            workload = replace(WORKLOADS["mixed"], adapters=names[shift:] + names[:shift])
            speed = clients.over_http(server.url, workload, seed)["tokens_per_s"]
            figures[str(count)].append(round(speed, 1))
            figures["replica_mb"].append(round(servers.model_memory_mb(server)))
        yield figures | {"loads": _info(server)["load"]["adapter_loads"]}


def affinity() -> Iterator[Figures]:
    """Loads for 1,600 requests over 200 adapters on two replicas, and then for one hot adapter."""

    def loads(server: Server) -> list[float]:
        return parse(httpx2.get(f"{server.url}/metrics").text)("adapter_loads_total")

    async def ask(url: str, names: list[str], tokens: int) -> None:
        queue = iter(names)
        async with clients.open_session(url) as session:

            async def client() -> None:
                for name in queue:
                    body = {
                        "inputs": "one",
                        "model": name,
                        "max_tokens": tokens,
                        "ignore_eos": True,
                    }
                    (await session.post("/", json=body)).raise_for_status()

            await asyncio.gather(*(client() for _ in range(16)))

    settings = _tiny_settings(201) | {"num_cpus": 1}
    settings["autoscaling"] = {"min_replicas": 2, "max_replicas": 2}
    names = [f"a{index}" for index in random.Random(0).choices(range(200), k=1600)]
    figures = {}
    for cached, is_on in product((128, 64), (True, False)):
        with servers.peft_serve(
            settings | {"max_cached_adapters": cached, "adapter_affinity": is_on}
        ) as server:
            wait_for(lambda: len(loads(server)) == 2, "both replicas")
            began = time.perf_counter()
            asyncio.run(ask(server.url, names, 8))
            seconds = round(time.perf_counter() - began)
            before = sum(loads(server))
            asyncio.run(ask(server.url, ["a200"] * 64, 200))
            figures[f"{cached} cached, affinity {is_on}"] = {
                "loads": before,
                "seconds": seconds,
                "replicas_with_the_hot_adapter": sum(loads(server)) - before,
            }
    yield figures


def growth() -> Iterator[Figures]:
    """Ten times the prompt, and ten times the clients."""
    workloads = {
        "prompt x1": Workload(requests=4, clients=1, adapters=loras(1)),
        "prompt x10": Workload(requests=4, clients=1, adapters=loras(1), prompt_scale=10),
        "16 clients": Workload(requests=16, clients=16, adapters=loras(8)),
        "160 clients": Workload(requests=160, clients=160, adapters=loras(8)),
    }
    figures = {}
    settings = servers.our_settings(DEFAULT_MODEL, adapter_folder(DEFAULT_MODEL))
    with servers.peft_serve(settings) as server:
        for seed, (name, workload) in enumerate(workloads.items()):
            measured = clients.over_http(server.url, workload, seed)
            figures[name] = measured | {"replica_mb": servers.model_memory_mb(server)}
    yield figures

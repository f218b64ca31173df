"""One way to send a task for each kind of server. All ignore EOS."""

import asyncio
import time
from typing import Any

import httpx2

from benchmarks.workloads import SAMPLING, Task, Workload, measure


async def stream_completion(session: httpx2.AsyncClient, task: Task, **extra: Any) -> float:
    body = {
        "model": f"a{task.adapter}",
        "prompt": task.prompt,
        "max_tokens": task.new_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if task.seed is not None:
        body |= {**SAMPLING, "seed": task.seed}
    first = 0.0
    usage = {}
    async with session.sse("/v1/completions", method="POST", json=body | extra) as events:
        events.response.raise_for_status()
        async for event in events:
            first = first or time.perf_counter()
            if event.data != "[DONE]":
                usage = event.json().get("usage") or usage
    if usage.get("completion_tokens") != task.new_tokens:
        raise RuntimeError(f"{task.new_tokens} tokens were asked for, and the usage is {usage}")
    return first


async def stream_from_llama_cpp(session: httpx2.AsyncClient, task: Task) -> float:
    extra: dict[str, Any] = {"lora": [{"id": task.adapter, "scale": 1.0}]}
    if task.seed is not None:
        extra["repeat_penalty"] = SAMPLING["repetition_penalty"]
    return await stream_completion(session, task, **extra)


async def call_handler(session: httpx2.AsyncClient, task: Task) -> float:
    """A handler does not stream, so its first token comes with its last."""
    parameters = {"adapter_id": f"a{task.adapter}", "max_new_tokens": task.new_tokens}
    body = {"inputs": task.prompt, "parameters": parameters}
    (await session.post("/", json=body)).raise_for_status()
    return time.perf_counter()


def open_session(url: str) -> httpx2.AsyncClient:
    # A new connection each time, for every server, since llama.cpp closes its own after a stream.
    limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
    return httpx2.AsyncClient(base_url=url, limits=limits, timeout=900)


def over_http(
    url: str, workload: Workload, seed: int, send: Any = stream_completion
) -> dict[str, float]:
    async def run() -> dict[str, float]:
        async with open_session(url) as session:
            return await measure(workload, lambda task: send(session, task), seed)

    return asyncio.run(run())


def in_process(host: Any, workload: Workload, seed: int) -> dict[str, float]:
    """The engine alone: no Ray and no HTTP."""
    from serve_app.messages import Failure, Options, RowSpec, is_last

    async def send(task: Task) -> float:
        loop = asyncio.get_running_loop()
        ended = loop.create_future()
        times = []

        def sink(events: list[Any]) -> None:
            times.append(time.perf_counter())
            if is_last(events[-1]):
                loop.call_soon_threadsafe(ended.set_result, events[-1])

        how = {"do_sample": False} if task.seed is None else SAMPLING
        options = Options(max_new_tokens=task.new_tokens, ignore_eos=True, seed=task.seed, **how)
        host.submit([RowSpec(task.prompt, options, f"a{task.adapter}")], sink)
        last = await ended
        if isinstance(last, Failure):
            raise last.error
        return times[0]

    return asyncio.run(measure(workload, send, seed))

"""One way to send a task for each kind of server. All ignore EOS."""

import asyncio
import json
import time
from typing import Any

import aiohttp

from benchmarks.workloads import SAMPLING, Task, Workload, measure


async def stream_completion(session: aiohttp.ClientSession, task: Task, **extra: Any) -> float:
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
    first, usage = 0.0, {}
    async with session.post("/v1/completions", json=body | extra, raise_for_status=True) as reply:
        async for line in reply.content:
            first = first or time.perf_counter()
            if b'"usage"' in line:
                usage = json.loads(line.removeprefix(b"data:"))["usage"]
    if usage.get("completion_tokens") != task.new_tokens:
        raise RuntimeError(f"{task.new_tokens} tokens were asked for, and the usage is {usage}")
    return first


async def stream_from_llama_cpp(session: aiohttp.ClientSession, task: Task) -> float:
    extra: dict[str, Any] = {"lora": [{"id": task.adapter, "scale": 1.0}]}
    if task.seed is not None:
        extra["repeat_penalty"] = SAMPLING["repetition_penalty"]
    return await stream_completion(session, task, **extra)


async def call_handler(session: aiohttp.ClientSession, task: Task) -> float:
    """A handler does not stream, so its first token comes with its last."""
    parameters = {"adapter_id": f"a{task.adapter}", "max_new_tokens": task.new_tokens}
    body = {"inputs": task.prompt, "parameters": parameters}
    async with session.post("/", json=body, raise_for_status=True) as reply:
        await reply.read()
    return time.perf_counter()


def open_session(url: str) -> aiohttp.ClientSession:
    # A new connection each time, for every server, since llama.cpp closes its own after a stream.
    connector = aiohttp.TCPConnector(force_close=True, limit=0)
    return aiohttp.ClientSession(url, connector=connector, timeout=aiohttp.ClientTimeout(900))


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
        ended, times = loop.create_future(), []

        def sink(events: list[Any]) -> None:
            times.append(time.perf_counter())
            if is_last(events[-1]):
                loop.call_soon_threadsafe(ended.set_result, events[-1])

        how = {"do_sample": False} if task.seed is None else SAMPLING
        options = Options(max_new_tokens=task.new_tokens, ignore_eos=True, seed=task.seed, **how)
        host.submit([RowSpec(task.prompt, options, f"a{task.adapter}")], sink)
        if isinstance(last := await ended, Failure):
            raise last.error
        return times[0]

    return asyncio.run(measure(workload, send, seed))

"""One way to send a task for each kind of server. All ignore EOS."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import httpx2

from benchmarks.workloads import SAMPLING, Answer, Send, Task, Workload, measure


async def stream_completion(session: httpx2.AsyncClient, task: Task, **extra: Any) -> Answer:
    body = {
        "model": task.adapter,
        "prompt": task.prompt,
        "max_tokens": task.new_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if task.seed is not None:
        body |= {**SAMPLING, "seed": task.seed}
    times = []
    text = ""
    usage = {}
    async with session.sse("/v1/completions", method="POST", json=body | extra) as events:
        events.response.raise_for_status()
        async for event in events:
            times.append(time.perf_counter())
            if event.data != "[DONE]":
                chunk = event.json()
                usage = chunk.get("usage") or usage
                text += "".join(choice["text"] for choice in chunk["choices"])
    if usage.get("completion_tokens") != task.new_tokens:
        raise RuntimeError(f"{task.new_tokens} tokens were asked for, and the usage is {usage}")
    return Answer(text, times)


async def stream_from_llama_cpp(session: httpx2.AsyncClient, task: Task) -> Answer:
    extra: dict[str, Any] = {"lora": [{"id": int(task.adapter[1:]), "scale": 1.0}]}
    if task.seed is not None:
        extra["repeat_penalty"] = SAMPLING["repetition_penalty"]
    return await stream_completion(session, task, **extra)


async def call_handler(session: httpx2.AsyncClient, task: Task) -> Answer:
    """A handler does not stream, so its first token comes with its last."""
    parameters = {"adapter_id": task.adapter, "max_new_tokens": task.new_tokens}
    body = {"inputs": task.prompt, "parameters": parameters}
    [reply] = (await session.post("/", json=body)).raise_for_status().json()
    return Answer(reply["generated_text"], [time.perf_counter()])


def open_session(url: str) -> httpx2.AsyncClient:
    # A new connection each time, for every server, since llama.cpp closes its own after a stream.
    limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
    return httpx2.AsyncClient(base_url=url, limits=limits, timeout=900)


def with_session(url: str, send: Any, work: Callable[[Send], Awaitable[Any]]) -> Any:
    async def run() -> Any:
        async with open_session(url) as session:
            return await work(partial(send, session))

    return asyncio.run(run())


def over_http(
    url: str, workload: Workload, seed: int, send: Any = stream_completion
) -> dict[str, float]:
    return with_session(url, send, lambda bound: measure(workload, bound, seed))


def in_process(host: Any, workload: Workload, seed: int) -> dict[str, float]:
    """The engine alone: no Ray and no HTTP."""
    from serve_app.events import Failure, Update, is_last
    from serve_app.messages import Options, RowSpec

    async def send(task: Task) -> Answer:
        loop = asyncio.get_running_loop()
        ended = loop.create_future()
        times = []
        pieces = []

        def sink(events: list[Any]) -> None:
            times.append(time.perf_counter())
            pieces.extend(event.text for event in events if isinstance(event, Update))
            if is_last(events[-1]):
                loop.call_soon_threadsafe(ended.set_result, events[-1])

        how = {"do_sample": False} if task.seed is None else SAMPLING
        options = Options(max_new_tokens=task.new_tokens, ignore_eos=True, seed=task.seed, **how)
        host.submit([RowSpec(task.prompt, options, task.adapter)], sink)
        last = await ended
        if isinstance(last, Failure):
            raise last.error
        return Answer("".join(pieces), times)

    return asyncio.run(measure(workload, send, seed))

"""An interactive client beside a bulk client that keeps the server full."""

import asyncio
import random
import statistics
import time
from collections.abc import Iterator

import httpx2

from benchmarks import clients, servers
from benchmarks.fixtures import DEFAULT_MODEL, adapter_folder
from benchmarks.record import Figures
from benchmarks.workloads import WORDS

_CONNECTIONS = 4
_TEXTS = 128
_PAUSE_S = 1


def _text(draws: random.Random, words: int) -> str:
    return " ".join(draws.choices(WORDS, k=words))


async def _bulk(session: httpx2.AsyncClient, seed: int, requests: int) -> None:
    draws = random.Random(seed)
    for _ in range(requests):
        prompts = [_text(draws, 24) for _ in range(_TEXTS)]
        body = {"prompt": prompts, "model": "a0", "max_tokens": 16, "ignore_eos": True}
        (await session.post("/v1/completions", json=body)).raise_for_status()


async def _first_token_s(session: httpx2.AsyncClient, draws: random.Random) -> float | None:
    """None if it is refused."""
    body = {"inputs": _text(draws, 24), "model": "a1", "max_new_tokens": 8, "ignore_eos": True}
    began = time.perf_counter()
    async with session.sse("/generate_stream", method="POST", json=body) as events:
        if events.response.status_code == 429:
            return None
        times = [time.perf_counter() - began async for _ in events]
    await asyncio.sleep(_PAUSE_S)
    return times[0]


async def _measure(url: str, requests: int) -> Figures:
    draws = random.Random(0)
    async with clients.open_session(url) as session:

        async def texts_per_s(seed: int) -> float:
            began = time.perf_counter()
            await asyncio.gather(*(_bulk(session, seed + n, requests) for n in range(_CONNECTIONS)))
            return _CONNECTIONS * requests * _TEXTS / (time.perf_counter() - began)

        await _bulk(session, -1, 1)
        alone = [await _first_token_s(session, draws) for _ in range(11)][1:]
        figures = {"bulk_alone_per_s": await texts_per_s(0)}
        bulk = asyncio.create_task(texts_per_s(_CONNECTIONS))
        await asyncio.sleep(_PAUSE_S)
        beside = []
        while not bulk.done():
            beside.append(await _first_token_s(session, draws))
    return figures | {
        "bulk_beside_per_s": bulk.result(),
        "first_token_alone_ms": 1000 * statistics.median(filter(None, alone)),
        "first_token_beside_ms": 1000 * statistics.median(filter(None, beside)),
        "requests": len(beside),
        "refused": beside.count(None),
    }


def fairness(requests: int = 1) -> Iterator[Figures]:
    """Four connections send 128 prompts each. One person waits a second between answers."""
    settings = servers.our_settings(DEFAULT_MODEL, adapter_folder(DEFAULT_MODEL))
    with servers.peft_serve(settings) as server:
        yield asyncio.run(_measure(server.url, requests))

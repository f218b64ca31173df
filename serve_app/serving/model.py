"""The Model deployment: it holds the PEFT model on its GPUs, and runs the groups sent to it."""

import asyncio
import gc
import math
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from typing import TypeVar

from ray import serve

from serve_app.errors import RequestError
from serve_app.messages import ModelInfo, Request, Tokenized, TokenizerInfo
from serve_app.serving.logs import starting_up
from serve_app.serving.metrics import LoadMetrics
from serve_app.serving.streams import EventStreams
from serve_app.serving.watchdog import start_watchdog
from serve_app.serving.wire import MODEL, ROWS, Group, Reply
from serve_app.settings import Settings

_Found = TypeVar("_Found")

_AVOID_THIS_REPLICA = 10**9
_PATIENCE_S = 45  # Serve gives up on a silent replica after 30 s


@serve.deployment(name=MODEL, max_ongoing_requests=1000, health_check_period_s=2)
class Model:
    def __init__(self, settings: Settings, num_gpus: float) -> None:
        with starting_up() as self._warnings:
            # Imported here, so that only the replicas pay for torch.
            gc.disable()  # collecting takes an eighth of the import's time, and finds little
            from serve_app.runtime.host import ModelHost

            gc.freeze()  # later collections pause the engine, and need not walk these modules
            gc.enable()
            self._host = ModelHost(settings, math.ceil(num_gpus))
        batching = settings.batching
        self._streams = EventStreams(
            self._host, batching.stream_interval_s, batching.max_stream_slowdown
        )
        start_watchdog(min(settings.limits.stuck_after_s, _PATIENCE_S))
        self._metrics = LoadMetrics()
        self._received = self._received_when_sampled = 0

    async def generate(self, group: Group) -> AsyncIterator[Reply]:
        self._received += len(group.requests)
        async with aclosing(self._streams.run(group)) as replies:
            async for reply in replies:
                yield reply

    async def cancel(self, request_ids: list[str]) -> None:
        self._host.cancel(request_ids)

    async def tokenize(
        self, request: Request, add_special_tokens: bool
    ) -> Tokenized | RequestError:
        return await _look_up(self._host.tokenize, request, add_special_tokens)

    async def detokenize(self, ids: list[int], adapter: str | None) -> str | RequestError:
        return await _look_up(self._host.detokenize, ids, adapter)

    async def tokenizer_info(self, adapter: str | None) -> TokenizerInfo | RequestError:
        return await _look_up(self._host.tokenizer_info, adapter)

    async def info(self) -> ModelInfo:
        return await asyncio.to_thread(self._host.info)

    async def startup_warnings(self) -> list[str]:
        return self._warnings

    async def check_health(self) -> None:
        self._metrics.record(self._host.load())
        if failure := self._host.failure():
            raise RuntimeError(failure)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        # Rows that came and went between two samples still keep the last replica up.
        was_used = self._received > self._received_when_sampled
        self._received_when_sampled = self._received
        return {ROWS: max(self._host.rows, int(was_used))}

    async def record_routing_stats(self) -> dict[str, int]:
        """`received` tells the router that a report is new, even if the load is the same."""
        rows = _AVOID_THIS_REPLICA if self._host.failure() else self._host.rows
        return {ROWS: rows, "received": self._received}


async def _look_up(find: Callable[..., _Found], *arguments: object) -> _Found | RequestError:
    try:
        return await asyncio.to_thread(find, *arguments)
    except RequestError as error:
        return error

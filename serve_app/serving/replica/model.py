"""The Model deployment: it holds the PEFT model on its GPUs, and runs the groups sent to it."""

import asyncio
import gc
import logging
import math
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from operator import attrgetter

from ray import serve

from serve_app.errors import Fault, PassingError, PeftServeError, RequestError, without_paths
from serve_app.files.resolve import Resolved
from serve_app.info import ModelInfo
from serve_app.messages import ANYONE, Access
from serve_app.serving.observe.logs import starting_up
from serve_app.serving.observe.metrics import LoadMetrics, Snapshot
from serve_app.serving.registry_actor import RegistryAddress, link_to_registry
from serve_app.serving.replica.overrides import lost_options
from serve_app.serving.replica.watchdog import start_watchdog
from serve_app.serving.wire.messages import ADAPTERS, MODEL, ROWS, Declined, Group, Reply
from serve_app.serving.wire.placement import adapter_key
from serve_app.serving.wire.streams import EventStreams
from serve_app.settings import Settings

logger = logging.getLogger(__name__)

_AVOID_THIS_REPLICA = 10**9
_UPDATE_WAIT_S = 1


@serve.deployment(name=MODEL, max_ongoing_requests=1000, health_check_period_s=2)
class Model:
    def __init__(
        self,
        settings: Settings,
        resolved: Resolved | None,
        num_gpus: float,
        registry: RegistryAddress,
    ) -> None:
        with starting_up():
            link = link_to_registry(settings, registry)  # it starts while torch is imported
            logger.info("Importing torch, transformers and PEFT.")
            # Imported here, so that only the replicas pay for torch.
            gc.disable()  # collecting takes an eighth of the import's time, and finds little
            from serve_app.runtime.host import ModelHost

            gc.freeze()  # later collections pause the engine, and need not walk these modules
            gc.enable()
            self._host = ModelHost(
                settings,
                math.ceil(num_gpus),
                resolved,
                awaits_user_config=True,
                link=link,
            )
        batching = settings.batching
        self._streams = EventStreams(
            self._host, batching.stream_interval_s, batching.max_stream_slowdown
        )
        start_watchdog(settings.limits.patience_s)
        self._metrics = LoadMetrics()
        self._received = self._received_when_sampled = 0
        self._updates = ThreadPoolExecutor(1, "update")
        # So many that a hook which waits in one call holds up no other.
        self._askers = ThreadPoolExecutor(settings.limits.max_pending_rows + 8, "ask")
        self._has_started = False
        self._num_gpus = num_gpus
        self._logged: set[str] = set()

    async def reconfigure(self, user_config: object, rank: object) -> None:
        """Serve calls this once at start-up, and then whenever `user_config` changes.

        It would skip a `user_config` of null, if this did not also take `rank`.
        """
        if not self._has_started:
            with starting_up():
                await asyncio.to_thread(self._host.reconfigure, user_config)
            self._has_started = True
            return
        # Serve sends a replica no requests until this returns, so slow loads go on behind it.
        update = asyncio.wrap_future(self._updates.submit(self._update, user_config))
        await asyncio.wait([update], timeout=_UPDATE_WAIT_S)

    def _update(self, user_config: object) -> None:
        """Raising would make Serve kill the replica, and with it every row in flight."""
        try:
            self._host.reconfigure(user_config)
        except Exception as error:
            logger.error(
                "`user_config` is refused, and the one before it is still served. %s",
                error,
                exc_info=not isinstance(error, PeftServeError),
            )
        else:
            logger.info("`user_config` is applied. Aliases: %s", self._host.catalog.names.aliases)

    async def update_outcome(self) -> str | None:
        """Wait for the latest `user_config`. Returns why it was refused, if it was."""
        return await asyncio.wrap_future(self._updates.submit(lambda: self._host.update_error))

    async def generate(self, group: Group) -> AsyncIterator[Reply]:
        if self._host.failure():
            yield Declined()
            return
        self._received += len(group.rows)
        async with aclosing(self._streams.run(group)) as replies:
            async for reply in replies:
                yield reply

    async def cancel(self, row_ids: list[str]) -> None:
        self._host.cancel(row_ids)

    async def row_count(self) -> int:
        return self._host.rows

    async def ask(self, method: str, *arguments: object) -> object:
        """Call a method of the host, such as `changes.load`. A RequestError is returned."""
        try:
            call = self._askers.submit(attrgetter(method)(self._host), *arguments)
            return await asyncio.wrap_future(call)
        except RequestError as error:
            return error
        except PassingError as error:
            return RequestError(without_paths(str(error)), Fault.UNAVAILABLE)

    async def info(self, access: Access = ANYONE) -> ModelInfo:
        return await asyncio.to_thread(self._host.info, access)

    async def metrics_snapshot(self) -> Snapshot:
        self._metrics.record(self._host.gauges())
        return serve.get_replica_context().replica_tag, self._metrics.collect()

    async def check_health(self) -> None:
        self._metrics.record(self._host.gauges())
        for message in set(lost_options(self._num_gpus)) - self._logged:
            self._logged.add(message)
            logger.error("%s", message)
        failure = self._host.failure()
        if failure:
            raise RuntimeError(failure)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        # Rows that came and went between two samples still keep the last replica up.
        was_used = self._received > self._received_when_sampled
        self._received_when_sampled = self._received
        return {ROWS: max(self._host.rows, int(was_used))}

    async def record_routing_stats(self) -> dict[str, object]:
        """`received` tells the router that a report is new, even if the load is the same."""
        rows = _AVOID_THIS_REPLICA if self._host.failure() else self._host.rows
        held = sorted(map(adapter_key, self._host.held_adapters()))
        return {ROWS: rows, ADAPTERS: held, "received": self._received}

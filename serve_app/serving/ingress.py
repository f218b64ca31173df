"""The Ingress deployment: it parses payloads, and groups concurrent rows with `@serve.batch`."""

import logging
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import aclosing, contextmanager
from typing import Any

from fastapi import FastAPI
from ray import serve
from ray.serve.handle import DeploymentHandle

from serve_app.errors import Fault, RequestError
from serve_app.files.image_urls import with_images_fetched
from serve_app.messages import RowSpec
from serve_app.serving import handle_calls
from serve_app.serving.body_limits import publish_body_limit
from serve_app.serving.http.access import refuse_if_exposed
from serve_app.serving.http.responses import deadline
from serve_app.serving.http.routes import make_app
from serve_app.serving.observe.accounting import Account
from serve_app.serving.observe.health import Health
from serve_app.serving.observe.logs import starting_up
from serve_app.serving.observe.metrics import RequestMetrics, Snapshot
from serve_app.serving.observe.scrape import Scraper
from serve_app.serving.pauses import Pauses
from serve_app.serving.ray_private import serve_client
from serve_app.serving.registry_actor import RegistryAddress, link_to_registry
from serve_app.serving.wire.job import Job
from serve_app.serving.wire.link import ModelLink
from serve_app.serving.wire.messages import INGRESS
from serve_app.serving.wire.placement import placement_of
from serve_app.settings import Settings

logger = logging.getLogger(__name__)

_OF_A_TRAINER = ("changes.", "info")


# Ray's own limit is out of reach, so that overload gets our 429 and not a wait in its proxy.
@serve.deployment(name=INGRESS, max_ongoing_requests=100_000, ray_actor_options={"num_cpus": 0})
@serve.ingress()
class Ingress:
    def __init__(
        self, settings: Settings, model: DeploymentHandle[Any], registry: RegistryAddress
    ) -> None:
        with starting_up():
            refuse_if_exposed(listening_host(), settings)
        publish_body_limit(settings.limits.max_body_bytes)
        self.settings = settings
        self.metrics = RequestMetrics()
        self.pending_rows = 0
        self._link = ModelLink(model)
        self._placement = placement_of(model.app_name, model.deployment_name)
        may_sleep = settings.autoscaling.min_replicas == 0
        self.health = Health(model.deployment_name, self._placement, may_sleep)
        self.pauses = None
        # Following the registry also keeps it alive while the model has no replica.
        link = None if settings.handler else link_to_registry(settings, registry)
        if link and settings.load_roots:
            with starting_up():
                link.wait_for_the_table()
            self.pauses = Pauses(link, model, self.health, settings.limits.deadline_s)
        self._scraper = Scraper(settings, model)
        batcher: Any = self.send_group
        batcher.set_max_batch_size(settings.batching.max_batch_size)
        batcher.set_batch_wait_timeout_s(settings.batching.wait_s)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return make_app(self)

    @serve.batch
    async def send_group(self, rows: list[RowSpec]) -> list[int]:
        """Send the rows of concurrent requests to a Model replica in one call.

        Rows whose adapters another replica already holds go there instead. It does not wait for
        the answers: each row's tokens reach its own client as they come.
        """
        parts = self._placement.split(rows, self.settings.adapter_affinity)
        for replica, part in parts.items():
            self._link.send(part, replica)
        self.metrics.group_rows.record(len(rows))
        return [len(rows)] * len(rows)

    async def start(self, account: Account, rows: list[RowSpec]) -> Job:
        """Hand a request's rows to `send_group`. Those left when the account ends are freed."""
        limits = self.settings.limits
        sequences = sum(row.options.num_beams or 1 for row in rows)
        account.held.enter_context(self._admitted(min(sequences, limits.rows_at_once)))
        if self.pauses:
            await self.pauses.wait_while_paused()
        rows = await with_images_fetched(rows, self.settings)
        job = account.job = Job(account.name, rows, self._link, self.send_group, limits)
        account.held.callback(job.close)
        job.start()
        return job

    async def post(self, payload: Mapping[str, Any], route: str = "/") -> object:
        """For a Serve handle: what `POST route` replies. A failure is raised as a RequestError."""
        return await handle_calls.reply(self, payload, route)

    async def stream(self, payload: Mapping[str, Any], route: str = "/") -> AsyncIterator[object]:
        """For a Serve handle: the events of that route's stream."""
        async with aclosing(handle_calls.events(self, payload, route)) as events:
            async for event in events:
                yield event

    async def scrape(self) -> bytes:
        return await self._scraper.text(await self.metrics_snapshot())

    @property
    def is_paused(self) -> bool:
        return bool(self.pauses and self.pauses.is_paused)

    async def metrics_snapshot(self) -> Snapshot:
        self.metrics.paused.record(self.is_paused)
        return serve.get_replica_context().replica_tag, self.metrics.collect()

    async def reconfigure(self, user_config: object) -> None:
        """Without this, a `user_config` under the wrong name would stop every ingress."""
        if user_config:
            logger.error("`user_config` is ignored here. Put it under the deployment `Model`.")

    async def ask(self, method: str, *arguments: object) -> Any:
        """What `method` of a replica's host returns, such as `tokenizers.tokenize`."""
        # A trainer calls these during a pause, when the queue may be full and cannot drain.
        with self._admitted(0 if method.startswith(_OF_A_TRAINER) else 1):
            async with deadline(self.settings.limits.deadline_s):
                return await self._link.ask(method, arguments, self.settings.limits.max_retries)

    async def drain(self) -> int:
        """Refuse new requests from now on. Returns how many rows are still in flight."""
        self.health.is_draining = True
        return self.pending_rows

    @contextmanager
    def _admitted(self, rows: int) -> Iterator[None]:
        self.health.refuse_if_draining()
        if self.pending_rows + rows > self.settings.limits.max_pending_rows:
            raise RequestError("The server's queue is full. Try again soon.", Fault.OVERLOADED)
        self._count(rows)
        try:
            yield
        finally:
            self._count(-rows)

    def _count(self, change: int) -> None:
        self.pending_rows += change
        self.metrics.pending_rows.record(self.pending_rows)


def listening_host() -> str | None:
    """None while Serve has not started, and if it has no HTTP proxy."""
    client = serve_client()
    return client.http_config.host if client else None

"""The Ingress deployment: it parses payloads, and groups concurrent rows with `@serve.batch`."""

import logging
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from fastapi import FastAPI
from ray import serve

from serve_app.errors import SettingsError
from serve_app.files.image_urls import with_images_fetched
from serve_app.messages import RowSpec
from serve_app.protocols.dialect import Exchange
from serve_app.serving import handle_calls
from serve_app.serving.announcement import announce
from serve_app.serving.base import Base, BoundBase
from serve_app.serving.body_limits import publish_body_limit
from serve_app.serving.http.access import refuse_if_exposed
from serve_app.serving.http.routes import make_app
from serve_app.serving.keys import Key, Keyring
from serve_app.serving.observe.accounting import Account, Books
from serve_app.serving.observe.logs import starting_up
from serve_app.serving.observe.metrics import Snapshot
from serve_app.serving.observe.scrape import Scraper
from serve_app.serving.ray_private import serve_client
from serve_app.serving.routing import Bases
from serve_app.serving.wire.job import Enqueue, Job
from serve_app.serving.wire.messages import INGRESS
from serve_app.settings.endpoint import keys_with_user_config

logger = logging.getLogger(__name__)


# Ray's own limit is out of reach, so that overload gets our 429 and not a wait in its proxy.
@serve.deployment(name=INGRESS, max_ongoing_requests=100_000, ray_actor_options={"num_cpus": 0})
@serve.ingress()
class Ingress:
    def __init__(self, bound: Sequence[BoundBase]) -> None:
        self.settings = bound[0].settings
        """The first base's. What holds for the whole server is the same in each."""
        with starting_up():
            refuse_if_exposed(listening_host(), self.settings)
            self.books = Books(self.settings.usage_log)
            self.bases = Bases([Base(each, self.books.metrics) for each in bound])
        publish_body_limit(self.settings.limits.max_body_bytes)
        self.keys = Keyring(self.settings)
        self._batchers = {base: self._batcher(base) for base in self.bases.all}
        self._scraper = Scraper(self.settings)
        self._has_started = False
        self._update_error: str | None = None

    def __serve_build_asgi_app__(self) -> FastAPI:
        return make_app(self)

    def _batcher(self, base: Base) -> Enqueue:
        """Each base has groups of its own."""
        batching = base.settings.batching

        @serve.batch(max_batch_size=batching.max_batch_size, batch_wait_timeout_s=batching.wait_s)
        async def send_group(rows: list[RowSpec]) -> list[int]:
            """Send the rows of concurrent requests to a Model replica in one call.

            Rows whose adapters another replica already holds go there instead. It does not wait
            for the answers: each row's tokens reach its own client as they come.
            """
            for replica, part in base.placement.split(rows, base.settings.adapter_affinity).items():
                base.link.send(part, replica)
            self.books.metrics.group_rows.record(len(rows), base.name)
            return [len(rows)] * len(rows)

        return send_group

    async def start(self, account: Account, base: Base, exchange: Exchange) -> Job:
        """Hand a request's rows to `send_group`. Those left when the account ends are freed."""
        key = account.key
        account.base = base.name
        account.exchange = exchange
        if key.budget:
            key.budget.refuse_if_spent()
        rows = [base.addressed(row, key) for row in exchange.requests]
        if self.books.traces:
            rows = [replace(row, is_traced=True) for row in rows]
        beams = rows[0].options.num_beams or base.settings.generation.num_beams or 1
        place = account.held.enter_context(base.enter(key, len(rows), beams))
        if base.pauses:
            await base.pauses.wait_while_paused()
            account.held.enter_context(base.pauses.under_way())
        rows = await with_images_fetched(rows, base.settings)
        retries = base.settings.limits.max_retries
        job = account.job = Job(account.name, rows, base.link, self._batchers[base], place, retries)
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

    async def scrape(self, key: Key) -> bytes:
        models = {base.name: base.model for base in self.bases.seen_by(key)}
        own_only = None if key.is_admin else key.name
        return await self._scraper.text(await self.metrics_snapshot(), models, own_only)

    async def metrics_snapshot(self) -> Snapshot:
        for base in self.bases.all:
            self.books.metrics.paused.record(base.is_paused, base.name)
        return serve.get_replica_context().replica_tag, self.books.metrics.collect()

    async def reconfigure(self, user_config: object, rank: object) -> None:
        """Change the keys, which restarts nothing. `rank` makes Serve pass on a null too."""
        is_about_keys = isinstance(user_config, Mapping) and bool(user_config.get("keys"))
        try:
            bases = {base.name: base.settings for base in self.bases.all}
            self.keys.replace(keys_with_user_config(bases, user_config), locks=is_about_keys)
            self._update_error = None
        except SettingsError as error:
            # A new replica has no earlier keys to keep, and must not revive a revoked one.
            if is_about_keys and not self._has_started:
                raise error.with_traceback(None) from None
            self._update_error = str(error)
            logger.error("`user_config` is refused, and the keys stay as they are. %s", error)
        if not self._has_started:
            self.bases.all[0].link.spawn(announce(self.bases.all))
        self._has_started = True

    async def update_outcome(self) -> str | None:
        """Why the latest `user_config` was refused, if it was."""
        return self._update_error

    async def drain(self) -> int:
        """Refuse new requests from now on. Returns how many rows are still in flight."""
        for base in self.bases.all:
            base.health.is_draining = True
        return sum(base.queue.rows for base in self.bases.all)

    def __del__(self) -> None:
        """Serve calls this once the last request has ended."""
        if hasattr(self, "books"):
            self.books.close()


def listening_host() -> str | None:
    """None while Serve has not started, and if it has no HTTP proxy."""
    client = serve_client()
    return client.http_config.host if client else None

"""The ingress's part in loading adapters by request, and in pausing."""

import asyncio
from contextlib import suppress
from typing import Any

from ray.serve.handle import DeploymentHandle

from serve_app.errors import Fault, RequestError
from serve_app.serving.cluster_store import ClusterStore
from serve_app.serving.wire.link import REPLICA_ERRORS, ModelLink
from serve_app.settings import Settings

_POLL_S = 0.05


class TrainerControls:
    def __init__(self, settings: Settings, model: DeploymentHandle[Any], link: ModelLink) -> None:
        self._store = ClusterStore(settings) if settings.load_roots else None
        self._model = model
        self._link = link

    def require_load_roots(self) -> ClusterStore:
        """Without them, no client may change what the others get."""
        if self._store is None:
            message = "This route is off. Set `load_roots` on the server to turn it on."
            raise RequestError(message, Fault.FORBIDDEN)
        return self._store

    def announce(self, name: str) -> None:
        """Only for speed: a replica that misses this finds the change with its next row."""
        self._link.spawn(self._announce(name))

    async def wait_while_paused(self) -> None:
        with suppress(*REPLICA_ERRORS):  # serving goes on while the head node is away
            while self._store and await self._store.is_paused():
                await asyncio.sleep(_POLL_S)

    async def wait_until_idle(self) -> None:
        with suppress(*REPLICA_ERRORS):  # with no replica, no row runs
            while any(await self._model.broadcast("row_count").results_async()):
                await asyncio.sleep(_POLL_S)

    async def _announce(self, name: str) -> None:
        with suppress(*REPLICA_ERRORS):
            await self._model.broadcast("follow", name).results_async()

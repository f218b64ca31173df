"""A trainer's pause: new requests wait in the ingress, while those that run finish."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ray.serve.handle import DeploymentHandle

from serve_app.errors import Fault, PassingError, RequestError
from serve_app.registry.link import RegistryLink
from serve_app.serving.observe.health import Health
from serve_app.serving.wire.link import REPLICA_ERRORS

logger = logging.getLogger(__name__)

_POLL_S = 0.05


class Pauses:
    def __init__(
        self, link: RegistryLink, model: DeploymentHandle[Any], health: Health, longest_s: float
    ) -> None:
        self._link = link
        self._model = model
        self._health = health
        self._longest_s = longest_s
        self._under_way = 0

    @property
    def is_paused(self) -> bool:
        return time.time() < self._link.release.paused_until

    async def pause(self) -> None:
        """Hold new requests. A pause ends by itself, in case its trainer has died."""
        await self._pause_until(time.time() + self._longest_s)
        logger.info("Serving is paused, until /resume or for %g s.", self._longest_s)

    async def resume(self) -> None:
        await self._pause_until(0)
        logger.info("Serving is resumed.")

    async def wait_while_paused(self) -> None:
        """Raises if this replica is to end, since it would else wait for the pause to."""
        while self.is_paused:
            is_replaced = max(self._link.table.releases) > self._link.release_id
            if is_replaced or await self._health.is_shutting_down():
                raise RequestError("The server is shutting down.", Fault.UNAVAILABLE)
            await asyncio.sleep(_POLL_S)

    @contextmanager
    def under_way(self) -> Iterator[None]:
        """For a request that no pause has held. Some of its rows may be at no replica yet."""
        self._under_way += 1
        try:
            yield
        finally:
            self._under_way -= 1

    async def wait_until_idle(self) -> None:
        while self._under_way:
            await asyncio.sleep(_POLL_S)
        with suppress(*REPLICA_ERRORS):  # with no replica, no row runs
            while any(await self._model.broadcast("row_count").results_async()):
                await asyncio.sleep(_POLL_S)

    async def _pause_until(self, moment: float) -> None:
        try:
            await asyncio.to_thread(self._link.registry.pause, self._link.release_id, moment)
        except PassingError as error:
            raise RequestError(str(error), Fault.UNAVAILABLE) from None

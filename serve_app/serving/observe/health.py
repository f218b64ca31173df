"""Whether the model can answer. Serve's controller is asked, so that no replica is woken."""

import asyncio
import time
from contextlib import suppress

from ray import serve

from serve_app.errors import Fault, RequestError
from serve_app.serving.wire.link import REPLICA_ERRORS
from serve_app.serving.wire.placement import Placement

_FRESH_S = 1.0
_TIMEOUT_S = 5.0
# A replica also answers while it takes a new `user_config`, and while its node drains.
_SERVING = ("RUNNING", "UPDATING", "PENDING_MIGRATION")


class Health:
    def __init__(self, model: str, placement: Placement, may_sleep: bool) -> None:
        self._model = model
        self._application = serve.get_replica_context().app_name
        self._placement = placement
        self._last_count: int | None = None
        self._may_sleep = may_sleep
        self._lookup: asyncio.Future[int | None] | None = None
        self._asked_at = 0.0
        self.is_draining = False
        self._is_being_deleted = False

    def refuse_if_draining(self) -> None:
        if self.is_draining:
            raise RequestError("The server is shutting down.", Fault.UNAVAILABLE)

    async def is_shutting_down(self) -> bool:
        with suppress(RequestError):
            await self.replicas()
        return self.is_draining or self._is_being_deleted

    async def replicas(self) -> int:
        """How many are running. Raises if none is, unless the model has only scaled to zero."""
        self.refuse_if_draining()
        if not self._lookup or (
            self._lookup.done() and time.monotonic() > self._asked_at + _FRESH_S
        ):
            self._asked_at = time.monotonic()
            self._lookup = asyncio.ensure_future(asyncio.to_thread(self._count))
        # Replicas go on serving while the controller restarts, so a known answer is not delayed.
        known = self._without_the_controller()
        waited_s = time.monotonic() - self._asked_at
        patience_s = _TIMEOUT_S if known is None else max(_FRESH_S - waited_s, 0)
        try:
            count = await asyncio.wait_for(asyncio.shield(self._lookup), patience_s)
            self._last_count = count
        except (TimeoutError, *REPLICA_ERRORS):
            count = known
        if count is None:
            raise RequestError("No model replica is ready.", Fault.UNAVAILABLE)
        return count

    def _without_the_controller(self) -> int | None:
        routed = self._placement.replica_count
        if routed is None:
            return self._last_count
        return routed if routed or self._may_sleep else None

    def _count(self) -> int | None:
        application = serve.status().applications.get(self._application)
        self._is_being_deleted = application is None or application.status == "DELETING"
        model = application.deployments.get(self._model) if application else None
        if model is None:
            return None
        running = sum(n for state, n in model.replica_states.items() if state in _SERVING)
        asleep = self._may_sleep and model.status in ("HEALTHY", "UPSCALING", "DOWNSCALING")
        return running if running or asleep else None

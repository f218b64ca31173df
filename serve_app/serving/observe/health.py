"""Whether the model can answer. Serve's controller is asked, so that no replica is woken."""

import asyncio
import time

from ray import serve

from serve_app.errors import Fault, RequestError
from serve_app.serving.wire.link import REPLICA_ERRORS

_FRESH_S = 1.0
_TIMEOUT_S = 5.0
_SERVING = ("RUNNING", "UPDATING")  # the second is taking a new `user_config`


class Health:
    def __init__(self, model: str, may_sleep: bool) -> None:
        self._model = model
        self._application = serve.get_replica_context().app_name
        self._may_sleep = may_sleep
        self._lookup: asyncio.Future[int | None] | None = None
        self._asked_at = 0.0
        self.is_draining = False

    def refuse_if_draining(self) -> None:
        if self.is_draining:
            raise RequestError("The server is shutting down.", Fault.UNAVAILABLE)

    async def replicas(self) -> int:
        """How many are running. Raises if none is, unless the model has only scaled to zero."""
        self.refuse_if_draining()
        if not self._lookup or (
            self._lookup.done() and time.monotonic() > self._asked_at + _FRESH_S
        ):
            self._asked_at = time.monotonic()
            self._lookup = asyncio.ensure_future(asyncio.to_thread(self._count))
        try:
            count = await asyncio.wait_for(asyncio.shield(self._lookup), _TIMEOUT_S)
        except (TimeoutError, *REPLICA_ERRORS):
            raise RequestError("Serve's controller does not answer.", Fault.UNAVAILABLE) from None
        if count is None:
            raise RequestError("No model replica is ready.", Fault.UNAVAILABLE)
        return count

    def _count(self) -> int | None:
        application = serve.status().applications.get(self._application)
        model = application.deployments.get(self._model) if application else None
        if model is None:
            return None
        running = sum(n for state, n in model.replica_states.items() if state in _SERVING)
        asleep = self._may_sleep and model.status in ("HEALTHY", "UPSCALING", "DOWNSCALING")
        return running if running or asleep else None

"""The Model deployment when the settings name someone's handler.py."""

import asyncio
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ray import serve

from serve_app.errors import RequestError
from serve_app.files.resolve import Resolved, resolve
from serve_app.runtime.user_handler import UserHandler
from serve_app.serving.observe.logs import starting_up
from serve_app.serving.replica.watchdog import start_watchdog
from serve_app.serving.wire.messages import MODEL
from serve_app.settings import Settings


@serve.deployment(name=MODEL, max_ongoing_requests=1)
class HandlerModel:
    def __init__(
        self, handler: str, settings: Settings, resolved: Resolved | None, num_gpus: float
    ) -> None:
        # One thread for everything: a call whose client has left still runs to its end.
        self._thread = ThreadPoolExecutor(1, "handler")
        with starting_up():
            if settings.require_gpu:
                from serve_app.runtime.gpus import usable_gpus

                usable_gpus(math.ceil(num_gpus), is_required=True)
            model = (resolved or resolve(settings)).model
            self._handler = self._thread.submit(UserHandler, handler, model).result()
        start_watchdog(settings.limits.stuck_after_s)

    async def ask(self, method: str, payload: dict[str, Any]) -> object:
        """As `Model.ask`, for a method of the UserHandler."""
        call = self._thread.submit(getattr(self._handler, method), payload)
        try:
            return await asyncio.wrap_future(call)
        except RequestError as error:
            return error

    async def update_outcome(self) -> None:
        """It takes no `user_config`, so there is none to refuse."""

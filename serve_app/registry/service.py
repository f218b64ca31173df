"""The registry as another process runs it. That one need not import Ray Serve, which is slow."""

import threading
from typing import Any

from serve_app.errors import PeftServeError
from serve_app.registry.link import scratch_state
from serve_app.registry.state_dir import StateDir, state_place
from serve_app.registry.writer import Registry


class RegistryActor:
    def __init__(self, place: tuple[str | None, str, str] | None, release_id: str) -> None:
        self._place = place
        self._release_id = release_id
        self._registry: Registry | None = None
        self._opening = threading.Lock()

    def call(self, method: str, *arguments: object) -> Any:
        """Our errors are returned, so that they reach the caller as they are."""
        try:
            return getattr(self._opened(), method)(*arguments)
        except PeftServeError as error:
            return error

    def _opened(self) -> Registry:
        with self._opening:
            if self._registry is None and self._place:
                self._registry = Registry(StateDir(state_place(*self._place)))
            elif self._registry is None:
                self._registry = Registry(scratch_state(self._release_id))
            return self._registry

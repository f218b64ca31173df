"""What a replica has of the registry."""

import logging
import threading
import time
import uuid
from collections.abc import Callable
from typing import Self

from serve_app.errors import PeftServeError
from serve_app.files.scratch import scratch_folder
from serve_app.registry.state_dir import StateDir
from serve_app.registry.table import Presence, Release, Table
from serve_app.registry.writer import Registry

logger = logging.getLogger(__name__)

_RETRY_S = 0.25


def new_release_id() -> str:
    return f"{time.time_ns():020}-{uuid.uuid4().hex[:8]}"


def scratch_state(release_id: str) -> StateDir:
    """For a release that loads nothing by request, and so has nothing to keep for a later one."""
    return StateDir(str(scratch_folder("registries", release_id)))


class RegistryLink:
    """It has a copy of the table, which a thread keeps current. Reading never waits."""

    def __init__(self, registry: Registry, release_id: str, is_shared: bool = True) -> None:
        self.registry = registry
        self.release_id = release_id
        self.is_shared = is_shared
        """Whether other replicas may need the files that this one reads."""
        self.table = Table()
        self.on_change: Callable[[], None] = lambda: None
        """Called with each new table in place. Changes wait for it, so it must be quick."""
        self._id = uuid.uuid4().hex
        self._presence: Presence | None = None
        """It goes with each question, so that a registry that restarts learns it again."""
        self._has_asked = threading.Event()
        self._error: PeftServeError | None = None
        self._is_closed = False
        threading.Thread(target=self._follow, name="registry", daemon=True).start()

    @classmethod
    def alone(cls) -> Self:
        """A registry in this process, for a model without Ray."""
        release_id = new_release_id()
        return cls(Registry(scratch_state(release_id)), release_id, is_shared=False)

    @property
    def release(self) -> Release:
        return self.table.release(self.release_id)

    def wait_for_the_table(self) -> None:
        """Raises if every question so far has failed."""
        self._has_asked.wait()
        if self._error and not self.table.serial:
            raise self._error

    def check_in(self, base_version: str, has_started: bool) -> None:
        presence = Presence(self.release_id, base_version, has_started)
        self.registry.check_in(self._id, presence)
        self._presence = presence

    def close(self) -> None:
        self._is_closed = True

    def _follow(self) -> None:
        while not self._is_closed:
            try:
                table = self.registry.watch(self._id, self.table.serial, self._presence)
            except PeftServeError as error:
                self._error = error
                self._has_asked.set()
                logger.warning("Names stay as they are, since the registry is away. %s", error)
                time.sleep(_RETRY_S)
                continue
            if table and not self._is_closed:
                self.table = table
                self.on_change()
            self._has_asked.set()
        self.registry.leave(self._id)

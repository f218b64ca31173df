"""How each replica learns of a change, and how the registry knows that all of them have."""

import logging
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol

from serve_app.errors import PeftServeError
from serve_app.registry.table import Presence, Table

logger = logging.getLogger(__name__)

_POLL_S = 2
_GONE_AFTER_S = 5
_RETRY_S = 0.25
_STILL_THERE_S = _POLL_S + _GONE_AFTER_S


class Announcements:
    """The registry's side. A follower's next question shows that it has taken the last answer."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self._seen: dict[str, tuple[str, float]] = {}
        """For each follower, the serial that it has, and when it counts as gone."""
        self._changed = threading.Condition()

    def watch(self, follower: str, serial: str) -> Table | None:
        """The table once its serial is another, or None after a while."""
        with self._changed:
            self._seen[follower] = (serial, time.monotonic() + _STILL_THERE_S)
            self._changed.notify_all()
            self._changed.wait_for(lambda: self.table.serial != serial, _POLL_S)
            if follower in self._seen:
                self._seen[follower] = (serial, time.monotonic() + _GONE_AFTER_S)
            return None if self.table.serial == serial else self.table

    def leave(self, follower: str) -> None:
        with self._changed:
            self._seen.pop(follower, None)
            self._changed.notify_all()

    def followers(self) -> set[str]:
        with self._changed:
            now = time.monotonic()
            self._seen = {name: seen for name, seen in self._seen.items() if seen[1] > now}
            return set(self._seen)

    def announce(self, table: Table) -> None:
        """Returns once every follower that is still there has the table."""
        with self._changed:
            self.table = table
            self._changed.notify_all()
            while any(self._seen[name][0] != table.serial for name in self.followers()):
                self._changed.wait(_RETRY_S)


class Watched(Protocol):
    def watch(self, follower: str, serial: str, presence: Presence | None) -> Table | None: ...

    def leave(self, follower: str) -> None: ...


class Follower:
    """A replica's side: a copy of the table, which a thread keeps current. Reading never waits."""

    def __init__(self, registry: Watched) -> None:
        self.id = uuid.uuid4().hex
        self.table = Table()
        self.presence: Presence | None = None
        """It goes with each question, so that a registry that restarts learns it again."""
        self.on_change: Callable[[], None] = lambda: None
        """Called with each new table in place. Changes wait for it, so it must be quick."""
        self._registry = registry
        self._first = Future[None]()
        self._is_closed = False
        threading.Thread(target=self._follow, name="registry", daemon=True).start()

    def wait_for_the_table(self) -> None:
        self._first.result()

    def close(self) -> None:
        self._is_closed = True

    def _follow(self) -> None:
        while not self._is_closed:
            try:
                table = self._registry.watch(self.id, self.table.serial, self.presence)
            except PeftServeError as error:
                if not self._first.done():
                    self._first.set_exception(error)
                logger.warning("Names stay as they are, since the registry is away. %s", error)
                time.sleep(_RETRY_S)
                continue
            if table and not self._is_closed:
                self.table = table
                self.on_change()
            if not self._first.done():
                self._first.set_result(None)
        self._registry.leave(self.id)

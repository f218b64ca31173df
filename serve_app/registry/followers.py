"""How the registry tells each replica of a change, and knows that all of them have it."""

import threading
import time

from serve_app.registry.table import Table

_POLL_S = 2
_GONE_AFTER_S = 5
_RETRY_S = 0.25
_STILL_THERE_S = _POLL_S + _GONE_AFTER_S


class Announcements:
    """A follower's next question shows that it has taken the last answer."""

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

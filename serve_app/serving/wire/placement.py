"""Choose each row's replica: one that holds its adapter, unless that one is much busier."""

import math
import random
import threading
import time
import zlib
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

from cachetools import TTLCache

from serve_app.messages import RowSpec, plain_adapter_name
from serve_app.serving.wire.messages import ADAPTERS, ROWS

_SLACK_ROWS = 8  # a batch this small runs about as fast as one row
_UNTIL_REPORTED_S = 5


def adapter_key(name: str | None) -> int:
    """Short, whatever a client sent. A collision costs at most one load."""
    return zlib.crc32(plain_adapter_name(name).encode(errors="replace"))


class _Replica:
    """Its last report, and what has been sent to it since."""

    def __init__(self) -> None:
        self.report: Mapping[str, Any] = {}
        self.rows = 0
        self.adapters = frozenset[int]()
        self._sent = TTLCache[int, None](math.inf, _UNTIL_REPORTED_S, time.monotonic)

    def holds(self, key: int) -> bool:
        return key in self.adapters or key in self._sent

    def add(self, key: int) -> None:
        self.rows += 1
        self._sent[key] = None


class Placement:
    """The ingress splits groups with it, and Serve's router, on its own thread, feeds it."""

    def __init__(self) -> None:
        self._replicas: dict[str, _Replica] = {}
        self._lock = threading.Lock()
        self.replica_count: int | None = None
        """None until the router has heard of any."""

    def update(self, reports: Mapping[str, Mapping[str, Any]]) -> None:
        with self._lock:
            self._replicas = {name: self._replicas.get(name) or _Replica() for name in reports}
            self.replica_count = len(reports)
            for name, report in reports.items():
                replica = self._replicas[name]
                if replica.report != report:
                    replica.report = report
                    replica.rows = report.get(ROWS, 0)
                    replica.adapters = frozenset(report.get(ADAPTERS, ()))

    def split(self, specs: list[RowSpec], by_adapter: bool) -> dict[str | None, list[RowSpec]]:
        """The rows for each replica, or for None while there is none.

        A group stays whole, on the emptiest replica, but for rows whose adapters are elsewhere.
        """
        parts: dict[str | None, list[RowSpec]] = {}
        with self._lock:
            ranked = self._emptiest_first()
            if not ranked:
                return {None: specs}
            replicas = self._replicas
            for spec in specs:
                key = adapter_key(spec.adapter)
                chosen = ranked[0]
                holder = next((name for name in ranked if replicas[name].holds(key)), chosen)
                if by_adapter and replicas[holder].rows < 2 * replicas[chosen].rows + _SLACK_ROWS:
                    chosen = holder
                replicas[chosen].add(key)
                parts.setdefault(chosen, []).append(spec)
        return parts

    def rank(self, preferred: str | None, specs: Iterable[RowSpec]) -> list[str]:
        """All replicas, the best first. Rows whose replica is not there count towards that one."""
        with self._lock:
            ranked = self._emptiest_first()
            if preferred in self._replicas:
                return sorted(ranked, key=lambda name: name != preferred)
            if ranked:
                for spec in specs:
                    self._replicas[ranked[0]].add(adapter_key(spec.adapter))
        return ranked

    def _emptiest_first(self) -> list[str]:
        loads = {n: (r.rows, len(r.adapters), random.random()) for n, r in self._replicas.items()}
        return sorted(loads, key=loads.__getitem__)


@cache
def placement_of(application: str, deployment: str) -> Placement:
    """Serve makes the router itself, so this is where it and the ingress meet."""
    return Placement()

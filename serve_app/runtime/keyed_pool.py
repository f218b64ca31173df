"""A thread pool in which the work of one key never takes more than one thread."""

import threading
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor


class KeyedPool:
    def __init__(self, threads: int, name: str) -> None:
        self._pool = ThreadPoolExecutor(threads, name)
        self._queues: dict[Hashable, deque[Callable[[], None]]] = {}
        self._lock = threading.Lock()

    def submit(self, key: Hashable, work: Callable[[], None]) -> None:
        """`work` runs after the key's earlier work, and must not raise."""
        with self._lock:
            if key not in self._queues:
                self._pool.submit(self._drain, key)
                self._queues[key] = deque()
            self._queues[key].append(work)

    def shutdown(self) -> None:
        self._pool.shutdown()

    def _drain(self, key: Hashable) -> None:
        while True:
            with self._lock:
                if not self._queues[key]:
                    del self._queues[key]
                    return
                work = self._queues[key].popleft()
            work()

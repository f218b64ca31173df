"""Keep the adapters that ran most recently on the device, within a budget of bytes."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from weakref import WeakKeyDictionary

from serve_app.adapters.adapter import LoweredAdapter
from serve_app.engine.kernels.weights import DeviceAdapter
from serve_app.messages import BASE_NAME


class AdapterCache:
    """A step's Batch holds the adapters that it uses, so they outlast an eviction meanwhile."""

    def __init__(
        self,
        to_device: Callable[[LoweredAdapter], DeviceAdapter],
        max_running: int,
        max_bytes: int,
    ) -> None:
        self.used_bytes = 0
        self._to_device = to_device
        self._max_running = max_running
        self._max_bytes = max_bytes
        self._held: OrderedDict[str, tuple[DeviceAdapter, int]] = OrderedDict()  # oldest first
        self._sizes = WeakKeyDictionary[LoweredAdapter, int]()
        self._lock = threading.Lock()  # only `forget` comes from other threads

    def fit(self, adapters: Collection[LoweredAdapter]) -> bool:
        """Whether these may run together. One adapter may always run, whatever its size."""
        sizes = {each.digest: self._size(each) for each in adapters if each.digest != BASE_NAME}
        if len(sizes) <= 1:
            return True
        return len(sizes) <= self._max_running and sum(sizes.values()) <= self._max_bytes

    def fetch(self, adapters: Sequence[LoweredAdapter]) -> list[DeviceAdapter]:
        """Those that are not on the device yet replace the ones that ran longest ago."""
        wanted = {adapter.digest: adapter for adapter in adapters}
        with self._lock:
            for digest, adapter in wanted.items():
                if digest not in self._held:
                    size = self._size(adapter)
                    self._shrink_to(self._max_bytes - size, keep=wanted)
                    self._held[digest] = (self._to_device(adapter), size)
                    self.used_bytes += size
                self._held.move_to_end(digest)
            return [self._held[adapter.digest][0] for adapter in adapters]

    def forget(self, digest: str) -> None:
        with self._lock:
            if digest in self._held:
                self._drop(digest)

    def drop_all_but(self, adapters: Collection[LoweredAdapter]) -> None:
        with self._lock:
            self._shrink_to(0, keep={adapter.digest for adapter in adapters})

    def _shrink_to(self, size: int, keep: Collection[str]) -> None:
        """The base takes no room, and recorded steps point at its table."""
        for digest in list(self._held):
            if self.used_bytes <= size:
                return
            if digest not in keep and digest != BASE_NAME:
                self._drop(digest)

    def _drop(self, digest: str) -> None:
        _, size = self._held.pop(digest)
        self.used_bytes -= size

    def _size(self, adapter: LoweredAdapter) -> int:
        if adapter not in self._sizes:
            self._sizes[adapter] = adapter.nbytes
        return self._sizes[adapter]

"""Keep the adapters that ran most recently on the device, within a budget of bytes."""

import threading
from collections import OrderedDict
from collections.abc import Collection, Sequence
from weakref import WeakKeyDictionary, WeakValueDictionary

from serve_app.adapters.adapter import BlendedAdapter, LoweredAdapter
from serve_app.engine.kernels.weights import DeviceAdapter
from serve_app.engine.model.blends import blend_on_device
from serve_app.engine.model.modules import AdaptableModules
from serve_app.messages import BASE_NAME


class AdapterCache:
    """A step's Batch holds the adapters that it uses, so they outlast an eviction meanwhile."""

    def __init__(
        self,
        modules: AdaptableModules,
        max_running: int,
        max_bytes: int,
    ) -> None:
        self.used_bytes = 0
        self._modules = modules
        self._in_blends = WeakValueDictionary[str, DeviceAdapter]()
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
                    self._held[digest] = (self._bring(adapter), size)
                    self.used_bytes += size
                self._held.move_to_end(digest)
            return [self._held[adapter.digest][0] for adapter in adapters]

    def forget(self, digest: str) -> None:
        with self._lock:
            if digest in self._held:
                self._drop(digest)

    def drop_all_but(self, digests: Collection[str]) -> None:
        with self._lock:
            self._shrink_to(0, keep=digests)

    def _bring(self, adapter: LoweredAdapter) -> DeviceAdapter:
        if not isinstance(adapter, BlendedAdapter):
            return self._modules.to_device(adapter)
        parts = []
        for part, weight in adapter.parts:
            held = self._held.get(part.digest)
            moved = held[0] if held else self._in_blends.get(part.digest)
            moved = self._in_blends[part.digest] = moved or self._modules.to_device(part)
            parts.append((moved, weight))
        return blend_on_device(parts, self._modules.kernels)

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

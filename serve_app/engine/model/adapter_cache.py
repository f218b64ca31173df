"""Keep the adapters that ran most recently on the device, within a budget of bytes."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from weakref import WeakKeyDictionary

from serve_app.adapters.adapter import Adapter
from serve_app.engine.kernels.weights import DeviceAdapter
from serve_app.messages import BASE_NAME


class AdapterCache:
    def __init__(
        self, to_device: Callable[[Adapter], DeviceAdapter], max_adapters: int, max_bytes: int
    ) -> None:
        self.used_bytes = 0
        self._to_device = to_device
        self._max_adapters, self._max_bytes = max_adapters, max_bytes
        self._base: DeviceAdapter | None = None
        self._held: OrderedDict[str, tuple[DeviceAdapter, int]] = OrderedDict()  # oldest first
        self._sizes = WeakKeyDictionary[Adapter, int]()

    def fit(self, adapters: Collection[Adapter]) -> bool:
        """Whether these may run together. One adapter may always run, whatever its size."""
        sizes = {a.digest: self._size(a) for a in adapters if a.digest != BASE_NAME}
        return len(sizes) <= 1 or self._within_budget(len(sizes), sum(sizes.values()))

    def fetch(self, adapters: Sequence[Adapter]) -> list[DeviceAdapter]:
        """Those that are not on the device yet replace the ones that ran longest ago."""
        wanted = {adapter.digest: adapter for adapter in adapters}
        if (base := wanted.pop(BASE_NAME, None)) and self._base is None:
            self._base = self._to_device(base)
        for digest in wanted.keys() & self._held.keys():
            self._held.move_to_end(digest)
        for digest in wanted.keys() - self._held.keys():
            size = self._size(wanted[digest])
            self._make_room(size, keep=wanted)
            self._held[digest] = self._to_device(wanted[digest]), size
            self.used_bytes += size
        placed = {digest: self._held[digest][0] for digest in wanted}
        if self._base:
            placed[BASE_NAME] = self._base
        return [placed[adapter.digest] for adapter in adapters]

    def drop_all_but(self, adapters: Collection[Adapter]) -> None:
        self._make_room(self._max_bytes + 1, keep={adapter.digest for adapter in adapters})

    def _make_room(self, size: int, keep: Collection[str]) -> None:
        for digest in [digest for digest in self._held if digest not in keep]:
            if self._within_budget(len(self._held) + 1, self.used_bytes + size):
                return
            self.used_bytes -= self._held.pop(digest)[1]

    def _within_budget(self, count: int, size: int) -> bool:
        return count <= self._max_adapters and size <= self._max_bytes

    def _size(self, adapter: Adapter) -> int:
        if adapter not in self._sizes:
            self._sizes[adapter] = sum(tensor.nbytes for tensor in adapter.tensors())
        return self._sizes[adapter]

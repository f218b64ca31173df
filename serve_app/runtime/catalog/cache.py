"""The versions that a replica has loaded. It knows no names."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Set
from dataclasses import dataclass, field

from serve_app.engine.faults import is_out_of_memory
from serve_app.engine.process import release_freed_memory
from serve_app.errors import LoadError
from serve_app.files.locate import Artifact
from serve_app.runtime.loaded import LoadedAdapter
from serve_app.runtime.served_model import ServedModel

_LOAD_LOCKS = 64


@dataclass(frozen=True)
class Version:
    """One state of one adapter, and the way to its files."""

    name: str
    """What its answers and errors call it."""
    key: Hashable
    fetch: Callable[[], Artifact] = field(compare=False)
    may_be_untrained: bool = field(default=False, compare=False)
    """A policy's first version has not been trained yet."""


class VersionCache:
    """Any thread may use it. Each lease needs its `release`, and until then nothing is freed."""

    def __init__(self, model: ServedModel, capacity: int) -> None:
        self.pinned: Set[Version] = frozenset()
        """These are never evicted."""
        self._model = model
        self._capacity = capacity
        self._loaded: OrderedDict[Version, LoadedAdapter] = OrderedDict()  # least recent first
        self._leases = Counter[LoadedAdapter]()
        self._discarded: set[LoadedAdapter] = set()
        self._lock = threading.RLock()
        self._load_locks = [threading.Lock() for _ in range(_LOAD_LOCKS)]

    @property
    def in_use(self) -> int:
        return len(self._leases)

    def contents(self) -> dict[Version, LoadedAdapter]:
        with self._lock:
            return dict(self._loaded)

    def lease_if_loaded(self, version: Version) -> LoadedAdapter | None:
        with self._lock:
            loaded = self._loaded.get(version)
            if loaded:
                self._loaded.move_to_end(version)
                self._leases[loaded] += 1
            return loaded

    def lease(self, version: Version, load: Callable[[Version], LoadedAdapter]) -> LoadedAdapter:
        with self._load_locks[hash(version) % _LOAD_LOCKS]:  # so that a burst loads it once
            return self.lease_if_loaded(version) or self.add(version, load(version))

    def add(self, version: Version, loaded: LoadedAdapter) -> LoadedAdapter:
        """Returns a lease on it, or on the same version if that was here already."""
        with self._lock:
            kept = self._loaded.setdefault(version, loaded)
            self._leases[kept] += 1
            return kept

    def release(self, loaded: LoadedAdapter) -> None:
        with self._lock:
            self._leases[loaded] -= 1
            if self._leases[loaded]:
                return
            del self._leases[loaded]
            if loaded in self._discarded:
                self._discarded.remove(loaded)
                loaded.forget()
            self._evict(self._capacity)

    def discard(self, version: Version) -> None:
        """Free it, once its rows have ended."""
        with self._lock:
            loaded = self._loaded.pop(version, None)
            if loaded is None:
                return
            if loaded in self._leases:
                self._discarded.add(loaded)
            else:
                loaded.forget()

    def making_room(self, load: Callable[[], LoadedAdapter]) -> LoadedAdapter:
        """If memory runs out, every idle adapter is evicted, and `load` is called once more."""
        for _ in range(2):
            try:
                return load()
            except Exception as error:
                cause = error.__cause__ if isinstance(error, LoadError) else error
                if not (isinstance(cause, Exception) and is_out_of_memory(cause)):
                    raise
            with self._lock:
                self._evict(0)
            release_freed_memory()
        raise LoadError("There is too little memory for it, even with no idle adapter loaded.")

    def _evict(self, most: int) -> None:
        """Keep the most recent idle adapters, up to this count and within the budget of bytes."""
        idle = [
            (version, loaded)
            for version, loaded in reversed(self._loaded.items())
            if loaded not in self._leases and version not in self.pinned
        ]
        held = 0
        for count, (version, loaded) in enumerate(idle, 1):
            held += loaded.nbytes
            if count > most or (count > 1 and held > self._model.adapter_bytes):
                self.discard(version)

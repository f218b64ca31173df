"""Objects of which every rank has its own. A message names them, and does not copy them."""

import io
import pickle
import weakref
from collections import deque
from collections.abc import Hashable
from typing import Any


class Twins:
    def __init__(self) -> None:
        self._keys: dict[int, Hashable] = {}
        self._objects = weakref.WeakValueDictionary[Hashable, object]()
        self._freed = deque[Hashable]()

    def __contains__(self, twin: object) -> bool:
        return id(twin) in self._keys

    def add(self, twin: object, key: Hashable) -> None:
        """Every rank gives its own the same key. It is not kept alive."""
        self._keys[id(twin)] = key
        self._objects[key] = twin
        weakref.finalize(twin, self._forget, id(twin))

    def take_freed(self) -> list[Hashable]:
        """The keys of those that have been freed here, which the other ranks can free too."""
        return [self._freed.popleft() for _ in range(len(self._freed))]

    def dumps(self, message: object) -> bytes:
        file = io.BytesIO()
        pickler: Any = pickle.Pickler(file)
        pickler.persistent_id = lambda value: self._keys.get(id(value))
        pickler.dump(message)
        return file.getvalue()

    def loads(self, message: bytes) -> Any:
        unpickler: Any = pickle.Unpickler(io.BytesIO(message))
        unpickler.persistent_load = self._objects.__getitem__
        return unpickler.load()

    def _forget(self, identity: int) -> None:
        self._freed.append(self._keys.pop(identity))

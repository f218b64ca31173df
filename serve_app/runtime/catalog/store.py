"""What all replicas of one application share. In a server, Ray's own key-value store holds it."""

from typing import Protocol


class Store(Protocol):
    """Each call is atomic, and is seen by every call that begins after it has returned."""

    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, value: bytes, overwrite: bool = True) -> bool:
        """Returns whether it was written."""

    def delete(self, key: str) -> None: ...

    def list(self, prefix: str) -> list[str]: ...


class MemoryStore:
    """For a model without Ray."""

    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}

    def get(self, key: str) -> bytes | None:
        return self._values.get(key)

    def put(self, key: str, value: bytes, overwrite: bool = True) -> bool:
        if overwrite:
            self._values[key] = value
        return self._values.setdefault(key, value) is value

    def delete(self, key: str) -> None:
        self._values.pop(key, None)

    def list(self, prefix: str) -> list[str]:
        return [key for key in self._values.copy() if key.startswith(prefix)]

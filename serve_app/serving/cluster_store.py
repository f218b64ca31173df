"""One application's part of the key-value store on Ray's head node.

It outlives every replica. It ends with the cluster, unless that keeps its state in Redis.
"""

import hashlib
import time

from ray import serve
from ray.experimental.internal_kv import internal_kv_get_gcs_client

from serve_app.settings import Settings

_TIMEOUT_S = 30
_PAUSED = b"paused"


class ClusterStore:
    """A `runtime.catalog.store.Store`, which also knows whether the application is paused."""

    def __init__(self, settings: Settings) -> None:
        # Another model under the same application's name must not find this one's adapters.
        owner = (serve.get_replica_context().app_name, settings.model, settings.base_model)
        self._space = f"peft-serve-{hashlib.sha256(ascii(owner).encode()).hexdigest()}".encode()
        self._longest_pause_s = settings.limits.deadline_s
        self._client = internal_kv_get_gcs_client()

    def get(self, key: str) -> bytes | None:
        value: bytes | None = self._client.internal_kv_get(_encoded(key), self._space, _TIMEOUT_S)
        return value

    def put(self, key: str, value: bytes, overwrite: bool = True) -> bool:
        is_new = self._client.internal_kv_put(
            _encoded(key), value, overwrite, self._space, _TIMEOUT_S
        )
        return bool(is_new or overwrite)

    def delete(self, key: str) -> None:
        self._client.internal_kv_del(_encoded(key), False, self._space, _TIMEOUT_S)

    def list(self, prefix: str) -> list[str]:
        keys = self._client.internal_kv_keys(_encoded(prefix), self._space, _TIMEOUT_S)
        return [key.decode() for key in keys]

    async def is_paused(self) -> bool:
        until = await self._client.async_internal_kv_get(_PAUSED, self._space, _TIMEOUT_S)
        return time.time() < float(until or 0)

    async def set_paused(self, is_paused: bool) -> None:
        """A pause ends by itself, in case its trainer has died."""
        value = str(time.time() + self._longest_pause_s).encode() if is_paused else b""
        await self._client.async_internal_kv_put(_PAUSED, value, True, self._space, _TIMEOUT_S)


def _encoded(key: str) -> bytes:
    return key.encode(errors="replace")

"""The private parts of Ray. See `serve_app/private`."""

from typing import Any

import ray
from ray import serve
from ray._private.ray_logging import global_worker_stdstream_dispatcher as worker_output
from ray.experimental.internal_kv import internal_kv_get_gcs_client
from ray.serve.context import _get_global_client, _get_serve_request_context

__all__ = ["worker_output"]


def serve_client() -> Any:
    """None while Serve has not started."""
    return (
        _get_global_client(raise_if_no_controller_running=False) if ray.is_initialized() else None
    )


def request_id() -> str:
    return _get_serve_request_context().request_id


def autoscaling_config() -> Any:
    """That of this replica's deployment."""
    return serve.get_replica_context()._deployment_config.autoscaling_config


def store(namespace: bytes, key: str, value: bytes) -> None:
    """In the key-value store on Ray's head."""
    internal_kv_get_gcs_client().internal_kv_put(key.encode(), value, True, namespace)


async def stored(namespace: bytes, key: str, timeout_s: float) -> Any:
    client = internal_kv_get_gcs_client()
    return await client.async_internal_kv_get(key.encode(), namespace, timeout_s)


def deployment_of(router: Any) -> tuple[str, str]:
    """Its application's name, and its own."""
    return router._deployment_id.app_name, router._deployment_id.name

"""Serve's own settings. By default it wakes ten times a second, on the cores that a model needs."""

from typing import Any

CONTROLLER_ENVIRONMENT = {
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "2000",
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "120",  # on a busy machine, 5 kills a starting proxy
    "RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH": "serve_app.serving.quiet.quieten",
    "PYTHONWARNINGS": "ignore:This API is deprecated",  # Serve's controller calls one of Ray's
    "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": "serve_app.serving.request_ids.proxy_middlewares",
}
"""The proxy and the replicas inherit it. serve_config.yaml holds the same values."""


def controller_options(**variables: str) -> dict[str, Any]:
    return {"runtime_env": {"env_vars": CONTROLLER_ENVIRONMENT | variables}}


CONTROLLER_OPTIONS = controller_options()

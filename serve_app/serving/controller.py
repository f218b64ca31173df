"""Serve's own pace. By default it wakes ten times a second, on the cores that a CPU model needs."""

CONTROLLER_ENVIRONMENT = {
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "2000",
}
"""The proxy and the replicas inherit it. serve_config.yaml holds the same values."""

CONTROLLER_OPTIONS = {"runtime_env": {"env_vars": CONTROLLER_ENVIRONMENT}}

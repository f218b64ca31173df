"""Build the application from the `args` of a Serve config."""

import ipaddress
import logging
from collections.abc import Mapping
from typing import Any

import ray
from ray.serve import Application, Deployment
from ray.serve.context import _get_global_client

from serve_app.preflight import check_files, pin_revisions
from serve_app.serving.http.access import KEY_VARIABLE, key_digest
from serve_app.serving.ingress import Ingress
from serve_app.serving.replica.handler_model import HandlerModel
from serve_app.serving.replica.model import Model
from serve_app.serving.scaling import PlacementRouter, scale_on_rows
from serve_app.settings import Settings, parse_settings

logger = logging.getLogger(__name__)

_MOST_AUTO_CPUS = 16


def build(args: Mapping[str, Any]) -> Application:
    """HTTP -> Ingress (`@serve.batch`) -> Model (`num_gpus` each, autoscaled)."""
    settings = parse_settings(args)
    check_files(settings)
    settings = pin_revisions(settings).model_copy(update={"api_key_sha256": key_digest(settings)})
    _warn_if_exposed(settings)

    resources = _replica_resources(settings)
    autoscaling = settings.autoscaling.model_dump(exclude_none=True)
    drain_s = settings.limits.deadline_s
    if settings.handler:
        model = _options(
            HandlerModel,
            ray_actor_options=resources,
            autoscaling_config=autoscaling,
            graceful_shutdown_timeout_s=drain_s,
        ).bind(settings.handler, settings, resources["num_gpus"])
    else:
        model = _options(
            Model,
            ray_actor_options=resources,
            autoscaling_config={**autoscaling, "policy": {"policy_function": scale_on_rows}},
            user_config={},  # the replica loads its adapters in `reconfigure`
            request_router_config={
                "request_router_class": PlacementRouter,
                "request_routing_stats_period_s": 1,
            },
            graceful_shutdown_timeout_s=drain_s,
        ).bind(settings, resources["num_gpus"])
    return _options(
        Ingress, num_replicas=settings.ingress_replicas, graceful_shutdown_timeout_s=drain_s
    ).bind(settings, model)


def _options(deployment: Any, **options: Any) -> Deployment:
    """To a type checker, a class under `@serve.deployment` is still the plain class."""
    configured: Deployment = deployment.options(**options)
    return configured


def _replica_resources(settings: Settings) -> dict[str, float]:
    if not ray.is_initialized() and "auto" in (settings.num_gpus, settings.num_cpus):
        ray.init()  # as `serve.run` is about to; `auto` needs to see the cluster
    nodes = [n["Resources"] for n in ray.nodes() if n["Alive"]] if ray.is_initialized() else []
    most_gpus = max((node.get("GPU", 0) for node in nodes), default=0)
    most_cpus = max((node.get("CPU", 0) for node in nodes), default=0)
    gpus = min(most_gpus, 1) if settings.num_gpus == "auto" else settings.num_gpus
    cpus = settings.num_cpus
    if cpus == "auto":
        cpus = 1 if gpus else max(1, min(most_cpus, _MOST_AUTO_CPUS))
    for key, wanted, most in (("num_gpus", gpus, most_gpus), ("num_cpus", cpus, most_cpus)):
        if nodes and wanted > most:
            logger.warning(
                "`%s` is %g, and no node of this cluster has more than %g. The model cannot "
                "start until such a node joins. Add one, or lower `%s`.",
                *(key, wanted, most, key),
            )
    return {"num_gpus": gpus, "num_cpus": cpus}


def _warn_if_exposed(settings: Settings) -> None:
    if settings.api_key_sha256 or not ray.is_initialized():
        return
    client = _get_global_client(raise_if_no_controller_running=False)
    host = client.http_config.host if client else None
    if host and not _is_loopback(host):
        logger.warning(
            "The server listens on %s with no API key, so anyone who can reach it can use it. "
            "Set %s.",
            *(host, KEY_VARIABLE),
        )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"

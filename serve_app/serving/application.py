"""Build the application from the `args` of a Serve config."""

import logging
from collections.abc import Mapping
from typing import Any

import ray
from ray.serve import Application, Deployment

from serve_app.errors import without_paths
from serve_app.files.hub import HubError, NotOnHubError
from serve_app.files.resolve import Resolved, resolve
from serve_app.findings import Code, Finding, enforce
from serve_app.serving.http.access import key_digest, refuse_if_exposed
from serve_app.serving.ingress import Ingress, listening_host
from serve_app.serving.replica.handler_model import HandlerModel
from serve_app.serving.replica.model import Model
from serve_app.serving.scaling import PlacementRouter, scale_on_rows
from serve_app.settings import Autoscaling, Settings, parse_settings

logger = logging.getLogger(__name__)

_MOST_AUTO_CPUS = 16
_MOST_AUTO_REPLICAS = 4

Node = Mapping[str, float]
"""Its resources, as Ray names them."""


def build(args: Mapping[str, Any]) -> Application:
    """HTTP -> Ingress (`@serve.batch`) -> Model (`num_gpus` each, autoscaled)."""
    settings = parse_settings(args)
    settings = settings.model_copy(update={"api_key_sha256": key_digest(settings)})
    resolved = _resolve_for_all_replicas(settings)
    nodes = _nodes(settings)
    refuse_if_exposed(listening_host(), settings)

    resources = _replica_resources(settings, nodes)
    autoscaling = settings.autoscaling.model_dump(exclude_none=True)
    autoscaling["max_replicas"] = _max_replicas(settings.autoscaling, resources, nodes)
    drain_s = settings.limits.deadline_s
    if settings.handler:
        model = _options(
            HandlerModel,
            ray_actor_options=resources,
            autoscaling_config=autoscaling,
            graceful_shutdown_timeout_s=drain_s,
        ).bind(settings.handler, settings, resolved, resources["num_gpus"])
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
        ).bind(settings, resolved, resources["num_gpus"])
    return _options(
        Ingress, num_replicas=settings.ingress_replicas, graceful_shutdown_timeout_s=drain_s
    ).bind(settings, model)


def _options(deployment: Any, **options: Any) -> Deployment:
    """To a type checker, a class under `@serve.deployment` is still the plain class."""
    configured: Deployment = deployment.options(**options)
    return configured


def _resolve_for_all_replicas(settings: Settings) -> Resolved | None:
    """None if the hub fails here, and `allow` lets each replica ask it for itself."""
    try:
        return resolve(settings)
    except HubError as error:
        if isinstance(error, NotOnHubError) and Code.UNPINNED_REVISION not in settings.allow:
            raise
        message = f"{without_paths(str(error))} So replicas might each find another commit."
    enforce([Finding(Code.UNPINNED_REVISION, message)], settings.allow)
    return None


def _nodes(settings: Settings) -> list[Node]:
    follows_the_cluster = "auto" in (settings.num_gpus, settings.num_cpus)
    if not ray.is_initialized():
        if settings.autoscaling.max_replicas and not follows_the_cluster:
            return []
        ray.init()  # as `serve.run` is about to
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _replica_resources(settings: Settings, nodes: list[Node]) -> dict[str, float]:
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


def _max_replicas(autoscaling: Autoscaling, resources: dict[str, float], nodes: list[Node]) -> int:
    """While Serve wants a replica that it cannot place, it updates none of the others."""
    if autoscaling.max_replicas:
        return autoscaling.max_replicas
    needs = {"GPU": resources["num_gpus"], "CPU": resources["num_cpus"]}
    places = 0
    for node in nodes:
        counts = (int(node.get(kind, 0) / need) for kind, need in needs.items() if need)
        places += min(counts, default=_MOST_AUTO_REPLICAS)
    at_start = autoscaling.initial_replicas or autoscaling.min_replicas
    return max(1, at_start, min(places, _MOST_AUTO_REPLICAS))

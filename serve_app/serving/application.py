"""Build the application from the `args` of a Serve config."""

import logging
import os
from collections.abc import Mapping
from typing import Any

from ray.serve import Application, Deployment

from serve_app.errors import without_paths
from serve_app.files.hub import HubError, NotOnHubError
from serve_app.files.resolve import Resolved, resolve
from serve_app.files.sources import local_path
from serve_app.findings import Code, Finding, enforce
from serve_app.registry.link import new_release_id
from serve_app.serving.base import BoundBase
from serve_app.serving.http.access import refuse_if_exposed
from serve_app.serving.ingress import Ingress, listening_host
from serve_app.serving.keys import key_digest
from serve_app.serving.registry_actor import RegistryAddress
from serve_app.serving.replica.handler_model import HandlerModel
from serve_app.serving.replica.model import Model
from serve_app.serving.resources import (
    Args,
    Node,
    applications_in_the_config,
    bases_in,
    live_nodes,
    max_replicas,
    replica_resources,
    why_not_all_start,
)
from serve_app.serving.scaling import PlacementRouter, scale_on_rows
from serve_app.serving.wire.messages import model_deployment
from serve_app.settings import Settings
from serve_app.settings.endpoint import parse_bases

logger = logging.getLogger(__name__)


def build(args: Mapping[str, Any]) -> Application:
    """HTTP -> Ingress (`@serve.batch`) -> a Model for each base (`num_gpus` each, autoscaled)."""
    bases = {
        name: settings.model_copy(update={"api_key_sha256": key_digest(settings)})
        for name, settings in parse_bases(args).items()
    }
    found = {name: _resolve_for_all_replicas(settings) for name, settings in bases.items()}
    first = next(iter(bases.values()))
    nodes = live_nodes(bases.values())
    refuse_if_exposed(listening_host(), first)

    sharing = [each for app in applications_in_the_config() or [args] for each in bases_in(app)]
    bound = [_bind_model(name, bases[name], found[name], nodes, sharing) for name in bases]
    shortage = why_not_all_start(bases, nodes, sharing)
    if shortage:
        logger.warning("%s They cannot all start until more nodes join.", shortage)
    drain_s = max(settings.limits.deadline_s for settings in bases.values())
    return _options(
        Ingress,
        num_replicas=first.ingress_replicas,
        user_config={},  # so that `reconfigure` tells its start from a change
        graceful_shutdown_timeout_s=drain_s,
    ).bind(bound)


def _bind_model(
    name: str, settings: Settings, resolved: Resolved | None, nodes: list[Node], sharing: list[Args]
) -> BoundBase:
    resources = replica_resources(settings, nodes, sharing)
    autoscaling = settings.autoscaling.model_dump(exclude_none=True)
    autoscaling["max_replicas"] = max_replicas(settings, resources, nodes, sharing)
    base = resolved.base.location if resolved else settings.base_model or settings.model
    registry = RegistryAddress(
        new_release_id(), os.path.abspath(base) if local_path(base) else base, name
    )
    drain_s = settings.limits.deadline_s
    model: Any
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
            name=model_deployment(name),
            ray_actor_options=resources,
            autoscaling_config={**autoscaling, "policy": {"policy_function": scale_on_rows}},
            user_config={},  # the replica loads its adapters in `reconfigure`
            request_router_config={
                "request_router_class": PlacementRouter,
                "request_routing_stats_period_s": 1,
            },
            graceful_shutdown_timeout_s=drain_s,
        ).bind(settings, resolved, resources["num_gpus"], registry)
    return BoundBase(settings, model, registry)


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

"""Gather the metrics of every replica, without waking a model that has scaled to zero."""

import asyncio
from collections.abc import Mapping
from typing import Any

from ray import serve
from ray.serve.handle import DeploymentHandle

from serve_app.serving.observe.metrics import Labels, Snapshot, exposition
from serve_app.serving.wire.link import REPLICA_ERRORS
from serve_app.serving.wire.messages import INGRESS, MODEL
from serve_app.settings import Settings

_TIMEOUT_S = 5  # Prometheus gives up after 10


class Scraper:
    def __init__(self, settings: Settings) -> None:
        context = serve.get_replica_context()
        self._asks_models = not settings.handler
        self._ingress = None
        if settings.ingress_replicas > 1:
            self._ingress = serve.get_deployment_handle(context.deployment, context.app_name)

    async def text(
        self, this_ingress: Snapshot, models: Mapping[str, DeploymentHandle[Any]], key: str | None
    ) -> bytes:
        """Only of these bases. With a `key`, the requests of other keys are left out."""

        def is_shown(labels: Labels) -> bool:
            is_own = key is None or labels.get("key", key) == key
            return is_own and labels.get("base", "") in {"", *models}

        asked = models if self._asks_models else {}
        ingresses, *replies = await asyncio.gather(*map(_ask_all, (self._ingress, *asked.values())))
        found = {(INGRESS, ""): list(dict([*ingresses, this_ingress]).items())}
        found |= {(MODEL, base): reply for base, reply in zip(asked, replies, strict=True)}
        return exposition(found, is_shown)


async def _ask_all(deployment: DeploymentHandle[Any] | None) -> list[Snapshot]:
    if deployment is None:
        return []
    try:
        calls = deployment.broadcast("metrics_snapshot")
        replies = await calls.results_async(timeout_s=_TIMEOUT_S, return_exceptions=True)
    except (TimeoutError, *REPLICA_ERRORS):
        return []
    return [reply for reply in replies if isinstance(reply, tuple)]

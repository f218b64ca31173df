"""Gather the metrics of every replica, without waking a model that has scaled to zero."""

import asyncio
from typing import Any

from ray import serve
from ray.serve.handle import DeploymentHandle

from serve_app.serving.observe.metrics import Snapshot, exposition
from serve_app.serving.wire.link import REPLICA_ERRORS
from serve_app.serving.wire.messages import INGRESS, MODEL
from serve_app.settings import Settings

_TIMEOUT_S = 5  # Prometheus gives up after 10


class Scraper:
    def __init__(self, settings: Settings, model: DeploymentHandle[Any]) -> None:
        context = serve.get_replica_context()
        self._model = None if settings.handler else model
        self._ingress = None
        if settings.ingress_replicas > 1:
            self._ingress = serve.get_deployment_handle(context.deployment, context.app_name)

    async def text(self, this_ingress: Snapshot) -> bytes:
        ingresses, models = await asyncio.gather(_ask_all(self._ingress), _ask_all(self._model))
        found = {INGRESS: list(dict([*ingresses, this_ingress]).items())}
        return exposition(found | {MODEL: models} if self._model else found)


async def _ask_all(deployment: DeploymentHandle[Any] | None) -> list[Snapshot]:
    if deployment is None:
        return []
    try:
        calls = deployment.broadcast("metrics_snapshot")
        replies = await calls.results_async(timeout_s=_TIMEOUT_S, return_exceptions=True)
    except (TimeoutError, *REPLICA_ERRORS):
        return []
    return [reply for reply in replies if isinstance(reply, tuple)]

"""What the ingress has of one base: its queue, its names, and the way to its replicas."""

from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ray.serve.handle import DeploymentHandle

from serve_app.files.adapter_sources import HubAdapters, folders_in
from serve_app.info import ModelInfo
from serve_app.messages import BASE_NAME, DEFAULT_NAME, RowSpec
from serve_app.serving.http.responses import deadline
from serve_app.serving.keys import Key
from serve_app.serving.observe.health import Health
from serve_app.serving.observe.metrics import RequestMetrics
from serve_app.serving.pauses import Pauses
from serve_app.serving.registry_actor import RegistryAddress, link_to_registry
from serve_app.serving.wire.link import REPLICA_ERRORS, ModelLink
from serve_app.serving.wire.placement import placement_of
from serve_app.serving.wire.queue import Place, Queue
from serve_app.settings import Settings

_OF_A_TRAINER = ("changes.", "info")
_INFO_TIMEOUT_S = 2


@dataclass(frozen=True)
class BoundBase:
    """What `build` gives the ingress. Serve turns the bound deployment into its handle."""

    settings: Settings
    model: DeploymentHandle[Any]
    registry: RegistryAddress


class Base:
    def __init__(self, bound: BoundBase, metrics: RequestMetrics) -> None:
        settings = self.settings = bound.settings
        model = self.model = bound.model
        self.name = bound.registry.name
        """Empty unless there are several."""
        self.link = ModelLink(model)
        self.placement = placement_of(model.app_name, model.deployment_name)
        may_sleep = settings.autoscaling.min_replicas == 0
        self.health = Health(model.deployment_name, self.placement, may_sleep)
        self.queue = Queue(settings.limits, partial(metrics.record_pending, self.name))
        self._folders = folders_in(settings.adapter_dir)
        self._hub = HubAdapters(settings.hub_adapters)
        # Following the registry also keeps it alive while the model has no replica.
        self._registry = None if settings.handler else link_to_registry(settings, bound.registry)
        self.pauses: Pauses | None = None
        """None unless the routes that change anything are on."""
        if self._registry and settings.takes_changes:
            self._registry.wait_for_the_table()
            self.pauses = Pauses(self._registry, model, self.health, settings.limits.deadline_s)

    @property
    def is_paused(self) -> bool:
        return bool(self.pauses and self.pauses.is_paused)

    def enter(self, key: Key, rows: int = 1, beams: int = 1) -> closing[Place]:
        self.health.refuse_if_draining()
        return closing(self.queue.enter(key.name, rows, beams))

    async def ask(self, key: Key, method: str, *arguments: object) -> Any:
        """What `method` of a replica's host returns, such as `tokenizers.tokenize`."""
        self.health.refuse_if_draining()
        limits = self.settings.limits
        # A trainer calls these during a pause, when the queue may be full and cannot drain.
        with nullcontext() if method.startswith(_OF_A_TRAINER) else self.enter(key):
            async with deadline(limits.deadline_s):
                return await self.link.ask(method, arguments, limits.max_retries)

    async def info(self, key: Key) -> ModelInfo:
        info: ModelInfo = await self.ask(key, "info", key.access(self.name))
        return info

    async def info_if_awake(self, key: Key) -> ModelInfo | None:
        """A broadcast wakes no replica."""
        with suppress(TimeoutError, *REPLICA_ERRORS):
            calls = self.model.broadcast("info", key.access(self.name))
            replies = await calls.results_async(timeout_s=_INFO_TIMEOUT_S, return_exceptions=True)
            return next((each for each in replies if isinstance(each, ModelInfo)), None)
        return None

    def names(self, key: Key) -> list[str]:
        """Those that the key may see, as far as they are known without a replica. It may block."""
        names = [DEFAULT_NAME, BASE_NAME, *self.settings.adapters, *self.settings.aliases]
        if self._registry:
            table = self._registry.table
            config = table.config(self._registry.release_id)
            names += [*config.adapters, *table.requested.adapters, *table.aliases(config)]
        names += sorted(self._folders.names())
        return list(filter(key.access(self.name).allows, dict.fromkeys(names)))

    def has(self, key: Key, name: str) -> bool:
        """It may block."""
        if self._hub.allows(name):
            return key.access(self.name).allows(name)
        return name in self.names(key)

    def own_name(self, name: str | None) -> str:
        """The name as this base's replicas know it."""
        if not name or name == self.name:
            return DEFAULT_NAME
        return name.removeprefix(f"{self.name}:") if self.name else name

    def addressed(self, row: RowSpec, key: Key) -> RowSpec:
        """The row as a replica takes it, with the key's rights."""
        priority = key.granted(row.caller.priority)
        return replace(
            row,
            adapter=self.own_name(row.adapter),
            blend=tuple((self.own_name(name), weight) for name, weight in row.blend),
            caller=replace(row.caller, priority=priority, access=key.access(self.name)),
        )

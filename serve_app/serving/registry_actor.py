"""Run the registry as one actor on Ray's head node.

All that it knows is in its folder. So when it is gone, whoever asks next starts another.
"""

import hashlib
import time
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import ray
from ray import serve
from ray.exceptions import RayActorError, RayError

from serve_app.errors import PassingError, PeftServeError, summary
from serve_app.registry.link import RegistryLink
from serve_app.registry.service import RegistryActor
from serve_app.registry.writer import Registry
from serve_app.settings import Settings

_ON_THE_HEAD = {"node:__internal_head__": 0.001}
_MOST_CALLS = 500  # each replica has one open at all times
_PATIENCE_S = 120
_RETRY_S = 0.25


@dataclass(frozen=True)
class RegistryAddress:
    """`build` makes it, once for all replicas."""

    release_id: str
    base: str
    """The base's hub id or path."""
    name: str = ""
    """Its name under `models`."""


def link_to_registry(settings: Settings, address: RegistryAddress) -> RegistryLink:
    application = serve.get_replica_context().app_name
    if address.name:
        application += f":{address.name}"
    place = (settings.state_dir, application, address.base) if settings.takes_changes else None
    remote = _RemoteRegistry(place, address.release_id)
    return RegistryLink(cast(Registry, remote), address.release_id)


class _RemoteRegistry:
    """It has the methods of a Registry. They block, so no event loop may call them."""

    def __init__(self, place: tuple[str | None, str, str] | None, release_id: str) -> None:
        self._arguments = (place, release_id)
        digest = hashlib.sha256(ascii(place or release_id).encode()).hexdigest()
        self._name = f"peft-serve-registry-{digest[:16]}"
        self._actor: Any = None

    def __getattr__(self, method: str) -> Any:
        return partial(self._call, method)

    def _call(self, method: str, *arguments: object) -> Any:
        give_up_at = time.monotonic() + _PATIENCE_S
        while True:
            try:
                actor = self._actor = self._actor or self._find_or_start()
                answer = ray.get(actor.call.remote(method, *arguments))
                break
            except (RayError, ValueError) as error:  # the second, if its name has just been freed
                self._actor = None
                if (
                    not isinstance(error, RayActorError | ValueError)
                    or time.monotonic() > give_up_at
                ):
                    raise PassingError(f"The registry is away ({summary(error)}).") from None
                time.sleep(_RETRY_S)
        if isinstance(answer, PeftServeError):
            raise answer
        return answer

    def _find_or_start(self) -> Any:
        options = {"num_cpus": 0, "resources": _ON_THE_HEAD, "max_concurrency": _MOST_CALLS}
        actor: Any = ray.remote(RegistryActor)
        return actor.options(name=self._name, get_if_exists=True, **options).remote(
            *self._arguments
        )

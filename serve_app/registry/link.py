"""What a replica has of the registry."""

import time
import uuid
from dataclasses import dataclass
from typing import Self

from serve_app.files.scratch import scratch_folder
from serve_app.registry.followers import Follower
from serve_app.registry.state_dir import StateDir
from serve_app.registry.table import Presence, Release
from serve_app.registry.writer import Registry


def new_release_id() -> str:
    return f"{time.time_ns():020}-{uuid.uuid4().hex[:8]}"


def scratch_state(release_id: str) -> StateDir:
    """For a release that loads nothing by request, and so has nothing to keep for a later one."""
    return StateDir(str(scratch_folder("registries", release_id)))


@dataclass(frozen=True)
class RegistryLink:
    registry: Registry
    follower: Follower
    release_id: str
    is_shared: bool
    """Whether other replicas may need the files that this one reads."""

    @classmethod
    def to(cls, registry: Registry, release_id: str, is_shared: bool = True) -> Self:
        return cls(registry, Follower(registry), release_id, is_shared)

    @classmethod
    def alone(cls) -> Self:
        """A registry in this process, for a model without Ray."""
        release_id = new_release_id()
        return cls.to(Registry(scratch_state(release_id)), release_id, is_shared=False)

    def check_in(self, base_version: str, has_started: bool) -> None:
        presence = Presence(self.release_id, base_version, has_started)
        self.registry.check_in(self.follower.id, presence)
        self.follower.presence = presence

    @property
    def release(self) -> Release:
        return self.follower.table.release(self.release_id)

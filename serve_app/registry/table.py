"""What the registry knows. A change makes a new table, so a reader sees all of it or none."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from serve_app.findings import Finding

Weights = dict[str, float]
"""An alias's adapters, each with its weight."""


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One version of an adapter."""

    key: str
    """Names its files. Two entries with the same key answer alike."""
    source: str
    """The folder, bucket or hub id that it was read from."""
    commit: str | None = None
    """If it is from the hub. A commit never changes, so the registry keeps no copy of it."""
    subfolder: str = ""
    findings: tuple[Finding, ...] = ()
    size: int = 0
    """The bytes of the registry's copy."""
    release: str = ""
    """For a load by request, the release that acknowledged it. Any later one has restored it."""


@dataclass(frozen=True)
class Alias:
    weights: Weights
    replaces: Weights | None = None
    """What the config said when a request set it. Once that changes, the config wins again."""


@dataclass(frozen=True, kw_only=True)
class Requested:
    """What requests have set. It outlives every release, so its fields are a stored format."""

    format: Literal[1] = 1
    adapters: dict[str, Entry] = field(default_factory=dict)
    aliases: dict[str, Alias] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Config:
    """The settings' `adapters` and `aliases`, with `user_config` laid over them."""

    adapters: dict[str, Entry] = field(default_factory=dict)
    aliases: dict[str, Weights] = field(default_factory=dict)

    @property
    def wording(self) -> str:
        return wording_of({name: each.source for name, each in self.adapters.items()}, self.aliases)


def wording_of(adapters: Mapping[str, str], aliases: Mapping[str, Weights]) -> str:
    """A digest of what a config says, whatever its files hold."""
    return hashlib.sha256(json.dumps([adapters, aliases], sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class Presence:
    """What a model replica says of itself."""

    release: str
    base_version: str
    has_started: bool = False


@dataclass(frozen=True, kw_only=True)
class Release:
    """What the replicas of one build of the application agree on."""

    model: Entry | None = None
    """The adapter in the setting `model`."""
    config: Config | None = None
    """The last one that a replica could load."""
    earlier_configs: tuple[str, ...] = ()
    """The wordings of those that it has replaced."""
    hub_adapters: dict[str, Entry] = field(default_factory=dict)
    paused_until: float = 0


@dataclass(frozen=True, kw_only=True)
class Table:
    serial: str = ""
    """It differs after each change."""
    requested: Requested = field(default_factory=Requested)
    releases: dict[str, Release] = field(default_factory=dict)
    """By their ids, which sort by age. While one replaces another, both serve."""

    def release(self, release_id: str) -> Release:
        return self.releases.get(release_id) or Release()

    def config(self, release_id: str) -> Config:
        return self.release(release_id).config or Config()

    def aliases(self, config: Config) -> dict[str, Weights]:
        requested = self.requested.aliases.items()
        moved = {name: alias.weights for name, alias in requested if name not in config.adapters}
        return config.aliases | moved

    def copied_keys(self) -> set[str]:
        """The keys of the archives that some name still needs."""
        entries = list(self.requested.adapters.values())
        for release_id, release in self.releases.items():
            entries += self.config(release_id).adapters.values()
            entries += filter(None, [release.model])
        return {entry.key for entry in entries}

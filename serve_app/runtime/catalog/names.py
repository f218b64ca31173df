"""What the registry's table means on one replica: a version for each name."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from serve_app.files.locate import Artifact, Pin, fetch
from serve_app.files.sources import open_repository
from serve_app.messages import plain_adapter_name
from serve_app.registry import archives
from serve_app.registry.link import RegistryLink
from serve_app.registry.table import Config, Entry, Weights
from serve_app.runtime.catalog.cache import Version
from serve_app.settings.values import has_credentials, is_bucket


@dataclass(frozen=True, kw_only=True)
class Names:
    """It is replaced whole, so that a request sees all of a change or none of it."""

    configured: Mapping[str, Version] = field(default_factory=dict)
    """The base, `model` and `adapters`. They stay loaded."""
    requested: Mapping[str, Version] = field(default_factory=dict)
    from_the_hub: Mapping[str, Version] = field(default_factory=dict)
    aliases: Mapping[str, Weights] = field(default_factory=dict)

    def side(self, name: str | None, key: str) -> str:
        """The adapter's own name. For an alias, `key` chooses among its adapters."""
        name = plain_adapter_name(name)
        weights = self.aliases.get(name)
        return plain_adapter_name(choose_side(name, weights, key)) if weights else name

    def version(self, name: str) -> Version | None:
        return self.configured.get(name) or self.requested.get(name) or self.from_the_hub.get(name)

    def versions(self) -> set[Version]:
        return {*self.configured.values(), *self.requested.values(), *self.from_the_hub.values()}

    def taken(self) -> set[str]:
        return {*self.configured, *self.requested, *self.aliases}


def names_in(
    link: RegistryLink, config: Config, of_the_model: Mapping[str, Version], load_roots: list[str]
) -> Names:
    """`of_the_model` has the names of the base and of `model`."""
    table = link.table
    configured = {name: version_of(name, each, link) for name, each in config.adapters.items()}
    requested = {}
    for name, entry in table.requested.adapters.items():
        if any(is_under(entry.source, root) for root in load_roots):
            requested[name] = version_of(name, entry, link)
    pins = link.release.hub_adapters
    return Names(
        configured=dict(of_the_model) | configured,
        requested=requested,
        from_the_hub={name: version_of(name, entry, link, True) for name, entry in pins.items()},
        aliases=table.aliases(config),
    )


def version_of(name: str, entry: Entry, link: RegistryLink, is_bounded: bool = False) -> Version:
    """With `is_bounded`, what is downloaded from the hub may be pruned."""
    files = partial(files_of, entry, link, is_bounded)
    return Version(name, entry.key, files, may_be_untrained=bool(entry.release))


def files_of(entry: Entry, link: RegistryLink, is_bounded: bool = False) -> Artifact:
    if entry.commit is None:
        return archives.unpack(entry, link.registry.archive(entry.key))
    source = replace(open_repository(entry.source, entry.commit), is_bounded=is_bounded)
    found = fetch(Pin(source.name, entry.commit, entry.subfolder, "adapter"), source)
    return replace(found, findings=entry.findings)


def is_under(path: str, root: str) -> bool:
    """A local `path` must have been resolved."""
    if not (is_bucket(path) or is_bucket(root)):
        return Path(path).is_relative_to(Path(root).expanduser().resolve())
    parts = path.partition("://")[2].rstrip("/").split("/")
    is_plain = {"", ".", ".."}.isdisjoint(parts) and "::" not in path
    is_inside = f"{path.rstrip('/')}/".startswith(f"{root.rstrip('/')}/")
    return is_plain and is_inside and not has_credentials(path)


def choose_side(alias: str, weights: Weights, key: str) -> str:
    """Weighted rendezvous hashing: when one weight grows, keys move to that side and no other."""

    def score(name: str) -> float:
        digest = hashlib.sha256(repr((alias, name, key)).encode()).digest()
        uniform = (int.from_bytes(digest[:6]) + 0.5) / 2**48
        return weights[name] / -math.log(uniform)

    return max(weights, key=score)


def sides(weights: Weights) -> list[str]:
    """The adapters that get requests."""
    return [plain_adapter_name(name) for name, weight in weights.items() if weight > 0]

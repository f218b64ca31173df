"""The registry. It is the only writer, so a check and its write cannot race.

Replicas read and verify adapters, and then report them here. Each change is stored first, and
returns once every replica has it.
"""

import threading
import time
import uuid
from collections.abc import Mapping, Set
from dataclasses import replace
from typing import Any

from cachetools import FIFOCache

from serve_app.errors import Fault, LoadError, PassingError, RequestError, SettingsError
from serve_app.messages import Load
from serve_app.registry.followers import Announcements
from serve_app.registry.state_dir import StateDir
from serve_app.registry.table import Alias, Config, Entry, Presence, Requested, Table, Weights

Archives = Mapping[str, bytes]
"""By their entries' keys."""

_KEPT_RELEASES = 2
_KEPT_CONFIGS = 100
_MOST_NAMES = 10_000  # of each kind
_RECONNECT_S = 1


class Registry:
    def __init__(self, state: StateDir) -> None:
        self._state = state
        self._announcements = Announcements(state.read_table())
        self._writing = threading.Lock()
        self._changed_at = FIFOCache[str, float](_MOST_NAMES)
        """When each name was last loaded or unloaded."""
        self._presences: dict[str, Presence] = {}
        # After its own restart, a change must also reach the replicas that are still on their way.
        self._has_all_followers_at = time.monotonic() + _RECONNECT_S * bool(self._table.releases)

    def watch(self, follower: str, serial: str, presence: Presence | None) -> Table | None:
        if presence:
            self._presences.setdefault(follower, presence)
        return self._announcements.watch(follower, serial)

    def leave(self, follower: str) -> None:
        self._announcements.leave(follower)

    def archive(self, key: str) -> bytes:
        archive = self._state.read_archive(key)
        if archive is None:
            raise PassingError("The registry no longer has its files. Load it again.")
        return archive

    def check_in(self, follower: str, presence: Presence) -> None:
        """A base is too large to copy, so a replica that finds another one must not serve."""
        with self._writing:
            bases = {each.base_version for each in self._replicas(presence.release)}
            if bases - {presence.base_version}:
                raise LoadError(
                    "The base's files have changed since the running replicas read them. Save "
                    "new weights to a new path, and deploy that."
                )
            self._presences[follower] = presence

    def is_outdated(self, release: str, wording: str) -> bool:
        """Whether the replicas that run have moved on from a starting replica's config."""
        with self._writing:
            was_replaced = wording in self._table.release(release).earlier_configs
            return was_replaced and any(each.has_started for each in self._replicas(release))

    def pin_model(self, release: str, entry: Entry, archives: Archives) -> Entry:
        """The first replica's reading of `model` holds for all."""
        with self._writing:
            if self._table.release(release).model is None:
                self._commit(self._with(release, model=entry), archives)
            return self._table.release(release).model or entry

    def pin_hub_adapter(self, release: str, name: str, entry: Entry) -> None:
        """The first commit that a replica has loaded for the name holds for all."""
        with self._writing:
            pins = self._table.release(release).hub_adapters
            if name not in pins:
                newest = dict(list(pins.items())[-_MOST_NAMES:]) | {name: entry}
                self._commit(self._with(release, hub_adapters=newest))

    def configure(
        self, release: str, config: Config, archives: Archives, over: Config | None
    ) -> None:
        """Nothing happens if another replica has already replaced `over`."""
        with self._writing:
            if self._table.release(release).config != over:
                return
            requested = self._table.requested
            for name in config.adapters.keys() | config.aliases.keys():
                if name in requested.adapters and requested.adapters[name].release == release:
                    raise SettingsError(f"{name!r} was loaded by request. Unload it first.")
            moved = requested.aliases.items()
            kept = {name: each for name, each in moved if each.replaces == config.aliases.get(name)}
            earlier = self._table.release(release).earlier_configs[-_KEPT_CONFIGS:]
            if over:
                earlier += (over.wording,)
            earlier = tuple(each for each in earlier if each != config.wording)
            table = self._with(release, config=config, earlier_configs=earlier)
            table = replace(table, requested=replace(requested, aliases=kept))
            self._refuse_to_strand_an_alias(release, table)
            self._commit(table, archives)

    def load(self, load: Load, entry: Entry, archive: bytes, most_bytes: int) -> None:
        with self._writing:
            requested = self._table.requested
            refuse_to_replace(load, entry.release, requested)
            config = self._table.config(entry.release)
            if load.name in {*config.adapters, *self._table.aliases(config)}:
                raise name_is_taken(load.name)
            # A load goes on after its client has left, and must not undo what that did next.
            if self._changed_at.get(load.name, 0) > load.asked_at:
                raise RequestError(f"A later call for {load.name!r} has overtaken this load.")
            adapters = requested.adapters | {load.name: entry}
            if sum(each.size for each in adapters.values()) > most_bytes:
                message = "The adapters that are loaded fill `max_loaded_bytes`. Unload some."
                raise RequestError(message, Fault.TOO_LARGE)
            self._commit(self._requesting(adapters=adapters), {entry.key: archive})
            self._changed_at[load.name] = load.asked_at

    def unload(self, release: str, name: str) -> None:
        with self._writing:
            self._changed_at[name] = time.time()
            adapters = dict(self._table.requested.adapters)
            if name in self._table.config(release).adapters:
                raise name_is_taken(name)
            if adapters.pop(name, None) is None:
                message = f"No adapter named {name!r} was loaded by request."
                raise RequestError(message, Fault.UNKNOWN_MODEL, "lora_name")
            table = self._requesting(adapters=adapters)
            for each in table.releases:
                if each == release or self._replicas(each):  # while one replaces another
                    self._refuse_to_strand_an_alias(each, table)
            self._commit(table)

    def set_alias(self, release: str, name: str, weights: Weights, needs: Set[str]) -> None:
        """`needs` are those of its adapters that the registry held when they were checked."""
        with self._writing:
            known = _adapter_names(self._table, release)
            if name in known:
                raise RequestError(f"{name!r} is an adapter's name. Give the alias another.")
            if needs - known:
                raise RequestError(f"{min(needs - known)!r} has just been unloaded.")
            alias = Alias(weights, self._table.config(release).aliases.get(name))
            self._commit(self._requesting(aliases=self._table.requested.aliases | {name: alias}))

    def delete_alias(self, release: str, name: str) -> None:
        with self._writing:
            aliases = dict(self._table.requested.aliases)
            if aliases.pop(name, None) is None:
                raise RequestError(f"No alias {name!r} was set by request.", Fault.UNKNOWN_MODEL)
            self._commit(self._requesting(aliases=aliases))

    def pause(self, release: str, until: float) -> None:
        with self._writing:
            self._commit(self._with(release, paused_until=until))

    @property
    def _table(self) -> Table:
        return self._announcements.table

    def _replicas(self, release: str) -> list[Presence]:
        self._wait_for_followers()
        for gone in set(self._presences) - self._announcements.followers():
            del self._presences[gone]
        return [each for each in list(self._presences.values()) if each.release == release]

    def _wait_for_followers(self) -> None:
        time.sleep(max(0, self._has_all_followers_at - time.monotonic()))

    def _with(self, release: str, **changes: Any) -> Table:
        releases = self._table.releases | {
            release: replace(self._table.release(release), **changes)
        }
        kept = {release, *sorted(releases)[-_KEPT_RELEASES:]}
        return replace(self._table, releases={name: releases[name] for name in kept})

    def _requesting(self, **changes: Any) -> Table:
        if any(len(names) > _MOST_NAMES for names in changes.values()):
            message = f"The registry holds {_MOST_NAMES} such names. Remove some."
            raise RequestError(message, Fault.TOO_LARGE)
        return replace(self._table, requested=replace(self._table.requested, **changes))

    def _refuse_to_strand_an_alias(self, release: str, table: Table) -> None:
        gone = _adapter_names(self._table, release) - _adapter_names(table, release)
        config = table.config(release)
        # A request's alias may be deleted, which brings back the config's.
        for alias, weights in (*config.aliases.items(), *table.aliases(config).items()):
            for name, weight in weights.items():
                if weight > 0 and name in gone:
                    raise RequestError(f"The alias {alias!r} needs {name!r}. Move it first.")

    def _commit(self, table: Table, archives: Archives | None = None) -> None:
        self._state.refuse_if_taken_over()
        for key, archive in (archives or {}).items():
            self._state.write_archive(key, archive)
        self._state.write_table(table)
        self._wait_for_followers()
        self._announcements.announce(replace(table, serial=uuid.uuid4().hex))
        self._state.prune(keep=table.copied_keys())


def refuse_to_replace(load: Load, release: str, requested: Requested) -> None:
    """A name that was only restored is the last training run's, which a new one may reuse."""
    loaded = requested.adapters.get(load.name)
    if loaded and loaded.release == release and not load.replaces:
        message = (
            f"The adapter {load.name!r} has already been loaded. Set load_inplace to replace it."
        )
        raise RequestError(message, field="lora_name")


def name_is_taken(name: str) -> RequestError:
    message = f"lora_name: the server's settings, or an alias, give {name!r} to other weights."
    return RequestError(message, field="lora_name")


def _adapter_names(table: Table, release: str) -> set[str]:
    return {*table.requested.adapters, *table.config(release).adapters}

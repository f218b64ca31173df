"""From a request's name to a loaded adapter. A loaded one is found without any other process."""

import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial

from serve_app.errors import LoadError, RequestError, unknown_adapter
from serve_app.files.adapter_sources import HubAdapters
from serve_app.files.locate import Artifact
from serve_app.files.versions import content_version
from serve_app.messages import BASE_NAME, DEFAULT_NAME, DEFAULT_NAMES, plain_adapter_name
from serve_app.registry import archives
from serve_app.registry.link import RegistryLink
from serve_app.registry.table import Config
from serve_app.runtime.catalog.cache import Version, VersionCache
from serve_app.runtime.catalog.failures import Failures
from serve_app.runtime.catalog.folders import FolderAdapters
from serve_app.runtime.catalog.names import Names, names_in, sides, version_of
from serve_app.runtime.loaded import LoadedAdapter
from serve_app.runtime.served_model import ServedModel
from serve_app.settings import Settings


class Catalog:
    """Every `acquire` needs its `cache.release`. `key` picks the side of a weighted alias."""

    def __init__(self, settings: Settings, model: ServedModel, link: RegistryLink) -> None:
        self.cache = VersionCache(model, settings.max_cached_adapters)
        self.names = Names()
        self.loads = 0
        self._failures = Failures()
        self.folders = FolderAdapters(settings, self.cache, self._failures, self._load)
        self._hub = HubAdapters(settings.hub_adapters)
        self._model = model
        self._link = link
        self._load_roots = settings.load_roots
        self._config = Config()
        """The one whose adapters are loaded. The registry's may be newer."""
        self._lock = threading.Lock()
        self._preloading = ThreadPoolExecutor(1, "preload")
        base = Version(model.bare.name, None, lambda: model.base.artifact)
        default = Version(model.default.name, None, lambda: model.artifact)
        self._of_the_model = {BASE_NAME: base, base.name: base}
        self._of_the_model |= {default.name: default, DEFAULT_NAME: default}
        link.on_change = self._follow
        self._rename()
        self.cache.release(self.cache.add(base, model.bare))
        self.cache.release(self.cache.add(default, model.default))

    def acquire_if_loaded(self, name: str | None, key: str = "") -> LoadedAdapter | None:
        """Returns at once, with None if the adapter would have to be loaded."""
        names = self.names
        name = names.side(name, key)
        version = names.version(name)
        if version:
            return self.cache.lease_if_loaded(version)
        return self.folders.if_loaded(name)

    def acquire(self, name: str | None, key: str = "") -> LoadedAdapter:
        while True:
            names = self.names
            side = names.side(name, key)
            try:
                return self._acquire_side(names, side)
            except RequestError:
                if self.names.version(side) == names.version(side):  # else it was just replaced
                    raise

    def preload(self, names: Names, name: str) -> None:
        """Load an adapter by its own name, so that its first row need not wait."""
        self.cache.release(self._acquire_side(names, name))

    def discard_unless_named(self, version: Version) -> None:
        if version not in self.names.versions() and version not in self.cache.pinned:
            self.cache.discard(version)

    def find(self, name: str) -> LoadedAdapter | Artifact:
        """An adapter by its own name if it is loaded, else its files. Nothing is loaded."""
        name = plain_adapter_name(name)
        version = self.names.version(name) or self.folders.version(name)
        if version is None and self._hub.allows(name):
            version = self._unpinned(name)
        if version is None:
            raise unknown_adapter(name, self.choices(self.names))
        try:
            return self.cache.contents().get(version) or version.fetch()
        except (LoadError, OSError) as error:
            raise self._failures.note(version, error) from None

    def content_version(self, name: str) -> str | None:
        """None if there is no such adapter, or it cannot be read."""
        with suppress(RequestError, LoadError, OSError):
            found = self.find(name)
            return found.version if isinstance(found, LoadedAdapter) else content_version(found)
        return None

    def loaded(self) -> list[LoadedAdapter]:
        """The configured ones come first. The base is not among them."""
        contents = self.cache.contents()
        versions = dict.fromkeys([*self.names.configured.values(), *contents])
        return [contents[each] for each in versions if each in contents and contents[each].info]

    def survey(self) -> tuple[list[str], dict[str, str]]:
        """The adapters that can be asked for, and the broken folders with their causes."""
        names = self.names
        whole, broken = self.folders.survey(names.taken())
        configured = (each.name for each in names.configured.values())
        from_the_hub = (each.name for each in self.loaded() if each.name in names.from_the_hub)
        found = dict.fromkeys([*configured, *whole, *sorted(names.requested), *from_the_hub])
        return [name for name in found if name != self._model.bare.name], broken

    def choices(self, names: Names) -> set[str]:
        """The names to offer in place of one that is unknown."""
        return {*names.taken(), *self.folders.names()} - DEFAULT_NAMES - {self._model.bare.name}

    def spellings(self, name: str) -> list[str]:
        """All names for the same thing. The base and `model` each have several."""
        aliases = self.names.aliases
        version = self._of_the_model.get(name)
        if version is None or name in aliases:
            return [name]
        same = (each for each, its in self._of_the_model.items() if its == version)
        return [each for each in same if each not in aliases]

    def names_with(self, config: Config) -> Names:
        return names_in(self._link, config, self._of_the_model, self._load_roots)

    def load_files(self, name: str, artifact: Artifact, may_be_untrained: bool) -> LoadedAdapter:
        load = partial(self._model.loader.load, name, artifact, may_be_untrained=may_be_untrained)
        return self.cache.making_room(load)

    def catch_up(self) -> None:
        """Wait until the registry's latest config is served. Raises if it cannot be loaded here."""
        self._preloading.submit(self._switch_config).result()
        for name in self._config.adapters:
            try:
                self.preload(self.names, name)
            except RequestError as error:
                raise LoadError(error.message) from None

    def close(self) -> None:
        self._link.close()
        self._preloading.shutdown(cancel_futures=True)

    def _acquire_side(self, names: Names, name: str) -> LoadedAdapter:
        """For an adapter's own name, which is not looked up among the aliases."""
        version = names.version(name)
        if version:
            return self.cache.lease(version, self._load)
        if self._hub.allows(name):
            return self._pin_and_acquire(name)
        loaded = self.folders.acquire(name)
        if loaded is None:
            raise unknown_adapter(name, self.choices(names))
        return loaded

    def _follow(self) -> None:
        """Names change at once, since their writer waits for that. Their loads follow."""
        before = self.names
        self._rename()
        changed = set(self.names.requested.values()) - set(before.requested.values())
        with suppress(RuntimeError):  # it has been closed
            self._preloading.submit(self._switch_config)
            self._preloading.submit(self._preload_all, [version.name for version in changed])

    def _switch_config(self) -> None:
        """Load what the new config needs while the old one answers, and then switch."""
        config = self._link.release.config
        if config is None or config == self._config:
            return
        aliased = (side for weights in config.aliases.values() for side in sides(weights))
        self._preload_all([*config.adapters, *aliased], self.names_with(config))
        self._config = config
        self._rename()

    def _rename(self) -> None:
        with self._lock:
            coming = self._link.release.config or self._config
            config = Config(  # a name that is new need not wait for the switch
                adapters=coming.adapters | self._config.adapters,
                aliases=coming.aliases | self._config.aliases,
            )
            before = self.names
            self.names = self.names_with(config)
            to_come = (version_of(name, each, self._link) for name, each in coming.adapters.items())
            self.cache.pinned = {*self.names.configured.values(), *to_come}
            for version in before.versions() - self.names.versions() - self.cache.pinned:
                self.cache.discard(version)

    def _preload_all(self, adapters: Iterable[str], names: Names | None = None) -> None:
        for name in adapters:
            with suppress(RequestError):  # it is logged, and its rows will be told
                self.preload(names or self.names, name)

    def _load(self, version: Version) -> LoadedAdapter:
        self._failures.raise_if_recent(version)
        try:
            loaded = self.load_files(version.name, version.fetch(), version.may_be_untrained)
        except (LoadError, OSError) as error:
            raise self._failures.note(version, error) from None
        self.loads += version not in self.cache.pinned
        return loaded

    def _unpinned(self, name: str) -> Version:
        """Whichever commit the hub gives for the name."""
        return Version(name, None, lambda: self._hub.locate(name)[0])

    def _pin_and_acquire(self, name: str) -> LoadedAdapter:
        """A branch's commit holds for all replicas once one of them has loaded it."""
        unpinned = self._unpinned(name)
        self._failures.raise_if_recent(unpinned)
        try:
            artifact, commit = self._hub.locate(name)
            entry = archives.entry_of(artifact, commit, artifact.name, commit)
            version = replace(version_of(name, entry, self._link), fetch=lambda: artifact)
            self.cache.release(self.cache.lease(version, self._load))
            self._link.registry.pin_hub_adapter(self._link.release_id, name, entry)
        except (LoadError, OSError) as error:
            raise self._failures.note(unpinned, error) from None
        return self.cache.lease(self.names.version(name) or version, self._load)

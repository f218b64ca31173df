"""Which adapter a name stands for: an alias's side, a configured adapter, or one on demand."""

import logging
import threading
from collections.abc import Mapping, Set
from contextlib import suppress
from dataclasses import dataclass, field

from serve_app.errors import Fault, LoadError, RequestError, SettingsError, did_you_mean, listed
from serve_app.files.locate import Artifact, Pin, fetch
from serve_app.files.resolve import pin_in_replica
from serve_app.files.versions import content_version
from serve_app.messages import BASE_NAME, DEFAULT_NAME, DEFAULT_NAMES, Load, plain_adapter_name
from serve_app.runtime.catalog.aliases import choose_side, shares
from serve_app.runtime.catalog.on_demand import OnDemandAdapters
from serve_app.runtime.catalog.store import Store
from serve_app.runtime.loaded import LoadedAdapter
from serve_app.runtime.served_model import ServedModel
from serve_app.settings import CatalogSettings, Settings

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Names:
    """Replaced whole, so that a request sees all of an update or none of it."""

    specs: Mapping[str, str] = field(default_factory=dict)
    loaded: Mapping[str, LoadedAdapter] = field(default_factory=dict)
    aliases: Mapping[str, Mapping[str, float]] = field(default_factory=dict)

    def resolve(self, name: str | None, key: str) -> str:
        name = plain_adapter_name(name)
        weights = self.aliases.get(name)
        return plain_adapter_name(choose_side(name, weights, key)) if weights else name


class Catalog:
    """It serves once configured. Every `acquire` needs its `release`.

    `key` picks the side of a weighted alias.
    """

    def __init__(
        self, settings: Settings, model: ServedModel, pins: Mapping[str, Pin], store: Store
    ) -> None:
        """`pins` are those of `settings.adapters`, by name."""
        self.default = model.default
        self.on_demand = OnDemandAdapters(settings, model, store)
        self._model = model
        self._pins = {settings.adapters[name]: pin for name, pin in pins.items()}
        self._names = _Names()
        self._shadowed: set[str] = set()
        self._coming: Set[str] = set()
        self._updating = threading.Lock()

    def configure(self, settings: CatalogSettings) -> None:
        """Load all that `adapters` and `aliases` name, and only then switch to them.

        If it raises, nothing has changed. Rows in flight keep the adapters that they began on.
        """
        with self._updating:
            self._coming = {*settings.adapters, *settings.aliases} - self.ready_names()
            before = set(self._names.loaded.values())
            try:
                self._names = self._load_names(settings)
            finally:
                self._coming = set()
            for replaced in before - set(self._names.loaded.values()):
                self.on_demand.retire(replaced)
        self._folder_names(self._names)

    def load_by_request(self, load: Load) -> str:
        """Returns its version. If it raises, nothing has changed."""
        names = self._names
        taken = {*names.loaded, *names.aliases, *DEFAULT_NAMES, *self._folder_names(names)}
        if load.name in taken:
            message = f"lora_name: the server's settings give {load.name!r} to other weights."
            raise RequestError(message, field="lora_name")
        return self.on_demand.load_by_request(load)

    def follow(self, name: str) -> None:
        """Load or free what a request has changed on another replica, before a row asks for it."""
        with suppress(RequestError):
            self.release(self.acquire(name))
        self.on_demand.forget_if_gone(name)

    def _load_names(self, settings: CatalogSettings) -> _Names:
        base = self._model.bare
        old = self._names
        loaded = {BASE_NAME: base, base.name: base}
        loaded[self.default.name] = loaded[DEFAULT_NAME] = self.default
        if self.default.info and self.default.name in settings.adapters:
            raise SettingsError(f"`adapters`: {self.default.name!r} is the name of `model`.")
        taken = (settings.aliases.keys() & loaded.keys()) - {DEFAULT_NAME}
        if taken:
            raise SettingsError(f"`aliases`: {min(taken)!r} is the name of `model` or its base.")
        for name, spec in settings.adapters.items():
            if old.specs.get(name) == spec:
                loaded[name] = old.loaded[name]
            else:
                pin = self._pins.get(spec) or pin_in_replica(spec)
                loaded[name] = self._model.loader.load(name, fetch(pin))
        names = _Names(settings.adapters, loaded, settings.aliases)
        for alias, weights in settings.aliases.items():
            for side in filter(weights.get, weights):
                try:
                    self.release(self._acquire(names, plain_adapter_name(side)))
                except RequestError as error:
                    raise SettingsError(f"`aliases.{alias}`: {error.message}") from None
        return names

    @property
    def aliases(self) -> dict[str, dict[str, float]]:
        return {alias: shares(weights) for alias, weights in self._names.aliases.items()}

    def is_alias(self, name: str | None) -> bool:
        return plain_adapter_name(name) in self._names.aliases

    def resolve(self, name: str | None, key: str) -> str:
        return self._names.resolve(name, key)

    def loaded(self) -> list[LoadedAdapter]:
        return [*self._configured(self._names), *self.on_demand.loaded()]

    def ready_names(self) -> set[str]:
        """The names that need no load."""
        cached = (loaded.name for loaded in self.on_demand.loaded())
        return {*self._names.loaded, *self._names.aliases, *cached}

    def survey(self) -> tuple[list[str], dict[str, str]]:
        """The adapters that can be asked for, and the broken folders with their causes."""
        whole, broken = self.on_demand.survey(self._folder_names(self._names))
        return [*(each.name for each in self._configured(self._names)), *whole], broken

    def folder_version(self, name: str) -> str | None:
        """That of a folder in `adapter_dir`, which is read but not loaded."""
        with suppress(LoadError, OSError):
            return content_version(self.on_demand.folders.locate(name))
        return None

    def acquire_if_loaded(self, name: str | None, key: str = "") -> LoadedAdapter | None:
        """It returns at once."""
        names = self._names
        name = names.resolve(name, key)
        if name in names.loaded:
            return self.on_demand.hold(names.loaded[name])
        return None if self.on_demand.must_look_up(name) else self.on_demand.acquire_if_loaded(name)

    def find(self, name: str | None) -> LoadedAdapter | Artifact:
        """The adapter if it is loaded, else its files. Nothing is loaded or held."""
        return self.find_side(self.resolve(name, ""))

    def find_side(self, name: str) -> LoadedAdapter | Artifact:
        """The same, for a name that is no alias."""
        loaded = self._names.loaded.get(plain_adapter_name(name))
        if loaded:
            return loaded
        loaded = self.on_demand.acquire_if_loaded(name)
        if loaded:
            self.release(loaded)
            return loaded
        artifact = self.on_demand.locate(name)
        if artifact is None:
            raise self._unknown(self._names, name)
        return artifact

    def acquire(self, name: str | None, key: str = "") -> LoadedAdapter:
        if name in self._coming:
            with self._updating:  # wait for it, and do not call it unknown
                pass
        names = self._names
        return self._acquire(names, names.resolve(name, key))

    def release(self, loaded: LoadedAdapter) -> None:
        self.on_demand.release(loaded)

    def _acquire(self, names: _Names, name: str) -> LoadedAdapter:
        if name in names.loaded:
            return self.on_demand.hold(names.loaded[name])
        loaded = self.on_demand.acquire(name)
        if loaded is None:
            raise self._unknown(names, name)
        return loaded

    def _unknown(self, names: _Names, name: str) -> RequestError:
        configured = (each.name for each in self._configured(names))
        aliases = names.aliases.keys() - DEFAULT_NAMES
        known = [BASE_NAME, *configured, *aliases, *self._folder_names(names)]
        known += self.on_demand.requested.names()
        return RequestError(
            f"There is no adapter named {name[:100]!r}.{did_you_mean(name, known)} "
            f"The choices are {listed(known, 10)}.",
            Fault.UNKNOWN_MODEL,
            "model",
        )

    def _configured(self, names: _Names) -> list[LoadedAdapter]:
        return [each for each in dict.fromkeys(names.loaded.values()) if each.info]

    def _folder_names(self, names: _Names) -> list[str]:
        found = self.on_demand.folders.names()
        taken = names.loaded.keys() | names.aliases.keys()
        for name in (found & taken) - self._shadowed:
            self._shadowed.add(name)
            logger.warning(
                "The folder %r in `adapter_dir` is not served, because the settings give that "
                "name to other weights.",
                name,
            )
        return sorted(found - taken)

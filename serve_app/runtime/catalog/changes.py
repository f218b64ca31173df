"""Feed the registry. A replica loads and checks an adapter first, and only then publishes it."""

import logging
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from serve_app.errors import (
    Fault,
    LoadError,
    PassingError,
    RequestError,
    SettingsError,
    without_paths,
)
from serve_app.files.buckets import NotInBucketError
from serve_app.files.locate import Artifact, Pin, fetch, locate
from serve_app.files.resolve import pin_adapter
from serve_app.files.sources import open_source
from serve_app.files.versions import content_version, unchanged
from serve_app.files.weight_files import CONFIG_FILE
from serve_app.messages import BASE_NAME, DEFAULT_NAME, DEFAULT_NAMES, Load
from serve_app.registry import archives
from serve_app.registry.link import RegistryLink
from serve_app.registry.table import Config, Entry, Weights, wording_of
from serve_app.registry.writer import name_is_taken, refuse_to_replace
from serve_app.runtime.catalog.catalog import Catalog
from serve_app.runtime.catalog.names import Names, files_of, is_under, sides, version_of
from serve_app.settings import Settings
from serve_app.settings.model import CatalogSettings
from serve_app.settings.values import is_bucket

logger = logging.getLogger(__name__)


def files_of_model(pin: Pin, link: RegistryLink) -> Artifact:
    """Those of the setting `model`. Of an adapter, every replica gets what the first one read."""
    if pin.kind != "adapter" or pin.commit or not link.is_shared:
        return fetch(pin)
    entry = link.release.model
    if entry is None:
        artifact = fetch(pin)
        with unchanged(artifact):
            ours = archives.entry_of(artifact, content_version(artifact), artifact.name)
            archive = archives.pack(artifact)
        entry = link.registry.pin_model(link.release_id, ours, {ours.key: archive})
        if entry.key == ours.key:
            return artifact
    return files_of(entry, link)


class Changes:
    """If a method raises, nothing has changed. Rows keep the version that they began on."""

    def __init__(
        self, settings: Settings, pins: Mapping[str, Pin], catalog: Catalog, link: RegistryLink
    ) -> None:
        """`pins` are those of `settings.adapters`, by name."""
        self._settings = settings
        self._pins = {settings.adapters[name]: pin for name, pin in pins.items()}
        self._catalog = catalog
        self._link = link
        self._coming: set[str] = set()
        self._configuring = threading.Lock()

    def configure(self, settings: CatalogSettings, is_starting: bool = False) -> None:
        """Load all that `adapters` and `aliases` name, and only then switch every replica."""
        # Serve gives a replica the config of the moment it was asked for, and updates it later.
        wording = wording_of(settings.adapters, settings.aliases)
        if is_starting and self._link.registry.is_outdated(self._link.release_id, wording):
            self._catalog.catch_up()
            return
        with self._configuring, ExitStack() as leases:
            self._coming = {*settings.adapters, *settings.aliases} - self._catalog.names.taken()
            current = self._link.release.config
            known = current.adapters if current else {}
            self._refuse_the_models_names(settings)
            entries = {}
            copies = {}
            for name, spec in settings.adapters.items():
                if name in known and known[name].source == spec:
                    entries[name] = known[name]
                    continue
                pin = self._pins.get(spec) or pin_adapter(spec)
                artifact = fetch(pin)
                with unchanged(artifact):
                    entries[name], _ = self._load(name, artifact, leases, spec, pin.commit)
                    if self._link.is_shared and not pin.commit:
                        copies[entries[name].key] = archives.pack(artifact)
            config = Config(adapters=entries, aliases=settings.aliases)
            if config != current:
                self._check_aliases(config)
                self._link.registry.configure(self._link.release_id, config, copies, current)
            self._catalog.catch_up()

    def warn_of_stranded_aliases(self) -> None:
        """One that a request has set may outlive its adapter. Only a server can then move it."""
        names = self._catalog.names
        for alias in names.aliases.keys() & self._link.table.requested.aliases:
            try:
                self._try_sides(names, names.aliases[alias])
            except RequestError as error:
                logger.error("The alias %r fails until it is moved. %s", alias, error.message)

    def wait_if_coming(self, name: str | None) -> None:
        """A name that a config is about to bring must not be called unknown."""
        if name in self._coming:
            with self._configuring:
                pass

    def load(self, load: Load) -> str:
        """Serve the adapter at a path under `load_roots`. Returns its version."""
        names = self._catalog.names
        folders = self._catalog.folders.names()
        if load.name in {*names.configured, *names.aliases, *folders, *DEFAULT_NAMES}:
            raise name_is_taken(load.name)
        link = self._link
        refuse_to_replace(load, link.release_id, link.table.requested)
        path = self._allowed(load.path)
        with _explaining_refusals(), ExitStack() as leases:
            artifact = self._locate(path)
            with unchanged(artifact):
                entry, version = self._load(load.name, artifact, leases, path, by_request=True)
                archive = archives.pack(artifact)
            if time.time() > load.asked_at + self._settings.limits.deadline_s:
                raise RequestError("The load passed its deadline.", Fault.DEADLINE)
            entry = replace(entry, size=len(archive))
            link.registry.load(load, entry, archive, self._settings.max_loaded_bytes)
            return version

    def unload(self, name: str) -> None:
        self._link.registry.unload(self._link.release_id, name)

    def set_alias(self, name: str, weights: Weights) -> None:
        names = self._catalog.names
        if name in {*names.configured, *self._catalog.folders.names()} - {DEFAULT_NAME}:
            raise RequestError(f"{name!r} is an adapter's name. Give the alias another.")
        for other, its_weights in {**names.aliases, name: weights}.items():
            chained = its_weights.keys() & {name, *names.aliases} - {DEFAULT_NAME}
            if chained:
                raise RequestError(f"{other!r} would name the alias {min(chained)!r}.")
        self._try_sides(names, weights)
        link = self._link
        registered = {*names.requested, *link.table.config(link.release_id).adapters}
        link.registry.set_alias(link.release_id, name, weights, registered & {*sides(weights)})

    def delete_alias(self, name: str) -> None:
        self._link.registry.delete_alias(self._link.release_id, name)

    def _load(
        self,
        name: str,
        artifact: Artifact,
        leases: ExitStack,
        source: str,
        commit: str | None = None,
        by_request: bool = False,
    ) -> tuple[Entry, str]:
        """Its entry and its version. After `leases`, it stays loaded only if it is published."""
        catalog = self._catalog
        loaded = catalog.load_files(name, artifact, may_be_untrained=by_request)
        entry = archives.entry_of(artifact, loaded.version, source, commit)
        if by_request:
            entry = replace(entry, release=self._link.release_id)
            catalog.loads += 1
        version = version_of(name, entry, self._link)
        leases.callback(catalog.cache.release, catalog.cache.add(version, loaded))
        leases.callback(catalog.discard_unless_named, version)
        return entry, loaded.version

    def _refuse_the_models_names(self, settings: CatalogSettings) -> None:
        of_the_model = self._catalog.names_with(Config()).configured
        default = of_the_model[DEFAULT_NAME].name
        if default in settings.adapters and default != of_the_model[BASE_NAME].name:
            raise SettingsError(f"`adapters`: {default!r} is the name of `model`.")
        taken = (settings.aliases.keys() & of_the_model.keys()) - {DEFAULT_NAME}
        if taken:
            raise SettingsError(f"`aliases`: {min(taken)!r} is the name of `model` or its base.")

    def _check_aliases(self, config: Config) -> None:
        names = self._catalog.names_with(config)
        for alias, weights in config.aliases.items():
            try:
                self._try_sides(names, weights)
            except RequestError as error:
                raise SettingsError(f"`aliases.{alias}`: {error.message}") from None

    def _try_sides(self, names: Names, weights: Weights) -> None:
        for side in sides(weights):
            self._catalog.preload(names, side)

    def _allowed(self, path: str) -> str:
        """The path with its links resolved, unless that leads out of `load_roots`."""
        with suppress(OSError, ValueError, RuntimeError):  # too long, a null byte, a loop of links
            resolved = path if is_bucket(path) else str(Path(path).resolve())
            if any(is_under(resolved, root) for root in self._settings.load_roots):
                return resolved
        message = "lora_path: it, or a file in it, is not under the server's `load_roots`."
        raise RequestError(message, Fault.FORBIDDEN, "lora_path")

    def _locate(self, path: str) -> Artifact:
        if not _holds_an_adapter(path):
            raise RequestError("lora_path: no adapter is there.", Fault.NO_ROUTE, "lora_path")
        artifact = locate(path, "adapter")
        files = archives.archived_files(artifact).values()
        if not is_bucket(path):
            for file in files:
                self._allowed(str(file))
        size = sum(file.stat().st_size for file in files)
        most = self._settings.max_loaded_bytes
        if size > most:
            message = f"lora_path: its files have {size} bytes, and may have {most}."
            raise RequestError(message, Fault.TOO_LARGE, "lora_path")
        return artifact


@contextmanager
def _explaining_refusals() -> Iterator[None]:
    try:
        yield
    except (LoadError, OSError) as error:
        message = f"The adapter is not loaded. {without_paths(str(error))}"
        fault = Fault.UNAVAILABLE if isinstance(error, PassingError) else Fault.INVALID
        raise RequestError(message, fault, "lora_path") from None


def _holds_an_adapter(path: str) -> bool:
    if not (is_bucket(path) or Path(path).is_dir()):
        return False
    try:
        return any(file.endswith(CONFIG_FILE["adapter"]) for file in open_source(path).files)
    except NotInBucketError:
        return False

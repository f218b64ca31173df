"""Serve the subfolders of `adapter_dir`, whose files may be written over at any time.

A folder's version follows from its files, so replicas agree on it without the registry.
"""

import logging
import time
from collections.abc import Callable, Set
from functools import partial

from serve_app.errors import LoadError, RequestError
from serve_app.files.adapter_sources import folders_in
from serve_app.files.versions import FilesChangedError
from serve_app.findings import refuse_unless_allowed
from serve_app.runtime.catalog.cache import Version, VersionCache
from serve_app.runtime.catalog.failures import Failures
from serve_app.runtime.loaded import LoadedAdapter
from serve_app.settings import Settings

logger = logging.getLogger(__name__)

_STILL_AFTER_S = 0.2  # a copy writes one file after another, and between them all look whole
_HALF_WRITTEN_FOR_S = 60  # a folder that is still broken this long after a write stays so
_FIRST_LOAD_WAITS_S = 10


class FolderAdapters:
    def __init__(
        self,
        settings: Settings,
        cache: VersionCache,
        failures: Failures,
        load: Callable[[Version], LoadedAdapter],
    ) -> None:
        self._source = folders_in(settings.adapter_dir)
        self.names = self._source.names
        self._allow = settings.allow
        self._cache = cache
        self._failures = failures
        self._load = load
        self._last_good: dict[str, Version] = {}
        self._looked_whole: set[Version] = set()
        self._shadowed: set[str] = set()

    def version(self, name: str) -> Version | None:
        signature = self._source.signature(name)
        if signature is None:
            return None
        return Version(name, signature, partial(self._source.locate, name))

    def if_loaded(self, name: str) -> LoadedAdapter | None:
        """None also if it would take a while to tell which version is current."""
        if name not in self._last_good or self._source.is_stale(name):
            return None
        version = self.version(name)
        return self._cache.lease_if_loaded(version) if version else None

    def acquire(self, name: str) -> LoadedAdapter | None:
        """None if there is no such folder."""
        patient_until = time.monotonic() + _FIRST_LOAD_WAITS_S
        while version := self.version(name):
            try:
                loaded = self._cache.lease(version, self._load_whole)
            except RequestError:
                last_good = self._while_half_written(name)
                if last_good:
                    return last_good
                if self._stays_still(version) or time.monotonic() > patient_until:
                    raise
            else:
                self._replace(name, version)
                return loaded
        self._replace(name, None)
        return None

    def warn_of_shadowed(self, taken: Set[str]) -> None:
        for name in (self.names() & taken) - self._shadowed:
            self._shadowed.add(name)
            logger.warning(
                "The folder %r in `adapter_dir` is not served, because the settings give that "
                "name to other weights.",
                name,
            )

    def survey(self, taken: Set[str]) -> tuple[list[str], dict[str, str]]:
        """The folders that can be asked for, and the broken ones with their causes."""
        self.warn_of_shadowed(taken)
        found = self.names()
        for name in self._last_good.keys() - found:
            self._replace(name, None)
        if not self._source.is_read_in_place:  # nothing is downloaded to be checked
            return sorted(found - taken), {}
        versions = list(filter(None, map(self.version, sorted(found - taken))))
        causes = {version: self._why_broken(version) for version in versions}
        self._looked_whole = {version for version in versions if not causes[version]}
        broken = {version.name: cause for version, cause in causes.items() if cause}
        return [version.name for version in versions if version.name not in broken], broken

    def _why_broken(self, version: Version) -> str | None:
        if version not in self._looked_whole and not self._failures.cause(version):
            try:
                refuse_unless_allowed(version.fetch().findings, self._allow)
            except (LoadError, OSError) as error:
                self._failures.note(version, error)
        return self._failures.cause(version)

    def _load_whole(self, version: Version) -> LoadedAdapter:
        """Refuses what was read while the folder was being written."""
        if not self._source.is_read_in_place:  # a download does not change
            return self._load(version)
        if self._stays_still(version):
            loaded = self._load(version)
            if self.version(version.name) == version:
                return loaded
        raise self._failures.note(version, FilesChangedError(version.name))

    def _while_half_written(self, name: str) -> LoadedAdapter | None:
        """The last good version answers meanwhile."""
        if self._source.seconds_since_write(name) >= _HALF_WRITTEN_FOR_S:
            self._replace(name, None)
        version = self._last_good.get(name)
        return self._cache.lease_if_loaded(version) if version else None

    def _stays_still(self, version: Version) -> bool:
        quiet_s = self._source.seconds_since_write(version.name)
        time.sleep(min(max(0, _STILL_AFTER_S - quiet_s), _STILL_AFTER_S))
        return self.version(version.name) == version

    def _replace(self, name: str, version: Version | None) -> None:
        earlier = self._last_good.get(name)
        if version:
            self._last_good[name] = version
        else:
            self._last_good.pop(name, None)
        if earlier and earlier != version:
            self._cache.discard(earlier)

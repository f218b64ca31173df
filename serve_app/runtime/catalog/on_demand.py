"""A bounded cache of the adapters that load on first use, and a memory of those that failed."""

import logging
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from serve_app.engine.faults import is_out_of_memory
from serve_app.engine.process import release_freed_memory
from serve_app.errors import Fault, LoadError, PassingError, RequestError
from serve_app.files.hub import NotOnHubError
from serve_app.files.locate import Artifact
from serve_app.files.versions import FilesChangedError
from serve_app.findings import refuse_unless_allowed
from serve_app.messages import Load
from serve_app.runtime.catalog.requested import (
    RequestedAdapters,
    already_loaded,
    explaining_refusals,
)
from serve_app.runtime.catalog.sources import (
    AdapterFolders,
    AdapterSource,
    BucketFolders,
    HubAdapters,
)
from serve_app.runtime.catalog.store import Store
from serve_app.runtime.loaded import LoadedAdapter
from serve_app.runtime.served_model import ServedModel
from serve_app.settings import Settings, is_bucket

logger = logging.getLogger(__name__)

_LOAD_LOCKS = 64
_RETRY_AFTER_S = 5  # rows that waited for one failed load must not each try it again
_STILL_AFTER_S = 0.2  # a copy writes one file after another, and between them all look whole
_HALF_WRITTEN_FOR_S = 60  # a folder that is still broken this long after a write stays so
_FIRST_LOAD_WAITS_S = 10


@dataclass(frozen=True)
class _Entry:
    signature: Hashable
    loaded: LoadedAdapter


@dataclass(frozen=True)
class _Problem:
    signature: Hashable
    cause: str
    fault: Fault
    retry_at: float

    def as_error(self, name: str) -> RequestError:
        message = f"The adapter {name!r} cannot be loaded. {self.cause}"
        return RequestError(message, self.fault, "model")


class OnDemandAdapters:
    """Safe to use from any thread. An adapter is never evicted between `hold` and `release`."""

    def __init__(self, settings: Settings, model: ServedModel, store: Store) -> None:
        root = settings.adapter_dir
        self.folders = BucketFolders(root) if root and is_bucket(root) else AdapterFolders(root)
        self.requested = RequestedAdapters(settings, store)
        self.loads = 0
        self._hub = HubAdapters(settings.hub_adapters)
        self._model = model
        self._capacity = settings.max_cached_adapters
        self._cache: OrderedDict[str, _Entry] = OrderedDict()  # least recent first
        self._problems: dict[str, _Problem] = {}
        self._looked_whole: dict[str, Hashable] = {}
        self._users = Counter[LoadedAdapter]()
        self._retired: set[LoadedAdapter] = set()
        self._lock = threading.RLock()
        self._load_locks = [threading.Lock() for _ in range(_LOAD_LOCKS)]

    @property
    def in_use(self) -> int:
        return len(self._users)

    def loaded(self) -> list[LoadedAdapter]:
        with self._lock:
            return [entry.loaded for entry in self._cache.values()]

    def survey(self, folder_names: Iterable[str]) -> tuple[list[str], dict[str, str]]:
        """The names that can be asked for, and the broken folders with their causes.

        Adapters that are gone are forgotten. A bucket's folders are not downloaded to be checked.
        """
        unchecked = self.requested.names()
        if isinstance(self.folders, BucketFolders):
            unchecked += folder_names
            folder_names = ()
        found = {name: self.folders.signature(name) for name in folder_names}
        signatures = {name: each for name, each in found.items() if each is not None}
        with self._lock:
            unchecked += [name for name in self._cache if self._hub.signature(name)]
            for name in self._cache.keys() - signatures.keys() - {*unchecked}:
                self.retire(self._cache.pop(name).loaded)
            problems = self._problems.items()
            self._problems = {n: p for n, p in problems if p.signature == signatures.get(n)}
        for name, signature in signatures.items():
            if self._looked_whole.get(name) != signature and name not in self._problems:
                try:
                    findings = self.folders.locate(name).findings
                    refuse_unless_allowed(findings, self._model.loader.allow)
                except (LoadError, OSError) as error:
                    self._note(name, signature, error)
        broken = {n: p.cause for n, p in list(self._problems.items()) if n in signatures}
        self._looked_whole = {name: each for name, each in signatures.items() if name not in broken}
        return [*self._looked_whole, *sorted({*unchecked} - {*self._looked_whole})], broken

    def load_by_request(self, load: Load) -> str:
        """Returns its version. It is published only once it has loaded here."""
        if not load.replaces and self.requested.signature(load.name):
            raise already_loaded(load.name)
        archive = self.requested.read(load.path)
        with explaining_refusals():
            artifact = self.requested.unpack(archive)
            loaded = self._load_making_room(load.name, artifact, self.requested)
        with self._load_lock(load.name):  # or a row would load it a second time
            signature = self.requested.publish(load, archive)
            self.release(self._keep(load.name, signature, loaded))
        return loaded.version

    def forget_if_gone(self, name: str) -> None:
        if self._source(name).signature(name) is None:
            with self._lock:
                if name in self._cache:
                    self.retire(self._cache.pop(name).loaded)

    def must_look_up(self, name: str) -> bool:
        """Whether it takes a while to tell if the loaded version is the current one."""
        return isinstance(self.folders, BucketFolders) and self.folders.is_stale(name)

    def acquire_if_loaded(self, name: str) -> LoadedAdapter | None:
        if name not in self._cache:
            return None
        signature = self._source(name).signature(name)
        with self._lock:
            entry = self._cache.get(name)
            if entry is None or entry.signature != signature:
                return None
            self._cache.move_to_end(name)
            return self.hold(entry.loaded)

    def acquire(self, name: str) -> LoadedAdapter | None:
        """The adapter, loaded if need be and held. None if no source has that name."""
        patient_until = time.monotonic() + _FIRST_LOAD_WAITS_S
        with self._load_lock(name):  # so that a burst loads it once
            while (signature := self._source(name).signature(name)) is not None:
                loaded = self.acquire_if_loaded(name) or self._load(name, signature)
                if isinstance(loaded, LoadedAdapter):
                    return loaded
                last_good = self._last_good(name)
                if last_good:
                    return last_good
                if self._stays_still(name, signature) or time.monotonic() > patient_until:
                    raise loaded.as_error(name)
        return None

    def locate(self, name: str) -> Artifact | None:
        """Its files, without loading them. None if no source has that name."""
        source = self._source(name)
        signature = source.signature(name)
        try:
            return None if signature is None else source.locate(name)
        except (LoadError, OSError) as error:
            raise self._note(name, signature, error).as_error(name) from None

    def hold(self, loaded: LoadedAdapter) -> LoadedAdapter:
        with self._lock:
            self._users[loaded] += 1
        return loaded

    def release(self, loaded: LoadedAdapter) -> None:
        with self._lock:
            self._users[loaded] -= 1
            if self._users[loaded]:
                return
            del self._users[loaded]
            if loaded in self._retired:
                self._retired.remove(loaded)
                loaded.forget()
            self._evict(self._capacity)

    def retire(self, loaded: LoadedAdapter) -> None:
        """Free it, once its rows have ended."""
        with self._lock:
            if loaded in self._users:
                self._retired.add(loaded)
            else:
                loaded.forget()

    def _source(self, name: str) -> AdapterSource:
        if self.requested.signature(name):
            return self.requested
        return self._hub if "/" in name else self.folders

    def _load_lock(self, name: str) -> threading.Lock:
        return self._load_locks[hash(name) % _LOAD_LOCKS]

    def _evict(self, most: int) -> None:
        """Keep the most recent idle adapters, up to this count and within the budget of bytes."""
        idle = [name for name, entry in self._cache.items() if entry.loaded not in self._users]
        budget = self._model.adapter_bytes if idle else 0
        held = 0
        for count, name in enumerate(reversed(idle), 1):
            held += self._cache[name].loaded.nbytes
            if count > most or (held > budget and count > 1):
                self.retire(self._cache.pop(name).loaded)

    def _last_good(self, name: str) -> LoadedAdapter | None:
        """The version that answers while its folder is half written."""
        age = self._source(name).seconds_since_write(name)
        with self._lock:
            if name not in self._cache:
                return None
            if age < _HALF_WRITTEN_FOR_S:
                self._cache.move_to_end(name)
                return self.hold(self._cache[name].loaded)
            self.retire(self._cache.pop(name).loaded)
            return None

    def _stays_still(self, name: str, signature: Hashable) -> bool:
        source = self._source(name)
        time.sleep(min(max(0, _STILL_AFTER_S - source.seconds_since_write(name)), _STILL_AFTER_S))
        return source.signature(name) == signature

    def _load(self, name: str, signature: Hashable) -> LoadedAdapter | _Problem:
        problem = self._problems.get(name)
        if problem and problem.signature == signature and time.monotonic() < problem.retry_at:
            return problem
        source = self._source(name)
        try:
            artifact = source.locate(name)
            if source.is_written_in_place and not self._stays_still(name, signature):
                raise FilesChangedError(name)
            loaded = self._load_making_room(name, artifact, source)
            if source.is_written_in_place and source.signature(name) != signature:
                raise FilesChangedError(name)
        except (LoadError, OSError) as error:
            return self._note(name, signature, error)
        return self._keep(name, signature, loaded)

    def _keep(self, name: str, signature: Hashable, loaded: LoadedAdapter) -> LoadedAdapter:
        with self._lock:
            self._problems.pop(name, None)
            if name in self._cache:
                self.retire(self._cache.pop(name).loaded)
            self._cache[name] = _Entry(signature, loaded)
            self.loads += 1
            return self.hold(loaded)

    def _load_making_room(
        self, name: str, artifact: Artifact, source: AdapterSource
    ) -> LoadedAdapter:
        is_a_policy = source is self.requested  # whose first version has not been trained yet
        for _ in range(2):
            try:
                return self._model.loader.load(name, artifact, may_be_untrained=is_a_policy)
            except Exception as error:
                cause = error.__cause__ if isinstance(error, LoadError) else error
                if not (isinstance(cause, Exception) and is_out_of_memory(cause)):
                    raise
            with self._lock:
                self._evict(0)
            release_freed_memory()
        raise LoadError("There is too little memory for it, even with no idle adapter loaded.")

    def _note(self, name: str, signature: Hashable, error: Exception) -> _Problem:
        logger.warning("Adapter %r cannot be loaded: %s", name, error)
        cause = self._source(name).without_paths(name, str(error))
        now = time.monotonic()
        problem = _Problem(signature, cause, _fault_of(error), now + _RETRY_AFTER_S)
        with self._lock:
            # Clients can make up hub names without end, so those are not kept for long.
            kept = self._problems.items()
            self._problems = {n: p for n, p in kept if p.retry_at > now or "/" not in n}
            self._problems[name] = problem
        return problem


def _fault_of(error: Exception) -> Fault:
    if isinstance(error, NotOnHubError):
        return Fault.UNKNOWN_MODEL
    if isinstance(error, PassingError):
        return Fault.UNAVAILABLE
    return Fault.GENERATION

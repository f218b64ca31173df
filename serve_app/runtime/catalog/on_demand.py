"""A bounded cache of the adapters that load on first use, and a memory of those that failed."""

import gc
import logging
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from serve_app.engine.memory import release_freed_memory
from serve_app.engine.tasks.generate import is_out_of_memory
from serve_app.errors import Fault, LoadError, RequestError
from serve_app.files.sources import NotOnHubError
from serve_app.runtime.catalog.sources import AdapterFolders, AdapterSource, HubAdapters
from serve_app.runtime.loaders import LoadedAdapter, Loader
from serve_app.settings import Settings

logger = logging.getLogger(__name__)

_LOAD_LOCKS = 64
_RETRY_AFTER_S = 5  # rows that waited for one failed load must not each try it again


@dataclass(frozen=True)
class _Problem:
    signature: Hashable
    cause: str
    fault: Fault
    retry_at: float


class OnDemandAdapters:
    """Safe to use from any thread. An adapter is never evicted between `hold` and `release`."""

    def __init__(self, settings: Settings, loader: Loader) -> None:
        self.folders = AdapterFolders(settings.adapter_dir)
        self.loads = 0
        self._hub = HubAdapters(settings.hub_adapters)
        self._loader = loader
        self._capacity = settings.max_cached_adapters
        plan = loader.memory_plan
        budget = settings.batching.max_adapter_bytes or (plan.adapter_bytes if plan else None)
        self._idle_bytes = budget or loader.model.get_memory_footprint()
        self._cache: OrderedDict[str, tuple[Hashable, LoadedAdapter]] = OrderedDict()
        self._problems: dict[str, _Problem] = {}
        self._looked_whole: dict[str, Hashable] = {}
        self._users = Counter[LoadedAdapter]()
        self._lock = threading.Lock()
        self._load_locks = [threading.Lock() for _ in range(_LOAD_LOCKS)]

    @property
    def in_use(self) -> int:
        return len(self._users)

    def loaded(self) -> list[LoadedAdapter]:
        with self._lock:
            return [loaded for _, loaded in self._cache.values()]

    def survey(self, folder_names: Iterable[str]) -> tuple[list[str], dict[str, str]]:
        """The whole folders and the loaded hub adapters; and the broken folders with their causes.

        Adapters whose folders are gone or changed are forgotten.
        """
        found = {name: self.folders.signature(name) for name in folder_names}
        signatures = {name: each for name, each in found.items() if each is not None}
        with self._lock:
            from_hub = {name: each for name in self._cache if (each := self._hub.signature(name))}
            current = signatures | from_hub
            self._cache = OrderedDict(
                (name, held) for name, held in self._cache.items() if held[0] == current.get(name)
            )
            problems = self._problems.items()
            self._problems = {n: p for n, p in problems if p.signature == signatures.get(n)}
        for name, signature in signatures.items():
            if self._looked_whole.get(name) != signature and name not in self._problems:
                try:
                    self.folders.locate(name)
                except (LoadError, OSError) as error:
                    self._note(name, signature, error)
        broken = {n: p.cause for n, p in list(self._problems.items()) if n in signatures}
        self._looked_whole = {name: each for name, each in signatures.items() if name not in broken}
        return [*self._looked_whole, *sorted(from_hub)], broken

    def is_loaded(self, name: str) -> bool:
        cached = self._cache.get(name)
        return bool(cached and cached[0] == self._source(name).signature(name))

    def acquire(self, name: str) -> LoadedAdapter | None:
        """The adapter, loaded if need be and held. None if no source has that name."""
        source = self._source(name)
        if (signature := source.signature(name)) is None:
            return None
        if loaded := self._from_cache(name, signature):
            return loaded
        with self._load_locks[hash(name) % _LOAD_LOCKS]:  # so that a burst loads it once
            signature = source.signature(name)
            if loaded := self._from_cache(name, signature):
                return loaded
            loaded = self._load(name, signature)
            with self._lock:
                self._cache[name] = (signature, loaded)
                self._cache.move_to_end(name)
                self._users[loaded] += 1
                self.loads += 1
        return loaded

    def hold(self, loaded: LoadedAdapter) -> LoadedAdapter:
        with self._lock:
            self._users[loaded] += 1
        return loaded

    def release(self, loaded: LoadedAdapter) -> None:
        with self._lock:
            self._users[loaded] -= 1
            if not self._users[loaded]:
                del self._users[loaded]
            self._evict(self._capacity)

    def _source(self, name: str) -> AdapterSource:
        return self._hub if "/" in name else self.folders

    def _evict(self, most: int) -> None:
        """Keep the most recent idle adapters, up to this count and within the budget of bytes."""
        idle = [name for name, (_, cached) in self._cache.items() if cached not in self._users]
        held = 0
        for count, name in enumerate(reversed(idle), 1):
            held += self._cache[name][1].resident_bytes
            if count > most or (held > self._idle_bytes and count > 1):
                del self._cache[name]

    def _from_cache(self, name: str, signature: Hashable) -> LoadedAdapter | None:
        with self._lock:
            if name not in self._cache or self._cache[name][0] != signature:
                return None
            self._cache.move_to_end(name)
            loaded = self._cache[name][1]
            self._users[loaded] += 1
            return loaded

    def _load(self, name: str, signature: Hashable) -> LoadedAdapter:
        problem = self._problems.get(name)
        if not problem or problem.signature != signature or time.monotonic() > problem.retry_at:
            try:
                loaded = self._load_making_room(name)
                if self._source(name).signature(name) != signature:
                    raise LoadError("Its files changed while they were read. Try again.")
            except (LoadError, OSError) as error:
                problem = self._note(name, signature, error)
            else:
                with self._lock:
                    self._problems.pop(name, None)
                release_freed_memory()
                return loaded
        message = f"The adapter {name!r} cannot be loaded. {problem.cause}"
        raise RequestError(message, problem.fault, "model")

    def _load_making_room(self, name: str) -> LoadedAdapter:
        artifact = self._source(name).locate(name)
        try:
            return self._loader.load_adapter(name, artifact)
        except LoadError as error:
            if not (isinstance(error.__cause__, Exception) and is_out_of_memory(error.__cause__)):
                raise
        with self._lock:
            self._evict(0)
        gc.collect()  # PEFT's models refer to themselves
        return self._loader.load_adapter(name, artifact)

    def _note(self, name: str, signature: Hashable, error: Exception) -> _Problem:
        logger.warning("Adapter %r cannot be loaded: %s", name, error)
        cause, now = self._source(name).without_paths(name, str(error)), time.monotonic()
        fault = Fault.UNKNOWN_MODEL if isinstance(error, NotOnHubError) else Fault.GENERATION
        problem = _Problem(signature, cause, fault, now + _RETRY_AFTER_S)
        with self._lock:
            # Clients can make up hub names without end, so those are not kept for long.
            kept = self._problems.items()
            self._problems = {n: p for n, p in kept if p.retry_at > now or "/" not in n}
            self._problems[name] = problem
        return problem

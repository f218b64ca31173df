"""Which adapter a name stands for: the configured ones, and a bounded cache of `adapter_dir`."""

import gc
import logging
import threading
import time
from collections import Counter, OrderedDict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from serve_app.artifacts.locate import locate
from serve_app.engine.memory import release_freed_memory
from serve_app.engine.requests.finish import is_out_of_memory
from serve_app.errors import Fault, LoadError, RequestError, did_you_mean, listed
from serve_app.messages import BASE_NAME, DEFAULT_NAMES
from serve_app.runtime.loader import LoadedAdapter, Loader
from serve_app.settings import Settings

logger = logging.getLogger(__name__)

Signature = frozenset[tuple[Path, int, int, int]]
_LOAD_LOCKS = 64
_RETRY_AFTER_S = 5  # rows that waited for one failed load must not each try it again


@dataclass(frozen=True)
class _Problem:
    signature: Signature
    cause: str
    retry_at: float


class Catalog:
    """Safe to use from any thread. Every `acquire` needs its `release`."""

    def __init__(self, settings: Settings, loader: Loader) -> None:
        self._loader = loader
        self._root = Path(settings.adapter_dir).expanduser() if settings.adapter_dir else None
        self._capacity = settings.max_cached_adapters
        plan = loader.memory_plan
        budget = settings.batching.max_adapter_bytes or (plan.adapter_bytes if plan else None)
        self._idle_bytes = budget or loader.model.get_memory_footprint()
        self._cache: OrderedDict[str, tuple[Signature, LoadedAdapter]] = OrderedDict()
        self._problems: dict[str, _Problem] = {}
        self._looked_whole: dict[str, Signature] = {}
        self._users = Counter[LoadedAdapter]()
        self._lock = threading.Lock()
        self._load_locks = [threading.Lock() for _ in range(_LOAD_LOCKS)]

        self._fixed = {BASE_NAME: loader.base, loader.base.name: loader.base}
        self.default = self._fixed[loader.default.name] = loader.default
        for name, spec in settings.adapters.items():
            self._fixed[name] = loader.load_adapter(name, locate(spec, wanted="adapter"))
        self._shadowed: set[str] = set()
        self._folder_names()

    @property
    def in_use(self) -> int:
        return len(self._users)

    def loaded(self) -> list[LoadedAdapter]:
        with self._lock:
            cached = [loaded for _, loaded in self._cache.values()]
        return [loaded for loaded in (*self._fixed.values(), *cached) if loaded.info]

    def survey(self) -> tuple[list[str], dict[str, str]]:
        """The names that can be asked for, and the broken folders with their causes.

        Adapters whose folders are gone or changed are forgotten.
        """
        folders = {name: folder for name in self._folder_names() if (folder := self._folder(name))}
        signatures = {name: _signature(folder) for name, folder in folders.items()}
        with self._lock:
            self._cache = OrderedDict(
                (name, held)
                for name, held in self._cache.items()
                if held[0] == signatures.get(name)
            )
            problems = self._problems.items()
            self._problems = {n: p for n, p in problems if p.signature == signatures.get(n)}
        for name, signature in signatures.items():
            if self._looked_whole.get(name) != signature and name not in self._problems:
                try:
                    locate(str(folders[name]), wanted="adapter")
                except (LoadError, OSError) as error:
                    self._note(name, folders[name], signature, error)
        broken = {name: problem.cause for name, problem in list(self._problems.items())}
        self._looked_whole = {name: each for name, each in signatures.items() if name not in broken}
        return self._configured_names() + list(self._looked_whole), broken

    def _configured_names(self) -> list[str]:
        return [name for name, loaded in self._fixed.items() if loaded.info]

    def _folder_names(self) -> list[str]:
        entries = self._root.iterdir() if self._root and self._root.is_dir() else ()
        found = {entry.name for entry in entries if self._folder(entry.name)}
        for name in (found & self._fixed.keys()) - self._shadowed:
            self._shadowed.add(name)
            logger.warning(
                "The folder %r in `adapter_dir` is not served, because the settings give that "
                "name to other weights.",
                name,
            )
        return sorted(found - self._fixed.keys())

    def is_loaded(self, name: str | None) -> bool:
        """Whether `acquire` is likely to return at once."""
        if self._configured(name):
            return True
        cached, folder = self._cache.get(name or ""), self._folder(name or "")
        return bool(cached and folder and cached[0] == _signature(folder))

    def acquire(self, name: str | None) -> LoadedAdapter:
        if loaded := self._configured(name):
            with self._lock:
                self._users[loaded] += 1
            return loaded
        name = name or ""
        if (folder := self._folder(name)) is None:
            known = [BASE_NAME, *self._configured_names(), *self._folder_names()]
            raise RequestError(
                f"There is no adapter named {name[:100]!r}.{did_you_mean(name, known)} "
                f"The choices are {listed(known, 10)}.",
                Fault.UNKNOWN_MODEL,
                "model",
            )
        if loaded := self._from_cache(name, _signature(folder)):
            return loaded
        with self._load_locks[hash(name) % _LOAD_LOCKS]:  # so that a burst loads it once
            signature = _signature(folder)
            if loaded := self._from_cache(name, signature):
                return loaded
            loaded = self._load(name, folder, signature)
            with self._lock:
                self._cache[name] = (signature, loaded)
                self._cache.move_to_end(name)
                self._users[loaded] += 1
        return loaded

    def release(self, loaded: LoadedAdapter) -> None:
        with self._lock:
            self._users[loaded] -= 1
            if not self._users[loaded]:
                del self._users[loaded]
            self._evict(self._capacity)

    def _evict(self, most: int) -> None:
        """Keep the most recent idle adapters, up to this count and within the budget of bytes."""
        idle = [name for name, (_, cached) in self._cache.items() if cached not in self._users]
        held = 0
        for count, name in enumerate(reversed(idle), 1):
            held += self._cache[name][1].resident_bytes
            if count > most or (held > self._idle_bytes and count > 1):
                del self._cache[name]

    def _load_making_room(self, name: str, folder: Path) -> LoadedAdapter:
        artifact = locate(str(folder), wanted="adapter")
        try:
            return self._loader.load_adapter(name, artifact)
        except LoadError as error:
            if not (isinstance(error.__cause__, Exception) and is_out_of_memory(error.__cause__)):
                raise
        with self._lock:
            self._evict(0)
        gc.collect()  # PEFT's models refer to themselves
        return self._loader.load_adapter(name, artifact)

    def _configured(self, name: str | None) -> LoadedAdapter | None:
        return self.default if name is None or name in DEFAULT_NAMES else self._fixed.get(name)

    def _from_cache(self, name: str, signature: Signature) -> LoadedAdapter | None:
        with self._lock:
            if name not in self._cache or self._cache[name][0] != signature:
                return None
            self._cache.move_to_end(name)
            loaded = self._cache[name][1]
            self._users[loaded] += 1
            return loaded

    def _folder(self, name: str) -> Path | None:
        """The subfolder with this name, unless it is hidden or leads out of `adapter_dir`."""
        if self._root is None or name in DEFAULT_NAMES or name[0] == "." or {"/", "\\"} & set(name):
            return None
        try:
            root, folder = self._root.resolve(), (self._root / name).resolve()
            return folder if root in folder.parents and folder.is_dir() else None
        except (OSError, ValueError, RuntimeError):  # too long, a null byte, a loop of links
            return None

    def _load(self, name: str, folder: Path, signature: Signature) -> LoadedAdapter:
        problem = self._problems.get(name)
        if not problem or problem.signature != signature or time.monotonic() > problem.retry_at:
            try:
                loaded = self._load_making_room(name, folder)
                if _signature(folder) != signature:
                    raise LoadError("Its files changed while they were read. Try again.")
            except (LoadError, OSError) as error:
                problem = self._note(name, folder, signature, error)
            else:
                with self._lock:
                    self._problems.pop(name, None)
                release_freed_memory()
                return loaded
        message = f"The adapter {name!r} cannot be loaded. {problem.cause}"
        raise RequestError(message, Fault.GENERATION, "model")

    def _note(self, name: str, folder: Path, signature: Signature, error: Exception) -> _Problem:
        logger.warning("Adapter %r cannot be loaded: %s", name, error)
        cause = str(error).replace(f"{folder.parent}/", "")
        problem = _Problem(signature, cause, time.monotonic() + _RETRY_AFTER_S)
        with self._lock:
            self._problems[name] = problem
        return problem


def _signature(folder: Path) -> Signature:
    """Changes whenever a file does. The change time catches copies that keep the old mtime."""
    entries = set()
    for file in (*folder.glob("*"), *folder.glob("*/*")):
        with suppress(OSError):  # a dangling link, or a file that has just gone
            stat = file.stat()
            entries.add((file, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return frozenset(entries)

"""Where adapters that load on first use come from. A name from a request is never a path."""

import math
import re
import time
from collections.abc import Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from serve_app.errors import Fault, LoadError, RequestError, without_paths
from serve_app.files.buckets import BucketFolder, NotInBucketError, list_folder, subfolders
from serve_app.files.locate import Artifact, locate
from serve_app.files.sources import open_repository
from serve_app.files.versions import file_signature, may_decide_answers
from serve_app.messages import DEFAULT_NAMES
from serve_app.settings.values import is_bucket

_PART = r"\w(?:[\w-]|\.(?!\.)){0,95}"
_BUCKET_NAME = re.compile(r"[\w .+=,@-]{1,200}")  # fsspec gives meanings to :: and ?
_HUB_NAME = re.compile(rf"{_PART}/{_PART}(@{_PART}(/{_PART}){{0,3}})?", re.ASCII)
_RELISTED_AFTER_S = 2
_STALE_AFTER_S = 5
_LISTING_AWAITED_S = 2


class AdapterFolders:
    """The subfolders of `adapter_dir`. A signature changes when one must be read again."""

    is_read_in_place = True

    def __init__(self, root: str | None) -> None:
        self._root = Path(root).expanduser() if root else None

    def names(self) -> set[str]:
        if not (self._root and self._root.is_dir()):
            return set()
        return {entry.name for entry in self._root.iterdir() if self._folder(entry.name)}

    def signature(self, name: str) -> Hashable | None:
        folder = self._folder(name)
        return frozenset(_signatures(folder).items()) if folder else None

    def seconds_since_write(self, name: str) -> float:
        folder = self._folder(name)
        changes = [changed for *_, changed in _signatures(folder).values()] if folder else []
        return time.time() - max(changes, default=time.time_ns()) / 1e9

    def locate(self, name: str) -> Artifact:
        folder = self._folder(name)
        if folder is None:
            raise FileNotFoundError("Its folder is gone.")
        return locate(str(folder), "adapter")

    def is_stale(self, name: str) -> bool:
        return False

    def _folder(self, name: str) -> Path | None:
        """The subfolder with this name, unless it is hidden or leads out of `adapter_dir`."""
        if self._root is None or not _is_a_subfolder(name):
            return None
        try:
            root = self._root.resolve()
            folder = (root / name).resolve()
            return folder if root in folder.parents and folder.is_dir() else None
        except (OSError, ValueError, RuntimeError):  # too long, a null byte, a loop of links
            return None


@dataclass
class _Listing:
    digest: str
    made_at: float
    next: Future[str | None] | None = None
    awaited_until: float = math.inf


class BucketFolders:
    """The subfolders of an `adapter_dir` in a bucket. One in use is listed again in the background.

    After an idle time its new listing is awaited, but only briefly: the store may be down.
    """

    is_read_in_place = False

    def __init__(self, root: str) -> None:
        self._root = root.rstrip("/")
        self._names: set[str] = set()
        self._names_at = -math.inf
        self._listings: dict[str, _Listing] = {}
        self._changed_at: dict[str, float] = {}
        self._relisting = ThreadPoolExecutor(2, "list")

    def names(self) -> set[str]:
        if time.monotonic() > self._names_at + _RELISTED_AFTER_S:
            with suppress(LoadError):  # the last that were seen
                self._names = set(filter(_is_a_subfolder, subfolders(self._root)))
            self._names_at = time.monotonic()
        return self._names

    def signature(self, name: str) -> Hashable | None:
        if not _is_a_subfolder(name) or not _BUCKET_NAME.fullmatch(name):
            return None
        known = self._listings.get(name)
        if known is None:
            return self._list(name)
        now = time.monotonic()
        if now > known.made_at + _RELISTED_AFTER_S and known.next is None:
            known.awaited_until = now + _LISTING_AWAITED_S
            known.next = self._relisting.submit(self._list, name)
        if known.next and self.is_stale(name):
            wait([known.next], known.awaited_until - now)
        latest = self._listings.get(name)
        return latest.digest if latest else None

    def is_stale(self, name: str) -> bool:
        """Whether `signature` would wait for a new listing."""
        known = self._listings.get(name)
        if known is None:
            return False
        return known.made_at + _STALE_AFTER_S < time.monotonic() < known.awaited_until

    def seconds_since_write(self, name: str) -> float:
        """An upload shows file by file, so a folder that is broken may be half written."""
        since_it_was_seen = time.monotonic() - self._changed_at.get(name, -math.inf)
        return max(_RELISTED_AFTER_S, since_it_was_seen)

    def locate(self, name: str) -> Artifact:
        return locate(f"{self._root}/{name}", "adapter")

    def _list(self, name: str) -> str | None:
        try:
            digest = _deciding_digest(list_folder(f"{self._root}/{name}"))
        except NotInBucketError:
            self._listings.pop(name, None)
            self._changed_at.pop(name, None)
            return None
        except LoadError as error:
            if name not in self._listings:
                message = f"The adapter {name!r} cannot be looked up. {error}"
                raise RequestError(without_paths(message), Fault.UNAVAILABLE, "model") from None
            digest = self._listings[name].digest
        if name not in self._listings or self._listings[name].digest != digest:
            self._changed_at[name] = time.monotonic()
        self._listings[name] = _Listing(digest, time.monotonic())
        return digest


def folders_in(root: str | None) -> AdapterFolders | BucketFolders:
    return BucketFolders(root) if root and is_bucket(root) else AdapterFolders(root)


class HubAdapters:
    """The repositories that match `hub_adapters`."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns = [pattern.partition("@") for pattern in patterns]

    def allows(self, name: str) -> bool:
        """Anyone can push a pull request's commit, so only a pattern with `@` allows revisions."""
        repository, _, revision = name.partition("@")
        return bool(_HUB_NAME.fullmatch(name)) and any(
            fnmatchcase(repository, repositories) and fnmatchcase(revision, revisions)
            for repositories, _, revisions in self._patterns
        )

    def locate(self, name: str) -> tuple[Artifact, str]:
        """Download the adapter. Returns its files and their commit."""
        source = replace(open_repository(name), is_bounded=True)
        return locate(name, "adapter", source), str(source.commit)


def _is_a_subfolder(name: str) -> bool:
    return name not in DEFAULT_NAMES and name[0] != "." and {"/", "\\"}.isdisjoint(name)


def _signatures(folder: Path) -> dict[Path, tuple[int, int, int]]:
    signatures = {}
    for file in filter(may_decide_answers, (*folder.glob("*"), *folder.glob("*/*"))):
        with suppress(OSError):  # a dangling link, or a file that has just gone
            signatures[file] = file_signature(file)
    return signatures


def _deciding_digest(folder: BucketFolder) -> str:
    files = {name: file for name, file in folder.files.items() if may_decide_answers(Path(name))}
    return replace(folder, files=files).digest

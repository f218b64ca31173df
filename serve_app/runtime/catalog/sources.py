"""Where adapters that load on first use come from. A name from a request is never a path."""

import re
from collections.abc import Hashable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Protocol

from huggingface_hub import constants

from serve_app.files.locate import Artifact, locate, locate_in
from serve_app.files.sources import open_repository
from serve_app.messages import DEFAULT_NAMES

_PART = r"\w(?:[\w-]|\.(?!\.)){0,95}"
_HUB_NAME = re.compile(rf"{_PART}/{_PART}(@{_PART}(/{_PART}){{0,3}})?", re.ASCII)


class AdapterSource(Protocol):
    def signature(self, name: str) -> Hashable | None:
        """None if it has no such adapter. It changes when the adapter must be read again."""

    def locate(self, name: str) -> Artifact: ...

    def without_paths(self, name: str, message: str) -> str:
        """An error's message, fit for a client."""


class AdapterFolders:
    """The subfolders of `adapter_dir`."""

    def __init__(self, root: str | None) -> None:
        self._root = Path(root).expanduser() if root else None

    def names(self) -> set[str]:
        entries = self._root.iterdir() if self._root and self._root.is_dir() else ()
        return {entry.name for entry in entries if self._folder(entry.name)}

    def signature(self, name: str) -> Hashable | None:
        """The change time catches copies that keep the old mtime."""
        if (folder := self._folder(name)) is None:
            return None
        entries = set()
        for file in (*folder.glob("*"), *folder.glob("*/*")):
            with suppress(OSError):  # a dangling link, or a file that has just gone
                stat = file.stat()
                entries.add((file, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
        return frozenset(entries)

    def locate(self, name: str) -> Artifact:
        if (folder := self._folder(name)) is None:
            raise FileNotFoundError("Its folder is gone.")
        return locate(str(folder), wanted="adapter")

    def without_paths(self, name: str, message: str) -> str:
        return message.replace(f"{self._root.resolve()}/", "") if self._root else message

    def _folder(self, name: str) -> Path | None:
        """The subfolder with this name, unless it is hidden or leads out of `adapter_dir`."""
        if self._root is None or name in DEFAULT_NAMES or name[0] == "." or {"/", "\\"} & set(name):
            return None
        try:
            root, folder = self._root.resolve(), (self._root / name).resolve()
            return folder if root in folder.parents and folder.is_dir() else None
        except (OSError, ValueError, RuntimeError):  # too long, a null byte, a loop of links
            return None


class HubAdapters:
    """The repositories that match `hub_adapters`."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns = [pattern.partition("@") for pattern in patterns]

    def signature(self, name: str) -> Hashable | None:
        """Anyone can push a pull request's commit, so only a pattern with `@` allows revisions."""
        repository, _, revision = name.partition("@")
        is_allowed = _HUB_NAME.fullmatch(name) and any(
            fnmatchcase(repository, repositories) and fnmatchcase(revision, revisions)
            for repositories, _, revisions in self._patterns
        )
        return name if is_allowed else None

    def locate(self, name: str) -> Artifact:
        return locate_in(open_repository(name), name, None, "adapter")

    def without_paths(self, name: str, message: str) -> str:
        return re.sub(
            rf"{re.escape(constants.HF_HUB_CACHE)}(/[\w.-]+/snapshots/\w+)?", name, message
        )

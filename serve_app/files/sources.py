"""Turn what the user typed into a list of files, on disk, on the hub or in a bucket."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from serve_app.errors import LoadError, did_you_mean
from serve_app.files import hub
from serve_app.files.buckets import BucketFolder, list_folder
from serve_app.settings.values import is_bucket

DEMO_FOLDER = Path(__file__).parent.parent / "demo"
LFS_POINTER = b"version https://git-lfs"
_DEMO_PREFIX = "demo:"
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@\S+)?")


@dataclass(frozen=True)
class Source:
    """A folder, a hub repository at one commit, or a folder in a bucket."""

    name: str
    """The hub id or the folder's own name; safe to show to clients."""
    files: frozenset[str]
    """Relative paths, with forward slashes."""
    folder: Path | None = None
    commit: str | None = None
    hub_error: hub.HubError | None = None
    """Set if the hub failed, so that `files` are only those in the cache."""
    bucket: BucketFolder | None = None
    is_bounded: bool = False
    """Whether its downloads from the hub may be pruned, as those that requests cause must be."""

    def fetch(self, files: Iterable[str]) -> Path:
        """The local root of this source, with at least `files` in it."""
        if self.bucket:
            return self.bucket.download(files)
        return self.folder or hub.download(self.name, str(self.commit), files, self.is_bounded)

    def names_in(self, subfolder: str) -> list[str]:
        parts = (file.rpartition("/") for file in self.files)
        return sorted(name for parent, _, name in parts if parent == subfolder)


def local_path(spec: str) -> Path | None:
    """Where `spec` points on this machine, or None if it is on the hub or in a bucket."""
    if is_bucket(spec):
        return None
    if spec.startswith(_DEMO_PREFIX):
        return DEMO_FOLDER / spec.removeprefix(_DEMO_PREFIX)
    path = Path(spec).expanduser()
    return path if path.exists() or not _HUB_ID.fullmatch(spec) else None


def open_source(spec: str, revision: str | None = None) -> Source:
    if is_bucket(spec):
        bucket = list_folder(spec)
        return Source(bucket.url.rpartition("/")[2], frozenset(bucket.files), bucket=bucket)
    path = local_path(spec)
    return _open_folder(path, spec) if path else open_repository(spec, revision)


def open_repository(spec: str, revision: str | None = None) -> Source:
    """On the hub, even if a folder here has the same name."""
    repository, _, named_revision = spec.partition("@")
    listing = hub.list_repository(repository, revision or named_revision or "main")
    return Source(repository, listing.files, commit=listing.commit, hub_error=listing.hub_error)


def _open_folder(path: Path, spec: str) -> Source:
    if path.is_file():
        raise LoadError(f"{spec} is a file. Give the folder that holds it: {path.parent}")
    if not path.is_dir():
        siblings = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
        raise LoadError(f"The folder {spec} does not exist.{did_you_mean(path.name, siblings)}")
    folder = path.resolve()  # or a link to a checkpoint would not be known for one
    return Source(folder.name, hub.list_files(folder), folder)


def refuse_placeholder(start: bytes, file: Path) -> None:
    """Refuse a file that stands in for the real one, given its first bytes."""
    if start.startswith(LFS_POINTER):
        raise LoadError(f"{file} is a Git LFS pointer, not the file. Run `git lfs pull` there.")
    if not start:
        raise LoadError(f"{file} is empty. Copy or save it again.")


def read_json(file: Path) -> dict[str, Any]:
    return parse_json(file.read_bytes(), file)


def parse_json(text: bytes, file: Path) -> dict[str, Any]:
    refuse_placeholder(text, file)
    try:
        content = json.loads(text)
    except ValueError as error:
        raise LoadError(f"{file} is not valid JSON ({error}). Copy or save it again.") from None
    if not isinstance(content, dict):
        raise LoadError(f"{file} should hold a JSON object. Copy or save it again.")
    return content


def optional_json(file: Path) -> dict[str, Any]:
    return read_json(file) if file.is_file() else {}

"""List a folder in object storage, and download its files into a bounded cache."""

import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fsspec
from huggingface_hub import cached_assets_path

from serve_app.errors import LoadError

CACHE_VARIABLE = "PEFT_SERVE_BUCKET_CACHE_GB"
_DEFAULT_CACHE_GB = 100
_IN_USE_FOR_S = 60  # a copy that was fetched this recently may still be being read
_DEPTH = 3
_MARKS_OF_CONTENT = ("size", "ETag", "etag", "md5Hash", "generation", "LastModified", "mtime")
_IMPATIENT_S3 = {"connect_timeout": 5, "read_timeout": 20, "retries": {"max_attempts": 0}}


class BucketOutageError(LoadError):
    """The store cannot be reached. Asking again later may work."""


class NotInBucketError(LoadError):
    """The store answered, and has no such folder."""


@dataclass(frozen=True)
class BucketFile:
    size: int
    mark: str
    """It changes with the file's content."""


@dataclass(frozen=True)
class BucketFolder:
    url: str
    files: Mapping[str, BucketFile]
    """By their relative paths."""

    @property
    def digest(self) -> str:
        return hashlib.sha256(ascii((self.url, sorted(self.files.items()))).encode()).hexdigest()

    def download(self, names: Iterable[str]) -> Path:
        """The local copy of this state of the folder, with at least these files in it."""
        cache = cached_assets_path("peft-serve", "buckets")
        copy = cache / self.digest[:32] / self.url.rpartition("/")[2]
        missing = [name for name in names if not (copy / name).is_file()]
        if missing:
            _make_room(cache, sum(self.files[name].size for name in missing), keep=copy.parent)
        copy.mkdir(parents=True, exist_ok=True)
        for name in missing:
            os.utime(copy.parent)
            self._download(name, copy)
        os.utime(copy.parent)
        return copy

    def _download(self, name: str, copy: Path) -> None:
        """A file gets its name only once it is whole, and known to be the one that was listed."""
        with tempfile.TemporaryDirectory(dir=copy.parent) as scratch:
            partial = Path(scratch, "partial")
            with _opened(self.url) as (store, root):
                store.get_file(f"{root}/{name}", str(partial))
            is_same = list_folder(self.url).files.get(name) == self.files[name]
            if not is_same or partial.stat().st_size != self.files[name].size:
                raise BucketOutageError(f"{self.url} changed while it was downloaded. Try again.")
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            partial.replace(copy / name)


def list_folder(url: str) -> BucketFolder:
    url = url.rstrip("/")
    with _opened(url) as (store, root):
        found = store.find(root, maxdepth=_DEPTH, detail=True, on_error="raise")
    files = {}
    for path, info in found.items():
        name = path.removeprefix(f"{root}/")
        # A key may hold anything, and must not lead out of the copy.
        if name != path and {"", ".", ".."}.isdisjoint(name.split("/")):
            mark = str([info.get(key) for key in _MARKS_OF_CONTENT])
            files[name] = BucketFile(info["size"], mark)
    if not files:
        raise NotInBucketError(f"{url} holds no files. Give the folder that training saved.")
    return BucketFolder(url, files)


def subfolders(url: str) -> set[str]:
    with suppress(NotInBucketError), _opened(url) as (store, root):
        entries = store.ls(root, detail=True)
        paths = (each["name"].rstrip("/") for each in entries if each["type"] == "directory")
        return {path.rpartition("/")[2] for path in paths if path != root}
    return set()


@contextmanager
def _opened(url: str) -> Iterator[tuple[Any, str]]:
    """A library's message may quote a key or a signed URL, so only its type is passed on."""
    protocol = url.partition("://")[0]
    options = {"config_kwargs": _IMPATIENT_S3} if protocol.startswith("s3") else {}
    try:
        store, root = fsspec.url_to_fs(url, use_listings_cache=False, **options)
        store.retries = 1  # the client that gets our 503 tries again
        yield store, root.rstrip("/")
    except ImportError:
        raise LoadError(
            f"{protocol}:// needs its fsspec package. For S3 and Google Cloud, install "
            "peft-serve[s3] or peft-serve[gcs]."
        ) from None
    except FileNotFoundError:
        raise NotInBucketError(f"{url} does not exist.") from None
    except Exception as error:
        cause = type(error).__name__
        if isinstance(error, PermissionError) or "Credential" in cause:
            raise LoadError(f"{url} may not be read ({cause}). Check the credentials.") from None
        raise BucketOutageError(f"{url} cannot be read now ({cause}).") from None


def _make_room(cache: Path, needed: int, keep: Path) -> None:
    """The copies that were used longest ago go first."""
    capacity = float(os.environ.get(CACHE_VARIABLE, _DEFAULT_CACHE_GB)) * 1e9
    copies = {}
    for copy in cache.iterdir():
        with suppress(FileNotFoundError):  # another process may be making room too
            files = (file.stat().st_size for file in copy.rglob("*") if file.is_file())
            copies[copy] = (copy.stat().st_mtime, sum(files))
    held = sum(size for _, size in copies.values())
    for copy, (used_at, size) in sorted(copies.items(), key=lambda item: item[1]):
        if held + needed > capacity and copy != keep and time.time() - used_at > _IN_USE_FOR_S:
            shutil.rmtree(copy, ignore_errors=True)
            held -= size
    if held + needed > capacity:
        kind = LoadError if needed > capacity else BucketOutageError
        raise kind(
            f"The cache of buckets has no room for {needed} more bytes. Raise {CACHE_VARIABLE}."
        )

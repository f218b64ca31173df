"""List a folder in object storage, and download its files into a bounded cache."""

import hashlib
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fsspec
import tenacity

from serve_app.errors import LoadError, PassingError
from serve_app.files.download_cache import entry_for, make_room, mark_as_used

_DEPTH = 3
_CONTENT = "content"
_MARKS_OF_CONTENT = ("size", "ETag", "etag", "md5Hash", "generation", "LastModified", "mtime")
_IMPATIENT_S3 = {"connect_timeout": 5, "read_timeout": 20, "retries": {"max_attempts": 0}}


class BucketOutageError(PassingError):
    """The store cannot be reached."""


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
        """A local folder for this state of the bucket's, with at least these files in it.

        It holds links, and each file is cached by itself. So a new log or checkpoint beside a
        model does not make its weights new.
        """
        entries = {name: entry_for(self.url, name, self.files[name]) for name in names}
        missing = [name for name, entry in entries.items() if not (entry / _CONTENT).is_file()]
        links = entry_for(self.digest)
        if missing:
            make_room(sum(self.files[name].size for name in missing), [links, *entries.values()])
        for name in missing:
            mark_as_used(entries[name])
            self._download(name, entries[name])
        mark_as_used(links)
        folder = links / self.url.rpartition("/")[2]
        folder.mkdir(exist_ok=True)
        for name, entry in entries.items():
            mark_as_used(entry)
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                (folder / name).symlink_to(entry / _CONTENT)
        return folder

    # A listing fails at once, for its client to ask again. A replica that starts has no client.
    @tenacity.retry(
        retry=tenacity.retry_if_exception_type(BucketOutageError),
        wait=tenacity.wait_exponential_jitter(initial=0.5, jitter=0.5),
        stop=tenacity.stop_after_attempt(4),
        reraise=True,
    )
    def _download(self, name: str, entry: Path) -> None:
        """A file gets its name only once it is whole, and known to be the one that was listed."""
        with tempfile.TemporaryDirectory(dir=entry) as scratch:
            partial = Path(scratch, _CONTENT)
            with opened(self.url) as (store, root):
                store.get_file(f"{root}/{name}", str(partial))
            if list_folder(self.url).files.get(name) != self.files[name]:
                raise PassingError(f"{self.url} changed while it was downloaded. Try again.")
            if partial.stat().st_size != self.files[name].size:
                raise BucketOutageError(f"The download of {self.url} was cut short. Try again.")
            partial.replace(entry / _CONTENT)


def list_folder(url: str) -> BucketFolder:
    url = url.rstrip("/")
    with opened(url) as (store, root):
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
    with suppress(NotInBucketError), opened(url) as (store, root):
        entries = store.ls(root, detail=True)
        paths = (each["name"].rstrip("/") for each in entries if each["type"] == "directory")
        return {path.rpartition("/")[2] for path in paths if path != root}
    return set()


@contextmanager
def opened(url: str) -> Iterator[tuple[Any, str]]:
    """A library's message may quote a key or a signed URL, so only its type is passed on."""
    protocol = url.partition("://")[0]
    options = {"config_kwargs": _IMPATIENT_S3} if protocol.startswith("s3") else {}
    try:
        store, root = fsspec.url_to_fs(url, use_listings_cache=False, **options)
        store.retries = 1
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
            raise LoadError(f"{url} may not be used ({cause}). Check the credentials.") from None
        raise BucketOutageError(f"{url} cannot be reached now ({cause}).") from None

"""Adapters that were loaded by request.

The store has each one's files, since a trainer overwrites and deletes its own. It also has a small
record for each name, which every row reads. So no replica can miss a change, and one that starts
later needs nothing but the store.
"""

import io
import math
import shutil
import tempfile
import time
import uuid
import weakref
import zipfile
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path

from serve_app.errors import Fault, LoadError, PassingError, RequestError, without_paths
from serve_app.files.buckets import NotInBucketError
from serve_app.files.locate import Artifact, locate
from serve_app.files.sources import open_source
from serve_app.files.versions import FilesChangedError, unchanged
from serve_app.files.weight_files import CONFIG_FILE
from serve_app.findings import refuse_unless_allowed
from serve_app.messages import Load
from serve_app.runtime.catalog.store import Store
from serve_app.settings import Settings, has_credentials, is_bucket

_NAMES = "names/"
_FILES = "files/"
_LARGEST_VALUE = 500_000_000  # Ray's messages hold 512 MiB


class RequestedAdapters:
    """An AdapterSource. A signature is the key of the files: `files/ID/TIME/SIZE`."""

    is_written_in_place = False

    def __init__(self, settings: Settings, store: Store) -> None:
        self._settings = settings
        self._store = store
        self._copies = Path(tempfile.mkdtemp(prefix="peft-serve-")) if settings.load_roots else None
        if self._copies:
            weakref.finalize(self, shutil.rmtree, self._copies, ignore_errors=True)

    def names(self) -> list[str]:
        keys = self._store.list(_NAMES) if self._copies else []
        return sorted(key.removeprefix(_NAMES) for key in keys)

    def signature(self, name: str) -> Hashable | None:
        record = self._store.get(_NAMES + name) if self._copies else None
        return record and record.decode()

    def seconds_since_write(self, name: str) -> float:
        return math.inf

    def locate(self, name: str) -> Artifact:
        archive = self._store.get(str(self.signature(name)))
        if archive is None:
            raise FilesChangedError(name)
        return self.unpack(archive)

    def without_paths(self, name: str, message: str) -> str:
        return without_paths(message)

    def read(self, path: str) -> bytes:
        """The files that decide its answers, as one archive."""
        self._check_place(path)
        with explaining_refusals():
            if not _holds_an_adapter(path):
                raise RequestError("lora_path: no adapter is there.", Fault.NO_ROUTE, "lora_path")
            artifact = locate(path, "adapter")
            refuse_unless_allowed(artifact.findings, self._settings.allow)
            content = io.BytesIO()
            with unchanged(artifact) as files, zipfile.ZipFile(content, "w") as archive:
                for file in files.values() if not is_bucket(path) else ():
                    self._check_place(str(file))
                self._check_size(sum(file.stat().st_size for file in files.values()))
                for name, file in files.items():
                    archive.writestr(name.removeprefix("./"), file.read_bytes())
        return content.getvalue()

    def unpack(self, archive: bytes) -> Artifact:
        """Into a folder of its own, which lasts for as long as the result does."""
        if self._copies:  # a cleaner of temporary files may have removed it
            self._copies.mkdir(mode=0o700, exist_ok=True)
        folder = Path(tempfile.mkdtemp(dir=self._copies), "adapter")
        with zipfile.ZipFile(io.BytesIO(archive)) as opened:
            opened.extractall(folder)
        artifact = locate(str(folder), "adapter")
        weakref.finalize(artifact, shutil.rmtree, folder.parent, ignore_errors=True)
        return artifact

    def publish(self, load: Load, archive: bytes) -> Hashable:
        """Every row that begins after this gets these files. Returns their signature."""
        if not self._has_room(load.name, len(archive)):
            raise RequestError(
                "The adapters that are loaded fill `max_loaded_bytes`. Unload some.",
                Fault.TOO_LARGE,
            )
        key = f"{_FILES}{uuid.uuid4().hex}/{load.asked_at}/{len(archive)}"
        self._store.put(key, archive)
        replaced = self.signature(load.name)
        try:
            self._refuse_if_outdated(load, replaced)
            if not self._store.put(_NAMES + load.name, key.encode(), overwrite=load.replaces):
                raise already_loaded(load.name)
        except RequestError:
            self._store.delete(key)
            raise
        if replaced:
            self._store.delete(str(replaced))
        return key

    def _refuse_if_outdated(self, load: Load, current: Hashable | None) -> None:
        """A load goes on after its client has left, and must not undo what that did next."""
        if time.time() > load.asked_at + self._settings.limits.deadline_s:
            raise RequestError("The load passed its deadline.", Fault.DEADLINE)
        if current and _asked_at(str(current)) > load.asked_at:
            raise RequestError(f"A later load of {load.name!r} has overtaken this one.")

    def _has_room(self, name: str, size: int) -> bool:
        sizes = {key: int(key.rpartition("/")[2]) for key in self._store.list(_FILES)}
        sizes.pop(str(self.signature(name)), None)
        room = self._settings.max_loaded_bytes - size
        if sum(sizes.values()) > room:
            # A crash, or two loads of one name at once, can leave files that no name leads to.
            too_old = time.time() - self._settings.limits.deadline_s
            for key in sizes.keys() - set(map(self.signature, self.names())):
                if _asked_at(key) < too_old:
                    self._store.delete(key)
                    del sizes[key]
        return sum(sizes.values()) <= room

    def withdraw(self, name: str) -> None:
        key = self.signature(name)
        if key is None:
            message = f"No adapter named {name!r} was loaded by request."
            raise RequestError(message, Fault.UNKNOWN_MODEL, "lora_name")
        self._store.delete(_NAMES + name)
        self._store.delete(str(key))

    def _check_place(self, path: str) -> None:
        if not any(_is_under(path, root) for root in self._settings.load_roots):
            message = "lora_path: it, or a file in it, is not under the server's `load_roots`."
            raise RequestError(message, Fault.FORBIDDEN, "lora_path")

    def _check_size(self, size: int) -> None:
        most = min(_LARGEST_VALUE, self._settings.max_loaded_bytes)
        if size > most:
            message = f"lora_path: its files have {size} bytes, and may have {most}."
            raise RequestError(message, Fault.TOO_LARGE, "lora_path")


def _asked_at(key: str) -> float:
    return float(key.split("/")[2])


def already_loaded(name: str) -> RequestError:
    message = f"The adapter {name!r} has already been loaded. Set load_inplace to replace it."
    return RequestError(message, field="lora_name")


@contextmanager
def explaining_refusals() -> Iterator[None]:
    try:
        yield
    except (LoadError, OSError) as error:
        is_passing = isinstance(error, PassingError)
        message = f"The adapter is not loaded. {without_paths(str(error))}"
        fault = Fault.UNAVAILABLE if is_passing else Fault.INVALID
        raise RequestError(message, fault, "lora_path") from None


def _is_under(path: str, root: str) -> bool:
    if is_bucket(path) or is_bucket(root):
        parts = path.partition("://")[2].rstrip("/").split("/")
        is_plain = {"", ".", ".."}.isdisjoint(parts) and "::" not in path
        is_inside = f"{path.rstrip('/')}/".startswith(f"{root.rstrip('/')}/")
        return is_plain and is_inside and not has_credentials(path)
    try:
        return Path(path).resolve().is_relative_to(Path(root).expanduser().resolve())
    except (OSError, ValueError, RuntimeError):  # too long, a null byte, a loop of links
        return False


def _holds_an_adapter(path: str) -> bool:
    try:
        # A relative path that is not here must not be taken for a hub id.
        files = open_source(path).files if is_bucket(path) or Path(path).is_dir() else ()
    except NotInBucketError:
        return False
    return any(file.endswith(CONFIG_FILE["adapter"]) for file in files)

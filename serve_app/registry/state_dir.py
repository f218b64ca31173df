"""The registry's files, in a folder or a bucket.

`requested.json` and `adapters/KEY.zip` are a stored format: every later version must read them.
`releases.json` is not. It only carries a running application over a restart of the registry.
"""

import hashlib
import logging
import os
import re
import uuid
from collections.abc import Set
from contextlib import suppress
from pathlib import Path
from typing import IO

from pydantic import TypeAdapter, ValidationError

from serve_app.errors import LoadError, PassingError, summary
from serve_app.files.buckets import NotInBucketError, opened
from serve_app.files.scratch import lock_folder
from serve_app.registry.table import Release, Requested, Table
from serve_app.settings.values import is_bucket

logger = logging.getLogger(__name__)

_REQUESTED = TypeAdapter(Requested)
_RELEASES = TypeAdapter(dict[str, Release])
_LOCK_WAIT_S = 10  # a registry that is being replaced takes a moment to end


def state_place(state_dir: str | None, application: str, base: str) -> str:
    """The subfolder for one application on one base."""
    home = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    root = state_dir or f"{home}/peft-serve"
    readable = re.sub(r"[^\w.-]", "_", f"{application}-{base.rpartition('/')[2]}")[:80]
    digest = hashlib.sha256(ascii((application, base)).encode()).hexdigest()[:12]
    return f"{root.rstrip('/')}/{readable}-{digest}"


class StateDir:
    def __init__(self, place: str) -> None:
        self._place = place if is_bucket(place) else str(Path(place).expanduser().resolve())
        self._lock: IO[str] | None = None
        self._stored: Table | None = None
        """None if it is unknown, as after a write that failed but may have landed."""
        self._token = uuid.uuid4().hex.encode()
        if is_bucket(place):  # which has no locks, so the newest server takes it over
            self._write("owner", self._token)
            return
        try:
            self._lock = lock_folder(Path(self._place), _LOCK_WAIT_S)
        except BlockingIOError:
            raise LoadError(
                f"Another server keeps its adapters in {self._place}. Give this one another "
                "`state_dir`, or another name."
            ) from None
        except OSError as error:
            raise LoadError(f"`state_dir` cannot be written: {summary(error)}") from None

    def close(self) -> None:
        """Let another server have it. The end of the process does that too."""
        if self._lock:
            self._lock.close()

    def refuse_if_taken_over(self) -> None:
        if is_bucket(self._place) and self._read("owner") != self._token:
            raise PassingError("A newer server has taken over `state_dir`. Send changes to that.")

    def read_table(self) -> Table:
        try:
            requested = _REQUESTED.validate_json(self._read("requested.json") or "{}")
        except ValidationError:
            raise LoadError(
                f"{self._place}/requested.json is damaged, or is from a later peft-serve. It is "
                "left as it is. Upgrade, or move it away."
            ) from None
        releases = {}
        with suppress(ValidationError):
            releases = _RELEASES.validate_json(self._read("releases.json") or "{}")
        self._stored = Table(serial=uuid.uuid4().hex, requested=requested, releases=releases)
        return self._stored

    def write_table(self, table: Table) -> None:
        before = self._stored
        self._stored = None
        if before is None or table.releases != before.releases:
            self._write("releases.json", _RELEASES.dump_json(table.releases))
        if before is None or table.requested != before.requested:
            self._write("requested.json", _REQUESTED.dump_json(table.requested, indent=1))
        self._stored = table

    def read_archive(self, key: str) -> bytes | None:
        return self._read(f"adapters/{key}.zip")

    def write_archive(self, key: str, archive: bytes) -> None:
        self._write(f"adapters/{key}.zip", archive)

    def prune(self, keep: Set[str]) -> None:
        """Remove all other archives, and what a crash has left half written."""
        try:
            with suppress(NotInBucketError), opened(self._place) as (store, root):
                for path in store.ls(f"{root}/adapters", detail=False):
                    if Path(path).name.removesuffix(".zip") not in keep:
                        store.rm_file(path)
        except LoadError as error:  # the change itself has been stored
            logger.warning("Old files in `state_dir` cannot be removed. %s", error)

    def _read(self, name: str) -> bytes | None:
        with suppress(NotInBucketError), opened(self._place) as (store, root):
            content: bytes = store.cat_file(f"{root}/{name}")
            return content
        return None

    def _write(self, name: str, content: bytes) -> None:
        """A reader finds the old content or the new, also after a crash."""
        if is_bucket(self._place):
            with opened(self._place) as (store, root):
                store.pipe_file(f"{root}/{name}", content)
            return
        try:
            _write_durably(Path(self._place, name), content)
        except OSError as error:
            raise PassingError(f"`state_dir` cannot be written: {error.strerror}.") from None


def _write_durably(file: Path, content: bytes) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_name(f"{file.name}.partial")
    with partial.open("wb") as stream:
        stream.write(content)
        stream.flush()
        os.fsync(stream.fileno())
    partial.replace(file)
    folder = os.open(file.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)

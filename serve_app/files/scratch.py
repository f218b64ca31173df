"""Temporary folders that a killed process does not leave behind for long."""

import fcntl
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import IO

import tenacity


def lock_folder(folder: Path, wait_s: float = 0) -> IO[str]:
    """It is held while the result lives. Raises BlockingIOError if another process holds it."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    lock = (folder / "lock").open("a")
    patiently = tenacity.Retrying(
        wait=tenacity.wait_fixed(0.1), stop=tenacity.stop_after_delay(wait_s), reraise=True
    )
    patiently(fcntl.flock, lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    return lock


def scratch_folder(kind: str, name: str) -> Path:
    """Its user must lock it. The others of its kind that nobody has locked are removed."""
    parent = Path(tempfile.gettempdir(), f"peft-serve-{os.getuid()}-{kind}")
    parent.mkdir(mode=0o700, exist_ok=True)
    if parent.lstat().st_uid != os.getuid():
        raise PermissionError(f"{parent} belongs to another user. Remove it, or set TMPDIR.")
    for lock in parent.glob("*/lock"):
        if lock.parent.name != name:
            with suppress(OSError), lock_folder(lock.parent):
                shutil.rmtree(lock.parent)
    return parent / name

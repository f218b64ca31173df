"""How much of the host's memory is free, and hints that give unused memory back on Linux."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None
# For cgroups of version 2 and 1: the folder, the limit, the usage, and the usage's file cache.
_CGROUP_FILES = {
    "": ("", "memory.max", "memory.current", "inactive_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def available_bytes(root: Path = Path("/")) -> int:
    """What this process can still take: of the machine's memory, and under a container's limit."""
    return min([psutil.virtual_memory().available, *_room_in_cgroups(root)])


def _room_in_cgroups(root: Path) -> Iterator[int]:
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        mount, limit, usage, cache = _CGROUP_FILES[controller]
        # Any ancestor may set the limit, and a container may see its own group as the root.
        for group in (own := Path(path.lstrip("/")), *own.parents):
            folder = root / "sys/fs/cgroup" / mount / group
            with suppress(OSError, ValueError):  # there is no such group, or its limit is "max"
                stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                used = int((folder / usage).read_text()) - int(stat.get(cache, 0))
                yield max(0, int((folder / limit).read_text()) - used)


def release_freed_memory() -> None:
    """glibc keeps what loading has freed, in an arena for each thread that did some of it."""
    if trim := getattr(_LIBC, "malloc_trim", None):
        trim(0)

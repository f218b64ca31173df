"""How much memory is free, on the host or on a card."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from serve_app.ranks.group import Ranks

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
    if not membership.exists():
        return
    for line in membership.read_text().splitlines():
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        mount, limit, usage, cache = _CGROUP_FILES[controller]
        # Any ancestor may set the limit, and a container may see its own group as the root.
        innermost = Path(path.lstrip("/"))
        for group in (innermost, *innermost.parents):
            folder = root / "sys/fs/cgroup" / mount / group
            with suppress(OSError, ValueError):  # there is no such group, or its limit is "max"
                stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                used = int((folder / usage).read_text()) - int(stat.get(cache, 0))
                yield max(0, int((folder / limit).read_text()) - used)


def free_bytes(device: torch.device, gpu_share: float) -> int:
    if device.type == "cpu":
        return available_bytes()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return min(free, int(total * gpu_share) - torch.cuda.memory_reserved(device))


def least_free_bytes(ranks: Ranks, device: torch.device, gpu_share: float) -> int:
    """What each of the ranks can take. On a CPU they draw on the same memory."""
    least = ranks.least(free_bytes(device, gpu_share))
    return least // ranks.size if device.type == "cpu" else least


def stranded_bytes(device: torch.device) -> int:
    """What torch's allocator holds on a card, and neither uses nor can give back."""
    return torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def peak_bytes(device: torch.device, run: Callable[[], object]) -> int:
    """The most of a card's memory that `run` takes at once."""
    before = torch.cuda.memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    run()
    return torch.cuda.max_memory_allocated(device) - before

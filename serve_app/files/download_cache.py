"""A bounded folder for what buckets and requests make us download. Each subfolder is one entry."""

import hashlib
import os
import shutil
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from huggingface_hub import cached_assets_path

from serve_app.errors import LoadError, PassingError

CACHE_VARIABLE = "PEFT_SERVE_BUCKET_CACHE_GB"
_DEFAULT_CACHE_GB = 100
_IN_USE_FOR_S = 60  # an entry that was fetched this recently may still be being read


def entry_for(*content: object) -> Path:
    """The folder of the entry that these values name. It may not exist yet."""
    return _cache() / hashlib.sha256(ascii(content).encode()).hexdigest()[:32]


def mark_as_used(entry: Path) -> None:
    entry.mkdir(exist_ok=True)
    os.utime(entry)


def make_room(needed: int, keep: Collection[Path]) -> None:
    """The entries that were used longest ago go first."""
    capacity = float(os.environ.get(CACHE_VARIABLE, _DEFAULT_CACHE_GB)) * 1e9
    entries = []
    for entry in _cache().iterdir():
        with suppress(FileNotFoundError):  # another process may be making room too
            size = sum(file.lstat().st_size for file in entry.rglob("*") if _holds_data(file))
            entries.append((entry.stat().st_mtime, size, entry))
    held = sum(size for _, size, _ in entries)
    for used_at, size, entry in sorted(entries):
        is_idle = entry not in keep and time.time() - used_at > _IN_USE_FOR_S
        if held + needed > capacity and is_idle:
            shutil.rmtree(entry, ignore_errors=True)
            held -= size
    if held + needed > capacity:
        kind = LoadError if needed > capacity else PassingError
        raise kind(
            f"The cache of downloads has no room for {needed} more bytes. Raise {CACHE_VARIABLE}."
        )


def _holds_data(file: Path) -> bool:
    return file.is_file() and not file.is_symlink()


def _cache() -> Path:
    return cached_assets_path("peft-serve", "buckets")

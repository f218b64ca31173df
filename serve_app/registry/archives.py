"""An adapter's files as one archive, which gives the same answers wherever it is unpacked."""

import io
import shutil
import tempfile
import uuid
import weakref
import zipfile
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import IO

from serve_app.files.locate import Artifact, Pin, fetch
from serve_app.files.scratch import lock_folder, scratch_folder
from serve_app.files.versions import combined_digest, deciding_files, digests_of, stage_files
from serve_app.registry.table import Entry


def archived_files(artifact: Artifact) -> dict[str, Path]:
    """By their paths in the archive. A checkpoint keeps its place within its run."""
    root = artifact.config_folders[-1]
    files = {*deciding_files(artifact).values(), *_of_the_run(artifact)}
    return {file.relative_to(root).as_posix(): file for file in sorted(files)}


def pack(artifact: Artifact) -> bytes:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, file in archived_files(artifact).items():
            archive.writestr(name, file.read_bytes())
    return content.getvalue()


def entry_of(artifact: Artifact, version: str, source: str, commit: str | None = None) -> Entry:
    subfolder = artifact.checkpoint or ""
    if not commit and len(artifact.config_folders) > 1:
        subfolder = artifact.folder.name
    of_the_run = digests_of({str(i): file for i, file in enumerate(_of_the_run(artifact))})
    key = combined_digest(of_the_run | {"version": version, "place": f"{subfolder}@{commit}"})[:32]
    return Entry(
        key=key, source=source, commit=commit, subfolder=subfolder, findings=artifact.findings
    )


def unpack(entry: Entry, archive: bytes) -> Artifact:
    """Into a folder of its own, which lasts for as long as the result does."""
    copies, _ = _own_folder()
    copies.mkdir(mode=0o700, parents=True, exist_ok=True)  # a cleaner may have removed it
    root = Path(tempfile.mkdtemp(dir=copies))
    with zipfile.ZipFile(io.BytesIO(archive)) as opened:
        opened.extractall(root)
    found = fetch(Pin(str(root), None, entry.subfolder, "adapter"))
    artifact = replace(found, name=Path(entry.source).name, findings=entry.findings)
    weakref.finalize(artifact, shutil.rmtree, root, ignore_errors=True)
    return artifact


def _of_the_run(artifact: Artifact) -> list[Path]:
    """Files beside a checkpoint that are read for it, and that its version does not cover."""
    files = []
    for run in artifact.config_folders[1:]:
        files += stage_files(run)
        files += run.glob("config.json")
    return sorted(files)


@cache
def _own_folder() -> tuple[Path, IO[str]]:
    folder = scratch_folder("copies", uuid.uuid4().hex)
    return folder, lock_folder(folder)

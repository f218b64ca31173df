"""Turn what the user typed into a list of files, on disk or on the hub."""

import glob
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx2
from huggingface_hub import HfApi, errors, snapshot_download

from serve_app.errors import LoadError, did_you_mean, summary

DEMO_FOLDER = Path(__file__).parent.parent / "demo"
_DEMO_PREFIX = "demo:"
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@\S+)?")
_LFS_POINTER = b"version https://git-lfs"


class NotOnHubError(LoadError):
    """The hub answered, and has no such repository or revision."""


@dataclass(frozen=True)
class Source:
    name: str
    """The hub id or the folder's own name; safe to show to clients."""
    files: frozenset[str]
    """Relative paths, with forward slashes."""
    folder: Path | None = None
    revision: str | None = None

    def fetch(self, files: list[str]) -> Path:
        """The local root of this source, with at least `files` in it."""
        if self.folder:
            return self.folder
        patterns = [glob.escape(file) for file in files]
        with _explaining_hub_errors(self.name, self.revision):
            return Path(
                snapshot_download(self.name, revision=self.revision, allow_patterns=patterns)
            )


def local_path(spec: str) -> Path | None:
    """Where `spec` points on this machine, or None if it is to be looked up on the hub."""
    if spec.startswith(_DEMO_PREFIX):
        return DEMO_FOLDER / spec.removeprefix(_DEMO_PREFIX)
    path = Path(spec).expanduser()
    return path if path.exists() or not _HUB_ID.fullmatch(spec) else None


def open_source(spec: str, revision: str | None = None) -> Source:
    path = local_path(spec)
    return _open_folder(path, spec) if path else open_repository(spec, revision)


def open_repository(spec: str, revision: str | None = None) -> Source:
    """On the hub, even if a folder here has the same name."""
    repository, _, pinned = spec.partition("@")
    revision = revision or pinned or None
    with _explaining_hub_errors(repository, revision):
        try:
            info = HfApi().model_info(repository, revision=revision, timeout=30)
        except (errors.OfflineModeIsEnabled, httpx2.TransportError, errors.HfHubHTTPError) as error:
            if isinstance(error, errors.HfHubHTTPError) and not _is_outage(error):
                raise
            # Only the files that serving needs were ever fetched, so none is insisted on here.
            cached = Path(
                snapshot_download(
                    repository, revision=revision, local_files_only=True, ignore_patterns="*"
                )
            )
            return Source(repository, _list_files(cached), cached)
    files = frozenset(sibling.rfilename for sibling in info.siblings or ())
    return Source(repository, files, revision=revision)


def _is_outage(error: errors.HfHubHTTPError) -> bool:
    return error.response.status_code == 429 or error.response.status_code >= 500


def _open_folder(path: Path, spec: str) -> Source:
    if path.is_file():
        raise LoadError(f"{spec} is a file. Give the folder that holds it: {path.parent}")
    if not path.is_dir():
        siblings = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
        raise LoadError(f"The folder {spec} does not exist.{did_you_mean(path.name, siblings)}")
    return Source(path.resolve().name, _list_files(path), path)


def _list_files(folder: Path) -> frozenset[str]:
    found = (file for depth in ("*", "*/*", "*/*/*") for file in folder.glob(depth))
    return frozenset(file.relative_to(folder).as_posix() for file in found if file.is_file())


@contextmanager
def _explaining_hub_errors(repository: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        raise LoadError(
            f"{repository} is gated. Accept its terms at https://huggingface.co/{repository}, "
            "and set HF_TOKEN to a token of that account."
        ) from None
    except errors.RevisionNotFoundError:
        raise NotOnHubError(
            f"{repository} has no such revision: {revision!r}. Check the branch or commit."
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise NotOnHubError(
            f"{repository} is neither a folder here nor a hub repository that can be read. "
            "Check the spelling; for a private repository set HF_TOKEN."
        ) from None
    except (OSError, httpx2.HTTPError) as error:
        wanted = f"its revision {revision!r}" if revision else "it"
        raise LoadError(
            f"{repository} is not a folder here, and fetching {wanted} from the hub failed "
            f"({summary(error)}). Check the name, the network and HF_TOKEN."
        ) from None


def refuse_placeholder(file: Path) -> None:
    """Refuse a file that stands in for the real one."""
    with file.open("rb") as stream:
        head = stream.read(len(_LFS_POINTER))
    if head == _LFS_POINTER:
        raise LoadError(f"{file} is a Git LFS pointer, not the file. Run `git lfs pull` there.")
    if not head:
        raise LoadError(f"{file} is empty. Copy or save it again.")


def read_json(file: Path) -> dict[str, Any]:
    refuse_placeholder(file)
    try:
        content = json.loads(file.read_bytes())  # from bytes, so that a byte order mark is read
    except ValueError as error:
        raise LoadError(f"{file} is not valid JSON ({error}). Copy or save it again.") from None
    if not isinstance(content, dict):
        raise LoadError(f"{file} should hold a JSON object. Copy or save it again.")
    return content


def optional_json(file: Path) -> dict[str, Any]:
    return read_json(file) if file.is_file() else {}

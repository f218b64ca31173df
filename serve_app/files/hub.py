"""Ask the Hugging Face hub what a repository holds, and download its files at one commit."""

import json
import re
import shutil
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import httpx2
import tenacity
from huggingface_hub import HfApi, ModelInfo, cached_assets_path, constants, errors, hf_hub_download

from serve_app.errors import LoadError, PassingError, summary
from serve_app.files.download_cache import entry_for, make_room, mark_as_used

COMMIT = re.compile(r"[0-9a-f]{40}")
_HUB_ERRORS = (OSError, httpx2.HTTPError, errors.HFValidationError)
_TIMEOUT_S = 10
_DOWNLOAD_THREADS = 8


class HubError(LoadError):
    """The hub did not give what was asked for."""


class NotOnHubError(HubError):
    """The hub answered, and has no such repository or revision."""


class HubOutageError(HubError, PassingError):
    """The hub cannot be reached, or is too busy."""


@dataclass(frozen=True)
class Listing:
    commit: str
    files: frozenset[str]
    hub_error: HubError | None = None
    """Set if the hub failed, so that the commit and the files are what the cache holds."""


def list_repository(repository: str, revision: str) -> Listing:
    """A commit never changes, so one that was listed before needs no request."""
    if COMMIT.fullmatch(revision) and (files := _remembered_files(repository, revision)):
        return Listing(revision, files)
    try:
        info = _ask_the_hub(repository, revision)
    except errors.RevisionNotFoundError as error:
        raise _explained(error, repository, revision) from None
    except _HUB_ERRORS as error:
        return _cached_listing(repository, revision, _explained(error, repository, revision))
    files = frozenset(sibling.rfilename for sibling in info.siblings or ())
    listing = Listing(str(info.sha), files)
    _remember(repository, revision, listing)
    return listing


def download(repository: str, commit: str, files: Iterable[str], is_bounded: bool = False) -> Path:
    """The commit's folder in the cache, with at least `files` in it.

    They are fetched one by one, as `from_pretrained` does. Some mirrors cannot list a tree.
    What `is_bounded` goes to our own cache, which is pruned, unless the user's has that commit.
    """
    cache = None
    if is_bounded and not _snapshot_folder(repository, commit).is_dir():
        cache = entry_for(repository, commit)
        mark_as_used(cache)
    folder = _snapshot_folder(repository, commit, cache)
    missing = [file for file in files if not (folder / file).is_file()]
    download_one = partial(hf_hub_download, repository, revision=commit, cache_dir=cache)
    try:
        with ThreadPoolExecutor(_DOWNLOAD_THREADS, "download") as threads:
            list(threads.map(download_one, missing))
    except _HUB_ERRORS as error:
        raise _explained(error, repository, commit) from None
    if cache and missing:  # a listing does not tell the sizes beforehand
        mark_as_used(cache)
        try:
            make_room(0, keep=[cache])
        except PassingError:
            shutil.rmtree(cache, ignore_errors=True)
            raise
    return folder


def list_files(folder: Path) -> frozenset[str]:
    """Relative paths with forward slashes, three levels deep."""
    found = (file for depth in ("*", "*/*", "*/*/*") for file in folder.glob(depth))
    return frozenset(file.relative_to(folder).as_posix() for file in found if file.is_file())


def _is_outage(error: BaseException) -> bool:
    if isinstance(error, errors.HfHubHTTPError):
        return error.response.status_code == 429 or error.response.status_code >= 500
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        return _is_outage(error.__cause__)
    return isinstance(error, httpx2.TransportError)


@tenacity.retry(
    retry=tenacity.retry_if_exception(_is_outage),
    wait=tenacity.wait_exponential_jitter(initial=0.5, jitter=0.5),
    stop=tenacity.stop_after_attempt(4) | tenacity.stop_after_delay(2 * _TIMEOUT_S),
    reraise=True,
)
def _ask_the_hub(repository: str, revision: str) -> ModelInfo:
    return HfApi().model_info(repository, revision=revision, timeout=_TIMEOUT_S)


def _cached_listing(repository: str, revision: str, hub_error: HubError) -> Listing:
    """What the cache holds. If that is nothing, the hub's own error is the cause to show."""
    commit = revision
    if _ref_file(repository, revision).is_file():
        commit = _ref_file(repository, revision).read_text().strip()
    if COMMIT.fullmatch(commit):
        for cache in (None, entry_for(repository, commit)):
            folder = _snapshot_folder(repository, commit, cache)
            if folder.is_dir():
                return Listing(commit, list_files(folder), hub_error)
    raise hub_error from None


def _remember(repository: str, revision: str, listing: Listing) -> None:
    with suppress(OSError):  # the cache may be read-only
        _listing_file(repository, listing.commit).write_text(json.dumps(sorted(listing.files)))
    if revision != listing.commit:
        with suppress(OSError):
            _ref_file(repository, revision).parent.mkdir(parents=True, exist_ok=True)
            _ref_file(repository, revision).write_text(listing.commit)


def _remembered_files(repository: str, commit: str) -> frozenset[str]:
    try:
        return frozenset(json.loads(_listing_file(repository, commit).read_bytes()))
    except (OSError, ValueError):  # it is not there, or another process is writing it
        return frozenset()


def _listing_file(repository: str, commit: str) -> Path:
    return Path(cached_assets_path("peft-serve", repository, "listings"), f"{commit}.json")


def _cache_folder(repository: str, cache: Path | None = None) -> Path:
    return Path(cache or constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")


def _snapshot_folder(repository: str, commit: str, cache: Path | None = None) -> Path:
    return _cache_folder(repository, cache) / "snapshots" / commit


def _ref_file(repository: str, revision: str) -> Path:
    return _cache_folder(repository) / "refs" / revision


def _explained(error: Exception, repository: str, revision: str) -> HubError:
    if isinstance(error, errors.GatedRepoError):
        return HubError(
            f"{repository} is gated. Accept its terms at https://huggingface.co/{repository}, "
            "and set HF_TOKEN to a token of that account."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return NotOnHubError(
            f"{repository} has no such revision: {revision!r}. Check the branch or commit."
        )
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return NotOnHubError(
            f"{repository} is neither a folder here nor a hub repository that can be read. "
            "Check the spelling; for a private repository set HF_TOKEN."
        )
    kind = HubOutageError if _is_outage(error) else HubError
    return kind(
        f"{repository} is not a folder here, and fetching its revision {revision!r} from the hub "
        f"failed ({summary(error.__cause__ or error)}). Check the name, the network and HF_TOKEN."
    )

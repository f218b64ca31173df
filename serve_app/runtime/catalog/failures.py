"""Remember why a version could not be loaded, so that the rows behind it do not each try again."""

import logging
import threading
import time
from dataclasses import dataclass

from cachetools import LRUCache

from serve_app.errors import Fault, PassingError, RequestError, without_paths
from serve_app.files.hub import NotOnHubError
from serve_app.runtime.catalog.cache import Version

logger = logging.getLogger(__name__)

_RETRY_AFTER_S = 5
_REMEMBERED = 10_000  # clients can make up hub names without end


@dataclass(frozen=True)
class _Failure:
    cause: str
    fault: Fault
    retry_at: float


class Failures:
    def __init__(self) -> None:
        self._failures = LRUCache[Version, _Failure](_REMEMBERED)
        self._lock = threading.Lock()

    def note(self, version: Version, error: Exception) -> RequestError:
        """Returns the error for the client."""
        logger.warning("Adapter %r cannot be loaded: %s", version.name, error)
        fault = Fault.GENERATION
        if isinstance(error, NotOnHubError):
            fault = Fault.UNKNOWN_MODEL
        elif isinstance(error, PassingError):
            fault = Fault.UNAVAILABLE
        failure = _Failure(without_paths(str(error)), fault, time.monotonic() + _RETRY_AFTER_S)
        with self._lock:
            self._failures[version] = failure
        return _as_error(version, failure)

    def raise_if_recent(self, version: Version) -> None:
        """An older failure is forgotten, since the version is about to be tried again."""
        with self._lock:
            failure = self._failures.get(version)
            if failure and time.monotonic() < failure.retry_at:
                raise _as_error(version, failure)
            self._failures.pop(version, None)

    def cause(self, version: Version) -> str | None:
        with self._lock:
            failure = self._failures.get(version)
        return failure.cause if failure else None


def _as_error(version: Version, failure: _Failure) -> RequestError:
    message = f"The adapter {version.name!r} cannot be loaded. {failure.cause}"
    return RequestError(message, failure.fault, "model")

"""Logging inside Ray's processes."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

from serve_app.errors import Fault, PeftServeError, RequestError
from serve_app.serving import ray_private
from serve_app.serving.quiet import quieten
from serve_app.serving.request_ids import safe_request_id


def _log_through_serve() -> None:
    """In a replica, send this package's lines where Serve sends its own."""
    ours = logging.getLogger("serve_app")
    serves = logging.getLogger("ray.serve")
    ours.handlers = list(serves.handlers)
    ours.propagate = False
    ours.setLevel(serves.level)
    for handler in serves.handlers:
        handler.addFilter(_shorten_request_id)


def _shorten_request_id(record: logging.LogRecord) -> bool:
    """Serve puts the client's own header into every line."""
    request_id = vars(record).get("request_id")
    if isinstance(request_id, str):
        vars(record)["request_id"] = safe_request_id(request_id)
    return True


def current_request_id() -> str:
    """Serve takes it from the client or makes one, and returns it as `x-request-id`.

    A call through a handle has the id of the request that its caller is answering.
    """
    return safe_request_id(ray_private.request_id() or "-")


def outcome_of(error: RequestError) -> str:
    """A refusal's kind and reason, less whatever it may quote of the request."""
    # After a colon, a failed generation quotes a library's own words.
    reason = re.split(r"\. |: " if error.fault is Fault.GENERATION else r"\. ", error.message)[0]
    reason = re.sub(r"""(?<!\w)['"].*""", "...", reason.rstrip("."), flags=re.DOTALL)
    return f"{error.fault.value} ({reason[:200]!r})"


@contextmanager
def starting_up() -> Iterator[None]:
    """Wraps a replica's loading."""
    _log_through_serve()
    quieten()
    try:
        yield
    except PeftServeError as error:
        # Serve shows the whole traceback of a failed start, and the message says it all.
        raise error.with_traceback(None) from None

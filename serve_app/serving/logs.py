"""Logging inside Ray's processes."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler

from serve_app.errors import PeftServeError


def log_through_serve() -> None:
    """In a replica, send this package's lines where Serve sends its own."""
    ours, serves = logging.getLogger("serve_app"), logging.getLogger("ray.serve")
    ours.handlers, ours.propagate = list(serves.handlers), False
    ours.setLevel(serves.level)


@contextmanager
def starting_up() -> Iterator[list[str]]:
    """Wraps a replica's loading. Yields a list that gets the block's warnings."""
    log_through_serve()
    ours = logging.getLogger("serve_app")
    recorder, warnings = BufferingHandler(capacity=1000), list[str]()
    recorder.setLevel(logging.WARNING)
    ours.addHandler(recorder)
    try:
        yield warnings
    except PeftServeError as error:
        # Serve shows the whole traceback of a failed start, and the message says it all.
        raise error.with_traceback(None) from None
    finally:
        ours.removeHandler(recorder)
        warnings += [record.getMessage() for record in recorder.buffer]

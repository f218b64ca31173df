"""Send this package's log lines where Serve sends its own."""

import logging


def log_through_serve() -> None:
    ours, serves = logging.getLogger("serve_app"), logging.getLogger("ray.serve")
    if serves.handlers:
        ours.handlers, ours.propagate = list(serves.handlers), False
        ours.setLevel(serves.level)

"""Bring one application's own log lines to the process that started it, and none of Ray's."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ray.serve.schema import LoggingConfig

from serve_app.serving.ray_private import worker_output

LOGGING = LoggingConfig(enable_access_log=False, additional_log_standard_attrs=["name"])
"""The logger's name is what tells our lines from Serve's."""

_LINE = re.compile(r"([A-Z]+) \d{4}-\d\d-\d\d (\d\d:\d\d:\d\d),\d+ .*? ([\w.]+) -- (.*)")

Show = Callable[[str, str], None]
"""Takes a line's level and its text."""


def silence_ray() -> None:
    """Ray only forwards its workers' output if it is also told to print all of it."""
    worker_output.remove_handler("ray_print_logs")


@contextmanager
def forwarding(application: str, show: Show) -> Iterator[None]:
    def receive(batch: Mapping[str, Any]) -> None:
        if not (batch.get("actor_name") or "").startswith(f"ServeReplica:{application}:"):
            return
        in_our_error = False
        for line in batch["lines"]:
            found = _LINE.fullmatch(line)
            if found:
                level, time, logger, message = found.groups()
                is_ours = logger.startswith("serve_app")
                in_our_error = is_ours and level == "ERROR"
                if is_ours:
                    show(level, f"{time} {message}")
            elif in_our_error:  # its traceback
                show("ERROR", line)

    worker_output.add_handler(__name__, receive)
    try:
        yield
    finally:
        worker_output.remove_handler(__name__)

"""Keep Serve's routine lines off the terminal. Its log files still get them."""

import logging
import os

VARIABLE = "RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH"
_HARMLESS_WARNING = "Cannot deregister autoscaling state"  # of any deployment that does not scale


def quieten() -> None:
    """Serve's controller calls this if VARIABLE names it. The proxy and the replicas follow."""
    if os.environ.get(VARIABLE) == f"{__name__}.{quieten.__name__}":
        logging.getLogger("ray.serve").addFilter(_only_to_the_file)


def _only_to_the_file(record: logging.LogRecord) -> bool:
    is_routine = record.levelno == logging.INFO and not vars(record).get("serve_access_log")
    if is_routine or str(record.msg).startswith(_HARMLESS_WARNING):
        vars(record)["log_to_stderr"] = False
    return True

"""Terminal output. Names and answers are printed as they are, never read as markup."""

import json
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import TypeVar

import typer
from rich.console import Console
from rich.progress import track
from rich.text import Text

from serve_app.errors import PeftServeError
from serve_app.findings import RefusedError

_Item = TypeVar("_Item")

out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True, soft_wrap=True)


def plain(text: object) -> Text:
    """Control characters in a model's answer would drive the terminal."""
    return Text("".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in str(text)))


def warn(message: str) -> None:
    err.print(Text("Warning: ", "yellow") + plain(message))


def progress(items: Iterable[_Item], description: str, total: int | None) -> Iterable[_Item]:
    return track(items, description, total, console=err, refresh_per_second=2)


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warn(record.getMessage())


@contextmanager
def explaining_failures(as_json: bool = False) -> Iterator[None]:
    logger = logging.getLogger("serve_app")
    handler = _Warnings(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    except (PeftServeError, OSError) as error:
        if as_json:
            report: dict[str, object] = {"ok": False, "error": str(error)}
            if isinstance(error, RefusedError):
                report["findings"] = [asdict(finding) for finding in error.findings]
            print(json.dumps(report))
        else:
            err.print(Text("Error: ", "red") + plain(error))
            if "et `" in str(error):
                err.print("On the command line, a setting is given as --set KEY=VALUE.")
        raise typer.Exit(1) from None
    finally:
        logger.removeHandler(handler)

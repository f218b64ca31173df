"""`peft-serve batch`: answer a file in order. The output is its own record of progress."""

import fcntl
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from serve_app.cli.console import err, plain, progress
from serve_app.cli.jsonl import Line, read_lines
from serve_app.endpoint_handler import EndpointHandler
from serve_app.errors import Fault, RequestError, SettingsError
from serve_app.messages import Request
from serve_app.offline.bulk import complete_in_order
from serve_app.protocols.native import NativeExchange
from serve_app.settings import Settings

Row = dict[str, Any]

_ROW_START = b'{"line": '


def answer_file(args: dict[str, Any], data: Path, output: Path) -> None:
    total = sum(1 for _ in read_lines(data)) if data.is_file() else None
    lines = read_lines(data)
    with output.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SettingsError(f"Another process is writing {output}.") from None
        done, failed = _resume(file, lines)
        if done != total:
            with EndpointHandler(**args) as handler:
                for row in progress(_answers(handler, lines), "Answering", total and total - done):
                    file.write(json.dumps(row).encode() + b"\n")
                    file.flush()
                    done, failed = done + 1, failed + ("error" in row)
    err.print(plain(f"{output} has {done} rows, of which {failed} are errors."))


def _resume(file: BinaryIO, lines: Iterator[Line]) -> tuple[int, int]:
    """Pass over the lines that `file` answers. Returns its counts of rows and of errors."""
    done = failed = end = 0
    file.seek(0)
    for written in file:
        is_whole = written.endswith(b"\n")
        if not is_whole and written[: len(_ROW_START)] == _ROW_START[: len(written)]:
            file.truncate(end)  # a kill cut it short
            break
        try:
            row = json.loads(written)
            matches = is_whole and row["input_hash"] == _hash(next(lines))
        except (ValueError, KeyError, TypeError, StopIteration):
            matches = False
        if not matches:
            raise SettingsError(
                f"Line {done + 1} of {file.name} is not an answer to this input, so the file "
                "cannot be resumed. Choose another --output."
            )
        done, failed, end = done + 1, failed + ("error" in row), end + len(written)
    return done, failed


def _answers(handler: EndpointHandler, lines: Iterator[Line]) -> Iterator[Row]:
    jobs = (_job(line, handler.settings) for line in lines)
    batch_rows = handler.settings.batching.max_running_rows
    for (row, exchange), results in complete_in_order(handler.host, jobs, batch_rows):
        if isinstance(results, RequestError):
            if results.fault is Fault.UNAVAILABLE:  # not this row's fault, so a rerun should try it
                raise results
            yield row | {"error": results.message}
        elif exchange:
            first, *others = answers = [
                {"labels": exchange.labels(one)} if one.classification else exchange.generated(one)
                for one in results
            ]
            row |= {"adapter": results[0].start.model, "version": results[0].start.version}
            yield row | ({"outputs": answers} if others else dict(first))


def _job(
    line: Line, settings: Settings
) -> tuple[tuple[Row, NativeExchange | None], list[Request] | RequestError]:
    row: Row = {"line": line.number, "input_hash": _hash(line)}
    try:
        payload = line.parse()
        row |= {"id": payload.pop("id")} if "id" in payload else {}
        payload.pop("stream", None)
        exchange = NativeExchange(payload, settings)
    except RequestError as error:
        return (row, None), error
    return (row, exchange), exchange.requests


def _hash(line: Line) -> str:
    return hashlib.sha256(line.content).hexdigest()[:12]

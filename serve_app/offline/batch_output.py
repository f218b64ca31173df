"""The file that `batch` writes. It is its own record of progress.

Each line is one JSON object: `line` and `input_hash` name the input's row. An answer also names
the `adapter` and its `version`. Since format 2 it has `base_version` and `settings_hash` as well.
The answer to a recording has `audio_hash` too.
"""

import fcntl
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from serve_app.errors import SettingsError
from serve_app.offline.data_files import Record

OutputRow = dict[str, Any]

_ROW_START = b'{"line": '


def input_hash(record: Record) -> str:
    return short_hash(record.text.encode(errors="surrogateescape"))


def short_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


class BatchOutput:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = self._locked(path)
        self._whole_bytes = 0

    def rows_so_far(self, records: Iterator[Record]) -> Iterator[tuple[OutputRow, Record]]:
        """Each written row with its input, which is taken from `records`. Nothing is changed."""
        self._file.seek(0)
        for number, written in enumerate(self._file, 1):
            is_whole = written.endswith(b"\n")
            if not is_whole and written[: len(_ROW_START)] == _ROW_START[: len(written)]:
                return  # a kill cut it short
            record = next(records, None)
            try:
                row = json.loads(written)
                is_same = record and row["input_hash"] == input_hash(record)
                matches = is_whole and (is_same or "error" in row)  # whose input may be corrected
            except (ValueError, KeyError, TypeError):
                matches = False
            if not (matches and record):
                raise self.mismatch(f"Line {number} is not an answer to this input")
            self._whole_bytes += len(written)
            yield row, record

    def mismatch(self, cause: str) -> SettingsError:
        return SettingsError(f"{self._path} cannot be resumed. {cause}. Choose another --output.")

    def drop_a_cut_row(self) -> None:
        self._file.truncate(self._whole_bytes)

    def replace(self, rows: Mapping[int, OutputRow]) -> None:
        """By their places, from 0. A copy is swapped in, so that a kill loses nothing."""
        target = self._path.resolve()
        descriptor, name = tempfile.mkstemp(dir=target.parent, prefix=f".{target.name}.")
        os.close(descriptor)
        copy = self._locked(Path(name))
        try:
            self._file.seek(0)
            for place, written in enumerate(self._file):
                copy.write(_encoded(rows[place]) if place in rows else written)
            copy.flush()
            os.fsync(copy.fileno())
            shutil.copymode(target, name)
            Path(name).replace(target)
        finally:
            Path(name).unlink(missing_ok=True)
        self._file.close()
        self._file = copy

    def append(self, row: OutputRow) -> None:
        self._file.write(_encoded(row))
        self._file.flush()

    def close(self) -> None:
        self._file.close()

    @staticmethod
    def _locked(path: Path) -> BinaryIO:
        file = path.open("a+b")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise SettingsError(f"Another process is writing {path}.") from None
        return file


def _encoded(row: OutputRow) -> bytes:
    return json.dumps(row).encode() + b"\n"

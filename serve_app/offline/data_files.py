"""Read a file of rows as people save it: JSON Lines, a JSON array, or a table."""

import csv
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from serve_app.errors import RequestError, SettingsError
from serve_app.files.audio import read_file
from serve_app.offline.columns import Columns
from serve_app.settings.server import Limits

_DELIMITERS = {".csv": ",;\t", ".tsv": "\t"}  # Excel writes semicolons in much of Europe
_MOST_TITLE_LINES = 10
_REMEDY = "Save it as JSON Lines in UTF-8, with one object on each line."


@dataclass(frozen=True)
class Record:
    number: int
    text: str
    """As JSON, with a table's own names for its columns. `batch` stores a hash of it."""
    unit: str = "line"
    keys: Mapping[str, str] | None = None
    """For a table: the key of each column that is applied."""
    folder: Path = Path()
    """That of its file, from which the paths in it count."""

    @property
    def place(self) -> str:
        return f"{self.unit} {self.number}"

    def read_audio(self, path: object, limits: Limits) -> bytes:
        """The file that its column `audio` names. Datasets write it as an object with a path."""
        named = path.get("path") if isinstance(path, dict) else path
        if not isinstance(named, str):
            raise RequestError("audio: this should be the path of a file.")
        return read_file(self.folder / named, limits)

    def parse(self) -> dict[str, Any]:
        try:
            row = from_json(self.text.encode(), cache_strings=False)
        except UnicodeError:
            raise RequestError(f"This {self.unit} is not UTF-8.") from None
        except ValueError as error:
            raise RequestError(f"This {self.unit} is not valid JSON: {error}.") from None
        if not isinstance(row, dict):
            raise RequestError(f"Each {self.unit} should be one JSON object, in braces.")
        if self.keys is None:
            return row
        return {self.keys[name]: cell for name, cell in row.items() if name in self.keys}


def read_records(path: Path, columns: Columns, ignores_unknown: bool = False) -> Iterator[Record]:
    for record in _records(path, columns, ignores_unknown):
        yield replace(record, folder=path.parent)


def _records(path: Path, columns: Columns, ignores_unknown: bool) -> Iterator[Record]:
    """Bytes that are not UTF-8 spoil only their own record."""
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        opening = []
        for line in file:
            opening.append(line)
            if line.strip():
                break
        first = "".join(opening).strip()
        lines = chain(opening, file)
        if "\0" in first or first.startswith("PAR1"):
            raise SettingsError(
                f"{path} is UTF-16, Parquet or compressed, or is no text. {_REMEDY}"
            )
        if first.startswith("["):
            yield from _array(list(lines), path)
        elif first == "{":
            raise SettingsError(f"{path} spreads an object over several lines. {_REMEDY}")
        elif path.suffix.lower() in _DELIMITERS and not first.startswith("{"):
            try:
                yield from _table(lines, _DELIMITERS[path.suffix.lower()], columns, ignores_unknown)
            except SettingsError as error:
                raise SettingsError(f"{path}, {error}") from None
        else:
            yield from _json_lines(lines)


def _json_lines(lines: Iterable[str]) -> Iterator[Record]:
    return (Record(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip())


def _array(lines: list[str], path: Path) -> Iterator[Record]:
    try:
        items = json.loads("".join(lines))
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":  # JSON Lines, whose first line is a list
            return _json_lines(lines)
        raise SettingsError(f"{path} is not valid JSON: {error}.") from None
    except RecursionError:
        raise SettingsError(f"{path} is nested too deeply. {_REMEDY}") from None
    return (Record(number, json.dumps(item), "item") for number, item in enumerate(items, 1))


def _table(
    lines: Iterator[str], delimiters: str, columns: Columns, ignores_unknown: bool
) -> Iterator[Record]:
    csv.field_size_limit(2**31 - 1)
    top = list(islice(lines, _MOST_TITLE_LINES + 1))
    if not "".join(top).strip():
        return
    titles, delimiter = _find_header(top, delimiters, columns)
    table = csv.reader(chain(top[titles:], lines), delimiter=delimiter, strict=True)
    header = [name.strip() for name in next(csv.reader(top[titles:], delimiter=delimiter))]
    keys = columns.keys_of(header, ignores_unknown)
    first_line = titles + 1
    try:
        for index, row in enumerate(table):
            _check_row(row, header, delimiter)
            if index and any(cell.strip() for cell in row):
                named = zip(header, row, strict=False)
                cells = {name: _as_chat_or_text(cell) for name, cell in named if cell}
                text = json.dumps(cells, ensure_ascii=False)
                yield Record(titles + table.line_num, text, keys=keys)
            first_line = titles + table.line_num + 1
    except csv.Error as error:
        raise SettingsError(f"line {first_line}: {error}.") from None


def _find_header(top: list[str], delimiters: str, columns: Columns) -> tuple[int, str]:
    """How many lines stand above it, such as a title, and its delimiter."""
    for titles, line in enumerate(top):
        delimiter = max(delimiters, key=line.count)
        if columns.is_header(next(csv.reader([line], delimiter=delimiter), [])):
            return titles, delimiter
    raise columns.no_header(next(line for line in top if line.strip()))


def _check_row(row: list[str], header: list[str], delimiter: str) -> None:
    if any(cell.strip() for cell in row[len(header) :]):
        raise csv.Error("it has more cells than the header has names")
    if delimiter != "\t":
        return
    # Many programs write TSV without quoting, so there a quote may be part of the text.
    first, *more = "\t".join(row).split("\n")
    if more and all(line.count("\t") == len(header) - 1 for line in (first, *more)):
        raise csv.Error(
            'a cell that starts with " runs over several lines, which may each be a row. Save '
            "the file as CSV or JSON Lines"
        )


def _as_chat_or_text(cell: str) -> object:
    """A table cannot nest, so it holds a chat as JSON text."""
    with suppress(ValueError):
        turns = from_json(cell) if cell.startswith("[") else None
        if turns and all(isinstance(turn, dict) and "role" in turn for turn in turns):
            return turns
    return cell

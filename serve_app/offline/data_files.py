"""Read a file of rows as people save it: JSON Lines, a JSON array, or a table."""

import csv
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, dropwhile
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from serve_app.errors import RequestError, SettingsError

_DELIMITERS = {".csv": ",;\t", ".tsv": "\t"}  # Excel writes semicolons in much of Europe
_REMEDY = "Save it as JSON Lines in UTF-8, with one object on each line."


@dataclass(frozen=True)
class Record:
    number: int
    text: str
    """As JSON."""
    unit: str = "line"

    @property
    def place(self) -> str:
        return f"{self.unit} {self.number}"

    def parse(self) -> dict[str, Any]:
        try:
            row = from_json(self.text.encode(), cache_strings=False)
        except UnicodeError:
            raise RequestError(f"This {self.unit} is not UTF-8.") from None
        except ValueError as error:
            raise RequestError(f"This {self.unit} is not valid JSON: {error}.") from None
        if not isinstance(row, dict):
            raise RequestError(f"Each {self.unit} should be one JSON object, in braces.")
        return row


def read_records(path: Path) -> Iterator[Record]:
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
            delimiter = max(_DELIMITERS[path.suffix.lower()], key=first.count)
            yield from _table(lines, delimiter, path)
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


def _table(lines: Iterable[str], delimiter: str, path: Path) -> Iterator[Record]:
    csv.field_size_limit(2**31 - 1)
    filled = dropwhile(lambda line: not line.strip(), lines)
    table = csv.DictReader(filled, delimiter=delimiter, strict=True)
    try:
        for row in table:
            if None in row:
                raise csv.Error("it has more cells than the first line has names")
            if not any(cell and cell.strip() for cell in row.values()):
                continue
            cells = {name.strip(): _as_chat_or_text(cell) for name, cell in row.items() if cell}
            yield Record(table.line_num, json.dumps(cells, ensure_ascii=False))
    except csv.Error as error:
        raise SettingsError(f"{path}, line {table.line_num}: {error}.") from None


def _as_chat_or_text(cell: str) -> object:
    """A table cannot nest, so it holds a chat as JSON text."""
    with suppress(ValueError):
        turns = from_json(cell) if cell.startswith("[") else None
        if turns and all(isinstance(turn, dict) and "role" in turn for turn in turns):
            return turns
    return cell

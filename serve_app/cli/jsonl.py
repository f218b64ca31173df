"""Read a JSON Lines file as people save it: with a BOM, any line ending, or blank lines."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from serve_app.errors import RequestError


@dataclass(frozen=True)
class Line:
    number: int
    content: bytes

    def parse(self) -> dict[str, Any]:
        try:
            row = from_json(self.content, cache_strings=False)
        except ValueError as error:
            raise RequestError(f"This line is not valid JSON in UTF-8: {error}.") from None
        if not isinstance(row, dict):
            raise RequestError("Each line should be one JSON object, in braces.")
        return row


def read_lines(path: Path) -> Iterator[Line]:
    """Bytes that are not UTF-8 spoil only their own line."""
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, text in enumerate(file, 1):
            if content := text.strip():
                yield Line(number, content.encode(errors="surrogateescape"))

"""One prompt may run as several rows of an engine, as a long text's or recording's windows do."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace

from serve_app.engine.tasks.row import Row
from serve_app.events import Event, Output, Pooled

_MARK = "#"


def part_id(row_id: str, number: int) -> str:
    return f"{row_id}{_MARK}{number}"


def whole_id(row_id: str) -> str:
    """That of the row which a part belongs to."""
    return row_id.rpartition(_MARK)[0]


class Parts(ABC):
    """Joins their outputs into those of the one row that was asked for."""

    rows: list[Row]
    """Those to start with. Each has a `part_id`."""

    @abstractmethod
    def take(self, output: Output) -> Sequence[Event | Row]:
        """The whole row's next events, and more parts to start."""


class Windows(Parts):
    """Those of a text. Each gives one result."""

    def __init__(self, rows: list[Row], join: Callable[[list[Pooled]], Pooled]) -> None:
        self._id = rows[0].id
        self.rows = [replace(row, id=part_id(row.id, place)) for place, row in enumerate(rows)]
        self._join = join
        self._results: dict[str, Pooled] = {}

    def take(self, output: Output) -> Sequence[Event | Row]:
        if isinstance(output, Pooled):
            self._results[output.row_id] = output
        if len(self._results) < len(self.rows):
            return []
        results = [self._results[row.id] for row in self.rows]
        tokens = sum(each.start.prompt_tokens for each in results)
        start = replace(results[0].start, prompt_tokens=tokens)
        return [replace(self._join(results), row_id=self._id, start=start)]

"""What a dialect provides: an exchange for each request, and its own shape of errors."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from serve_app.errors import Fault, RequestError
from serve_app.events import Result, Update
from serve_app.messages import RowSpec

_STATUS = {
    Fault.INVALID: 422,
    Fault.UNKNOWN_MODEL: 422,
    Fault.NO_ROUTE: 404,
    Fault.WRONG_METHOD: 405,
    Fault.TOO_LARGE: 413,
    Fault.UNAUTHORIZED: 401,
    Fault.FORBIDDEN: 403,
    Fault.OVERLOADED: 429,
    Fault.RATE_LIMITED: 429,
    Fault.GENERATION: 424,
    Fault.UNAVAILABLE: 503,
    Fault.DEADLINE: 504,
}


class Exchange(ABC):
    """One HTTP request, already validated, and the way back from its rows to its reply."""

    requests: list[RowSpec]
    rows_per_prompt = 1
    """So many rows in a row have one prompt, which `usage` counts once."""
    has_answers = True
    """False if it only scores its prompts, so that `usage` counts no other token."""
    stream = False
    replies_in_text = False
    """Whether `reply` gives a plain text, which is then not written as JSON."""

    @abstractmethod
    def reply(self, results: Sequence[Result]) -> object:
        """The whole reply, as JSON values."""

    def events(self, index: int, update: Update) -> Iterator[object]:
        """The stream's events for the next update of row `index`."""
        return iter(())

    def closing_events(self) -> Iterator[object]:
        """What follows the last update."""
        return iter(())

    def failure_events(self, error: RequestError) -> Iterator[object]:
        """What follows the error's own event, where a stream fails."""
        return iter(())


@dataclass(frozen=True)
class Dialect:
    describe: Callable[[RequestError, int], object]
    """An error and its status, as a body or a stream event."""
    error_shape: type
    special_statuses: Mapping[Fault, int]
    names_events: bool = False
    """Whether each event of a stream also has its `type` as its name."""

    def status(self, fault: Fault) -> int:
        return self.special_statuses.get(fault, _STATUS[fault])

    def statuses(self) -> list[int]:
        return sorted({self.status(fault) for fault in Fault})

    def error_body(self, error: RequestError) -> object:
        return self.describe(error, self.status(error.fault))


def to_json(value: object) -> str:
    # ASCII only: some clients split a stream at U+2028 and its kin.
    return json.dumps(value, separators=(",", ":"), allow_nan=False)

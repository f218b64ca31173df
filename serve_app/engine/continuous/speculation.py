"""Fill a small step with drafts, whose verification is then nearly free."""

from collections.abc import Mapping
from functools import lru_cache

from serve_app.engine.continuous.drafts import AnswerHistory, Drafter
from serve_app.engine.continuous.sequence import Sequence
from serve_app.engine.tasks.row import Row, Task, Turn

_REMEMBERED_HISTORIES = 256


class Speculation:
    def __init__(self, free_tokens: int, share_answers: bool) -> None:
        """Drafts fill a step up to `free_tokens`; 0 turns them off.

        With `share_answers`, a row drafts from earlier answers of its adapter and its scope.
        """
        self.drafted = 0
        self.accepted = 0
        self._free_tokens = free_tokens
        self._share_answers = share_answers
        self._drafters: dict[Row, Drafter] = {}
        self._history_of = lru_cache(_REMEMBERED_HISTORIES)(lambda digest, scope: AnswerHistory())

    def share_of(self, rows: int) -> int:
        """How many tokens each row's draft may have."""
        return max(0, self._free_tokens // max(rows, 1) - 1)

    def propose(self, rows: Mapping[Sequence, Row]) -> None:
        """Set the sequences' drafts. There are none while a prompt is waiting to be read."""
        share = self.share_of(len(rows))
        if not share:
            return
        if any(sequence.pending > 1 or row not in self._drafters for sequence, row in rows.items()):
            return
        for sequence, row in rows.items():
            most = min(share, row.task.tokens_left - 1)
            sequence.draft = row.task.forced_tokens()[:most] or self._drafters[row].propose(most)

    def record(self, turn: Turn[Task]) -> None:
        if not (self._free_tokens and turn.new_tokens):
            return
        row = turn.row
        if row not in self._drafters:
            self._drafters[row] = Drafter(row.prompt, self._history(row), row.task.is_sampled)
        self._drafters[row].accept(turn.new_tokens)
        self.drafted += len(turn.draft)
        self.accepted += len(turn.new_tokens) - 1

    def forget(self, row: Row) -> None:
        if row in self._drafters:
            self._drafters.pop(row).close()

    def _history(self, row: Row) -> AnswerHistory:
        if self._share_answers and row.sharing.outlives_request:
            return self._history_of(row.adapter.digest, row.sharing.scope)
        return AnswerHistory()

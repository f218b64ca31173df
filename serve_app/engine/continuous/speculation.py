"""Fill a small step with drafts, whose verification is then nearly free."""

from collections import OrderedDict
from collections.abc import Mapping

from serve_app.engine.continuous.drafts import AnswerHistory, Drafter
from serve_app.engine.continuous.sequence import Sequence
from serve_app.engine.tasks.row import Row

_REMEMBERED_ADAPTERS = 256


class Speculation:
    def __init__(self, free_tokens: int, share_answers: bool) -> None:
        """Drafts fill a step up to `free_tokens`; 0 turns them off.

        With `share_answers`, a row's speed depends on other clients' answers.
        """
        self.drafted = self.accepted = 0
        self._free_tokens, self._share_answers = free_tokens, share_answers
        self._drafters: dict[Row, Drafter] = {}
        self._histories: OrderedDict[str, AnswerHistory] = OrderedDict()  # least recent first

    def propose(self, rows: Mapping[Sequence, Row]) -> None:
        """Set the sequences' drafts. There are none while a prompt is waiting to be read."""
        share = self._free_tokens // max(len(rows), 1) - 1
        if share < 1 or any(each.pending > 1 or not row.answer for each, row in rows.items()):
            return
        for sequence, row in rows.items():
            most, constraint = min(share, row.tokens_left - 1), row.sampler.constraint
            forced = constraint.forced_tokens() if constraint else []
            sequence.draft = forced[:most] or self._drafters[row].propose(most)

    def record(self, row: Row, draft: list[int], new_tokens: list[int]) -> None:
        if not (self._free_tokens and new_tokens):
            return
        if row not in self._drafters:
            history = self._history(row.adapter.digest)
            self._drafters[row] = Drafter(row.prompt, history, bool(row.options.do_sample))
        self._drafters[row].accept(new_tokens)
        self.drafted += len(draft)
        self.accepted += len(new_tokens) - 1

    def forget(self, row: Row) -> None:
        if drafter := self._drafters.pop(row, None):
            drafter.close()

    def _history(self, digest: str) -> AnswerHistory:
        if not self._share_answers:
            return AnswerHistory()
        history = self._histories.setdefault(digest, AnswerHistory())
        self._histories.move_to_end(digest)
        if len(self._histories) > _REMEMBERED_ADAPTERS:
            self._histories.popitem(last=False)
        return history

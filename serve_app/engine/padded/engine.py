"""The padded engine: a group of rows becomes one left-padded `generate` call on a PEFT model."""

import time
import traceback
from collections import Counter, deque
from dataclasses import replace
from weakref import WeakKeyDictionary

from torch import nn
from transformers import PreTrainedModel

from serve_app.adapters.adapter import Adapter, PeftAdapter, Tier
from serve_app.adapters.peft.rewrites import unpark
from serve_app.base.views import private_bytes
from serve_app.engine.faults import raise_if_fatal
from serve_app.engine.interface import Admission, EngineLimits, Stats
from serve_app.engine.options import EngineOptions
from serve_app.engine.padded.call import GenerateCall, whole_adapter
from serve_app.engine.tasks.row import Row
from serve_app.events import Event

_ROWS_CHANGE_EACH_OTHER = ("LILY",)  # it routes on the mean of the whole batch
_CALLS_FOR_ONE_ADAPTER = 4
_MOST_OVERTAKEN = 16  # calls that may start while another adapter waits for a place
_MOST_OUTRANKED = 64  # rows of a higher priority that may pass one that waits


class PaddedEngine:
    """Runs several `generate` calls, which take turns, a token each.

    A call takes no rows once it has begun. So that a short request need not wait for a long one,
    an adapter may have a few calls at once, of which each request starts only one.
    """

    name = "padded"

    def __init__(self, options: EngineOptions, longest_padded_row: int, reason: str = "") -> None:
        self.reason = reason
        self.limits = EngineLimits(options.context_length, options.max_rows)
        self._options = options
        self._longest_padded_row = longest_padded_row
        self._waiting: deque[Row] = deque()
        self._overtaken = 0
        self._outranked = WeakKeyDictionary[Row, int]()
        self._alone: set[Row] = set()
        self._calls: list[GenerateCall] = []
        self._idle_views = WeakKeyDictionary[Adapter, list[nn.Module]]()

    def verify(self, adapter: PeftAdapter, base: PreTrainedModel) -> Admission:
        """There is nothing to compare, since PEFT itself runs it."""
        unpark(adapter.model)
        whole = replace(adapter, model_bytes=private_bytes([adapter.model], base))
        return Admission((whole,) * max(whole.task_count, 1), Tier.PADDED, self.reason)

    def forget(self, adapter: Adapter) -> None:
        self._idle_views.pop(adapter, None)

    def start(self, expects_padded_rows: bool = True) -> None:
        """Each call makes a cache of its own, so there is nothing to set aside."""

    def add(self, row: Row) -> None:
        self._waiting.insert(self._place_for(row), row)
        if row.images or row.features is not None or row.task.beam_count > 1:
            self._alone.add(row)

    def step(self) -> list[Event]:
        events: list[Event] = [
            row.cancel() for row in self._waiting if row.cancelled and not row.finished
        ]
        for rows in self._next_groups():
            self._start_call(rows)
        for call in list(self._calls):
            events += call.step()
            if call.ended:
                self._calls.remove(call)
                events += self._recover(call)
        self._alone = {row for row in self._alone if not row.finished}
        return events

    @property
    def has_rows(self) -> bool:
        return bool(self._calls or self._waiting)

    def stats(self) -> Stats:
        rows = (row for call in list(self._calls) for row in call.rows if not row.finished)
        running = sum(row.task.beam_count for row in rows)
        return Stats(running, len(self._waiting))

    def _place_for(self, row: Row) -> int:
        """It passes rows of a lower priority, and those of keys that have more rows waiting."""
        left = Counter(each.key for each in self._waiting)
        place = len(self._waiting)
        for other in reversed(self._waiting):
            passes = (row.priority, left[row.key] + 1) < (other.priority, left[other.key])
            if not passes or self._outranked.get(other, 0) >= _MOST_OUTRANKED:
                break
            self._outranked[other] = self._outranked.get(other, 0) + 1
            left[other.key] -= 1
            place -= 1
        return place

    def _next_groups(self) -> list[list[Row]]:
        """Take the waiting rows that may start now, grouped into calls."""
        running = [call.rows for call in self._calls]
        groups: list[list[Row]] = []
        left: deque[Row] = deque()
        is_blocking = False  # whether an earlier row's adapter has no place
        for row in self._waiting:
            if row.finished:
                continue
            group = next((each for each in groups if self._may_join(each, row)), None)
            must_yield = is_blocking and self._overtaken >= _MOST_OVERTAKEN
            if group:
                group.append(row)
            elif must_yield or not self._may_start(row, running + groups):
                left.append(row)
                if all(rows[0].adapter is not row.adapter for rows in running + groups):
                    is_blocking = True
            else:
                groups.append([row])
                if is_blocking:
                    self._overtaken += 1
        if not is_blocking:
            self._overtaken = 0
        self._waiting = left
        return groups

    def _start_call(self, rows: list[Row]) -> None:
        for row in rows:
            row.began_at = row.began_at or time.monotonic()
        adapter = rows[0].adapter
        room = self._options.context_length - adapter.virtual_tokens
        if len({len(row.prompt) for row in rows}) > 1:
            room = min(room, self._longest_padded_row)
        self._calls.append(GenerateCall(rows, room, self._idle_views.setdefault(adapter, [])))

    def _may_start(self, row: Row, calls: list[list[Row]]) -> bool:
        same_adapter = [rows for rows in calls if rows[0].adapter is row.adapter]
        if not same_adapter:
            return len({rows[0].adapter for rows in calls}) < self._options.max_adapters
        requests = {other.request_id for rows in same_adapter for other in rows}
        return row.request_id not in requests and len(same_adapter) < _CALLS_FOR_ONE_ADAPTER

    def _may_join(self, group: list[Row], row: Row) -> bool:
        if group[0].adapter is not row.adapter or len(group) >= self._options.max_padded_rows:
            return False
        if row in self._alone or group[0] in self._alone:
            return False
        config = getattr(whole_adapter(row.adapter).model, "active_peft_config", None)
        if getattr(config, "peft_type", "") in _ROWS_CHANGE_EACH_OTHER:
            return False
        if len(row.opening) != len(group[0].opening):
            return False
        lengths = {len(each.prompt) for each in (*group, row)}
        if len(lengths) == 1:
            return True
        # Virtual tokens go in front of the padding.
        return not row.adapter.virtual_tokens and max(lengths) < self._longest_padded_row

    def _recover(self, call: GenerateCall) -> list[Event]:
        """Rows that a call left unfinished run again, each alone.

        That finds the one at fault if the call raised, and gives back the room that padding took.
        """
        unfinished = [row for row in call.rows if not row.finished]
        error = call.error or RuntimeError("generate returned before its rows had ended")
        raise_if_fatal(error)
        traceback.clear_frames(error.__traceback__)  # they hold the failed call's tensors
        if len(call.rows) == 1:
            return [row.fail(error) for row in unfinished]
        self._alone.update(unfinished)
        self._waiting.extendleft(reversed(unfinished))
        return []

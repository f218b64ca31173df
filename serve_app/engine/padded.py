"""The padded engine: a group of rows becomes one left-padded `generate` call on a PEFT model."""

import threading
import traceback
from collections import deque
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from serve_app.artifacts.adapter import Adapter
from serve_app.engine.interface import Stats
from serve_app.engine.kernels.plain import Kernels
from serve_app.engine.limits import positions_depend_on_batch
from serve_app.engine.requests.finish import cancel, fail, finish, raise_if_fatal
from serve_app.engine.requests.row import Row
from serve_app.messages import Event

_FILLER = 0  # any valid id: padding is masked, and a finished row's tokens are never read
_IGNORE_THE_MASK = ("rwkv", "xlstm", "recurrent_gemma")
_ROWS_CHANGE_EACH_OTHER = ("LILY",)  # it routes on the mean of the whole batch


class PaddedEngine:
    """Runs one call per adapter at a time. The calls take turns, a token each."""

    def __init__(self, context_length: int, max_batch_size: int, max_calls: int) -> None:
        self._context_length = context_length
        self._max_batch_size = max_batch_size
        self._max_calls = max_calls
        self._waiting: deque[Row] = deque()
        self._suspects: set[Row] = set()
        self._calls: dict[Adapter, GenerateCall] = {}

    def stats(self) -> Stats:
        running = sum(not row.finished for call in list(self._calls.values()) for row in call.rows)
        return Stats(running, len(self._waiting))

    def add(self, row: Row) -> None:
        self._waiting.append(row)

    def step(self) -> list[Event]:
        events: list[Event] = [cancel(row) for row in self._waiting if row.cancelled]
        self._start_calls()
        for adapter, call in list(self._calls.items()):
            events += call.step()
            if call.ended:
                del self._calls[adapter]
                events += self._recover(call)
        self._suspects = {row for row in self._suspects if not row.finished}
        return events

    def _start_calls(self) -> None:
        groups: dict[Adapter, list[Row]] = {}
        left: deque[Row] = deque()
        for row in self._waiting:
            if row.finished:
                continue
            group = groups.get(row.adapter)
            if group and self._may_join(group, row):
                group.append(row)
            elif group or row.adapter in self._calls:
                left.append(row)
            elif len(self._calls) + len(groups) < self._max_calls:
                groups[row.adapter] = [row]
            else:
                left.append(row)
        self._waiting = left
        self._calls.update({adapter: GenerateCall(rows) for adapter, rows in groups.items()})

    def _may_join(self, group: list[Row], row: Row) -> bool:
        if len(group) >= self._max_batch_size or self._suspects & {row, group[0]}:
            return False
        config = getattr(row.adapter.model, "active_peft_config", None)
        if getattr(config, "peft_type", None) in _ROWS_CHANGE_EACH_OTHER:
            return False
        if len(row.prompt) != len(group[0].prompt) and not _tolerates_padding(row.adapter):
            return False
        # Finished rows keep stepping, so the longest prompt must have room for the longest answer.
        rows = [*group, row]
        longest = max(len(r.prompt) for r in rows) + _most_new_tokens(rows)
        return longest + row.adapter.virtual_tokens <= self._context_length

    def _recover(self, call: "GenerateCall") -> list[Event]:
        """After a call raises, each of its rows runs alone, to find the one at fault."""
        unfinished = [row for row in call.rows if not row.finished]
        error = call.error or RuntimeError("generate returned before its rows had ended")
        raise_if_fatal(error)
        traceback.clear_frames(error.__traceback__)  # they hold the failed call's tensors
        if len(call.rows) == 1:
            return [fail(row, error) for row in unfinished]
        self._suspects.update(unfinished)
        self._waiting.extendleft(reversed(unfinished))
        return []


class GenerateCall:
    """A `generate` call that pauses after every token. Its thread runs only inside `step`."""

    def __init__(self, rows: list[Row]) -> None:
        self.rows = rows
        self.ended = False
        self.error: Exception | None = None
        self._steps = 0
        self._events: list[Event] = []
        self._resumed, self._paused = threading.Semaphore(0), threading.Semaphore(0)
        threading.Thread(target=self._run, name="generate", daemon=True).start()

    def step(self) -> list[Event]:
        self._events = []
        self._resumed.release()
        self._paused.acquire()
        return self._events

    def _run(self) -> None:
        self._resumed.acquire()
        try:
            model: Any = self.rows[0].adapter.model
            model.generate(
                **model_inputs(model, self.rows),
                generation_config=GenerationConfig(
                    max_new_tokens=_most_new_tokens(self.rows),
                    pad_token_id=_FILLER,
                ),
                # Functions, not methods: PEFT deep-copies these for some methods.
                logits_processor=LogitsProcessorList([lambda _, logits: self._choose(logits)]),
                stopping_criteria=StoppingCriteriaList([lambda ids, _: self._finished(ids)]),
            )
        except Exception as error:
            self.error = error
        self.ended = True
        self._paused.release()

    def _choose(self, logits: Tensor) -> Tensor:
        """Sample each row in its own way, and leave greedy `generate` no other choice."""
        self._events += [cancel(row) for row in self.rows if row.cancelled and not row.finished]
        # A row that is run again after a fault is first led through the tokens it already has.
        due = [
            i for i, r in enumerate(self.rows) if not r.finished and len(r.answer) == self._steps
        ]
        if due:
            rows, kernels = [self.rows[i] for i in due], Kernels(logits.dtype, logits.device)
            self._events += finish(rows, [()] * len(rows), logits[due].float(), kernels)
        chosen = [_FILLER if r.finished else r.answer[self._steps] for r in self.rows]
        self._steps += 1
        if not all(row.finished for row in self.rows):
            self._paused.release()
            self._resumed.acquire()
        ids = torch.tensor(chosen, device=logits.device)[:, None]
        return torch.zeros_like(logits).scatter_(1, ids, 1.0)

    def _finished(self, input_ids: Tensor) -> Tensor:
        return torch.tensor([row.finished for row in self.rows], device=input_ids.device)


def model_inputs(model: Any, rows: list[Row]) -> dict[str, Tensor]:
    width = max(len(row.prompt) for row in rows)
    ids = torch.full((len(rows), width), _FILLER)
    mask = torch.zeros_like(ids)
    for index, row in enumerate(rows):
        length = len(row.prompt)
        # An encoder counts positions from the left; a decoder must end on a real token.
        place = slice(0, length) if model.config.is_encoder_decoder else slice(width - length, None)
        ids[index, place], mask[index, place] = torch.tensor(row.prompt), 1
    inputs = {"input_ids": ids, "attention_mask": mask}
    if rows[0].adapter.task_count:
        inputs["task_ids"] = torch.tensor([row.options.task_id or 0 for row in rows])
    return {name: tensor.to(model.device) for name, tensor in inputs.items()}


def hand_over_decoding(view: Any) -> None:
    """Strip a model's own sampling and stopping rules: each row's sampler applies them."""
    saved = view.generation_config
    view.generation_config = GenerationConfig(
        bos_token_id=saved.bos_token_id, decoder_start_token_id=saved.decoder_start_token_id
    )


def _most_new_tokens(rows: list[Row]) -> int:
    return max(row.options.max_new_tokens or 1 for row in rows)


def _tolerates_padding(adapter: Adapter) -> bool:
    """Virtual tokens go in front of the padding, and some recurrent models ignore its mask."""
    model: Any = adapter.model
    is_recurrent = model.config.model_type in _IGNORE_THE_MASK
    return not (adapter.virtual_tokens or is_recurrent or positions_depend_on_batch(model.config))

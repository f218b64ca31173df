"""The general path: a group of rows becomes one left-padded `generate` call on a PEFT model."""

import threading
import traceback
from collections import deque
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from serve_app.engine.interface import fail_alone, raise_if_fatal
from serve_app.engine.limits import positions_depend_on_batch
from serve_app.engine.row import Row, Weights, advance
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
        self._calls: dict[Weights, GenerateCall] = {}

    @property
    def running(self) -> int:
        return sum(not row.finished for call in self._calls.values() for row in call.rows)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def add(self, row: Row) -> None:
        self._waiting.append(row)

    def step(self) -> list[Event]:
        events: list[Event] = [row.abandon() for row in self._waiting if row.cancelled]
        self._start_calls()
        for weights, call in list(self._calls.items()):
            events += call.step()
            if call.ended:
                del self._calls[weights]
                events += self._recover(call)
        self._suspects = {row for row in self._suspects if not row.finished}
        return events

    def _start_calls(self) -> None:
        groups: dict[Weights, list[Row]] = {}
        left: deque[Row] = deque()
        for row in self._waiting:
            if row.finished:
                continue
            group = groups.get(row.weights)
            if group and self._may_join(group, row):
                group.append(row)
            elif group or row.weights in self._calls:
                left.append(row)
            elif len(self._calls) + len(groups) < self._max_calls:
                groups[row.weights] = [row]
            else:
                left.append(row)
        self._waiting = left
        self._calls.update({weights: GenerateCall(rows) for weights, rows in groups.items()})

    def _may_join(self, group: list[Row], row: Row) -> bool:
        if len(group) >= self._max_batch_size or self._suspects & {row, group[0]}:
            return False
        model = row.weights.model
        if getattr(_peft_config(model), "peft_type", None) in _ROWS_CHANGE_EACH_OTHER:
            return False
        if len(row.prompt) != len(group[0].prompt) and not _tolerates_padding(model):
            return False
        # Finished rows keep stepping, so the longest prompt must have room for the longest answer.
        rows = [*group, row]
        longest = max(len(r.prompt) for r in rows) + max(r.max_new_tokens for r in rows)
        return longest + virtual_tokens(model) <= self._context_length

    def _recover(self, call: "GenerateCall") -> list[Event]:
        """After a call raises, each of its rows runs alone, to find the one at fault."""
        unfinished = [row for row in call.rows if not row.finished]
        error = call.error or RuntimeError("generate returned before its rows had ended")
        raise_if_fatal(error)
        traceback.clear_frames(error.__traceback__)  # they hold the failed call's tensors
        if len(call.rows) == 1:
            return [fail_alone(row, error) for row in unfinished]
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
            model: Any = self.rows[0].weights.model
            model.generate(
                **model_inputs(model, self.rows),
                generation_config=GenerationConfig(
                    max_new_tokens=max(row.max_new_tokens for row in self.rows),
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
        self._events += [row.abandon() for row in self.rows if row.cancelled and not row.finished]
        # A row that is run again after a fault is first led through the tokens it already has.
        due = [i for i, r in enumerate(self.rows) if not r.finished and r.generated == self._steps]
        if due:
            self._events += advance([self.rows[i] for i in due], logits[due])
        chosen = [_FILLER if r.finished else r.tokens[self._steps - r.generated] for r in self.rows]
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
    if task_count(model):
        inputs["task_ids"] = torch.tensor([row.options.task_id or 0 for row in rows])
    return {name: tensor.to(model.device) for name, tensor in inputs.items()}


def hand_over_decoding(view: Any) -> None:
    """Strip a model's own sampling and stopping rules: each row's sampler applies them."""
    saved = view.generation_config
    view.generation_config = GenerationConfig(
        bos_token_id=saved.bos_token_id, decoder_start_token_id=saved.decoder_start_token_id
    )


def virtual_tokens(model: nn.Module | None) -> int:
    return getattr(_peft_config(model), "num_virtual_tokens", None) or 0


def task_count(model: nn.Module | None) -> int:
    """How many tasks a Poly or multitask prompt adapter has; 0 for the other methods."""
    config = _peft_config(model)
    return getattr(config, "num_tasks", None) or getattr(config, "n_tasks", None) or 0


def _peft_config(model: nn.Module | None) -> object:
    return getattr(model, "active_peft_config", None)


def _tolerates_padding(model: Any) -> bool:
    """Virtual tokens go in front of the padding, and some recurrent models ignore its mask."""
    is_recurrent = model.config.model_type in _IGNORE_THE_MASK
    return not (virtual_tokens(model) or is_recurrent or positions_depend_on_batch(model.config))

"""The padded engine: a group of rows becomes one left-padded `generate` call on a PEFT model."""

import threading
import traceback
from collections import deque
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from serve_app.adapters.adapter import Adapter, Classifier
from serve_app.base.views import make_view
from serve_app.engine.continuous.sequence import MOST_SCORED
from serve_app.engine.interface import Stats
from serve_app.engine.kernels.plain.kernels import Kernels
from serve_app.engine.tasks.generate import cancel, classify, fail, finish, raise_if_fatal
from serve_app.engine.tasks.row import Row
from serve_app.engine.tasks.score import score
from serve_app.messages import Event

_FILLER = 0  # any valid id: padding is masked, and a finished row's tokens are never read
_ROWS_CHANGE_EACH_OTHER = ("LILY",)  # it routes on the mean of the whole batch
_CALLS_FOR_ONE_ADAPTER = 4
_MOST_OVERTAKEN = 16  # calls that may start while another adapter waits for a place


class PaddedEngine:
    """Runs several `generate` calls, which take turns, a token each.

    A call takes no rows once it has begun. So that a short request need not wait for a long one,
    an adapter may have a few calls at once, of which each request starts only one.
    """

    def __init__(
        self, context_length: int, longest_padded_row: int, max_batch_size: int, max_adapters: int
    ) -> None:
        self._context_length = context_length
        self._longest_padded_row = longest_padded_row
        self._max_batch_size = max_batch_size
        self._max_adapters = max_adapters
        self._waiting: deque[Row] = deque()
        self._overtaken = 0
        self._alone: set[Row] = set()
        self._calls: list[GenerateCall] = []
        self._idle_views = WeakKeyDictionary[Adapter, list[nn.Module]]()

    def stats(self) -> Stats:
        running = sum(not row.finished for call in list(self._calls) for row in call.rows)
        return Stats(running, len(self._waiting))

    def add(self, row: Row) -> None:
        self._waiting.append(row)

    def step(self) -> list[Event]:
        events: list[Event] = [cancel(row) for row in self._waiting if row.cancelled]
        self._start_calls()
        for call in list(self._calls):
            events += call.step()
            if call.ended:
                self._calls.remove(call)
                events += self._recover(call)
        self._alone = {row for row in self._alone if not row.finished}
        return events

    def _start_calls(self) -> None:
        running = [call.rows for call in self._calls]
        groups: list[list[Row]] = []
        left: deque[Row] = deque()
        is_blocking = False  # whether an earlier row's adapter has no place
        for row in self._waiting:
            if row.finished:
                continue
            if group := next((each for each in groups if self._may_join(each, row)), None):
                group.append(row)
            elif (is_blocking and self._overtaken >= _MOST_OVERTAKEN) or not self._may_start(
                row, running + groups
            ):
                left.append(row)
                is_blocking |= all(rows[0].adapter is not row.adapter for rows in running + groups)
            else:
                groups.append([row])
                self._overtaken += is_blocking
        self._overtaken *= is_blocking
        self._waiting = left
        for rows in groups:
            room = self._context_length - rows[0].adapter.virtual_tokens
            if len({len(row.prompt) for row in rows}) > 1:
                room = min(room, self._longest_padded_row)
            self._calls.append(
                GenerateCall(rows, room, self._idle_views.setdefault(rows[0].adapter, []))
            )

    def _may_start(self, row: Row, calls: list[list[Row]]) -> bool:
        own = [rows for rows in calls if rows[0].adapter is row.adapter]
        if not own:
            return len({rows[0].adapter for rows in calls}) < self._max_adapters
        has_a_call = any(other.group == row.group for rows in own for other in rows)
        return not has_a_call and len(own) < _CALLS_FOR_ONE_ADAPTER

    def _may_join(self, group: list[Row], row: Row) -> bool:
        if group[0].adapter is not row.adapter or len(group) >= self._max_batch_size:
            return False
        config = getattr(row.adapter.model, "active_peft_config", None)
        if (
            self._alone & {row, group[0]}
            or getattr(config, "peft_type", "") in _ROWS_CHANGE_EACH_OTHER
        ):
            return False
        rows = [*group, row]
        lengths = {len(each.prompt) for each in rows}
        if len(lengths) == 1:
            return True
        # Virtual tokens go in front of the padding.
        return not row.adapter.virtual_tokens and max(lengths) < self._longest_padded_row

    def _recover(self, call: "GenerateCall") -> list[Event]:
        """Rows that a call left unfinished run again, each alone.

        That finds the one at fault if the call raised, and gives back the room that padding took.
        """
        unfinished = [row for row in call.rows if not row.finished]
        error = call.error or RuntimeError("generate returned before its rows had ended")
        raise_if_fatal(error)
        traceback.clear_frames(error.__traceback__)  # they hold the failed call's tensors
        if len(call.rows) == 1:
            return [fail(row, error) for row in unfinished]
        self._alone.update(unfinished)
        self._waiting.extendleft(reversed(unfinished))
        return []


class GenerateCall:
    """A `generate` call that pauses after every token. Its thread runs only inside `step`."""

    def __init__(self, rows: list[Row], room: int, idle_views: list[nn.Module]) -> None:
        """`room` is the most tokens that the padded prompts and the answers may take together."""
        self.rows = rows
        self._room, self._idle_views = room, idle_views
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
            # `generate` keeps state on the model, so each call needs a view of its own. Weights
            # that a layer writes to, as PaCA's do, became the adapter's own in its first pass.
            original: Any = self.rows[0].adapter.model
            model: Any = self._idle_views.pop() if self._idle_views else make_view(original)
            if classifier := self.rows[0].adapter.classifier:
                self._classify(model, classifier)
            else:
                self._generate(model)
            self._idle_views.append(model)
        except Exception as error:
            self.error = error
        self.ended = True
        self._paused.release()

    def _classify(self, model: Any, classifier: Classifier) -> None:
        """A pass for each row, so that no padding can change it."""
        for row in self.rows:
            if row.cancelled:
                self._events.append(cancel(row))
                continue
            hidden = _last_hidden_state(model, row)
            self._events.append(classify(row, classifier, classifier.to(hidden.device)(hidden)))
            if row is not self.rows[-1]:
                self._take_turns()

    def _generate(self, model: Any) -> None:
        for row in self.rows:
            while row.unscored and not row.cancelled:
                score(row, _scoring_logits(model, row))
                self._take_turns()
        inputs = model_inputs(model, self.rows)
        taken = 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
        wanted = max(row.options.max_new_tokens or 1 for row in self.rows)
        model.generate(
            **inputs,
            generation_config=GenerationConfig(
                max_new_tokens=min(wanted, self._room - taken), pad_token_id=_FILLER
            ),
            # Functions, not methods: PEFT deep-copies these for some methods.
            logits_processor=LogitsProcessorList([lambda _, logits: self._choose(logits)]),
            stopping_criteria=StoppingCriteriaList([lambda ids, _: self._finished(ids)]),
        )

    def _take_turns(self) -> None:
        self._paused.release()
        self._resumed.acquire()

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
            self._take_turns()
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


@torch.no_grad()
def _scoring_logits(model: Any, row: Row) -> Tensor:
    """For the next slice of a prompt. Each slice takes a whole pass, which any method can make."""
    # Counted from the end, because virtual tokens go in front.
    places = torch.tensor(row.unscored[:MOST_SCORED], device=model.device) - 1 - len(row.prompt)
    keep = {"logits_to_keep": places} if model._supports_logits_to_keep() else {}
    logits: Tensor = model(**model_inputs(model, [row]), **keep).logits[0]
    return (logits if len(logits) == len(places) else logits[places]).float()


@torch.no_grad()
def _last_hidden_state(model: Any, row: Row) -> Tensor:
    states: list[Tensor] = []
    keep = {"logits_to_keep": 1} if model._supports_logits_to_keep() else {}
    with model.get_decoder().register_forward_hook(lambda _, __, out: states.append(out[0])):
        model(**model_inputs(model, [row]), **keep)
    return states[-1][0, -1]


def hand_over_decoding(view: Any) -> None:
    """Strip a model's own sampling and stopping rules: each row's sampler applies them."""
    saved = view.generation_config
    view.generation_config = GenerationConfig(
        bos_token_id=saved.bos_token_id, decoder_start_token_id=saved.decoder_start_token_id
    )

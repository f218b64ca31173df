"""One padded call of PEFT's own `generate`, which pauses after every token."""

import threading
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from serve_app.adapters.adapter import Adapter, PeftAdapter
from serve_app.adapters.heads.kinds import Reads
from serve_app.base.encoders import alignment_heads, is_encoder
from serve_app.base.towers import attach_towers, backbone_of
from serve_app.base.views import make_view
from serve_app.engine.continuous.sequence import MOST_SCORED
from serve_app.engine.images.reader import on_the_models_device
from serve_app.engine.kernels.plain.kernels import PlainKernels
from serve_app.engine.padded.beams import search_with_generate
from serve_app.engine.padded.padding import plain_generate
from serve_app.engine.reference import peft_states
from serve_app.engine.tasks.beams import BeamSearch
from serve_app.engine.tasks.row import Row, Turn, advance, finish_at_once
from serve_app.events import Event
from serve_app.private.transformers import set_attention, takes_logits_to_keep

_FILLER = 0  # any valid id: padding is masked, and a finished row's tokens are never read


class GenerateCall:
    """Its thread runs only inside `step`."""

    def __init__(self, rows: list[Row], room: int, idle_views: list[nn.Module]) -> None:
        """`room` is the most tokens that the padded prompts and the answers may take together."""
        self.rows = rows
        self.ended = False
        self.error: Exception | None = None
        self._generating: list[Row] = []
        self._room = room
        self._idle_views = idle_views
        self._steps = 0
        self._events: list[Event] = []
        self._resumed = threading.Semaphore(0)
        self._paused = threading.Semaphore(0)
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
            original = whole_adapter(self.rows[0].adapter).model
            model: Any = self._idle_views.pop() if self._idle_views else make_view(original)
            images = self.rows[0].images
            if images:
                attach_towers(model, images.towers)
            self._pool(model)
            self._generating = [row for row in self.rows if not row.finished]
            if self._generating:
                self._generate(model)
            if not images:  # Qwen's wrapper remembers where the last image left its positions
                self._idle_views.append(model)
        except Exception as error:
            self.error = error
        self.ended = True
        self._paused.release()

    def _pool(self, model: Any) -> None:
        """A pass for each row that does not generate, so that no padding can change it."""
        for row in self.rows:
            if row.task.tokens_left:
                continue
            if row.cancelled:
                self._events.append(row.cancel())
                continue
            self._events += finish_at_once(row, _states(model, row), _kernels(model))
            if row is not self.rows[-1]:
                self._take_turns()

    def _generate(self, model: Any) -> None:
        for row in self._generating:
            while row.task.earlier_outputs(row) and not row.cancelled:
                row.task.read_earlier(_scoring_logits(model, row))
                self._take_turns()
        inputs = _model_inputs(model, self._generating)
        taken = len(self._generating[0].opening) or inputs["input_ids"].shape[1]
        if isinstance(self._generating[0].task, BeamSearch):
            [row] = self._generating
            events = search_with_generate(model, inputs, row, self._take_turns)
            self._events += events
            return
        wanted = max(len(row.task.answer) + row.task.tokens_left for row in self._generating)
        config = GenerationConfig(
            max_new_tokens=min(wanted, self._room - taken), pad_token_id=_FILLER
        )
        plain_generate(model)(
            **inputs,
            generation_config=config,
            # Functions, not methods: PEFT deep-copies these for some methods.
            logits_processor=LogitsProcessorList([lambda _, logits: self._choose(logits)]),
            stopping_criteria=StoppingCriteriaList([lambda ids, _: self._finished(ids)]),
        )

    def _take_turns(self) -> None:
        self._paused.release()
        self._resumed.acquire()

    def _choose(self, logits: Tensor) -> Tensor:
        """Sample each row in its own way, and leave greedy `generate` no other choice."""
        logits = logits.float()
        turns = []
        for line, row in enumerate(self._generating):
            if row.cancelled and not row.finished:
                self._events.append(row.cancel())
            # A row that is run again after a fault is first led through the tokens it already has.
            if not row.finished and len(row.task.answer) == self._steps:
                turns.append(Turn(row, row.task, logits, range(line, line + 1)))
        self._events += advance(turns, _kernels(logits))
        chosen = [
            _FILLER if row.finished else row.task.answer[self._steps] for row in self._generating
        ]
        self._steps += 1
        if not all(row.finished for row in self._generating):
            self._take_turns()
        ids = torch.tensor(chosen, device=logits.device)[:, None]
        return torch.zeros_like(logits).scatter_(1, ids, 1.0)

    def _finished(self, input_ids: Tensor) -> Tensor:
        return torch.tensor([row.finished for row in self._generating], device=input_ids.device)


def whole_adapter(adapter: Adapter) -> PeftAdapter:
    if not isinstance(adapter, PeftAdapter):
        raise TypeError("the padded engine runs only whole models")
    return adapter


def hand_over_decoding(model: Any) -> None:
    """Strip a model's own sampling and stopping rules: each row's sampler applies them."""
    saved = model.generation_config
    model.generation_config = GenerationConfig(
        bos_token_id=saved.bos_token_id, decoder_start_token_id=saved.decoder_start_token_id
    )
    if hasattr(saved, "alignment_heads"):
        model.generation_config.alignment_heads = saved.alignment_heads


def _kernels(like: Any) -> PlainKernels:
    return PlainKernels(like.dtype, like.device)


def _model_inputs(model: Any, rows: list[Row]) -> dict[str, Tensor]:
    width = max(len(row.prompt) for row in rows)
    ids = torch.full((len(rows), width), _FILLER)
    mask = torch.zeros_like(ids)
    for line, row in enumerate(rows):
        # An encoder counts positions from the left; a decoder must end on a real token.
        first = 0 if model.config.is_encoder_decoder else width - len(row.prompt)
        place = slice(first, first + len(row.prompt))
        ids[line, place] = torch.tensor(row.prompt)
        mask[line, place] = 1
    inputs = {"input_ids": ids, "attention_mask": mask}
    if rows[0].features is not None:  # such a row runs alone
        inputs = {"input_features": rows[0].features[None].to(model.dtype)}
    if rows[0].opening:
        inputs["decoder_input_ids"] = torch.tensor([row.opening for row in rows])
    if whole_adapter(rows[0].adapter).task_count:
        inputs["task_ids"] = torch.tensor([row.peft_task_id for row in rows])
    # Rows with either of these run alone.
    if rows[0].token_types and "token_type_ids" in signature(backbone_of(model).forward).parameters:
        inputs["token_type_ids"] = torch.tensor([rows[0].token_types])
    if rows[0].images:
        inputs |= rows[0].images.inputs
    return on_the_models_device(model, inputs)


@torch.no_grad()
def _scoring_logits(model: Any, row: Row) -> Tensor:
    """For the next slice of a prompt. Each slice takes a whole pass, which any method can make."""
    # Counted from the end, because virtual tokens go in front.
    unscored = range(-1 - row.task.earlier_outputs(row), -1)
    places = torch.tensor(unscored[:MOST_SCORED], device=model.device)
    keep = {"logits_to_keep": places} if takes_logits_to_keep(model) else {}
    logits: Tensor = model(**_model_inputs(model, [row]), **keep).logits[0]
    if len(logits) != len(places):
        logits = logits[places]
    return logits.float()


@torch.no_grad()
def _states(model: Any, row: Row) -> Tensor:
    """What the row's head reads."""
    inputs: dict[str, Any] = _model_inputs(model, [row])
    if not is_encoder(model.config) and takes_logits_to_keep(model):
        inputs["logits_to_keep"] = 1
    if row.task.reads is Reads.ALIGNMENTS:
        return _alignments(model, inputs)
    if row.task.reads is Reads.LAST_LOGITS:
        logits: Tensor = model(**inputs).logits[0, -1:]
        return logits
    return peft_states(model, False, **inputs)


def _alignments(model: Any, inputs: dict[str, Any]) -> Tensor:
    view = make_view(model)
    set_attention(view.config, "eager")  # the only one that gives its weights
    layers = view(**inputs, output_attentions=True).cross_attentions
    heads = alignment_heads(model).items()
    return torch.cat([layers[layer][0, chosen] for layer, chosen in heads]).transpose(0, 1)

"""Compare the continuous engine's logits with PEFT's: the base at start-up, an adapter at load."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from serve_app.adapters.adapter import (
    LoweredAdapter,
    PeftAdapter,
    Tier,
    base_adapter,
)
from serve_app.adapters.peft.lowering import lower, why_never_batched
from serve_app.base.encoders import is_encoder
from serve_app.base.experts import is_mixture
from serve_app.base.views import make_view
from serve_app.engine.faults import reason_for
from serve_app.engine.interface import Admission
from serve_app.engine.model.runner import BatchedModel
from serve_app.engine.probe.loras import fill_lora, random_lora, with_empty_lora
from serve_app.engine.probe.runs import Case, Run, run_side_by_side
from serve_app.engine.reference import is_narrow, peft_logits, relative_error, tolerance
from serve_app.errors import UnsupportedError

# For each row, where its chunk ends in each step. Together they cover a prefill in two chunks, a
# block boundary, decoding beside a prefill, decoding alone, and a CUDA graph on new inputs.
_CHUNK_ENDS = ((20, 37, 38, 39), (31, 32, 33, 34), (9, 10, 11, 12))
_ENCODER_ENDS = ((21,), (1,), (13,))
# Only a GPU computes a long row in other ways: its first chunks by PyTorch's attention, the next
# in a graph, and its last token over a split context. It also passes the edge of small windows.
LONG_CHUNK_ENDS = (300, 560, 600, 601)
_ROUNDING_MARGIN = 2
"""Two runs that round apart differ by about 1.4 times the error of one."""
MOST_ROUNDING = 0.5
_TOKENS_PER_TIE = 16
_SPECIAL_TOKENS = 2
_EFFECT_TOLERANCE = 0.25


class StartupProbe:
    """Three rows of random tokens: two with random LoRAs, and one of the bare base."""

    @torch.no_grad()
    def __init__(self, base: PreTrainedModel, with_a_long_row: bool = False) -> None:
        self._base = base
        random = torch.Generator().manual_seed(0)
        bare = base_adapter(base)
        adapters = [random_lora(base, "first", random), bare, random_lora(base, "last", random)]
        chunk_ends = _ENCODER_ENDS if is_encoder(base.config) else _CHUNK_ENDS
        self._cases = [
            Case(adapter, random_tokens(bare, ends[-1], random), ends)
            for adapter, ends in zip(adapters, chunk_ends, strict=True)
        ]
        self._short_cases = len(self._cases)
        if with_a_long_row:
            tokens = random_tokens(bare, LONG_CHUNK_ENDS[-1], random)
            self._cases.append(Case(adapters[0], tokens, LONG_CHUNK_ENDS))
        self._expected = self._reference(in_float32=False)

    def check(self, model: BatchedModel) -> float:
        """The error that `model` makes. Raises UnsupportedError if it is too large."""
        runs = run_side_by_side(model, self._cases[: self._short_cases], graphs=True)
        for case in self._cases[self._short_cases :]:
            runs += run_side_by_side(model, [case], graphs=True)
        ours = torch.cat([run.logits for run in runs])
        theirs = _at_the_places_of(runs, self._expected)
        return checked_error(ours, theirs, lambda: _at_the_places_of(runs, self._exact), self._base)

    @cached_property
    def _exact(self) -> list[Tensor]:
        return self._reference(in_float32=True)

    @torch.no_grad()
    def _reference(self, in_float32: bool) -> list[Tensor]:
        """The view is not kept, since it would hold on to weights that the kernels move."""
        reference = with_empty_lora(self._base)
        expected = []
        for case in self._cases:
            fill_lora(reference, case.adapter)
            expected.append(peft_logits(reference, case.tokens, in_float32))
        return expected


def lower_and_check(whole: PeftAdapter, base: PreTrainedModel, model: BatchedModel) -> Admission:
    """The fastest form of an adapter that matches PEFT. Raises UnsupportedError if none does.

    It may be called while the engine runs.
    """
    reference: Any = whole.model
    reason = why_never_batched(vars(reference.active_peft_config))
    if reason:
        raise UnsupportedError(reason)
    try:
        return _try_to_lower(whole, base, model, formulas=True)
    except Exception as error:
        problem = reason_for(error)
    try:
        admission = _try_to_lower(whole, base, model, formulas=False)
    except Exception as error:
        raise UnsupportedError(reason_for(error)) from None
    return replace(admission, reason=f"{admission.reason}; once lowered, {problem}")


def _try_to_lower(
    whole: PeftAdapter, base: PreTrainedModel, model: BatchedModel, formulas: bool
) -> Admission:
    task_ids = range(whole.task_count) or [None]
    variants = {each: model.modules.pack(lower(whole, base, each, formulas)) for each in task_ids}
    error = 0.0
    for task_id in {task_ids[0], task_ids[-1]}:
        inputs = {} if task_id is None else {"task_ids": torch.tensor([task_id]).to(base.device)}
        error = max(error, _check_adapter(model, whole, base, variants[task_id], inputs))
    layers = len(variants[task_ids[0]].layers)
    tier = Tier.LOWERED
    how = "lowered into the batched kernels"
    if layers:
        tier = Tier.BY_SEGMENT
        how = f"run by segment, with PEFT's own layer in {layers} modules"
    reason = f"it is {how}, and its logits match PEFT's to {error:.1g}"
    return Admission(tuple(variants.values()), tier, reason)


def _check_adapter(
    model: BatchedModel,
    whole: PeftAdapter,
    base: PreTrainedModel,
    adapter: LoweredAdapter,
    inputs: dict[str, Any],
) -> float:
    """Returns its error, or raises UnsupportedError. PEFT gets `inputs` besides the tokens."""
    bare = base_adapter(base)
    tokens = _tokens_for(adapter)
    base_tokens = [min(token, bare.vocabulary_size - 1) for token in tokens]
    ends = (len(tokens) - 1, len(tokens))
    cases = [Case(adapter, tokens, ends), Case(bare, base_tokens, ends)]
    adapted, plain = run_side_by_side(model, cases, graphs=False)
    theirs = peft_logits(whole.model, tokens, False, **inputs)[adapted.places]
    exact = cache(lambda: peft_logits(whole.model, tokens, True, **inputs)[adapted.places])
    error = checked_error(adapted.logits, theirs, exact, base)

    # An adapter's tokens may be chunked in another way, so only the last few are in both.
    shared = (slice(-2, None), slice(min(bare.vocabulary_size, adapter.vocabulary_size)))
    if is_encoder(base.config):
        shared = (slice(None), slice(None))
    their_plain = peft_logits(make_view(base), base_tokens)[shared]
    ours = (adapted.logits[shared], plain.logits[shared])
    _check_effect(ours, (theirs[shared], their_plain), lambda: exact()[shared], base)
    return error


def _check_effect(
    ours: tuple[Tensor, Tensor],
    theirs: tuple[Tensor, Tensor],
    exact: Callable[[], Tensor],
    base: PreTrainedModel,
) -> None:
    """A weak adapter hides within the tolerance, so what it changes must be PEFT's too.

    Each pair has the adapter's outputs, and then the base's.
    """
    our_effect = ours[0] - ours[1]
    their_effect = theirs[0] - theirs[1]
    excess = (our_effect - their_effect).std() - _EFFECT_TOLERANCE * their_effect.std()
    rounding = (ours[1] - theirs[1]).std().maximum(tolerance(base) / 100 * theirs[1].std())
    if excess > _ROUNDING_MARGIN * rounding and is_narrow(base):
        rounding = rounding.maximum((theirs[0] - exact()).std())
    is_dropped = their_effect.any() and not our_effect.any()
    if is_dropped or excess > _ROUNDING_MARGIN * rounding:
        raise UnsupportedError("its logits differ from the base's in another way than PEFT's do")


def checked_error(
    ours: Tensor, theirs: Tensor, exact: Callable[[], Tensor], base: PreTrainedModel
) -> float:
    """Raises UnsupportedError unless rounding explains how far `ours` are from PEFT's logits.

    In 16 bits PEFT may itself be far from its `exact` logits. Then ours must be about as close.
    """
    ours = ours[:, : theirs.shape[1]]
    excused = excused_rows(base, len(ours))
    error = relative_error(ours, theirs, excused)
    if error <= tolerance(base):
        return error
    if is_narrow(base):
        allowed = min(_ROUNDING_MARGIN * relative_error(theirs, exact()), MOST_ROUNDING)
        if min(error, relative_error(ours, exact(), excused)) <= allowed:
            return error
    raise UnsupportedError(f"its logits differ from PEFT's by {error:.2g} of their spread")


def excused_rows(base: PreTrainedModel, rows: int) -> int:
    """In 16 bits a router's near tie may go either way, which changes that token's logits much."""
    if not (is_narrow(base) and is_mixture(base)):
        return 0
    return min(rows - 1, max(1, rows // _TOKENS_PER_TIE))


def _tokens_for(adapter: LoweredAdapter) -> list[int]:
    """Random tokens, around some that only this adapter treats specially."""
    tokens = random_tokens(adapter, 10, torch.Generator().manual_seed(0))
    tokens[4:4] = adapter.invocation
    if adapter.embedding:
        tokens[-2:-2] = adapter.embedding.ids[-2:].tolist()
    return tokens


def random_tokens(adapter: LoweredAdapter, count: int, random: torch.Generator) -> list[int]:
    """None is from the vocabulary's ends, where a model keeps padding, and tokens for images."""
    drawn = torch.randint(adapter.vocabulary_size * 9 // 10, [count], generator=random)
    return drawn.clamp(min=_SPECIAL_TOKENS).tolist()


def _at_the_places_of(runs: Sequence[Run], logits: Sequence[Tensor]) -> Tensor:
    return torch.cat([whole[run.places] for run, whole in zip(runs, logits, strict=True)])

"""Compare the continuous engine's logits with PEFT's: the base at start-up, an adapter at load."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import PreTrainedModel

from serve_app.adapters.adapter import (
    LinearChange,
    LoweredAdapter,
    PeftAdapter,
    Tier,
    base_adapter,
)
from serve_app.adapters.peft.formulas import NAME
from serve_app.adapters.peft.lowering import lower, why_never_batched
from serve_app.base.linears import inner_linears, linear_shape, weight_matrix
from serve_app.base.views import make_view
from serve_app.engine.cache.blocks import BLOCK_SIZE, blocks_for
from serve_app.engine.continuous import sequence as scheduling
from serve_app.engine.faults import is_out_of_memory, raise_if_fatal
from serve_app.engine.interface import Admission
from serve_app.engine.model.runner import BatchedModel, Runner, RunnerLimits
from serve_app.engine.reference import is_narrow, peft_logits, relative_error, tolerance
from serve_app.errors import UnsupportedError, summary

_RANK = 4
_STRENGTH = 0.15
"""What the probe's LoRAs add to a layer's output, as a share of that output."""
# For each row, where its chunk ends in each step. Together they cover a prefill in two chunks, a
# block boundary, decoding beside a prefill, decoding alone, and a CUDA graph on new inputs.
_CHUNK_ENDS = ((20, 37, 38, 39), (31, 32, 33, 34), (9, 10, 11, 12))
_COMPARED_IN_A_CHUNK = 6
_ROUNDING_MARGIN = 2
"""Two runs that round apart differ by about 1.4 times the error of one."""
_MOST_ROUNDING = 0.5
_EFFECT_TOLERANCE = 0.25


@dataclass(frozen=True)
class _Case:
    adapter: LoweredAdapter
    tokens: list[int]
    chunk_ends: Sequence[int]


class StartupProbe:
    """Three rows of random tokens: two with random LoRAs, and one of the bare base."""

    @torch.no_grad()
    def __init__(self, base: PreTrainedModel) -> None:
        self._base = base
        random = torch.Generator().manual_seed(0)
        bare = base_adapter(base)
        adapters = [_random_lora(base, "first", random), bare, _random_lora(base, "last", random)]
        self._cases = [
            _Case(adapter, _random_tokens(bare, ends[-1], random), ends)
            for adapter, ends in zip(adapters, _CHUNK_ENDS, strict=True)
        ]
        self._expected = self._reference(in_float32=False)

    def check(self, model: BatchedModel) -> float:
        """The error that `model` makes. Raises UnsupportedError if it is too large."""
        runs = _run_side_by_side(model, self._cases, graphs=True)
        ours = torch.cat([run.logits for run in runs])
        theirs = _at_the_places_of(runs, self._expected)
        error = relative_error(ours[:, : theirs.shape[1]], theirs)
        if error <= tolerance(self._base):
            return error
        if is_narrow(self._base):
            # Where PEFT itself is that far from its exact answer, rounding is to blame.
            rounding = relative_error(theirs, _at_the_places_of(runs, self._exact))
            if error <= min(_ROUNDING_MARGIN * rounding, _MOST_ROUNDING):
                return error
        raise UnsupportedError(f"its logits differ from PEFT's by {error:.2g} of their spread")

    @cached_property
    def _exact(self) -> list[Tensor]:
        return self._reference(in_float32=True)

    @torch.no_grad()
    def _reference(self, in_float32: bool) -> list[Tensor]:
        """The view is not kept, since it would hold on to weights that the kernels move."""
        names = list(inner_linears(self._base))
        config = LoraConfig(r=_RANK, lora_alpha=_RANK, target_modules=names)
        with warnings.catch_warnings(action="ignore"):
            reference = get_peft_model(make_view(self._base), config).eval()
        expected = []
        for case in self._cases:
            for name in names:
                layer = reference.get_base_model().get_submodule(name)
                change = case.adapter.linears.get(name)
                if change:
                    layer.lora_A[NAME].weight.copy_(change.a)
                    layer.lora_B[NAME].weight.copy_(change.b)
                else:
                    layer.lora_B[NAME].weight.zero_()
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


def reason_for(error: Exception) -> str:
    """Why a probe failed, as a phrase that can follow 'because'.

    Running out of memory says nothing of the kernels or the adapter, so it is raised again.
    """
    raise_if_fatal(error)
    if is_out_of_memory(error):
        raise error
    if isinstance(error, UnsupportedError):
        return str(error)
    return f"the probe raised {summary(error, 200)}"


def _try_to_lower(
    whole: PeftAdapter, base: PreTrainedModel, model: BatchedModel, formulas: bool
) -> Admission:
    task_ids = range(whole.task_count) or [None]
    variants = {each: model.modules.pack(lower(whole, base, each, formulas)) for each in task_ids}
    checked = {task_ids[0], task_ids[-1]}
    error = max(_check_adapter(variants[each], whole, each, base, model) for each in checked)
    layers = len(variants[task_ids[0]].layers)
    tier = Tier.LOWERED
    how = "lowered into the batched kernels"
    if layers:
        tier = Tier.BY_SEGMENT
        how = f"run by segment, with PEFT's own layer in {layers} modules"
    reason = f"it is {how}, and its logits match PEFT's to {error:.1g}"
    return Admission(tuple(variants.values()), tier, reason)


def _check_adapter(
    adapter: LoweredAdapter,
    whole: PeftAdapter,
    task_id: int | None,
    base: PreTrainedModel,
    model: BatchedModel,
) -> float:
    """Its logits must be PEFT's, and so must its effect: a weak one hides within the tolerance."""
    bare = base_adapter(base)
    tokens = _tokens_for(adapter)
    base_tokens = [min(token, bare.vocabulary_size - 1) for token in tokens]
    ends = (len(tokens) - 1, len(tokens))
    cases = [_Case(adapter, tokens, ends), _Case(bare, base_tokens, ends)]
    adapted, plain = _run_side_by_side(model, cases, graphs=False)
    inputs = {} if task_id is None else {"task_ids": torch.tensor([task_id], device=base.device)}
    theirs = peft_logits(whole.model, tokens, False, **inputs)[adapted.places]
    error = relative_error(adapted.logits[:, : theirs.shape[1]], theirs)
    if not error <= tolerance(base):
        raise UnsupportedError(f"its logits differ from PEFT's by {error:.2g} of their spread")

    # An adapter's tokens may be chunked in another way, so only the last few are in both.
    shared = (slice(-2, None), slice(min(bare.vocabulary_size, adapter.vocabulary_size)))
    their_plain = peft_logits(make_view(base), base_tokens)[shared]
    our_effect = adapted.logits[shared] - plain.logits[shared]
    their_effect = theirs[shared] - their_plain
    excess = (our_effect - their_effect).std() - _EFFECT_TOLERANCE * their_effect.std()
    rounding = (plain.logits[shared] - their_plain).std()
    rounding = rounding.maximum(tolerance(base) / 100 * their_plain.std())
    if excess > _ROUNDING_MARGIN * rounding and is_narrow(base):
        exact = peft_logits(whole.model, tokens, in_float32=True, **inputs)
        rounding = rounding.maximum((theirs[shared] - exact[shared]).std())
    is_dropped = their_effect.any() and not our_effect.any()
    if is_dropped or excess > _ROUNDING_MARGIN * rounding:
        raise UnsupportedError("its logits differ from the base's in another way than PEFT's do")
    return error


def _tokens_for(adapter: LoweredAdapter) -> list[int]:
    """Random tokens, around some that only this adapter treats specially."""
    tokens = _random_tokens(adapter, 10, torch.Generator().manual_seed(0))
    tokens[4:4] = adapter.invocation
    if adapter.embedding:
        tokens[2:2] = adapter.embedding.ids[-2:].tolist()
    return tokens


def _random_tokens(adapter: LoweredAdapter, count: int, random: torch.Generator) -> list[int]:
    return torch.randint(adapter.vocabulary_size, [count], generator=random).tolist()


def _random_lora(base: PreTrainedModel, name: str, random: torch.Generator) -> LoweredAdapter:
    """Each term is scaled to its layer: a large model's weights are small."""
    linears = {}
    for module_name, module in inner_linears(base).items():
        inputs, outputs = linear_shape(module)
        gain = float(weight_matrix(module)[:64].float().square().mean().sqrt()) * inputs**0.5
        a = torch.randn(_RANK, inputs, generator=random) / inputs**0.5
        b = torch.randn(outputs, _RANK, generator=random) * (_STRENGTH * gain / _RANK**0.5)
        linears[module_name] = LinearChange(a, b)
    return replace(base_adapter(base), digest=f"{name} probe", linears=linears)


@dataclass(frozen=True)
class _Run:
    places: list[int]
    """The tokens of its case that have logits."""
    logits: Tensor


def _at_the_places_of(runs: Sequence[_Run], logits: Sequence[Tensor]) -> Tensor:
    return torch.cat([whole[run.places] for run, whole in zip(runs, logits, strict=True)])


def _run_side_by_side(model: BatchedModel, cases: Sequence[_Case], graphs: bool) -> list[_Run]:
    """On a KV cache of their own."""
    width = max(blocks_for(case.adapter.virtual_tokens + len(case.tokens)) for case in cases)
    blocks = list(reversed(range(width * len(cases))))
    limits = RunnerLimits(
        blocks=len(blocks),
        slots=len(cases),
        context_length=width * BLOCK_SIZE,
        adapters=2 * len(cases),
    )
    runner = Runner(model, limits)
    if graphs:
        runner.warm_up(len(cases))
    rows = [_chunks(case, slot, blocks[slot * width :][:width]) for slot, case in enumerate(cases)]
    places: list[list[int]] = [[] for _ in cases]
    logits: list[list[Tensor]] = [[] for _ in cases]
    for step in zip_longest(*rows):
        chunks = [chunk for chunk in step if chunk]
        lines = iter(runner.logits(runner.run(chunks), chunks))
        for chunk in chunks:
            adapter = cases[chunk.slot].adapter
            end = chunk.end - adapter.virtual_tokens
            places[chunk.slot] += range(end - chunk.outputs, end)
            logits[chunk.slot] += [
                next(lines)[: adapter.vocabulary_size] for _ in range(chunk.outputs)
            ]
    return [_Run(where, torch.stack(what)) for where, what in zip(places, logits, strict=True)]


def _chunks(case: _Case, slot: int, blocks: list[int]) -> Iterator[scheduling.Chunk]:
    sequence = scheduling.Sequence(case.adapter, case.tokens)
    sequence.slot = slot
    sequence.blocks = blocks
    virtual = case.adapter.virtual_tokens
    for end in case.chunk_ends:
        while sequence.computed < virtual + end:
            chunk = sequence.next_chunk(virtual + end - sequence.computed)
            sequence.computed = chunk.end
            real_tokens = max(0, min(len(chunk.tokens), chunk.end - virtual))
            yield replace(chunk, outputs=min(real_tokens, _COMPARED_IN_A_CHUNK))

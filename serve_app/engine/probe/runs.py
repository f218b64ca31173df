"""Run a few rows side by side on a cache of their own, in chunks that the caller chooses."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, zip_longest

import torch
from torch import Tensor

from serve_app.adapters.adapter import LoweredAdapter
from serve_app.engine.cache.blocks import BLOCK_SIZE, blocks_for
from serve_app.engine.cache.storage import CacheSizes
from serve_app.engine.continuous import sequence as scheduling
from serve_app.engine.continuous.sequence import Chunk
from serve_app.engine.encoder.model import BatchedEncoder, Text
from serve_app.engine.model.runner import BatchedModel, Runner, RunnerLimits

Batched = BatchedModel | BatchedEncoder

_COMPARED_IN_A_CHUNK = 6
_RECORDED_PROMPT_TOKENS = 64
_DRAFT_STEP = 2
"""In this step each row also has a wrong draft, and the step is run twice, as after a fault."""
_STATE_SLOTS = 3  # for each row: two that take turns, and one for the draft


@dataclass(frozen=True)
class Case:
    adapter: LoweredAdapter
    tokens: list[int]
    chunk_ends: Sequence[int]
    """An encoder ignores them, and reads the tokens at once."""


@dataclass(frozen=True)
class Run:
    places: list[int]
    """The tokens of its case that have logits."""
    logits: Tensor


def run_side_by_side(model: Batched, cases: Sequence[Case], graphs: bool) -> list[Run]:
    if isinstance(model, BatchedEncoder):
        return _encode(model, cases)
    width = max(blocks_for(case.adapter.virtual_tokens + len(case.tokens)) for case in cases)
    blocks = list(reversed(range(width * len(cases))))
    sizes = CacheSizes(
        blocks=len(blocks), window_blocks=len(blocks), state_slots=_STATE_SLOTS * len(cases)
    )
    limits = RunnerLimits(
        cache=sizes,
        slots=len(cases),
        context_length=width * BLOCK_SIZE,
        adapters=2 * len(cases),
    )
    runner = model.ranks.mirror(Runner, model, limits)
    if graphs:
        runner.warm_up(2 * len(cases), _RECORDED_PROMPT_TOKENS)
    rows = [
        _chunks(case, slot, blocks[slot * width :][:width], model.cache_specs.long_after)
        for slot, case in enumerate(cases)
    ]
    offered = (adapter for case in cases for adapter in (case.adapter, case.adapter.inactive))
    adapters = {adapter.digest: adapter for adapter in offered if adapter}
    places: list[list[int]] = [[] for _ in cases]
    logits: list[list[Tensor]] = [[] for _ in cases]
    for index, step in enumerate(zip_longest(*rows)):
        chunks = [chunk for chunk in step if chunk]
        ran = chunks
        if graphs and index == _DRAFT_STEP and all(len(chunk.tokens) == 1 for chunk in chunks):
            ran = [_with_a_wrong_draft(chunk) for chunk in chunks]
            runner.run(ran, adapters)
        all_lines = runner.logits(runner.run(ran, adapters), ran, adapters)
        outputs = all_lines.split([chunk.outputs for chunk in ran])
        for chunk, lines in zip(chunks, outputs, strict=True):
            adapter = cases[chunk.slot].adapter
            end = chunk.end - adapter.virtual_tokens
            places[chunk.slot] += range(end - chunk.outputs, end)
            logits[chunk.slot] += lines[: chunk.outputs, : adapter.vocabulary_size]
    return [Run(where, torch.stack(what)) for where, what in zip(places, logits, strict=True)]


def _encode(model: BatchedEncoder, cases: Sequence[Case]) -> list[Run]:
    """Every token's hidden state stands for its logits."""
    texts = [Text(case.adapter, case.tokens) for case in cases]
    adapters = [model.modules.to_device(case.adapter) for case in cases]
    return [Run(list(range(len(states))), states.float()) for states in model.run(texts, adapters)]


def _chunks(case: Case, slot: int, blocks: list[int], long_after: int | None) -> Iterator[Chunk]:
    sequence = scheduling.Sequence(case.adapter, case.tokens, long_after=long_after)
    sequence.slot = slot
    sequence.blocks = blocks
    virtual = case.adapter.virtual_tokens
    states = cycle([_STATE_SLOTS * slot, _STATE_SLOTS * slot + 1])
    for end in case.chunk_ends:
        while sequence.computed < virtual + end:
            chunk = sequence.next_chunk(virtual + end - sequence.computed)
            sequence.computed = chunk.end
            sequence.state = next(states)
            real_tokens = max(0, min(len(chunk.tokens), chunk.end - virtual))
            outputs = min(real_tokens, _COMPARED_IN_A_CHUNK)
            saves = {chunk.end: sequence.state}
            yield replace(chunk, outputs=outputs, saves=saves, window_blocks=blocks[::-1])


def _with_a_wrong_draft(chunk: Chunk) -> Chunk:
    saves = chunk.saves | {chunk.end + 1: _STATE_SLOTS * chunk.slot + 2}
    return replace(chunk, tokens=[*chunk.tokens, 0], outputs=chunk.outputs + 1, saves=saves)

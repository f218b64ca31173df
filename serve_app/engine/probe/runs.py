"""Run a few rows side by side on a cache of their own, in chunks that the caller chooses."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice, zip_longest

import torch
from torch import Tensor

from serve_app.adapters.adapter import LoweredAdapter
from serve_app.engine.cache.blocks import BLOCK_SIZE
from serve_app.engine.cache.storage import CacheSizes
from serve_app.engine.continuous import sequence as scheduling
from serve_app.engine.continuous.sequence import Chunk
from serve_app.engine.encoder.source import Source
from serve_app.engine.model.runner import BatchedModel, Runner, RunnerLimits
from serve_app.engine.reference import probe_source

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


def run_side_by_side(model: BatchedModel, cases: Sequence[Case], graphs: bool) -> list[Run]:
    sequences = [_sequence(model, case, slot) for slot, case in enumerate(cases)]
    runner = _runner_for(model, sequences)
    if graphs:
        runner.warm_up(2 * len(cases), _RECORDED_PROMPT_TOKENS)
    offered = (adapter for case in cases for adapter in (case.adapter, case.adapter.inactive))
    adapters = {adapter.digest: adapter for adapter in offered if adapter}
    if model.encoder:
        sources = [sequence.next_chunk(1) for sequence in sequences]
        states = runner.encode(sources, adapters).float()
        if not model.has_decoder:  # every token's hidden state then stands for its logits
            parts = states.split([chunk.outputs for chunk in sources])
            return [Run(list(range(len(part))), part) for part in parts]
    rows = [_chunks(*each) for each in zip(cases, sequences, strict=True)]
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
            end = chunk.end - _virtual_tokens(cases[chunk.slot], sequences[chunk.slot])
            places[chunk.slot] += range(end - chunk.outputs, end)
            logits[chunk.slot] += lines[: chunk.outputs, : adapter.vocabulary_size]
    return [Run(where, torch.stack(what)) for where, what in zip(places, logits, strict=True)]


def _sequence(model: BatchedModel, case: Case, slot: int) -> scheduling.Sequence:
    prompt = case.tokens
    source = None
    if not model.has_decoder:
        source, prompt = Source(prompt), []
    elif model.encoder:
        source = probe_source(model.modules.model.config, prompt)
    long_after = model.cache_specs.long_after
    sequence = scheduling.Sequence(case.adapter, prompt, long_after=long_after, source=source)
    sequence.slot = slot
    return sequence


def _runner_for(model: BatchedModel, sequences: list[scheduling.Sequence]) -> Runner:
    """It gives the sequences their blocks too, in another order than that of their tokens."""
    width = max(1, *(max(each.needed_blocks, each.needed_source_blocks) for each in sequences))
    count = width * len(sequences) * (2 if model.encoder else 1)
    blocks = reversed(range(count))
    for sequence in sequences:
        sequence.blocks = list(islice(blocks, width))
        sequence.source_blocks = list(islice(blocks, sequence.needed_source_blocks))
    sizes = CacheSizes(
        blocks=count,
        window_blocks=0 if model.encoder else count,
        state_slots=_STATE_SLOTS * len(sequences),
    )
    limits = RunnerLimits(
        cache=sizes,
        slots=len(sequences),
        context_length=width * BLOCK_SIZE,
        adapters=2 * len(sequences),
    )
    return model.ranks.mirror(Runner, model, limits)


def _virtual_tokens(case: Case, sequence: scheduling.Sequence) -> int:
    return len(sequence.tokens) - len(case.tokens)


def _chunks(case: Case, sequence: scheduling.Sequence) -> Iterator[Chunk]:
    sequence.source_is_pending = False
    virtual = _virtual_tokens(case, sequence)
    states = cycle([_STATE_SLOTS * sequence.slot, _STATE_SLOTS * sequence.slot + 1])
    for end in case.chunk_ends:
        while sequence.computed < virtual + end:
            chunk = sequence.next_chunk(virtual + end - sequence.computed)
            sequence.computed = chunk.end
            sequence.state = next(states)
            real_tokens = max(0, min(len(chunk.tokens), chunk.end - virtual))
            outputs = min(real_tokens, _COMPARED_IN_A_CHUNK)
            saves = {chunk.end: sequence.state}
            yield replace(chunk, outputs=outputs, saves=saves, window_blocks=sequence.blocks[::-1])


def _with_a_wrong_draft(chunk: Chunk) -> Chunk:
    saves = chunk.saves | {chunk.end + 1: _STATE_SLOTS * chunk.slot + 2}
    return replace(chunk, tokens=[*chunk.tokens, 0], outputs=chunk.outputs + 1, saves=saves)

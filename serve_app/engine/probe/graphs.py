"""Check the largest graphs that will serve, on the real cache while that is still empty."""

import logging
from dataclasses import replace

import torch

from serve_app.engine.cache.blocks import BLOCK_SIZE
from serve_app.engine.continuous.sequence import Chunk
from serve_app.engine.kernels.contract import Workload
from serve_app.engine.model.runner import Runner, RunnerLimits
from serve_app.engine.probe.checks import MOST_ROUNDING, excused_rows, random_tokens
from serve_app.engine.reference import is_narrow, relative_error, tolerance

logger = logging.getLogger(__name__)


def drop_graphs_unless_they_match(runner: Runner, limits: RunnerLimits) -> None:
    """As many rows as fit read a prompt and decode a token, with graphs and without."""
    if not runner.graphs.shapes:
        return
    base = runner.model.modules.model
    # Padding changes the products' shapes, and with them their rounding.
    allowed = MOST_ROUNDING if is_narrow(base) else tolerance(base)
    adapters = {runner.base.digest: runner.base}
    for chunks in _steps(runner, limits):
        launched = runner.run(chunks, adapters, replay=False).float()
        for workload in reversed(Workload):  # the last is the one to serve with
            runner.graphs.least_workload = workload
            replayed = runner.run(chunks, adapters).float()
            error = relative_error(replayed, launched, excused_rows(base, len(chunks)))
            if not error <= allowed:
                logger.warning("Steps are not replayed: a graph's results are off by %.2g.", error)
                runner.graphs.drop()
                return


def _steps(runner: Runner, limits: RunnerLimits) -> list[list[Chunk]]:
    cache = limits.cache
    rooms = [limits.slots, cache.blocks, cache.window_blocks, cache.state_slots // 2]
    rows = min(filter(None, rooms))
    length = max(1, min(BLOCK_SIZE - 1, runner.graphs.shapes[-1].tokens // rows))
    random = torch.Generator().manual_seed(0)
    # Cross-attention reads the row's own first token, for want of an encoder's.
    has_sources = runner.model.cache_specs.has_cross_attention
    prompts = []
    decoding = []
    for row in range(rows):
        *tokens, last = random_tokens(runner.base, length + 1, random)
        prompt = Chunk(
            adapter=runner.base.digest,
            tokens=tokens,
            start=0,
            slot=row,
            blocks=[row],
            window_blocks=[row],
            source_blocks=[row] * has_sources,
            source_length=1,
            saves={length: 2 * row},
            outputs=1,
        )
        saves = {length + 1: 2 * row + 1}
        prompts.append(prompt)
        decoding.append(replace(prompt, tokens=[last], start=length, state=2 * row, saves=saves))
    return [prompts, decoding]

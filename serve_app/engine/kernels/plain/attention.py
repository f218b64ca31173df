"""Attention over the paged cache in plain PyTorch: copy a row's keys out, then call SDPA."""

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from serve_app.engine.cache.blocks import BLOCK_SIZE, blocks_for
from serve_app.engine.cache.specs import AttentionSpec
from serve_app.engine.cache.storage import LayerCache
from serve_app.engine.model.batch import Batch


def attend_to_single_tokens(
    query: Tensor, cache: LayerCache, batch: Batch, sinks: Tensor | None
) -> Tensor:
    """The batch's chunks of one token. `query` and the result are [chunks, heads, size]."""
    spec = cache.spec
    positions = batch.positions[: batch.decoding, None]
    longest = max(c.end - spec.first_visible(c.start) for c in batch.chunks[: batch.decoding])
    seen = _first_visible(positions, spec) + torch.arange(longest, device=query.device)
    slots = batch.query_tiles.view(-1, 3)[: batch.decoding, 2]
    # Short rows repeat their last place, because one that is not theirs may hold NaN.
    clamped = torch.minimum(seen, positions)
    blocks = batch.tables[cache.table][slots[:, None], clamped // BLOCK_SIZE]
    offsets = clamped % BLOCK_SIZE
    key = cache.keys[blocks, :, :, offsets].transpose(1, 2).contiguous()
    value = cache.values[blocks, :, offsets].transpose(1, 2)
    mask = _additive(seen <= positions, query.dtype)[:, None, None]
    return _attend(query[:, :, None], key, value, mask, spec, sinks)[:, :, 0]


def attend_to_chunk(
    query: Tensor, cache: LayerCache, batch: Batch, index: int, sinks: Tensor | None
) -> Tensor:
    """One chunk of several tokens. `query` and the result are [tokens, heads, size]."""
    chunk = batch.chunks[index]
    spec = cache.spec
    first_block = spec.first_visible(chunk.start) // BLOCK_SIZE
    count = chunk.end - first_block * BLOCK_SIZE
    table = batch.tables[cache.table][chunk.slot, first_block : blocks_for(chunk.end)]
    key = cache.keys[table].permute(1, 0, 3, 2).flatten(1, 2)[None, :, :count].contiguous()
    value = cache.values[table].transpose(0, 1).flatten(1, 2)[None, :, :count]
    mask = None  # plain causal attention is faster, where it will do
    if chunk.start or spec.first_visible(chunk.end - 1) or spec.softcap or sinks is not None:
        kind = (index, spec.window, spec.is_chunked)
        if kind not in batch.masks:
            seen = torch.arange(chunk.end - count, chunk.end, device=query.device)
            positions = batch.positions[batch.spans[index], None]
            visible = (seen >= _first_visible(positions, spec)) & (seen <= positions)
            batch.masks[kind] = _additive(visible, query.dtype)
        mask = batch.masks[kind]
    return _attend(query.transpose(0, 1)[None], key, value, mask, spec, sinks)[0].transpose(0, 1)


def _first_visible(positions: Tensor, spec: AttentionSpec) -> Tensor:
    if not spec.window:
        return torch.zeros_like(positions)
    if spec.is_chunked:
        return positions - positions % spec.window
    return (positions + 1 - spec.window).clamp(min=0)


def _additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    spec: AttentionSpec,
    sinks: Tensor | None,
) -> Tensor:
    """Each is [rows, heads, tokens, size]."""
    group = spec.heads // spec.kv_heads
    changes_scores = bool(spec.softcap) or sinks is not None
    # On a GPU, the fused kernel that takes a mask does not take grouped heads.
    if group > 1 and (changes_scores or query.is_cuda):
        key = key.repeat_interleave(group, 1)
        value = value.repeat_interleave(group, 1)
    if not changes_scores or mask is None:
        grouped = key.shape[1] < query.shape[1]
        return scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, scale=spec.scale, enable_gqa=grouped
        )
    scores = query @ key.mT * spec.scale
    if spec.softcap:
        scores = (scores / spec.softcap).tanh() * spec.softcap
    scores = (scores + mask).float()
    if sinks is not None:
        scores = pad(scores, (0, 1))
        scores[..., -1] = sinks[:, None]
    shares = scores.softmax(-1)[..., : key.shape[2]]
    return shares.to(value.dtype) @ value

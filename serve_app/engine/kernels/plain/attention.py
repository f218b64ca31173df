"""Attention over the paged cache in plain PyTorch: copy a row's keys out, then call SDPA."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from serve_app.engine.cache.blocks import BLOCK_SIZE, blocks_for
from serve_app.engine.cache.specs import AttentionSpec, LayerCache
from serve_app.engine.model.batch import Batch


def attend_to_single_tokens(query: Tensor, cache: LayerCache, batch: Batch) -> Tensor:
    """The batch's chunks of one token. `query` and the result are [chunks, heads, head size]."""
    positions = batch.positions[: batch.decoding]
    longest = max(chunk.end for chunk in batch.chunks[: batch.decoding])
    seen = torch.arange(longest, device=query.device)
    slots = batch.query_tiles.view(-1, 3)[: batch.decoding, 2]
    # Short rows repeat their last slot, because a slot that is not theirs may hold NaN.
    clamped = torch.minimum(seen, positions[:, None])
    blocks = batch.tables[slots[:, None], clamped // BLOCK_SIZE]
    offsets = clamped % BLOCK_SIZE
    key = cache.keys[blocks, :, :, offsets].transpose(1, 2).contiguous()
    value = cache.values[blocks, :, offsets].transpose(1, 2)
    mask = _mask(positions, seen, cache.spec.window, query.dtype)
    return _attend(query[:, :, None], key, value, mask[:, None, None], cache.spec)[:, :, 0]


def attend_to_chunk(query: Tensor, cache: LayerCache, batch: Batch, index: int) -> Tensor:
    """One chunk of several tokens. `query` and the result are [tokens, heads, head size]."""
    chunk = batch.chunks[index]
    spec = cache.spec
    table = batch.tables[chunk.slot, : blocks_for(chunk.end)]
    key = cache.keys[table].permute(1, 0, 3, 2).flatten(1, 2)[None, :, : chunk.end].contiguous()
    value = cache.values[table].transpose(0, 1).flatten(1, 2)[None, :, : chunk.end]
    mask = None  # plain causal attention is faster, where it will do
    if chunk.start or spec.softcap or chunk.end > (spec.window or chunk.end):
        if (index, spec.window) not in batch.masks:
            seen = torch.arange(chunk.end, device=query.device)
            batch.masks[index, spec.window] = _mask(
                seen[chunk.start :], seen, spec.window, query.dtype
            )
        mask = batch.masks[index, spec.window]
    return _attend(query.transpose(0, 1)[None], key, value, mask, spec)[0].transpose(0, 1)


def _mask(queries: Tensor, keys: Tensor, window: int | None, dtype: torch.dtype) -> Tensor:
    """[queries, keys] to add to the scores, from their positions."""
    distance = queries[:, None] - keys
    visible = (distance >= 0) & (distance < window) if window else distance >= 0
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, spec: AttentionSpec
) -> Tensor:
    """Each is [rows, heads, tokens, head size]."""
    group = spec.heads // spec.kv_heads
    # On a GPU, the fused kernel that takes a mask does not take grouped heads.
    if group > 1 and (spec.softcap or query.is_cuda):
        key = key.repeat_interleave(group, 1)
        value = value.repeat_interleave(group, 1)
    if spec.softcap and mask is not None:
        scores = (query @ key.mT * (spec.scale / spec.softcap)).tanh() * spec.softcap
        return (scores + mask).softmax(-1, dtype=torch.float32).to(value.dtype) @ value
    grouped = key.shape[1] < query.shape[1]
    return scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=spec.scale, enable_gqa=grouped
    )

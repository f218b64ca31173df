"""Attention over the paged cache in plain PyTorch: copy a row's keys out, then call SDPA."""

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import pad, scaled_dot_product_attention

from serve_app.engine.cache.blocks import BLOCK_SIZE, blocks_for
from serve_app.engine.cache.specs import AttentionSpec
from serve_app.engine.cache.storage import LayerCache
from serve_app.engine.model.batch import Batch, ImageTokens


def attend_to_single_tokens(
    query: Tensor, cache: LayerCache, batch: Batch, sinks: Tensor | None, bias: Tensor | None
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
    if bias is not None:
        by_head = _biases(bias, positions - clamped, spec).permute(2, 0, 1, 3)
        mask = mask + by_head.to(query.dtype)
    # A KV head's queries stand in the place of tokens, so that its keys are not repeated.
    grouped = query.unflatten(1, (spec.kv_heads, -1))
    if sinks is not None:
        sinks = sinks.view(spec.kv_heads, -1)
    return _attend(grouped, key, value, mask, spec, sinks).flatten(1, 2)


def attend_to_chunk(
    query: Tensor,
    cache: LayerCache,
    batch: Batch,
    index: int,
    sinks: Tensor | None,
    bias: Tensor | None = None,
) -> Tensor:
    """One chunk of several tokens. `query` and the result are [tokens, heads, size]."""
    chunk = batch.chunks[index]
    spec = cache.spec
    grouped, key, value = _with_context(query, cache, batch, chunk.slot, chunk.start)
    count = key.shape[2]
    kind = (index, spec.window, spec.is_chunked, spec.softcap, sinks is None)
    if kind not in batch.masks:
        needs_numbers = sinks is not None or bias is not None
        batch.masks[kind] = _chunk_mask(batch, index, count, spec, query.dtype, needs_numbers)
    mask = batch.masks[kind]
    if bias is not None:
        seen = torch.arange(chunk.end - count, chunk.end, device=query.device)
        distances = batch.positions[batch.spans[index], None] - seen
        mask = mask + _biases(bias, distances, spec).to(query.dtype)
    if sinks is not None:
        sinks = sinks.view(spec.kv_heads, -1, 1)
    out = _attend(grouped, key, value, mask, spec, sinks)
    return out.permute(2, 0, 1, 3).flatten(1, 2)


def attend_within_image(
    query: Tensor, cache: LayerCache, batch: Batch, image: ImageTokens
) -> Tensor:
    """The same for tokens that also see those after them, up to the last of `query`."""
    span = image.span
    start = span.start + image.part.start
    grouped, key, value = _with_context(query, cache, batch, image.chunk.slot, start)
    seen = torch.arange(span.end - key.shape[2], span.end, device=query.device)
    first_visible = _first_visible(batch.positions[image.tokens, None], cache.spec)
    mask = _additive(seen >= first_visible, query.dtype)
    out = _attend(grouped, key.to(query.dtype), value.to(query.dtype), mask, cache.spec, None)
    return out.permute(2, 0, 1, 3).flatten(1, 2)


def _with_context(
    query: Tensor, cache: LayerCache, batch: Batch, slot: int, start: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Queries from position `start` on, and the keys and values of the blocks that they see."""
    spec = cache.spec
    end = start + len(query)
    first_block = spec.first_visible(start) // BLOCK_SIZE
    count = end - first_block * BLOCK_SIZE
    table = batch.tables[cache.table][slot, first_block : blocks_for(end)]
    key = cache.keys[table].permute(1, 0, 3, 2).flatten(1, 2)[:, None, :count].contiguous()
    value = cache.values[table].transpose(0, 1).flatten(1, 2)[:, None, :count]
    # Each KV head stands in the place of a row, and its queries all read the one copy.
    grouped = query.unflatten(1, (spec.kv_heads, -1)).permute(1, 2, 0, 3)
    shape = (-1, grouped.shape[1], -1, -1)
    return grouped, key.expand(shape), value.expand(shape)


def is_plainly_causal(spec: AttentionSpec, end: int, has_sinks: bool) -> bool:
    """Up to this position. SDPA then needs no mask, and on a GPU it is FlashAttention."""
    return not (spec.first_visible(end - 1) or spec.softcap or has_sinks)


def _chunk_mask(
    batch: Batch,
    index: int,
    count: int,
    spec: AttentionSpec,
    dtype: torch.dtype,
    needs_numbers: bool,
) -> Tensor:
    chunk = batch.chunks[index]
    if is_plainly_causal(spec, chunk.end, needs_numbers):
        bias: Tensor = causal_lower_right(len(chunk.tokens), count)
        return bias
    positions = batch.positions[batch.spans[index], None]
    seen = torch.arange(chunk.end - count, chunk.end, device=positions.device)
    return _additive((seen >= _first_visible(positions, spec)) & (seen <= positions), dtype)


def _biases(bias: Tensor, distances: Tensor, spec: AttentionSpec) -> Tensor:
    """[KV heads, query heads of each, *distances]"""
    by_head: Tensor = bias.unflatten(0, (spec.kv_heads, -1))
    return by_head[:, :, distances.clamp(0, bias.shape[1] - 1)]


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
    mask: Tensor,
    spec: AttentionSpec,
    sinks: Tensor | None,
) -> Tensor:
    """Each is [rows, heads, tokens, size]. `sinks` has a score for each query."""
    if not spec.softcap and sinks is None:
        return scaled_dot_product_attention(query, key, value, mask, scale=spec.scale)
    scores = query @ key.mT * spec.scale
    if spec.softcap:
        scores = (scores / spec.softcap).tanh() * spec.softcap
    scores = (scores + mask).float()
    if sinks is not None:
        scores = pad(scores, (0, 1))
        scores[..., -1] = sinks
    shares = scores.softmax(-1)[..., : key.shape[2]]
    return shares.to(value.dtype) @ value

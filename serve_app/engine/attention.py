"""Attention over the paged KV cache. Causality, windows and soft-capping are applied here."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from serve_app.engine.blocks import BLOCK_SIZE, blocks_for
from serve_app.engine.cache import LayerCache, PagedCache
from serve_app.engine.layout import Layout


@dataclass(frozen=True)
class AttentionSpec:
    scale: float
    window: int | None = None
    softcap: float | None = None


class DecodeAttention(Protocol):
    """Attends from one new token per row. It is built once a step, and called once a layer."""

    def __call__(self, query: Tensor, cache: LayerCache, spec: AttentionSpec) -> Tensor:
        """[rows, heads, head size] in and out."""


class PagedAttention:
    """One step's attention. Layers must call it in order, once each."""

    def __init__(
        self, layout: Layout, cache: PagedCache, decoder: Callable[[Layout], DecodeAttention]
    ) -> None:
        self.specs: list[AttentionSpec] = []
        self._layout = layout
        self._cache = cache
        self._decode = decoder(layout) if layout.decoding else None
        self._prefills = list(enumerate(layout.spans()))[layout.decoding :]
        self._masks: dict[tuple[int, int | None], Tensor] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        """Each is [tokens, heads, head size], in the cache's dtype."""
        layout = self._layout
        cache = self._cache.layer(len(self.specs), key)
        self.specs.append(spec)
        cache.keys[layout.kv_blocks, :, :, layout.kv_offsets] = key
        cache.values.index_copy_(0, layout.kv_slots, value)
        if self._decode and not self._prefills:
            return self._decode(query, cache, spec)
        outputs = [self._decode(query[: layout.decoding], cache, spec)] if self._decode else []
        for index, (start, end) in self._prefills:
            own = query[start:end], key[start:end], value[start:end]
            outputs.append(self._prefill(index, *own, cache, spec))
        return torch.cat(outputs)

    def _prefill(
        self,
        index: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: LayerCache,
        spec: AttentionSpec,
    ) -> Tensor:
        chunk = self._layout.chunks[index]
        if chunk.start:
            table = self._layout.tables[index, : blocks_for(chunk.end)]
            key = cache.keys.index_select(0, table).permute(0, 3, 1, 2).flatten(0, 1)[: chunk.end]
            blocks = cache.values.unflatten(0, (-1, BLOCK_SIZE))
            value = blocks.index_select(0, table).flatten(0, 1)[: chunk.end]
        query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
        return _attend(query, key, value, self._mask(index, query, spec), spec)[0].transpose(0, 1)

    def _mask(self, index: int, query: Tensor, spec: AttentionSpec) -> Tensor | None:
        """None where plain causal attention will do, which is faster."""
        chunk = self._layout.chunks[index]
        if not (chunk.start or spec.softcap) and chunk.end <= (spec.window or chunk.end):
            return None
        if (index, spec.window) not in self._masks:
            seen = torch.arange(chunk.end, device=query.device)
            visible = visibility(seen[chunk.start :], seen, spec.window)
            self._masks[index, spec.window] = _additive(visible, query.dtype)
        return self._masks[index, spec.window]


class GatheredDecode:
    """The plain path, for any device: copy each row's keys and values out of the cache."""

    def __init__(self, layout: Layout) -> None:
        self._positions = layout.positions[: layout.decoding]
        longest = max(chunk.end for chunk in layout.chunks[: layout.decoding])
        self._seen = torch.arange(longest, device=layout.tokens.device)
        # Short rows repeat their last slot: a slot that is not theirs may hold NaN.
        own = torch.minimum(self._seen, self._positions[:, None])
        self._blocks = layout.tables[: layout.decoding].gather(1, own // BLOCK_SIZE)
        self._offsets = own % BLOCK_SIZE

    def __call__(self, query: Tensor, cache: LayerCache, spec: AttentionSpec) -> Tensor:
        key = cache.keys[self._blocks, :, :, self._offsets].transpose(1, 2).contiguous()
        value = cache.values[self._blocks * BLOCK_SIZE + self._offsets].transpose(1, 2)
        mask = _additive(visibility(self._positions, self._seen, spec.window), query.dtype)
        return _attend(query[:, :, None], key, value, mask[:, None, None], spec)[:, :, 0]


def visibility(queries: Tensor, keys: Tensor, window: int | None) -> Tensor:
    """[queries, keys], from their positions."""
    distance = queries[:, None] - keys
    return (distance >= 0) & (distance < window) if window else distance >= 0


def _additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, spec: AttentionSpec
) -> Tensor:
    """Each is [rows, heads, tokens, head size]."""
    group = query.shape[1] // key.shape[1]
    # On a GPU, the fused kernel that takes a mask does not take grouped heads.
    if group > 1 and (spec.softcap or query.is_cuda):
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    if spec.softcap and mask is not None:
        scores = (query @ key.mT * (spec.scale / spec.softcap)).tanh() * spec.softcap
        return (scores + mask).softmax(-1, dtype=torch.float32).to(value.dtype) @ value
    grouped = key.shape[1] < query.shape[1]
    return scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=spec.scale, enable_gqa=grouped
    )

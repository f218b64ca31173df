"""Cross-attention's keys and values are computed once, after the encoder, and then only read."""

from array import array
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from serve_app.engine.cache.specs import CacheSpecs
from serve_app.engine.cache.storage import Cache, LayerCache
from serve_app.engine.cache.tables import upload
from serve_app.engine.continuous.sequence import Chunk
from serve_app.engine.decoders.hooks.step import Step
from serve_app.engine.model.batch import Batch

STAND_IN_TOKENS = 2
"""The decoder is given so many in place of the encoder's. In a survey they mark cross-attention."""


class CrossAttention:
    def __init__(self, view: nn.Module, specs: CacheSpecs, step: Step) -> None:
        self._modules = step.modules
        self._linears = {}
        self.taken_over: set[nn.Module] = set()
        for name, spec in specs.attention.items():
            if not spec.is_cross:
                continue
            keys = ("k", "v") if hasattr(view.get_submodule(name), "k") else ("k_proj", "v_proj")
            names = [f"{name}.{key}" for key in keys]
            linear = self._linears[name] = step.modules.add_linear(*names)
            for each, width in zip(map(view.get_submodule, names), linear.widths, strict=True):
                unread = stand_in(width, step)
                each.forward = partial(_instead, unread)
                self.taken_over.add(each)

    def write(self, states: Tensor, batch: Batch, cache: Cache) -> None:
        """`states` are the encoder's, for its `batch`. Each row has its own adapter here too."""
        x = states.to(self._modules.kernels.dtype).contiguous()
        blocks = [upload(array("q", chunk.source_blocks), x.device) for chunk in batch.chunks]
        for name, linear in self._linears.items():
            layer = cache.layers[name]
            both = self._modules.project(x, linear, batch).view(len(x), 2, layer.spec.kv_heads, -1)
            for span, its_blocks in zip(batch.spans, blocks, strict=True):
                layer.fill(its_blocks, both[span, 0], both[span, 1])


def stand_in(width: int, step: Step) -> Tensor:
    return torch.zeros(1, STAND_IN_TOKENS, width, dtype=step.dtype, device=step.kernels.device)


def attention_weights(query: Tensor, cache: LayerCache, chunk: Chunk, heads: list[int]) -> Tensor:
    """From the chunk's [heads, tokens, size] to [tokens, chosen heads, the encoder's tokens]."""
    blocks = upload(array("q", chunk.source_blocks), query.device)
    keys = cache.keys[blocks][:, heads].permute(1, 2, 0, 3).flatten(2)[..., : chunk.source_length]
    scores = query[heads].float() @ keys.float() * cache.spec.scale
    return scores.softmax(-1).transpose(0, 1)


def _instead(result: Tensor, _: Any) -> Tensor:
    return result

"""The tensors of the paged KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from serve_app.engine.cache.blocks import BLOCK_SIZE


@dataclass(frozen=True)
class AttentionSpec:
    """One layer's attention. It gets no mask, so causality, window and soft cap are ours."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int | None = None
    softcap: float | None = None


@dataclass(frozen=True)
class LayerCache:
    """Slots that were never written may hold anything, NaN included."""

    spec: AttentionSpec
    keys: Tensor  # [blocks, kv heads, head size, BLOCK_SIZE]: a query scores a block at once
    values: Tensor  # [blocks, kv heads, BLOCK_SIZE, head size]

    def write(self, blocks: Tensor, offsets: Tensor, keys: Tensor, values: Tensor) -> None:
        """`keys` and `values` are [tokens, kv heads, head size]."""
        self.keys[blocks, :, :, offsets] = keys
        self.values[blocks, :, offsets] = values


class PagedCache:
    def __init__(
        self, specs: Sequence[AttentionSpec], blocks: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.spare_block = blocks
        """One block past the pool's. Padding writes to it, and kernels may read ahead into it."""
        self.layers = []
        for spec in specs:
            shape = (blocks + 1, spec.kv_heads)
            keys = torch.empty(*shape, spec.head_size, BLOCK_SIZE, dtype=dtype, device=device)
            values = keys.new_empty(*shape, BLOCK_SIZE, spec.head_size)
            self.layers.append(LayerCache(spec, keys, values))

"""What each layer keeps between steps, and the tensors that hold it."""

from collections.abc import Mapping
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

    @property
    def values_per_token(self) -> int:
        return 2 * self.kv_heads * self.head_size


CacheSpecs = Mapping[str, AttentionSpec]
"""By the name of the module that needs the cache, in the order of the layers."""


def kv_bytes_per_token(specs: CacheSpecs, dtype: torch.dtype) -> int:
    return sum(spec.values_per_token for spec in specs.values()) * dtype.itemsize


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
        self, specs: CacheSpecs, blocks: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.spare_block = blocks
        """One block past the pool's. Padding writes to it, and kernels may read ahead into it."""
        self.layers: dict[str, LayerCache] = {}
        for name, spec in specs.items():
            shape = (blocks + 1, spec.kv_heads)
            keys = torch.empty(*shape, spec.head_size, BLOCK_SIZE, dtype=dtype, device=device)
            values = keys.new_empty(*shape, BLOCK_SIZE, spec.head_size)
            self.layers[name] = LayerCache(spec, keys, values)

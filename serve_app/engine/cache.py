"""The tensors of the paged KV cache."""

from dataclasses import dataclass

import torch
from torch import Tensor

from serve_app.engine.blocks import BLOCK_SIZE


@dataclass(frozen=True)
class LayerCache:
    keys: Tensor  # [blocks, kv heads, head size, BLOCK_SIZE]: a query scores a block at once
    values: Tensor  # [blocks * BLOCK_SIZE, kv heads, head size]


class PagedCache:
    """Learns each layer's shape on first use. Slots that were never written hold anything."""

    def __init__(self, blocks: int, dtype: torch.dtype, device: torch.device) -> None:
        self.blocks = blocks
        self.dtype = dtype
        self.layers: list[LayerCache] = []
        self._device = device

    @property
    def spare_block(self) -> int:
        """A block beyond the pool's, for the rows that only pad a batch."""
        return self.blocks

    @property
    def bytes_per_token(self) -> int:
        return sum(2 * layer.values[0].nbytes for layer in self.layers)

    def layer(self, index: int, key: Tensor) -> LayerCache:
        if index == len(self.layers):
            self.layers.append(self._allocate(key.shape[1], key.shape[2]))
        return self.layers[index]

    def resize(self, blocks: int) -> None:
        """Drops the contents."""
        shapes = [layer.values.shape[1:] for layer in self.layers]
        self.blocks, self.layers = blocks, []
        self.layers = [self._allocate(heads, size) for heads, size in shapes]

    def _allocate(self, heads: int, size: int) -> LayerCache:
        blocks = self.blocks + 1
        keys = torch.empty(blocks, heads, size, BLOCK_SIZE, dtype=self.dtype, device=self._device)
        return LayerCache(keys, keys.new_empty(blocks * BLOCK_SIZE, heads, size))

"""The tensors that hold what layers keep between steps."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from serve_app.engine.cache.blocks import BLOCK_SIZE
from serve_app.engine.cache.specs import AttentionSpec, CacheSpecs

MAIN_TABLE, WINDOW_TABLE = range(2)
SOURCE_TABLE = WINDOW_TABLE  # no model has both a window and an encoder


@dataclass(frozen=True, kw_only=True)
class CacheSizes:
    blocks: int
    window_blocks: int = 0
    """A pool for the layers with a window. With none, they keep every block as the others do."""
    state_slots: int = 0

    @property
    def pools(self) -> list[int]:
        """The blocks behind each block table."""
        return [self.blocks, self.window_blocks] if self.window_blocks else [self.blocks]


@dataclass(frozen=True)
class LayerCache:
    """Places that were never written may hold anything, NaN included."""

    spec: AttentionSpec
    keys: Tensor  # [blocks, kv heads, head size, BLOCK_SIZE]: a query scores a block at once
    values: Tensor  # [blocks, kv heads, BLOCK_SIZE, value size]
    table: int
    """Which of a row's block tables leads to its blocks."""

    def write(self, blocks: Tensor, offsets: Tensor, keys: Tensor, values: Tensor) -> None:
        """`keys` and `values` are [tokens, kv heads, size]."""
        self.keys[blocks, :, :, offsets] = keys
        self.values[blocks, :, offsets] = values

    def fill(self, blocks: Tensor, keys: Tensor, values: Tensor) -> None:
        """As `write`, for tokens that fill `blocks` in order."""
        padding = (0, 0, 0, 0, 0, -len(keys) % BLOCK_SIZE)
        keys, values = (
            pad(each.to(self.keys.dtype), padding).unflatten(0, (-1, BLOCK_SIZE))
            for each in (keys, values)
        )
        self.keys.index_copy_(0, blocks, keys.permute(0, 2, 3, 1))
        self.values.index_copy_(0, blocks, values.transpose(1, 2))


class Cache:
    """Each pool has a spare block past its last. Padding writes to it, and kernels read ahead."""

    def __init__(
        self, specs: CacheSpecs, sizes: CacheSizes, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.layers: dict[str, LayerCache] = {}
        for name, spec in specs.attention.items():
            if spec.source and spec.is_cross:
                self.layers[name] = replace(self.layers[spec.source], spec=spec, table=SOURCE_TABLE)
                continue
            if spec.source:
                self.layers[name] = replace(self.layers[spec.source], spec=spec)
                continue
            table = WINDOW_TABLE if spec.window and sizes.window_blocks else MAIN_TABLE
            shape = (sizes.pools[table] + 1, spec.kv_heads)
            keys = torch.empty(*shape, spec.head_size, BLOCK_SIZE, dtype=dtype, device=device)
            if spec.is_latent:
                values = keys[:, :, : spec.value_size].mT
            else:
                values = keys.new_empty(*shape, BLOCK_SIZE, spec.value_size)
            self.layers[name] = LayerCache(spec, keys, values, table)

        self.states: dict[str, Tensor] = {}
        """Line 0 holds zeros, which a row starts from. Slot `n` is line `n + 1`."""
        for name, state in specs.states.items():
            lines = sizes.state_slots + 1
            self.states[name] = torch.empty(lines, *state.shape, dtype=torch.float32, device=device)
            self.states[name][0] = 0

    def copy_blocks(self, table: int, originals: Tensor, copies: Tensor) -> None:
        for layer in self.layers.values():
            if layer.table == table and not layer.spec.source:
                for tensor in (layer.keys, layer.values):
                    tensor.index_copy_(0, copies, tensor.index_select(0, originals))

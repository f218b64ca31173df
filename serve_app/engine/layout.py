"""One step's chunks as flat tensors: no padding, and the decoding rows first."""

from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from serve_app.engine.blocks import BLOCK_SIZE
from serve_app.engine.scheduler import Chunk

TILE_TOKENS = 16
NO_ADAPTER = -1


@dataclass(frozen=True)
class Layout:
    chunks: list[Chunk]
    adapter_slots: list[int]
    decoding: int
    """How many of the chunks, at the front, are a single token."""
    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    kv_blocks: Tensor  # [tokens]: where each token's key and value go
    kv_offsets: Tensor  # [tokens]
    kv_slots: Tensor  # [tokens]: block * BLOCK_SIZE + offset
    last_tokens: Tensor  # [chunks]
    tables: Tensor  # [chunks, most blocks]: each row's blocks, padded with its first
    tiles: Tensor  # [tiles, 3]: first token, token count, adapter slot

    def tensors(self) -> list[Tensor]:
        values = (getattr(self, field.name) for field in fields(self))
        return [value for value in values if isinstance(value, Tensor)]

    def of_last_tokens(self) -> "Layout":
        chunks = [replace(c, tokens=c.tokens[-1:], start=c.end - 1) for c in self.chunks]
        return lay_out(chunks, self.adapter_slots, self.tokens.device)

    def spans(self) -> list[tuple[int, int]]:
        """Each chunk's range among the step's tokens."""
        spans, start = [], 0
        for chunk in self.chunks:
            spans.append((start, start + len(chunk.tokens)))
            start += len(chunk.tokens)
        return spans


def lay_out(
    chunks: list[Chunk], adapter_slots: list[int], device: torch.device, table_width: int = 0
) -> Layout:
    """`chunks` must have the single-token ones first."""
    tokens: list[int] = []
    positions: list[int] = []
    blocks, last_tokens, tables, tiles = [], [], [], []
    width = max(table_width, *(len(chunk.blocks) for chunk in chunks))
    for chunk, slot in zip(chunks, adapter_slots, strict=True):
        for start in range(0, len(chunk.tokens), TILE_TOKENS):
            tiles += [len(tokens) + start, min(TILE_TOKENS, len(chunk.tokens) - start), slot]
        tokens += chunk.tokens
        positions += range(chunk.start, chunk.end)
        blocks += [chunk.blocks[p // BLOCK_SIZE] for p in range(chunk.start, chunk.end)]
        last_tokens.append(len(tokens) - 1)
        tables += chunk.blocks + chunk.blocks[:1] * (width - len(chunk.blocks))
    offsets = [position % BLOCK_SIZE for position in positions]
    slots = [block * BLOCK_SIZE + offset for block, offset in zip(blocks, offsets, strict=True)]

    columns = [tokens, positions, blocks, offsets, slots, last_tokens, tables, tiles]
    packed = torch.tensor([value for column in columns for value in column])
    # Triton specializes a kernel on its pointers' alignment, so each column is its own tensor.
    *flat, table, tile = [
        part.clone() for part in packed.to(device).split([len(column) for column in columns])
    ]
    decoding = sum(len(chunk.tokens) == 1 for chunk in chunks)
    tensors = [*flat, table.view(-1, width), tile.view(-1, 3)]
    return Layout(chunks, adapter_slots, decoding, *tensors)

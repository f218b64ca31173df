"""Triton kernels: one launch for a layer's decode attention, two for a projection's LoRA.

They read all that changes between steps from the layout's tensors, so CUDA graphs can replay them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from serve_app.engine.attention import AttentionSpec
from serve_app.engine.backend import Backend
from serve_app.engine.blocks import BLOCK_SIZE
from serve_app.engine.cache import LayerCache
from serve_app.engine.layout import TILE_TOKENS, Layout
from serve_app.engine.lora import Site

_SMALLEST_DOT = 16
_RANK_TILE = 16
_INPUT_TILE = 128
_OUTPUT_TILE = 128
_MAX_SPLITS = 8


@triton.jit
def decode_attention_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    outputs: tl.tensor,
    tables: tl.tensor,
    positions: tl.tensor,
    table_width: tl.int32,
    scale: tl.float32,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    size: tl.constexpr,
    padded_group: tl.constexpr,
    padded_size: tl.constexpr,
    block_size: tl.constexpr,
    window: tl.constexpr,
    softcap: tl.constexpr,
) -> None:
    """One program takes one row and one KV head, with all the query heads that share it."""
    row, kv_head = tl.program_id(0), tl.program_id(1)
    member, dim, offset = (
        tl.arange(0, padded_group),
        tl.arange(0, padded_size),
        tl.arange(0, block_size),
    )
    in_head = dim < size
    own = ((row * kv_heads + kv_head) * group + member)[:, None] * size + dim[None, :]
    own_mask = (member < group)[:, None] & in_head[None, :]
    query = tl.load(queries + own, mask=own_mask, other=0.0)

    end = tl.load(positions + row).to(tl.int32) + 1
    start = end * 0
    if window > 0:
        start = tl.maximum(end - window, 0)
    largest = tl.full((padded_group,), -float("inf"), tl.float32)
    total = tl.zeros((padded_group,), tl.float32)
    output = tl.zeros((padded_group, padded_size), tl.float32)
    for column in range(start // block_size, (end + block_size - 1) // block_size):
        block = tl.load(tables + row * table_width + column)
        position = column * block_size + offset
        visible = (position >= start) & (position < end)
        key_at = ((block * kv_heads + kv_head) * size + dim[:, None]) * block_size + offset[None, :]
        key = tl.load(keys + key_at, mask=in_head[:, None], other=0.0)
        scores = tl.dot(query, key, input_precision="ieee") * scale
        if softcap > 0:
            scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)  # tanh
        scores = tl.where(visible[None, :], scores, -float("inf"))

        # A running softmax: what is summed so far is rescaled to each new largest score.
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        shares, rescale = tl.exp(scores - new_largest[:, None]), tl.exp(largest - new_largest)
        slot = block * block_size + offset
        value_at = (slot[:, None] * kv_heads + kv_head) * size + dim[None, :]
        value = tl.load(values + value_at, mask=visible[:, None] & in_head[None, :], other=0.0)
        update = tl.dot(shares.to(value.dtype), value, input_precision="ieee")
        output = output * rescale[:, None] + update
        total = total * rescale + tl.sum(shares, 1)
        largest = new_largest
    tl.store(outputs + own, (output / total[:, None]).to(query.dtype), mask=own_mask)


@triton.jit
def lora_shrink_kernel(
    inputs: tl.tensor,
    a: tl.tensor,
    partial_sums: tl.tensor,
    tiles: tl.tensor,
    width: tl.constexpr,
    rank: tl.constexpr,
    splits: tl.constexpr,
    token_tile: tl.constexpr,
    rank_tile: tl.constexpr,
    input_tile: tl.constexpr,
) -> None:
    """inputs @ a, for a tile of one adapter's tokens. The width is split to fill the card."""
    tile, split = tiles + 3 * tl.program_id(0), tl.program_id(2)
    slot = tl.load(tile + 2)
    if slot >= 0:
        token = tl.load(tile) + tl.arange(0, token_tile)
        in_tile = (tl.arange(0, token_tile) < tl.load(tile + 1))[:, None]
        term = tl.program_id(1) * rank_tile + tl.arange(0, rank_tile)
        in_rank = (term < rank)[None, :]
        total = tl.zeros((token_tile, rank_tile), tl.float32)
        for first in range(0, width, splits * input_tile):
            column = first + split * input_tile + tl.arange(0, input_tile)
            left_at = token[:, None] * width + column[None, :]
            left = tl.load(inputs + left_at, mask=in_tile & (column < width)[None, :], other=0.0)
            right_at = (slot * width + column[:, None]) * rank + term[None, :]
            right = tl.load(a + right_at, mask=(column < width)[:, None] & in_rank, other=0.0)
            total += tl.dot(left, right, input_precision="ieee")
        at = (token[:, None] * splits + split) * rank + term[None, :]
        tl.store(partial_sums + at, total, mask=in_tile & in_rank)


@triton.jit
def lora_expand_kernel(
    partial_sums: tl.tensor,
    b: tl.tensor,
    outputs: tl.tensor,
    tiles: tl.tensor,
    width: tl.constexpr,
    rank: tl.constexpr,
    splits: tl.constexpr,
    token_tile: tl.constexpr,
    rank_tile: tl.constexpr,
    output_tile: tl.constexpr,
) -> None:
    """outputs += (the splits' sum) @ b. Summing here, not atomically, keeps runs repeatable."""
    tile = tiles + 3 * tl.program_id(0)
    slot = tl.load(tile + 2)
    if slot >= 0:
        token = tl.load(tile) + tl.arange(0, token_tile)
        in_tile = (tl.arange(0, token_tile) < tl.load(tile + 1))[:, None]
        column = tl.program_id(1) * output_tile + tl.arange(0, output_tile)
        in_width = (column < width)[None, :]
        total = tl.zeros((token_tile, output_tile), tl.float32)
        for first in range(0, rank, rank_tile):
            term = first + tl.arange(0, rank_tile)
            left = tl.zeros((token_tile, rank_tile), tl.float32)
            for split in tl.static_range(splits):
                left_at = (token[:, None] * splits + split) * rank + term[None, :]
                left_mask = in_tile & (term < rank)[None, :]
                left += tl.load(partial_sums + left_at, mask=left_mask, other=0.0)
            right_at = (slot * rank + term[:, None]) * width + column[None, :]
            right = tl.load(b + right_at, mask=(term < rank)[:, None] & in_width, other=0.0)
            total += tl.dot(left.to(right.dtype), right, input_precision="ieee")
        at = outputs + token[:, None] * width + column[None, :]
        before = tl.load(at, mask=in_tile & in_width, other=0.0)
        tl.store(at, (before.to(tl.float32) + total).to(before.dtype), mask=in_tile & in_width)


class TritonDecode:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    def __call__(self, query: Tensor, cache: LayerCache, spec: AttentionSpec) -> Tensor:
        query, tables = query.contiguous(), self._layout.tables
        (rows, heads, size), kv_heads = query.shape, cache.keys.shape[1]
        outputs = torch.empty_like(query)
        decode_attention_kernel[rows, kv_heads](
            *(query, cache.keys, cache.values, outputs, tables, self._layout.positions),
            table_width=tables.shape[1],
            scale=spec.scale,
            kv_heads=kv_heads,
            group=heads // kv_heads,
            size=size,
            padded_group=max(_SMALLEST_DOT, triton.next_power_of_2(heads // kv_heads)),
            padded_size=max(_SMALLEST_DOT, triton.next_power_of_2(size)),
            block_size=BLOCK_SIZE,
            window=spec.window or 0,
            softcap=spec.softcap or 0.0,
        )
        return outputs


class TritonLora:
    """For sites of one module each, which is all that the transformers forward pass has."""

    def __init__(self, layout: Layout) -> None:
        self._tiles = layout.tiles

    def __call__(self, site: Site, inputs: Tensor, outputs: Tensor) -> None:
        tiles, [width] = self._tiles, site.outputs
        splits = min(_MAX_SPLITS, triton.cdiv(site.inputs, _INPUT_TILE))
        partial_sums = inputs.new_empty(len(inputs), splits, site.rank, dtype=torch.float32)
        sizes = {
            "rank": site.rank,
            "splits": splits,
            "token_tile": TILE_TOKENS,
            "rank_tile": _RANK_TILE,
        }
        lora_shrink_kernel[len(tiles), triton.cdiv(site.rank, _RANK_TILE), splits](
            inputs, site.a, partial_sums, tiles, width=site.inputs, input_tile=_INPUT_TILE, **sizes
        )
        lora_expand_kernel[len(tiles), triton.cdiv(width, _OUTPUT_TILE)](
            partial_sums, site.b, outputs, tiles, width=width, output_tile=_OUTPUT_TILE, **sizes
        )


TRITON = Backend("Triton kernels", TritonDecode, TritonLora)

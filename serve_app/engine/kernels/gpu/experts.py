"""The Triton programs of the experts' products.

A program takes a tile of one expert's lines, which it finds from the routing's tensors. So the
grid depends only on the number of lines, and a graph can replay it for any routing.
"""

import triton
import triton.language as tl

from serve_app.engine.kernels import weights
from serve_app.engine.kernels.gpu.layers import aligned
from serve_app.engine.kernels.gpu.quantized import unpacked_tile

_COLUMNS = tl.constexpr(weights.COLUMNS)
_RANK = tl.constexpr(weights.RANK)
_A = tl.constexpr(weights.A)
_B = tl.constexpr(weights.PART_BS)


@triton.jit
def _open_tile(
    starts: tl.tensor, experts: tl.constexpr, padded_experts: tl.constexpr, line_tile: tl.constexpr
) -> tl.tuple:
    """This program's expert, its first line and the end of its lines. A spare one has none."""
    each = tl.arange(0, padded_experts)
    firsts = tl.load(starts + each, mask=each < experts, other=0)
    ends = tl.load(starts + each + 1, mask=each < experts, other=0)
    tiles = tl.cdiv(ends - firsts, line_tile)
    tile_ends = tl.cumsum(tiles, 0)
    expert = tl.sum((tile_ends <= tl.program_id(0)).to(tl.int64), 0)
    tile_firsts = firsts + (tl.program_id(0) - (tile_ends - tiles)) * line_tile
    first = tl.sum(tl.where(each == expert, tile_firsts, 0), 0)
    end = tl.minimum(tl.sum(tl.where(each == expert, ends, 0), 0), first + line_tile)
    return expert, first, end


@triton.jit
def _open_run(
    adapter_tables: tl.tensor, index: tl.int32, line: tl.tensor, first: tl.tensor, end: tl.tensor
) -> tl.tuple:
    """The term of the adapter of line `first`, and the end of the lines that share it."""
    table = tl.load(adapter_tables + first)
    tables = tl.load(adapter_tables + line, mask=line < end, other=0)
    run_end = tl.min(tl.where((line > first) & (line < end) & (tables != table), line, end), 0)
    return table.to(tl.pointer_type(tl.int64)) + index * _COLUMNS, run_end


@triton.jit(do_not_specialize=["index", "largest_rank"])
def shrink_experts_kernel(
    inputs: tl.tensor,
    shrunk: tl.tensor,
    starts: tl.tensor,
    adapter_tables: tl.tensor,
    index: tl.int32,
    largest_rank: tl.int32,
    experts: tl.constexpr,
    padded_experts: tl.constexpr,
    width: tl.constexpr,
    line_tile: tl.constexpr,
    rank_tile: tl.constexpr,
    input_tile: tl.constexpr,
) -> None:
    """shrunk = inputs @ a, with the `a` of each line's own adapter and expert."""
    expert, first, end = _open_tile(starts, experts, padded_experts, line_tile)
    line = first + tl.arange(0, line_tile)
    while first < end:
        term, run_end = _open_run(adapter_tables, index, line, first, end)
        in_run = ((line >= first) & (line < run_end))[:, None]
        rank = tl.load(term + _RANK).to(tl.int32)
        a = aligned(tl.load(term + _A), inputs.dtype.element_ty) + expert * width * rank
        for start in range(tl.program_id(1) * rank_tile, rank, tl.num_programs(1) * rank_tile):
            rank_index = (start + tl.arange(0, rank_tile))[None, :]
            total = tl.zeros((line_tile, rank_tile), tl.float32)
            for first_column in range(0, width, input_tile):
                column = first_column + tl.arange(0, input_tile)
                left_at = inputs + line[:, None] * width + column[None, :]
                left = tl.load(left_at, mask=in_run & (column < width)[None, :], other=0.0)
                right_mask = (column < width)[:, None] & (rank_index < rank)
                right = tl.load(
                    a + rank_index * width + column[:, None], mask=right_mask, other=0.0
                )
                total += tl.dot(left, right, input_precision="ieee")
            at = shrunk + line[:, None] * largest_rank + rank_index
            tl.store(at, total.to(shrunk.dtype.element_ty), mask=in_run & (rank_index < rank))
        first = run_end


@triton.jit(do_not_specialize=["index", "largest_rank"])
def project_experts_kernel(
    inputs: tl.tensor,
    outputs: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    gains: tl.tensor,
    levels: tl.tensor,
    order: tl.tensor,
    bias: tl.tensor,
    shrunk: tl.tensor,
    starts: tl.tensor,
    adapter_tables: tl.tensor,
    index: tl.int32,
    largest_rank: tl.int32,
    experts: tl.constexpr,
    padded_experts: tl.constexpr,
    width: tl.constexpr,
    output_width: tl.constexpr,
    expert_stride: tl.constexpr,
    output_stride: tl.constexpr,
    input_stride: tl.constexpr,
    coding: tl.constexpr,
    group: tl.constexpr,
    usual_zero: tl.constexpr,
    has_zeros: tl.constexpr,
    has_gains: tl.constexpr,
    has_order: tl.constexpr,
    has_bias: tl.constexpr,
    line_tile: tl.constexpr,
    rank_tile: tl.constexpr,
    input_tile: tl.constexpr,
    column_tile: tl.constexpr,
) -> None:
    """outputs = inputs @ weight + bias + shrunk @ b, for some columns of a tile.

    With no `coding`, `codes` are the weights themselves.
    """
    expert, first, end = _open_tile(starts, experts, padded_experts, line_tile)
    if first < end:
        line = first + tl.arange(0, line_tile)
        in_tile = (line < end)[:, None]
        column = (tl.program_id(1) * column_tile + tl.arange(0, column_tile))[None, :]
        in_width = column < output_width
        total = tl.zeros((line_tile, column_tile), tl.float32)
        matrix = codes + expert * expert_stride + column * output_stride
        output = expert * output_width + tl.minimum(column.T, output_width - 1)
        for start in range(0, width, input_tile):
            depth = start + tl.arange(0, input_tile)
            source = depth
            if has_order:
                source = tl.load(order + expert * width + depth, mask=depth < width, other=0)
            left_at = inputs + line[:, None] * width + source[None, :]
            left = tl.load(left_at, mask=in_tile & (depth < width)[None, :], other=0.0)
            if coding:
                right = unpacked_tile(
                    codes, scales, zeros, gains, levels, output, start,
                    width, coding, group, usual_zero, has_zeros, has_gains, input_tile,
                ).to(left.dtype).T  # fmt: skip
            else:
                right_mask = (depth < width)[:, None] & in_width
                right = tl.load(matrix + depth[:, None] * input_stride, mask=right_mask, other=0.0)
            total += tl.dot(left, right, input_precision="ieee")
        if has_bias:
            total += tl.load(bias + expert * output_width + column, mask=in_width, other=0.0)

        while first < end:
            term, run_end = _open_run(adapter_tables, index, line, first, end)
            in_run = ((line >= first) & (line < run_end))[:, None]
            rank = tl.load(term + _RANK).to(tl.int32)
            b = aligned(tl.load(term + _B), inputs.dtype.element_ty)
            b += expert * rank * output_width + column
            for first_rank in range(0, rank, rank_tile):
                rank_index = first_rank + tl.arange(0, rank_tile)
                in_rank = rank_index < rank
                shrunk_at = shrunk + line[:, None] * largest_rank + rank_index[None, :]
                narrow = tl.load(shrunk_at, mask=in_run & in_rank[None, :], other=0.0)
                b_at = b + rank_index[:, None] * output_width
                wide = tl.load(b_at, mask=in_rank[:, None] & in_width, other=0.0)
                total += tl.dot(narrow, wide, input_precision="ieee")
            first = run_end
        at = outputs + line[:, None] * output_width + column
        tl.store(at, total.to(outputs.dtype.element_ty), mask=in_tile & in_width)

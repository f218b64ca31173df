"""The Triton programs of adapters, norms and the activation.

They read all that varies from the batch's tensors, so graphs can replay them.
A tile is three integers: its first token, its token count, and the address of its adapter's table.
"""

import triton
import triton.language as tl

from serve_app.engine.kernels import weights

_COLUMNS = tl.constexpr(weights.COLUMNS)
_RANK = tl.constexpr(weights.RANK)
_A = tl.constexpr(weights.A)
_SCALE_IN = tl.constexpr(weights.SCALE_IN)
_SCALE_OUT = tl.constexpr(weights.SCALE_OUT)
_SHIFT = tl.constexpr(weights.SHIFT)
_PART_RANKS = tl.constexpr(weights.PART_RANKS)
_PART_BS = tl.constexpr(weights.PART_BS)


@triton.jit
def _open_tile(tiles: tl.tensor, index: tl.int32, token_tile: tl.constexpr) -> tl.tuple:
    """This program's tokens, which of them exist, and their adapter's row of its table."""
    tile = tiles + 3 * tl.program_id(0)
    token = tl.load(tile) + tl.arange(0, token_tile)
    in_tile = tl.arange(0, token_tile) < tl.load(tile + 1)
    term = tl.load(tile + 2).to(tl.pointer_type(tl.int64)) + index * _COLUMNS
    return token[:, None], in_tile[:, None], term


@triton.jit
def _is_spare(tiles: tl.tensor) -> tl.tensor:
    """A graph has a tile for each token, and most of them then have none."""
    return tl.load(tiles + 3 * tl.program_id(0) + 1) == 0


@triton.jit
def aligned(address: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A pointer to an adapter's tensor. Unless told, Triton would read it an item at a time."""
    return tl.multiple_of(address.to(tl.pointer_type(dtype)), 16)


@triton.jit
def _vector(address: tl.tensor, column: tl.tensor, end: tl.tensor, absent: tl.tensor) -> tl.tensor:
    """The columns below `end` of an adapter's float32 vector, or `absent` if it has none."""
    pointer = address.to(tl.pointer_type(tl.float32))
    return tl.load(pointer + column, mask=column < tl.where(address == 0, 0, end), other=absent)


@triton.jit(do_not_specialize=["index"])
def scale_kernel(
    inputs: tl.tensor,
    outputs: tl.tensor,
    tiles: tl.tensor,
    index: tl.int32,
    width: tl.constexpr,
    token_tile: tl.constexpr,
    column_tile: tl.constexpr,
) -> None:
    """outputs = inputs * scale_in"""
    token, in_tile, term = _open_tile(tiles, index, token_tile)
    column = (tl.program_id(1) * column_tile + tl.arange(0, column_tile))[None, :]
    mask = in_tile & (column < width)
    values = tl.load(inputs + token * width + column, mask=mask, other=0.0)
    scaled = values * _vector(tl.load(term + _SCALE_IN), column, width, 1.0)
    tl.store(outputs + token * width + column, scaled.to(values.dtype), mask=mask)


@triton.jit(do_not_specialize=["index"])
def norm_kernel(
    residual: tl.tensor,
    update: tl.tensor,
    outputs: tl.tensor,
    weight: tl.tensor,
    tiles: tl.tensor,
    index: tl.int32,
    epsilon: tl.float32,
    width: tl.constexpr,
    padded_width: tl.constexpr,
    per_token: tl.constexpr,
    padded_per_token: tl.constexpr,
    adds: tl.constexpr,
) -> None:
    """One token of a tile: add the update in place, normalize, and apply its adapter's weight."""
    first, _, term = _open_tile(tiles, index, 1)
    if tl.program_id(1) < tl.load(tiles + 3 * tl.program_id(0) + 1):
        part = tl.arange(0, padded_per_token)[:, None]
        column = tl.arange(0, padded_width)[None, :]
        at = ((first + tl.program_id(1)) * per_token + part) * width + column
        mask = (part < per_token) & (column < width)
        values = tl.load(residual + at, mask=mask, other=0.0)
        if adds:
            values += tl.load(update + at, mask=mask, other=0.0)
            tl.store(residual + at, values, mask=mask)
        wide = values.to(tl.float32)
        unit = wide * tl.rsqrt(tl.sum(wide * wide, 1) / width + epsilon)[:, None]
        base = tl.load(weight + column, mask=column < width, other=0.0)
        gain = _vector(tl.load(term + _SCALE_OUT), column, width, base)
        tl.store(outputs + at, (unit * gain).to(values.dtype), mask=mask)


@triton.jit
def gate_kernel(
    gate_up: tl.tensor,
    outputs: tl.tensor,
    width: tl.constexpr,
    linear: tl.constexpr,
    cubic: tl.constexpr,
    column_tile: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * column_tile + tl.arange(0, column_tile)
    at = gate_up + 2 * token * width + column
    mask = column < width
    gate = tl.load(at, mask=mask, other=0.0).to(tl.float32)
    up = tl.load(at + width, mask=mask)
    activated = gate * tl.sigmoid(gate * (linear + cubic * gate * gate))
    tl.store(outputs + token * width + column, (activated * up).to(up.dtype), mask=mask)


@triton.jit(do_not_specialize=["index", "largest_rank"])
def shrink_kernel(
    inputs: tl.tensor,
    partial_sums: tl.tensor,
    tiles: tl.tensor,
    index: tl.int32,
    largest_rank: tl.int32,
    width: tl.constexpr,
    splits: tl.constexpr,
    token_tile: tl.constexpr,
    rank_tile: tl.constexpr,
    input_tile: tl.constexpr,
) -> None:
    """inputs @ a, for a tile of one adapter's tokens. The width is split to fill the card."""
    token, in_tile, term = _open_tile(tiles, index, token_tile)
    rank = tl.where(_is_spare(tiles), 0, tl.load(term + _RANK)).to(tl.int32)
    split = tl.program_id(2)
    for start in range(tl.program_id(1) * rank_tile, rank, tl.num_programs(1) * rank_tile):
        a = aligned(tl.load(term + _A), inputs.dtype.element_ty)
        rank_index = (start + tl.arange(0, rank_tile))[None, :]
        total = tl.zeros((token_tile, rank_tile), tl.float32)
        for first in range(0, width, splits * input_tile):
            column = first + split * input_tile + tl.arange(0, input_tile)
            left_mask = in_tile & (column < width)[None, :]
            left = tl.load(inputs + token * width + column[None, :], mask=left_mask, other=0.0)
            right_mask = (column < width)[:, None] & (rank_index < rank)
            right = tl.load(a + rank_index * width + column[:, None], mask=right_mask, other=0.0)
            total += tl.dot(left, right, input_precision="ieee")
        at = (token * splits + split) * largest_rank + rank_index
        tl.store(partial_sums + at, total, mask=in_tile & (rank_index < rank))


@triton.jit(do_not_specialize=["index", "largest_rank"])
def expand_kernel(
    partial_sums: tl.tensor,
    outputs: tl.tensor,
    tiles: tl.tensor,
    index: tl.int32,
    largest_rank: tl.int32,
    first_width: tl.constexpr,
    second_width: tl.constexpr,
    third_width: tl.constexpr,
    common_factor: tl.constexpr,
    splits: tl.constexpr,
    token_tile: tl.constexpr,
    rank_tile: tl.constexpr,
    column_tile: tl.constexpr,
) -> None:
    """outputs = (outputs + (the splits' sum) @ b) * scale_out + shift, for one part's columns.

    Summing the splits here, and not atomically, keeps runs repeatable.
    """
    token, in_tile, term = _open_tile(tiles, index, token_tile)
    part = tl.program_id(2)
    rank = tl.load(term + _PART_RANKS + part)
    changes = rank | tl.load(term + _SCALE_OUT) | tl.load(term + _SHIFT)
    if tl.where(_is_spare(tiles), 0, changes) == 0:
        return
    width = tl.where(part == 0, first_width, tl.where(part == 1, second_width, third_width))
    start = tl.where(part > 0, first_width, 0) + tl.where(part > 1, second_width, 0)
    width = tl.multiple_of(width, common_factor)
    start = tl.multiple_of(start, common_factor)
    earlier_ranks = tl.where(part > 0, tl.load(term + _PART_RANKS), 0)
    earlier_ranks += tl.where(part > 1, tl.load(term + _PART_RANKS + 1), 0)
    b = aligned(tl.load(term + _PART_BS + part), outputs.dtype.element_ty)
    column = (tl.program_id(1) * column_tile + tl.arange(0, column_tile))[None, :]
    in_width = column < width

    at = outputs + token * (first_width + second_width + third_width) + start + column
    total = tl.load(at, mask=in_tile & in_width, other=0.0).to(tl.float32)
    for first in range(0, rank.to(tl.int32), rank_tile):
        rank_index = first + tl.arange(0, rank_tile)
        left = tl.zeros((token_tile, rank_tile), tl.float32)
        for split in tl.static_range(splits):
            left_at = (token * splits + split) * largest_rank + earlier_ranks + rank_index[None, :]
            left += tl.load(
                partial_sums + left_at, mask=in_tile & (rank_index < rank)[None, :], other=0.0
            )
        right_mask = (rank_index < rank)[:, None] & in_width
        right = tl.load(b + rank_index[:, None] * width + column, mask=right_mask, other=0.0)
        total += tl.dot(left.to(right.dtype), right, input_precision="ieee")
    total *= _vector(tl.load(term + _SCALE_OUT), start + column, start + width, 1.0)
    total += _vector(tl.load(term + _SHIFT), start + column, start + width, 0.0)
    tl.store(at, total.to(outputs.dtype.element_ty), mask=in_tile & in_width)

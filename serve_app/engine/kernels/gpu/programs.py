"""The Triton programs. They read all that varies from the batch's tensors, so graphs can replay.

A tile is three integers: its first token, its token count, and the address of its adapter's table.
"""

import triton
import triton.language as tl

from serve_app.engine.kernels import weights

_COLUMNS = tl.constexpr(weights.COLUMNS)
_RANK, _A = tl.constexpr(weights.RANK), tl.constexpr(weights.A)
_SCALE_OUT, _SHIFT = tl.constexpr(weights.SCALE_OUT), tl.constexpr(weights.SHIFT)
_PART_RANKS, _PART_BS = tl.constexpr(weights.PART_RANKS), tl.constexpr(weights.PART_BS)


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
        slot = (block * kv_heads + kv_head) * block_size + offset
        value_at = slot[:, None] * size + dim[None, :]
        value = tl.load(values + value_at, mask=visible[:, None] & in_head[None, :], other=0.0)
        update = tl.dot(shares.to(value.dtype), value, input_precision="ieee")
        output = output * rescale[:, None] + update
        total = total * rescale + tl.sum(shares, 1)
        largest = new_largest
    tl.store(outputs + own, (output / total[:, None]).to(query.dtype), mask=own_mask)


@triton.jit
def _open_tile(tiles: tl.tensor, index: tl.int32, token_tile: tl.constexpr) -> tl.tuple:
    """This program's tokens, which of them exist, and their adapter's row of its table."""
    tile = tiles + 3 * tl.program_id(0)
    token = tl.load(tile) + tl.arange(0, token_tile)
    in_tile = tl.arange(0, token_tile) < tl.load(tile + 1)
    term = tl.load(tile + 2).to(tl.pointer_type(tl.int64)) + index * _COLUMNS
    return token[:, None], in_tile[:, None], term


@triton.jit
def _vector(address: tl.tensor, column: tl.tensor, end: tl.tensor, absent: tl.tensor) -> tl.tensor:
    """The columns below `end` of an adapter's float32 vector, or `absent` if it has none."""
    pointer = address.to(tl.pointer_type(tl.float32))
    return tl.load(pointer + column, mask=column < tl.where(address == 0, 0, end), other=absent)


@triton.jit(do_not_specialize=["index"])
def scale_kernel(
    inputs: tl.tensor,
    outputs: tl.tensor,
    default: tl.tensor,
    tiles: tl.tensor,
    index: tl.int32,
    field: tl.constexpr,
    width: tl.constexpr,
    period: tl.constexpr,
    token_tile: tl.constexpr,
    column_tile: tl.constexpr,
) -> None:
    """Multiply each token by its adapter's vector in `field`, or else by `default`."""
    token, in_tile, term = _open_tile(tiles, index, token_tile)
    column = (tl.program_id(1) * column_tile + tl.arange(0, column_tile))[None, :]
    in_width = column < width
    factor = tl.load(default + column % period, mask=in_width, other=0.0)
    factor = _vector(tl.load(term + field), column % period, period, factor)
    values = tl.load(inputs + token * width + column, mask=in_tile & in_width, other=0.0)
    scaled = (values.to(tl.float32) * factor).to(values.dtype)
    tl.store(outputs + token * width + column, scaled, mask=in_tile & in_width)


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
    rank, split = tl.load(term + _RANK), tl.program_id(2)
    if tl.program_id(1) * rank_tile < rank:
        a = tl.load(term + _A).to(tl.pointer_type(inputs.dtype.element_ty))
        own = (tl.program_id(1) * rank_tile + tl.arange(0, rank_tile))[None, :]
        total = tl.zeros((token_tile, rank_tile), tl.float32)
        for first in range(0, width, splits * input_tile):
            column = first + split * input_tile + tl.arange(0, input_tile)
            left_mask = in_tile & (column < width)[None, :]
            left = tl.load(inputs + token * width + column[None, :], mask=left_mask, other=0.0)
            right_mask = (column < width)[:, None] & (own < rank)
            right = tl.load(a + column[:, None] * rank + own, mask=right_mask, other=0.0)
            total += tl.dot(left, right, input_precision="ieee")
        at = (token * splits + split) * largest_rank + own
        tl.store(partial_sums + at, total, mask=in_tile & (own < rank))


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
    width = tl.where(part == 0, first_width, tl.where(part == 1, second_width, third_width))
    start = tl.where(part > 0, first_width, 0) + tl.where(part > 1, second_width, 0)
    earlier_ranks = tl.where(part > 0, tl.load(term + _PART_RANKS), 0)
    earlier_ranks += tl.where(part > 1, tl.load(term + _PART_RANKS + 1), 0)
    rank = tl.load(term + _PART_RANKS + part)
    b = tl.load(term + _PART_BS + part).to(tl.pointer_type(outputs.dtype.element_ty))
    column = (tl.program_id(1) * column_tile + tl.arange(0, column_tile))[None, :]
    in_width = column < width

    at = outputs + token * (first_width + second_width + third_width) + start + column
    total = tl.load(at, mask=in_tile & in_width, other=0.0).to(tl.float32)
    for first in range(0, rank.to(tl.int32), rank_tile):
        own = first + tl.arange(0, rank_tile)
        left = tl.zeros((token_tile, rank_tile), tl.float32)
        for split in tl.static_range(splits):
            left_at = (token * splits + split) * largest_rank + earlier_ranks + own[None, :]
            left += tl.load(partial_sums + left_at, mask=in_tile & (own < rank)[None, :], other=0.0)
        right_mask = (own < rank)[:, None] & in_width
        right = tl.load(b + own[:, None] * width + column, mask=right_mask, other=0.0)
        total += tl.dot(left.to(right.dtype), right, input_precision="ieee")
    total *= _vector(tl.load(term + _SCALE_OUT), start + column, start + width, 1.0)
    total += _vector(tl.load(term + _SHIFT), start + column, start + width, 0.0)
    tl.store(at, total.to(outputs.dtype.element_ty), mask=in_tile & in_width)

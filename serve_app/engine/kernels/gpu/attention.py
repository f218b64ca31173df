"""The Triton programs of attention over the paged cache.

PyTorch's own paged attention takes only pages of 256 tokens, and has no soft cap.
"""

import triton
import triton.language as tl


@triton.jit
def rotate_and_store_kernel(
    qkv: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    kv_blocks: tl.tensor,
    kv_offsets: tl.tensor,
    heads: tl.constexpr,
    kv_heads: tl.constexpr,
    size: tl.constexpr,
    padded_half: tl.constexpr,
    value_size: tl.constexpr,
    padded_value_size: tl.constexpr,
    head_tile: tl.constexpr,
    block_size: tl.constexpr,
    rotates: tl.constexpr,
    is_latent: tl.constexpr,
) -> None:
    """For some heads of one token: queries turn in place, and keys and values go to the cache."""
    token = tl.program_id(0)
    head = (tl.program_id(1) * head_tile + tl.arange(0, head_tile))[:, None]
    dim = tl.arange(0, padded_half)[None, :]
    exists = (head < heads + kv_heads) & (dim < size // 2)
    line = qkv + token * ((heads + kv_heads) * size + kv_heads * value_size)
    at = line + head * size + dim
    first = tl.load(at, mask=exists)
    second = tl.load(at + size // 2, mask=exists)
    if rotates:
        angle_at = token * size + dim + 0 * head
        cosine = tl.load(cos + angle_at, mask=exists, other=1.0).to(tl.float32)
        sine = tl.load(sin + angle_at, mask=exists, other=0.0).to(tl.float32)
        turned = (first * cosine - second * sine).to(first.dtype)
        second = (second * cosine + first * sine).to(first.dtype)
        first = turned
        tl.store(at, first, mask=exists & (head < heads))
        tl.store(at + size // 2, second, mask=exists & (head < heads))

    kv_head = tl.load(kv_blocks + token) * kv_heads + head - heads
    offset = tl.load(kv_offsets + token)
    is_key = exists & (head >= heads)
    key_at = keys + (kv_head * size + dim) * block_size + offset
    tl.store(key_at, first, mask=is_key)
    tl.store(key_at + size // 2 * block_size, second, mask=is_key)
    if not is_latent:
        column = tl.arange(0, padded_value_size)[None, :]
        is_value = (head >= heads) & (head < heads + kv_heads) & (column < value_size)
        value_at = line + (heads + kv_heads) * size + (head - heads) * value_size + column
        place = values + (kv_head * block_size + offset) * value_size + column
        tl.store(place, tl.load(value_at, mask=is_value), mask=is_value)


@triton.jit
def _first_visible(
    position: tl.tensor, window: tl.constexpr, is_chunked: tl.constexpr
) -> tl.tensor:
    first = position * 0
    if is_chunked:
        first = position - position % window
    elif window > 0:
        first = tl.maximum(position + 1 - window, 0)
    return first


@triton.jit(do_not_specialize=["first_tile", "table_width", "splits"])
def attention_kernel(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    outputs: tl.tensor,
    log_totals: tl.tensor,
    sinks: tl.tensor,
    bias: tl.tensor,
    tiles: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    first_tile: tl.int32,
    table_width: tl.int32,
    splits: tl.int32,
    scale: tl.float32,
    qkv_width: tl.constexpr,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    size: tl.constexpr,
    padded_size: tl.constexpr,
    value_size: tl.constexpr,
    padded_value_size: tl.constexpr,
    padded_rotary_size: tl.constexpr,
    token_tile: tl.constexpr,
    head_tile: tl.constexpr,
    head_parts: tl.constexpr,
    key_tile: tl.constexpr,
    block_size: tl.constexpr,
    window: tl.constexpr,
    is_chunked: tl.constexpr,
    has_sinks: tl.constexpr,
    distances: tl.constexpr,
    softcap: tl.constexpr,
    is_split: tl.constexpr,
    least_split: tl.constexpr,
) -> None:
    """Some of a tile's tokens, with query heads of one KV head, over one split of their context.

    `outputs` is [tokens, heads, splits, value size]. `merge_kernel` joins several splits.
    `padded_rotary_size` is 0 unless the attention is latent. A key's first part is then the value
    too, and `padded_size` covers only that part.
    """
    tile = tiles + 3 * (first_tile + tl.program_id(0))
    split = tl.program_id(2)
    kv_head = tl.program_id(1) % kv_heads
    part = tl.program_id(1) // kv_heads % head_parts
    skipped = tl.program_id(1) // kv_heads // head_parts * token_tile
    count = tl.minimum(tl.load(tile + 1) - skipped, token_tile)
    if count <= 0:
        return
    first_token = tl.load(tile) + skipped
    line = tl.arange(0, token_tile * head_tile)
    dim = tl.arange(0, padded_size)
    value_dim = tl.arange(0, padded_value_size)[None, :]
    member = part * head_tile + line % head_tile
    exists = (line // head_tile < count) & (member < group)
    token = first_token + line // head_tile
    head = kv_head * group + member
    is_dim = dim < (value_size if padded_rotary_size else size)
    mask = exists[:, None] & is_dim[None, :]
    query_at = (token * qkv_width + head * size)[:, None] + dim[None, :]
    query = tl.load(qkv + query_at, mask=mask, other=0.0)

    if padded_rotary_size:
        rotary_dim = value_size + tl.arange(0, padded_rotary_size)
        rotary_at = (token * qkv_width + head * size)[:, None] + rotary_dim[None, :]
        is_rotary = exists[:, None] & (rotary_dim < size)[None, :]
        rotary_query = tl.load(qkv + rotary_at, mask=is_rotary, other=0.0)
    start = tl.load(positions + first_token).to(tl.int32)
    query_position = start + line // head_tile
    end = start + count.to(tl.int32)
    first_visible = _first_visible(query_position, window, is_chunked)[:, None]
    lowest = _first_visible(start, window, is_chunked) // key_tile
    highest = tl.cdiv(end, key_tile)
    share = tl.maximum(tl.cdiv(highest - lowest, splits), least_split)
    lowest += split * share

    largest = tl.full((token_tile * head_tile,), -1e30, tl.float32)
    total = tl.zeros((token_tile * head_tile,), tl.float32)
    if has_sinks:  # only the first split counts them
        counts_sink = exists & (member < tl.where(split == 0, group, 0))
        largest = tl.load(sinks + head, mask=counts_sink, other=-1e30)
        total = tl.where(counts_sink, 1.0, 0.0)
    output = tl.zeros((token_tile * head_tile, padded_value_size), tl.float32)
    table = tables + tl.load(tile + 2) * table_width
    for column in range(lowest, tl.minimum(lowest + share, highest)):
        block = tl.load(table + column * key_tile // block_size) * kv_heads + kv_head
        position = column * key_tile + tl.arange(0, key_tile)
        offset = column * key_tile % block_size + tl.arange(0, key_tile)
        key_at = (block * size + dim[:, None]) * block_size + offset[None, :]
        key = tl.load(keys + key_at, mask=is_dim[:, None], other=0.0)
        scores = tl.dot(query, key, input_precision="ieee")
        if padded_rotary_size:
            rest_at = (block * size + rotary_dim[:, None]) * block_size + offset[None, :]
            rest = tl.load(keys + rest_at, mask=(rotary_dim < size)[:, None], other=0.0)
            scores += tl.dot(rotary_query, rest, input_precision="ieee")
        scores *= scale
        if distances:
            behind = tl.minimum(query_position[:, None] - position[None, :], distances - 1)
            is_biased = exists[:, None] & (behind >= 0)
            scores += tl.load(bias + head[:, None] * distances + behind, mask=is_biased, other=0.0)
        if softcap > 0:
            scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)  # tanh
        visible = (position[None, :] >= first_visible) & (position < end)[None, :]
        visible &= position[None, :] <= query_position[:, None]
        scores = tl.where(visible, scores, -float("inf"))

        # A running softmax: what is summed so far is rescaled to each new largest score.
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        shares = tl.exp(scores - new_largest[:, None])
        rescale = tl.exp(largest - new_largest)
        if padded_rotary_size:
            value = tl.where((position < end)[:, None], tl.trans(key), 0.0).to(key.dtype)
        else:
            value_at = (block * block_size + offset[:, None]) * value_size + value_dim
            is_written = (position < end)[:, None] & (value_dim < value_size)
            value = tl.load(values + value_at, mask=is_written, other=0.0)
        update = tl.dot(shares.to(value.dtype), value, input_precision="ieee")
        output = output * rescale[:, None] + update
        total = total * rescale + tl.sum(shares, 1)
        largest = new_largest

    has_seen = total != 0  # a split past the context's end has not
    total = tl.maximum(total, 1e-30)
    at = (token * group * kv_heads + head) * splits + split
    result = (output / total[:, None]).to(outputs.dtype.element_ty)
    is_result = (exists & has_seen)[:, None] & (value_dim < value_size)
    tl.store(outputs + at[:, None] * value_size + value_dim, result, mask=is_result)
    if is_split:
        tl.store(log_totals + at, largest + tl.log(total), mask=exists)


@triton.jit(do_not_specialize=["splits"])
def merge_kernel(
    parts: tl.tensor,
    log_totals: tl.tensor,
    outputs: tl.tensor,
    splits: tl.int32,
    heads: tl.constexpr,
    size: tl.constexpr,
    padded_size: tl.constexpr,
    head_tile: tl.constexpr,
    most_splits: tl.constexpr,
) -> None:
    """Weigh each split's result by its share of the softmax, for some heads of one token."""
    head = tl.program_id(1) * head_tile + tl.arange(0, head_tile)[:, None]
    line = tl.program_id(0) * heads + head
    split = tl.arange(0, most_splits)[None, :]
    exists = (head < heads) & (split < splits)
    at = line * splits + split
    logs = tl.load(log_totals + at, mask=exists, other=-1e30)
    weights = tl.exp(logs - tl.max(logs, 1)[:, None])
    dim = tl.arange(0, padded_size)
    is_written = (exists & (weights != 0))[:, :, None] & (dim < size)[None, None, :]
    results = tl.load(
        parts + at[:, :, None] * size + dim[None, None, :], mask=is_written, other=0.0
    )
    output = tl.sum(weights[:, :, None] * results, 1) / tl.sum(weights, 1)[:, None]
    is_result = (head < heads) & (dim < size)[None, :]
    tl.store(outputs + line * size + dim[None, :], output.to(outputs.dtype.element_ty), is_result)

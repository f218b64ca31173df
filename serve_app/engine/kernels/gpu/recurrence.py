"""The Triton programs of the causal convolution and of the recurrence.

A run is three integers: its first token, its token count, and the line of its state.
"""

import triton
import triton.language as tl

from serve_app.engine.kernels.contract import LENGTH_EPSILON

CHUNK_TOKENS = 16
_CHUNK = tl.constexpr(CHUNK_TOKENS)
_LENGTH_EPSILON = tl.constexpr(LENGTH_EPSILON)
_LEAST_LOG = tl.constexpr(-40.0)  # nothing is left after such a decay, and sums stay exact


@triton.jit
def convolve_kernel(
    inputs: tl.tensor,
    outputs: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    states: tl.tensor,
    runs: tl.tensor,
    token_runs: tl.tensor,
    saves: tl.tensor,
    channels: tl.constexpr,
    taps: tl.constexpr,
    column_tile: tl.constexpr,
) -> None:
    """Some channels of one token. Inputs from before its run come from the state."""
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * column_tile + tl.arange(0, column_tile)
    exists = column < channels
    run = runs + 3 * tl.load(token_runs + token)
    first = tl.load(run)
    state_end = (tl.load(run + 2) + 1) * (taps - 1)
    saved = tl.load(saves + token)
    total = tl.load(bias + column, mask=exists, other=0.0)
    for tap in tl.static_range(taps):
        earlier = token - (taps - 1) + tap
        new_at = inputs + earlier * channels + column
        old_at = states + (state_end - (first - earlier)) * channels + column
        is_new = column < tl.where(earlier < first, 0, channels)
        value = tl.load(new_at, mask=is_new, other=0.0).to(tl.float32)
        value += tl.load(old_at, mask=exists & ~is_new, other=0.0)
        total += value * tl.load(weight + tap * channels + column, mask=exists, other=0.0)
        if tap > 0:
            place = states + (saved * (taps - 1) + tap - 1) * channels + column
            tl.store(place, value, mask=column < tl.where(saved > 0, channels, 0))
    tl.store(outputs + token * channels + column, total.to(outputs.dtype.element_ty), mask=exists)


@triton.jit(do_not_specialize=["longest_run"])
def recur_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    log_decays: tl.tensor,
    strengths: tl.tensor,
    outputs: tl.tensor,
    states: tl.tensor,
    runs: tl.tensor,
    saves: tl.tensor,
    heads: tl.constexpr,
    key_heads: tl.constexpr,
    key_size: tl.constexpr,
    padded_key_size: tl.constexpr,
    value_size: tl.constexpr,
    state_columns: tl.constexpr,
    column_tile: tl.constexpr,
    is_delta_rule: tl.constexpr,
    longest_run: tl.int32,
) -> None:
    """Some columns of one head's state, which stay in registers through all tokens of a run."""
    run = runs + 3 * tl.program_id(0)
    first = tl.load(run).to(tl.int32)
    count = tl.load(run + 1).to(tl.int32)
    if (count == 0) | (count > longest_run):
        return
    head = tl.program_id(1)
    dim = tl.arange(0, padded_key_size)
    column = tl.program_id(2) * column_tile + tl.arange(0, column_tile)
    in_key = dim < key_size
    in_value = column < value_size
    exists = in_key[:, None] & in_value[None, :]
    place = states + (head * key_size + dim[:, None]) * state_columns + column[None, :]
    line_size = heads * key_size * state_columns
    state = tl.load(place + tl.load(run + 2) * line_size, mask=exists, other=0.0)
    for token in range(first, first + count):
        key_at = (token * key_heads + head // (heads // key_heads)) * key_size + dim
        query = tl.load(queries + key_at, mask=in_key, other=0.0).to(tl.float32)
        key = tl.load(keys + key_at, mask=in_key, other=0.0).to(tl.float32)
        line = token * heads + head
        value_at = line * value_size + column
        update = tl.load(values + value_at, mask=in_value, other=0.0).to(tl.float32)
        state *= tl.exp(tl.load(log_decays + line))
        if is_delta_rule:
            query *= tl.rsqrt((tl.sum(query * query, 0) + _LENGTH_EPSILON) * key_size)
            key *= tl.rsqrt(tl.sum(key * key, 0) + _LENGTH_EPSILON)
            update -= tl.sum(state * key[:, None], 0)
        state += key[:, None] * (update * tl.load(strengths + line))[None, :]
        result = tl.sum(state * query[:, None], 0).to(outputs.dtype.element_ty)
        tl.store(outputs + value_at, result, mask=in_value)
        saved = tl.load(saves + token)
        if saved > 0:
            tl.store(place + saved * line_size, state, mask=exists)


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """On tensor cores, and nearly as exact as float32."""
    return tl.dot(left, right, input_precision="tf32x3")


@triton.jit
def _solve(lower: tl.tensor, right: tl.tensor) -> tl.tensor:
    """(1 + lower) ** -1 @ right, for a strictly lower triangle of 16.

    Its own power series would lose digits. So the blocks of 4 on its diagonal are inverted first.
    In them, and then in the rest, the fourth power is 0.
    """
    step = tl.arange(0, _CHUNK)
    blocks = tl.where(step[:, None] // 4 == step[None, :] // 4, lower, 0.0)
    inverse = tl.where(step[:, None] == step[None, :], 1.0, -blocks)
    inverse += _dot(inverse, _dot(blocks, blocks))
    rest = _dot(inverse, lower - blocks)
    right = _dot(inverse, right)
    right -= _dot(rest, right)
    return right + _dot(_dot(rest, rest), right)


@triton.jit
def recur_in_chunks_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    log_decays: tl.tensor,
    strengths: tl.tensor,
    outputs: tl.tensor,
    states: tl.tensor,
    runs: tl.tensor,
    saves: tl.tensor,
    heads: tl.constexpr,
    key_heads: tl.constexpr,
    key_size: tl.constexpr,
    padded_key_size: tl.constexpr,
    value_size: tl.constexpr,
    state_columns: tl.constexpr,
    column_tile: tl.constexpr,
    is_delta_rule: tl.constexpr,
) -> None:
    """What `recur_kernel` does, for the runs that are longer than a chunk, as matrix products."""
    run = runs + 3 * tl.program_id(0)
    first = tl.load(run).to(tl.int32)
    end = first + tl.load(run + 1).to(tl.int32)
    if end - first <= _CHUNK:
        return
    head = tl.program_id(1)
    dim = tl.arange(0, padded_key_size)
    column = tl.program_id(2) * column_tile + tl.arange(0, column_tile)[None, :]
    exists = (dim < key_size)[:, None] & (column < value_size)
    place = states + (head * key_size + dim[:, None]) * state_columns + column
    line_size = heads * key_size * state_columns
    state = tl.load(place + tl.load(run + 2) * line_size, mask=exists, other=0.0)
    step = tl.arange(0, _CHUNK)
    while first < end:
        # A chunk ends early where a state must be saved.
        token = first + step
        saved = tl.load(saves + token, mask=token < end, other=0)
        count = tl.minimum(tl.min(tl.where(saved > 0, step + 1, _CHUNK), 0), end - first)
        in_chunk = step < count

        key_at = ((token * key_heads + head // (heads // key_heads)) * key_size)[:, None] + dim[
            None, :
        ]
        is_key = in_chunk[:, None] & (dim < key_size)[None, :]
        query = tl.load(queries + key_at, mask=is_key, other=0.0).to(tl.float32)
        key = tl.load(keys + key_at, mask=is_key, other=0.0).to(tl.float32)
        line = token * heads + head
        value_at = line[:, None] * value_size + column
        is_value = in_chunk[:, None] & (column < value_size)
        update = tl.load(values + value_at, mask=is_value, other=0.0).to(tl.float32)
        strength = tl.load(strengths + line, mask=in_chunk, other=0.0)[:, None]
        log_decay = tl.maximum(tl.load(log_decays + line, mask=in_chunk, other=0.0), _LEAST_LOG)

        # How much is left, at each token, of the first state and of each earlier token's update.
        so_far = tl.cumsum(log_decay, 0)
        of_state = tl.exp(so_far)[:, None]
        is_earlier = step[None, :] <= step[:, None]
        of_tokens = tl.exp(tl.where(is_earlier, so_far[:, None] - so_far[None, :], -float("inf")))
        if is_delta_rule:
            query *= tl.rsqrt((tl.sum(query * query, 1) + _LENGTH_EPSILON) * key_size)[:, None]
            key *= tl.rsqrt(tl.sum(key * key, 1) + _LENGTH_EPSILON)[:, None]
            overlaps = strength * of_tokens * _dot(key, key.T)
            lower = tl.where(step[None, :] < step[:, None], overlaps, 0.0)
            update = _solve(lower, strength * (update - of_state * _dot(key, state)))
        else:
            update *= strength
        result = of_state * _dot(query, state) + _dot(of_tokens * _dot(query, key.T), update)
        tl.store(outputs + value_at, result.to(outputs.dtype.element_ty), mask=is_value)

        in_all = tl.sum(log_decay, 0)
        state = state * tl.exp(in_all) + _dot(key.T, update * tl.exp(in_all - so_far)[:, None])
        first += count
        last_saved = tl.load(saves + first - 1)
        if last_saved > 0:
            tl.store(place + last_saved * line_size, state, mask=exists)

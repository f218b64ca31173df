"""The Triton programs of the causal convolution and of the recurrence.

A run is three integers: its first token, its token count, and the line of its state.
"""

import triton
import triton.language as tl

from serve_app.engine.kernels.contract import LENGTH_EPSILON

_LENGTH_EPSILON = tl.constexpr(LENGTH_EPSILON)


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


@triton.jit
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
) -> None:
    """Some columns of one head's state, which stay in registers through all tokens of a run."""
    run = runs + 3 * tl.program_id(0)
    first = tl.load(run).to(tl.int32)
    count = tl.load(run + 1).to(tl.int32)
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

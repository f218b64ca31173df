"""The kernel that chooses each row's token. It draws the very numbers that PyTorch's CPU draws.

PyTorch spends a millisecond a row on the logarithms of its noise. Few of them can matter.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from serve_app.engine.kernels.cpu.scalars import (
    Pointer,
    address_of,
    exp,
    f32,
    floats,
    from_bits,
    integers,
    largest,
    words,
)
from serve_app.engine.kernels.cpu.threads import (
    HEADER,
    Argument,
    compiled,
    kernel,
    named,
    tasks,
    thread_index,
)

STATE_WORDS = 624
"""The generator is the Mersenne Twister. Its state is the last words that it has made."""
_SETTINGS = 7
u32 = np.uint32


@compiled
def _seed(stream: Pointer, seed: int) -> None:
    stream[0] = u32(seed)
    for i in range(1, STATE_WORDS):
        stream[i] = u32(u32(1812433253) * (stream[i - 1] ^ (stream[i - 1] >> u32(30))) + u32(i))


@compiled
def _extend(stream: Pointer, count: int) -> None:
    for i in range(count):
        mixed = u32((stream[i] & u32(0x80000000)) | (stream[i + 1] & u32(0x7FFFFFFF)))
        twist = u32(0x9908B0DF) if mixed & u32(1) else u32(0)
        stream[i + STATE_WORDS] = stream[i + 397] ^ (mixed >> u32(1)) ^ twist


@compiled
def _temper(word: Any) -> Any:
    word = u32(word ^ (word >> u32(11)))
    word = u32(word ^ ((word << u32(7)) & u32(0x9D2C5680)))
    word = u32(word ^ ((word << u32(15)) & u32(0xEFC60000)))
    return u32(word ^ (word >> u32(18)))


@compiled
def _race(shares: Pointer, stream: Pointer, bounds: Pointer, size: int, floor: float) -> int:
    """The token with the largest share over noise, among those whose share is above `floor`."""
    winner = -1
    best = f32(0)
    for token in range(size):
        if shares[token] > best * bounds[token] and shares[token] > floor:
            high = np.int64(_temper(stream[2 * token]) & u32(2**21 - 1))
            uniform = (high * 2**32 + np.int64(_temper(stream[2 * token + 1]))) * 2.0**-53
            speed = shares[token] / f32(-math.log1p(-uniform))
            if speed > best:
                winner = token
                best = speed
    return winner


@compiled
def _draw(scores: Pointer, best: float, settings: Pointer, scratch: Pointer) -> Any:
    size = settings[0]
    temperature = from_bits(settings[1])
    top_p = from_bits(settings[2])
    min_p = from_bits(settings[3])
    shares = scratch
    bounds = scratch + size
    state = words(address_of(scratch + 2 * size))
    if settings[5]:
        for i in range(STATE_WORDS):
            state[i] = words(settings[5])[i]
    else:
        _seed(state, settings[4])
    _extend(state, 2 * size)
    for i in range(STATE_WORDS):
        words(settings[6])[i] = state[2 * size + i]

    stream = state + STATE_WORDS
    total = f32(0)
    for token in range(size):
        share = exp((scores[token] - best) / temperature)
        total += share
        shares[token] = share if share >= min_p else f32(0)
    for token in range(size):  # the noise is -log(1 - u), which is never less than u
        bounds[token] = f32(np.int32(_temper(stream[2 * token]) & u32(2**21 - 1))) * f32(2**-21)
    floor = f32(0)
    while True:
        winner = _race(shares, stream, bounds, size, floor)
        likelier = f32(0)
        floor = shares[winner]
        if top_p < 1:
            for token in range(size):
                likelier += shares[token] if shares[token] > floor else f32(0)
        if likelier < top_p * total or not likelier:
            return winner


def scratch_floats(width: int) -> int:
    return 4 * width + STATE_WORDS


class SampleArguments(NamedTuple):
    tokens: Argument
    scores: Argument
    rows: Argument
    width: Argument
    settings: Argument
    scratch: Argument
    scratch_stride: Argument


@kernel
def sample(launch: Pointer) -> None:
    """A row's settings: vocabulary size, temperature, top-p, min-p, seed, old and new state."""
    args = named(launch + HEADER, SampleArguments)
    for row in tasks(launch, 0, args.rows):
        row_scores = floats(args.scores) + row * args.width
        row_settings = integers(args.settings) + row * _SETTINGS
        best = largest(row_scores, row_settings[0])
        token = 0
        if not math.isfinite(best):
            token = -1
        elif row_settings[1]:
            token = _draw(
                row_scores,
                best,
                row_settings,
                floats(args.scratch) + thread_index() * args.scratch_stride,
            )
        else:
            while row_scores[token] != best:
                token += 1
        integers(args.tokens)[row] = token

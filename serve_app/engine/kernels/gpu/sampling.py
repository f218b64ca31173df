"""The Triton programs that choose every row's token.

Noise is a function of a row's seed, its step and the token, so no neighbour can change it.
"""

import triton
import triton.language as tl


@triton.jit
def exponential_noise(uniform: tl.tensor) -> tl.tensor:
    """-log(1 - uniform). An unlikely token wins only on tiny noise, so that must be exact.

    In float32, 1 - uniform rounds those draws to 1, so they take the logarithm's series.
    """
    middle = uniform + 2.0**-32  # `tl.rand` gives the lower ends of steps of 2**-31
    series = middle * (1 + middle * (1 / 2 + middle / 3))
    return tl.where(uniform < 0.01, series, -tl.log(1 - uniform))


@triton.jit(do_not_specialize=["width"])
def race_kernel(
    scores: tl.tensor,
    integers: tl.tensor,
    floats: tl.tensor,
    speeds: tl.tensor,
    leads: tl.tensor,
    leaders: tl.tensor,
    width: tl.int32,
    splits: tl.constexpr,
    token_tile: tl.constexpr,
) -> None:
    """Race one split of a row's vocabulary.

    A row's `integers`: vocabulary size, seed, step. Its `floats`: temperature, top-p, min-p.
    A token's speed is log(probability / noise) times the temperature, but for a constant.
    `leads` gets the split's best score and its best speed, and `leaders` the token with that speed.
    """
    row = tl.program_id(0)
    offset = tl.arange(0, token_tile)
    line = row.to(tl.int64) * width
    size = tl.load(integers + 3 * row).to(tl.int32)
    seed = tl.load(integers + 3 * row + 1)
    step = tl.load(integers + 3 * row + 2)
    temperature = tl.load(floats + 3 * row)

    share = tl.cdiv(size, splits * token_tile) * token_tile
    start = tl.program_id(1) * share
    best = temperature * 0 - float("inf")
    fastest = best
    leader = size * 0
    for first in range(start, tl.minimum(start + share, size), token_tile):
        token = first + offset
        speed = tl.load(scores + line + token, mask=token < size, other=-float("inf"))
        best = tl.maximum(best, tl.max(tl.where(speed == speed, speed, float("inf")), 0))
        if temperature > 0:
            speed -= temperature * tl.log(exponential_noise(tl.rand(seed, step * 2**32 + token)))
            tl.store(speeds + line + token, speed, mask=token < size)
        leader = tl.where(tl.max(speed, 0) > fastest, first + tl.argmax(speed, 0), leader)
        fastest = tl.maximum(fastest, tl.max(speed, 0))
    at = row * splits + tl.program_id(1)
    tl.store(leads + 2 * at, best)
    tl.store(leads + 2 * at + 1, fastest)
    tl.store(leaders + at, leader)


@triton.jit(do_not_specialize=["width"])
def sample_kernel(
    scores: tl.tensor,
    integers: tl.tensor,
    floats: tl.tensor,
    speeds: tl.tensor,
    leads: tl.tensor,
    leaders: tl.tensor,
    tokens: tl.tensor,
    width: tl.int32,
    splits: tl.constexpr,
    token_tile: tl.constexpr,
) -> None:
    """A row's fastest token that top-p and min-p allow. Only those make it read the vocabulary."""
    row = tl.program_id(0)
    offset = tl.arange(0, token_tile)
    scores += row.to(tl.int64) * width
    speeds += row.to(tl.int64) * width
    size = tl.load(integers + 3 * row).to(tl.int32)
    temperature = tl.load(floats + 3 * row)
    top_p = tl.load(floats + 3 * row + 1)
    min_p = tl.load(floats + 3 * row + 2)

    at = row * splits + tl.arange(0, splits)
    best = tl.max(tl.load(leads + 2 * at), 0)
    is_finite = tl.abs(best) < float("inf")
    leading_split = tl.argmax(tl.load(leads + 2 * at + 1), 0)
    winner = tl.load(leaders + row * splits + tl.where(is_finite, leading_split, 0)).to(tl.int32)

    # As in the plain kernel: if likelier tokens fill the nucleus, the fastest of them is next.
    is_open = is_finite & (temperature > 0) & ((top_p < 1) | (min_p > 0))
    while is_open:
        floor = tl.load(scores + winner)
        likelier = tl.zeros((token_tile,), tl.float32)
        total = tl.zeros((token_tile,), tl.float32)
        fastest = tl.full((token_tile,), -float("inf"), tl.float32)
        rivals = offset
        for first in range(0, size, token_tile):
            token = first + offset
            score = tl.load(scores + token, mask=token < size, other=-float("inf"))
            shares = tl.exp((score - best) / temperature)
            total += shares
            likelier += tl.where(score > floor, shares, 0.0)
            is_rival = (score > floor) & (shares >= min_p)
            speed = tl.load(speeds + token, mask=is_rival, other=-float("inf"))
            rivals = tl.where(speed > fastest, token, rivals)
            fastest = tl.maximum(fastest, speed)
        is_outside = (top_p < 1) & (tl.sum(likelier, 0) >= top_p * tl.sum(total, 0))
        is_rare = tl.exp((floor - best) / temperature) < min_p
        is_open = (floor < best) & (is_outside | is_rare)
        rival = tl.sum(tl.where(offset == tl.argmax(fastest, 0), rivals, 0), 0)
        winner = tl.where(is_open, rival, winner)
    tl.store(tokens + row, tl.where(is_finite, winner, -1))

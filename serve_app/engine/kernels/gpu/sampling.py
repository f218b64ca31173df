"""The Triton program that chooses every row's token in one launch.

Noise is a function of a row's seed, its step and the token, so no neighbour can change it.
"""

import triton
import triton.language as tl


@triton.jit
def _shares(
    scores: tl.tensor, token: tl.tensor, size: tl.tensor, best: tl.tensor, temperature: tl.tensor
) -> tl.tensor:
    """Probabilities, with the largest as 1."""
    tile_scores = tl.load(scores + token, mask=token < size, other=-float("inf"))
    return tl.exp((tile_scores - best) / temperature)


@triton.jit
def exponential_noise(uniform: tl.tensor) -> tl.tensor:
    """-log(1 - uniform). An unlikely token wins only on tiny noise, so that must be exact.

    In float32, 1 - uniform rounds those draws to 1, so they take the logarithm's series.
    """
    middle = uniform + 2.0**-32  # `tl.rand` gives the lower ends of steps of 2**-31
    series = middle * (1 + middle * (1 / 2 + middle / 3))
    return tl.where(uniform < 0.01, series, -tl.log(1 - uniform))


@triton.jit(do_not_specialize=["width"])
def sample_kernel(
    scores: tl.tensor,
    integers: tl.tensor,
    floats: tl.tensor,
    tokens: tl.tensor,
    width: tl.int32,
    token_tile: tl.constexpr,
) -> None:
    """A row's `integers`: vocabulary size, seed, step. Its `floats`: temperature, top-p, min-p."""
    row = tl.program_id(0)
    offset = tl.arange(0, token_tile)
    scores += row.to(tl.int64) * width
    size = tl.load(integers + 3 * row).to(tl.int32)
    seed = tl.load(integers + 3 * row + 1)
    step = tl.load(integers + 3 * row + 2)
    temperature = tl.load(floats + 3 * row)
    top_p = tl.load(floats + 3 * row + 1)
    min_p = tl.load(floats + 3 * row + 2)

    best = temperature * 0 - float("inf")
    winner = size * 0
    broken = size * 0
    for first in range(0, size, token_tile):
        tile_scores = tl.load(
            scores + first + offset, mask=first + offset < size, other=-float("inf")
        )
        broken += tl.sum(
            ((tile_scores != tile_scores) | (tile_scores == float("inf"))).to(tl.int32), 0
        )
        winner = tl.where(tl.max(tile_scores, 0) > best, first + tl.argmax(tile_scores, 0), winner)
        best = tl.maximum(best, tl.max(tile_scores, 0))
    is_finite = (broken == 0) & (best > -float("inf"))

    # As in the plain kernel: race, and race again among likelier tokens if those fill the nucleus.
    floor = temperature * 0
    is_open = is_finite & (temperature > 0)
    while is_open:
        fastest = floor * 0 - 1
        chosen = floor
        for first in range(0, size, token_tile):
            shares = _shares(scores, first + offset, size, best, temperature)
            uniform = tl.rand(seed, step * 2**32 + first + offset)
            speed = shares / exponential_noise(uniform)
            speed = tl.where((shares > floor) & (shares >= min_p), speed, -1.0)
            leader = tl.argmax(speed, 0)
            is_faster = tl.max(speed, 0) > fastest
            winner = tl.where(is_faster, first + leader, winner)
            chosen = tl.where(is_faster, tl.sum(tl.where(offset == leader, shares, 0.0), 0), chosen)
            fastest = tl.maximum(fastest, tl.max(speed, 0))
        likelier = floor * 0
        total = floor * 0
        for first in range(0, tl.where(top_p < 1, size, 0), token_tile):
            shares = _shares(scores, first + offset, size, best, temperature)
            likelier += tl.sum(tl.where(shares > chosen, shares, 0.0), 0)
            total += tl.sum(shares, 0)
        floor = chosen
        is_open = (likelier > 0) & (likelier >= top_p * total)
    tl.store(tokens + row, tl.where(is_finite, winner, -1))

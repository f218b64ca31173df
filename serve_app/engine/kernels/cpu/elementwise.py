"""The kernels of the RMS norm and of the gated activation."""

import numpy as np

from serve_app.engine.kernels import weights
from serve_app.engine.kernels.cpu.product import term_of
from serve_app.engine.kernels.cpu.scalars import Pointer, exp, f32, floats, from_bits, integers
from serve_app.engine.kernels.cpu.team import claimed, kernel, unpack


@kernel
def norm(arguments: Pointer) -> None:
    x, add, out, tiles, tile_count, index, weight, width, per_token, epsilon = unpack(arguments, 10)
    for task in claimed(arguments, 0, tile_count):
        tile = integers(tiles) + 3 * task
        own_weight = floats(term_of(tile, index)[weights.SCALE_OUT] or weight)
        for row in range(tile[0] * per_token, (tile[0] + tile[1]) * per_token):
            values, to = floats(x) + row * width, floats(out) + row * width
            for i in range(width if add else 0):
                values[i] += floats(add)[row * width + i]
            squares = f32(0)
            for i in range(width):
                squares += values[i] * values[i]
            scale = f32(1) / np.sqrt(squares / f32(width) + from_bits(epsilon))
            for i in range(width):
                to[i] = values[i] * scale * own_weight[i]


@kernel
def swiglu(arguments: Pointer) -> None:
    gate_up, out, tokens, width = unpack(arguments, 4)
    for token in claimed(arguments, 0, tokens):
        gate, to = floats(gate_up) + 2 * token * width, floats(out) + token * width
        for i in range(width):
            small = exp(-abs(gate[i]))
            sigmoid = (f32(1) if gate[i] >= 0 else small) / (f32(1) + small)
            to[i] = gate[i] * sigmoid * gate[width + i]

"""The kernels of the RMS norm, the gated activation and the rotary angles."""

import numpy as np

from serve_app.engine.kernels import weights
from serve_app.engine.kernels.cpu.product import term_of
from serve_app.engine.kernels.cpu.scalars import Pointer, exp, f32, floats, from_bits, integers
from serve_app.engine.kernels.cpu.team import kernel, tasks, unpack


@kernel
def norm(launch: Pointer) -> None:
    out, x, add, tiles, tile_count, index, weight, width, per_token, epsilon = unpack(launch, 10)
    for task in tasks(launch, 0, tile_count):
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
def swiglu(launch: Pointer) -> None:
    out, gate_up, tokens, width = unpack(launch, 4)
    for token in tasks(launch, 0, tokens):
        gate, to = floats(gate_up) + 2 * token * width, floats(out) + token * width
        for i in range(width):
            small = exp(-abs(gate[i]))
            sigmoid = (f32(1) if gate[i] >= 0 else small) / (f32(1) + small)
            to[i] = gate[i] * sigmoid * gate[width + i]


@kernel
def rotary(launch: Pointer) -> None:
    cos, sin, positions, tokens, frequencies, half, scale = unpack(launch, 7)
    for token in tasks(launch, 0, tokens):
        own_cos, own_sin = floats(cos) + 2 * token * half, floats(sin) + 2 * token * half
        for i in range(half):
            angle = f32(integers(positions)[token]) * floats(frequencies)[i]
            own_cos[i] = own_cos[half + i] = np.cos(angle) * from_bits(scale)
            own_sin[i] = own_sin[half + i] = np.sin(angle) * from_bits(scale)

"""The kernels of the RMS norm, the gated activation and the rotary angles."""

from typing import NamedTuple

import numpy as np

from serve_app.engine.kernels import weights
from serve_app.engine.kernels.cpu.product import term_of
from serve_app.engine.kernels.cpu.scalars import Pointer, exp, f32, floats, from_bits, integers
from serve_app.engine.kernels.cpu.threads import HEADER, Argument, kernel, named, tasks


class NormArguments(NamedTuple):
    out: Argument
    x: Argument
    add: Argument
    tiles: Argument
    tile_count: Argument
    norm_index: Argument
    weight: Argument
    width: Argument
    per_token: Argument
    epsilon: Argument


@kernel
def norm(launch: Pointer) -> None:
    args = named(launch + HEADER, NormArguments)
    for task in tasks(launch, 0, args.tile_count):
        tile = integers(args.tiles) + 3 * task
        weight = floats(term_of(tile, args.norm_index)[weights.SCALE_OUT] or args.weight)
        for row in range(tile[0] * args.per_token, (tile[0] + tile[1]) * args.per_token):
            values = floats(args.x) + row * args.width
            to = floats(args.out) + row * args.width
            if args.add:
                for i in range(args.width):
                    values[i] += floats(args.add)[row * args.width + i]
            squares = f32(0)
            for i in range(args.width):
                squares += values[i] * values[i]
            scale = f32(1) / np.sqrt(squares / f32(args.width) + from_bits(args.epsilon))
            for i in range(args.width):
                to[i] = values[i] * scale * weight[i]


class GateArguments(NamedTuple):
    out: Argument
    gate_up: Argument
    tokens: Argument
    width: Argument
    linear: Argument
    cubic: Argument


@kernel
def gate(launch: Pointer) -> None:
    args = named(launch + HEADER, GateArguments)
    for token in tasks(launch, 0, args.tokens):
        x = floats(args.gate_up) + 2 * token * args.width
        to = floats(args.out) + token * args.width
        for i in range(args.width):
            small = exp(-abs(x[i]) * (from_bits(args.linear) + from_bits(args.cubic) * x[i] * x[i]))
            sigmoid = (f32(1) if x[i] >= 0 else small) / (f32(1) + small)
            to[i] = x[i] * sigmoid * x[args.width + i]


class RotaryArguments(NamedTuple):
    cos: Argument
    sin: Argument
    positions: Argument
    tokens: Argument
    frequencies: Argument
    half: Argument
    scale: Argument


@kernel
def rotary(launch: Pointer) -> None:
    args = named(launch + HEADER, RotaryArguments)
    for token in tasks(launch, 0, args.tokens):
        token_cos = floats(args.cos) + 2 * token * args.half
        token_sin = floats(args.sin) + 2 * token * args.half
        for i in range(args.half):
            angle = f32(integers(args.positions)[token]) * floats(args.frequencies)[i]
            token_cos[i] = token_cos[args.half + i] = np.cos(angle) * from_bits(args.scale)
            token_sin[i] = token_sin[args.half + i] = np.sin(angle) * from_bits(args.scale)

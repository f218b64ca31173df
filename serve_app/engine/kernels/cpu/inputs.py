"""Bring a token's inputs into the form that a matrix's kind multiplies."""

from typing import Any

import numpy as np

from serve_app.engine.kernels.cpu.scalars import (
    Pointer,
    address_of,
    f32,
    floats,
    from_bits,
    halves,
    integers,
    maximum,
    to_bfloat16,
)
from serve_app.engine.kernels.cpu.target import FOUR_BIT_WORDS, IN_WORDS, LANES, PAIRED
from serve_app.engine.kernels.cpu.threads import compiled


@compiled
def prepared_stride(matrix: Any) -> int:
    """In floats. Rows that lie a power of two apart would all fall into one set of the cache."""
    inputs: int = matrix.inputs
    if matrix.kind in IN_WORDS:
        return inputs // 2 + 2 * (inputs // int(matrix.group)) + LANES
    return (inputs // 2 if matrix.kind in PAIRED else inputs) + LANES


@compiled
def prepare(matrix: Any, expert: int, x: Pointer, scale: int, out: Pointer, spare: Pointer) -> None:
    """`scale` is the address of a factor for each input, or 0. `spare` has room for two inputs."""
    inputs = matrix.inputs
    if scale:
        for i in range(inputs):
            spare[i] = x[i] * floats(scale)[i]
        x = spare
    if matrix.order:
        order = integers(matrix.order) + expert * inputs
        for i in range(inputs):
            spare[inputs + i] = x[order[i]]
        x = spare + inputs
    if matrix.kind in IN_WORDS:
        _to_words(matrix, x, out)
    elif matrix.kind in PAIRED:
        for i in range(inputs):
            halves(address_of(out))[i] = to_bfloat16(x[i])
    else:
        for i in range(inputs):
            out[i] = x[i]


@compiled
def _to_words(matrix: Any, x: Pointer, out: Pointer) -> None:
    """16-bit integers. After them, for each group: what 1 in a sum stands for, and its total."""
    size = matrix.group
    factors = out + matrix.inputs // 2
    for group in range(matrix.inputs // size):
        values = x + group * size
        words = halves(address_of(out) + 2 * group * size)
        largest = f32(1e-30)
        for i in range(size):
            largest = maximum(largest, abs(values[i]))
        per_value = f32(matrix.largest_input) / largest
        total = f32(0)
        for i in range(size):
            word = np.rint(values[i] * per_value)
            words[i] = np.int16(word)
            total += word
        step = largest / f32(matrix.largest_input)
        factors[2 * group] = step * from_bits(matrix.unit)
        factors[2 * group + 1] = step * total
    if matrix.kind == FOUR_BIT_WORDS:  # two bytes of codes give the inputs 0 and 2, then 1 and 3
        words = halves(address_of(out))
        for i in range(0, matrix.inputs, 4):
            words[i + 1], words[i + 2] = words[i + 2], words[i + 1]

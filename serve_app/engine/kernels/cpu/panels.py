"""Multiply by one panel of a weight matrix, however that is stored."""

from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from serve_app.engine.kernels.cpu.formats import Panel, for_each_step, storing
from serve_app.engine.kernels.cpu.scalars import (
    Pointer,
    address_of,
    f32,
    floats,
    integers,
    load,
    octets,
)
from serve_app.engine.kernels.cpu.target import (
    COMPRESSED,
    FLOAT32,
    IN_WORDS,
    ITEM_BYTES,
    PAIRED,
    PAIRS,
    PANEL,
    TWELVE_BITS,
    VECTOR_BYTES,
    WORD_PAIRS,
)
from serve_app.engine.kernels.cpu.threads import Argument, compiled
from serve_app.engine.kernels.cpu.tiles import COMPRESSED_ROWS, KINDS, multiply_stored, prefetch
from serve_app.engine.kernels.cpu.twelve_bits import add_misses
from serve_app.engine.kernels.cpu.vectors import I64, POINTER


class Matrix(NamedTuple):
    """A kernel gets the address of these integers."""

    kind: Argument
    panels: Argument
    inputs: Argument
    steps: Argument
    step_bytes: Argument
    tables: Argument = 0
    """In 12 bits, a vector for each panel. In 4 bits, the values of the 16 codes."""
    miss_starts: Argument = 0
    misses: Argument = 0
    # The parts of a QuantizedWeight. Its tensors are [panels, groups, PANEL].
    group: Argument = 0
    scales: Argument = 0
    scale_kind: Argument = 0
    zeros: Argument = 0
    usual_zero: Argument = 0
    gains: Argument = 0
    order: Argument = 0
    threshold: Argument = 0
    """For LLM.int8(): an input of this size is an outlier."""
    unit: Argument = 0
    """In words: what 1 in the table stands for."""
    largest_input: Argument = 0
    """In words: with larger ones, a group's sum could overflow."""


SCRATCH_PER_INPUT = 2 * PANEL
"""The floats that a thread needs, for an expanded panel and its scales."""
_MOST_PASSES = 5
"""For more, a compressed panel is expanded once, and not again in each pass."""


@intrinsic
def _expand(_: Any, *arguments: Any) -> Any:
    """(kind, out, and a `formats.Panel`): `out` gets the vectors of all its steps."""

    def emit(_: Any, b: Any, __: Any, values: Any) -> None:
        kind, out, *panel = cgutils.unpack_tuple(b, values[0])
        for each in set(COMPRESSED) & set(KINDS):
            with b.if_then(b.icmp_signed("==", kind, I64(each))):
                for_each_step(b, each, Panel(*panel), storing(b, out))

    return types.void(types.StarArgTuple([types.int64, POINTER, *[types.int64] * 6])), emit


@compiled
def _widen_scales(matrix: Any, panel: int, next_panel: int, out: Pointer) -> None:
    """Write them as `formats.Panel` has them."""
    count = matrix.inputs // matrix.group * PANEL
    scale_bytes = count * ITEM_BYTES[matrix.scale_kind]
    prefetch(matrix.scales + next_panel * scale_bytes, scale_bytes)
    load(matrix.scale_kind, matrix.scales + panel * scale_bytes, out, count)
    if matrix.gains:
        gains = floats(matrix.gains) + panel * PANEL
        for first in range(0, count, PANEL):
            for column in range(PANEL):
                out[first + column] *= gains[column]
    offsets = out + count
    if matrix.zeros:
        prefetch(matrix.zeros + next_panel * count, count)
        zeros = octets(matrix.zeros + panel * count)
        for i in range(count):
            offsets[i] = -f32(zeros[i]) * out[i]
    else:
        for i in range(count):
            offsets[i] = -f32(matrix.usual_zero) * out[i]


@compiled
def _expanded_form(matrix: Any) -> tuple[int, int]:
    """The kind and the steps of a compressed panel, once it is expanded."""
    if matrix.kind in IN_WORDS:
        return WORD_PAIRS, matrix.inputs // 2
    if matrix.kind in PAIRED:
        return PAIRS, matrix.inputs // 2
    return FLOAT32, matrix.inputs


@compiled
def multiply_panel(
    matrix: Any,
    panel: int,
    next_panel: int,
    x: Pointer,
    x_stride: int,
    rows: int,
    out: Pointer,
    out_stride: int,
    columns: int,
    bias: int,
    scratch: Pointer,
) -> None:
    """out = x @ panel + bias, while `next_panel` is prefetched. `bias` is an address, or 0."""
    kind = matrix.kind
    steps = matrix.steps
    stride = matrix.step_bytes
    w = matrix.panels + panel * steps * stride
    upcoming = matrix.panels + next_panel * steps * stride
    table = matrix.tables + (panel * VECTOR_BYTES if kind == TWELVE_BITS else 0)
    scales = address_of(scratch + matrix.inputs * PANEL)
    group = 0  # in steps
    if matrix.scales:
        group = steps * matrix.group // matrix.inputs
        _widen_scales(matrix, panel, next_panel, floats(scales))
    if kind in COMPRESSED and rows > _MOST_PASSES * COMPRESSED_ROWS:
        _expand(kind, scratch, w, stride, steps, table, scales, group)
        kind, steps = _expanded_form(matrix)
        group = steps * matrix.group // matrix.inputs
        w = address_of(scratch)
        stride = 4 * PANEL
    multiply_stored(
        kind, x, x_stride, rows, w, stride, steps,
        out, out_stride, columns, 0, upcoming, table, scales, group,
    )  # fmt: skip
    if matrix.kind == TWELVE_BITS:
        start = integers(matrix.miss_starts)[panel]
        count = integers(matrix.miss_starts)[panel + 1] - start
        add_misses(integers(matrix.misses) + start, count, x, x_stride, rows, out, out_stride)
    if bias:
        for row in range(rows):
            for column in range(columns):
                out[row * out_stride + column] += floats(bias)[column]

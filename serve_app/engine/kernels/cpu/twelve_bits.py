"""bfloat16 weights in 12 bits, with nothing lost. A lone row waits for memory, and so gains.

A weight's high byte is its sign and most of its exponent, of which a panel uses few. So it becomes
an index into the panel's table of 16, and the low byte stays. The rare weights that miss the table
are stored as zero, and listed apart.
"""

from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from serve_app.engine.kernels.cpu.formats import Panel, step_bytes, storing, twelve_bit_steps
from serve_app.engine.kernels.cpu.scalars import (
    Pointer,
    address_of,
    floats,
    from_bfloat16,
    halves,
    integers,
    octets,
)
from serve_app.engine.kernels.cpu.target import (
    HAS_BYTE_SHUFFLE,
    PAIRED,
    PANEL,
    TWELVE_BITS,
    VECTOR_BYTES,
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
from serve_app.engine.kernels.cpu.vectors import I64, POINTER

STEP_BYTES = step_bytes(TWELVE_BITS)
SCRATCH_INTEGERS = 256
_TABLE = 16
_MISS = -1
_IN_PAIRS = TWELVE_BITS in PAIRED


@intrinsic
def _expand_to_pairs(_: Any, *arguments: Any) -> Any:
    """(out, start, steps, table)"""

    def emit(_: Any, b: Any, __: Any, values: Any) -> None:
        out, start, *rest = cgutils.unpack_tuple(b, values[0])
        if HAS_BYTE_SHUFFLE:  # or nothing is ever compressed
            twelve_bit_steps(
                b, Panel(start, I64(STEP_BYTES), *rest), storing(b, out), as_pairs=True
            )

    return types.void(types.StarArgTuple([POINTER, *[types.int64] * 3])), emit


@compiled
def add_misses(
    misses: Pointer,
    count: int,
    x: Pointer,
    stride: int,
    rows: int,
    out: Pointer,
    out_stride: int,
) -> None:
    """Add their products. A miss has its place among a panel's PAIRS, above its 16 bits."""
    for row in range(rows):
        line = x + row * stride
        for index in range(count):
            place = misses[index] >> 16
            weight = from_bfloat16(misses[index] & 0xFFFF)
            depth = (place >> 1) // PANEL * 2 + (place & 1)
            column = (place >> 1) % PANEL
            value = from_bfloat16(halves(address_of(line))[depth]) if _IN_PAIRS else line[depth]
            out[row * out_stride + column] += value * weight


@compiled
def _choose_table(weights: Pointer, count: int, table: Pointer, indices: Pointer) -> None:
    """Zero and the commonest high bytes. `indices` gets each high byte's place in the table."""
    for high in range(256):
        indices[high] = 0
    for i in range(count):
        indices[weights[i] >> 8] += 1
    table[0] = 0
    for entry in range(1, _TABLE):
        indices[table[entry - 1]] = _MISS
        commonest = 0
        for high in range(256):
            if indices[high] > indices[commonest]:
                commonest = high
        table[entry] = commonest
    for high in range(256):
        indices[high] = _MISS
    for i in range(VECTOR_BYTES):
        table[i] = table[i % _TABLE]
        indices[table[i]] = i % _TABLE


class Arguments(NamedTuple):
    panels: Argument
    panel_count: Argument
    tables: Argument
    pairs: Argument
    """The same panels in 16 bits."""
    inputs: Argument
    miss_starts: Argument
    misses: Argument
    scratch: Argument = 0


@kernel
def compress(launch: Pointer) -> None:
    """With no `misses`, it counts them instead: those of panel `n` in `miss_starts[n + 1]`."""
    args = named(launch + HEADER, Arguments)
    count = args.inputs * PANEL
    indices = integers(args.scratch) + thread_index() * SCRATCH_INTEGERS
    for panel in tasks(launch, 0, args.panel_count):
        weights = halves(args.pairs) + panel * count
        table = octets(args.tables) + panel * VECTOR_BYTES
        _choose_table(weights, count, table, indices)
        missed = 0
        for vector in range(count // VECTOR_BYTES):
            line = octets(args.panels) + (panel * args.inputs // 4 + vector // 2) * STEP_BYTES
            half = vector % 2
            for byte in range(VECTOR_BYTES):
                # Where `formats.twelve_bit_steps` will put this byte.
                place = vector * VECTOR_BYTES + byte // 8 % 2 * PANEL + byte // 16 * 8 + byte % 8
                index = indices[weights[place] >> 8]
                low = weights[place] & 0xFF
                if index == _MISS:
                    if args.misses:
                        at = integers(args.miss_starts)[panel] + missed
                        integers(args.misses)[at] = place << 16 | weights[place]
                    missed += 1
                    index = low = 0
                line[byte] = line[byte] | index << 4 if half else index
                line[(1 + half) * VECTOR_BYTES + byte] = low
        if not args.misses:
            integers(args.miss_starts)[panel + 1] = missed


@kernel
def decompress(launch: Pointer) -> None:
    args = named(launch + HEADER, Arguments)
    starts = integers(args.miss_starts)
    for panel in tasks(launch, 0, args.panel_count):
        pairs = args.pairs + 2 * panel * args.inputs * PANEL
        steps = args.inputs // 4
        table = args.tables + panel * VECTOR_BYTES
        _expand_to_pairs(floats(pairs), args.panels + panel * steps * STEP_BYTES, steps, table)
        for index in range(starts[panel], starts[panel + 1]):
            miss = integers(args.misses)[index]
            halves(pairs)[miss >> 16] = miss & 0xFFFF

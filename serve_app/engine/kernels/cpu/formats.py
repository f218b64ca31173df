"""Emit the code that reads a panel of weights into vectors, for each way of storing them.

A panel is read in steps. A step gives two vectors, which are PANEL columns, for each of its inputs,
or for each pair of inputs. So compressed weights are expanded in registers.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from serve_app.engine.kernels.cpu.target import (
    BFLOAT16,
    EIGHT_BIT_WORDS,
    EIGHT_BITS,
    FLOAT8,
    FLOAT16,
    FOUR_BIT_WORDS,
    FOUR_BITS,
    LANES,
    PAIRED,
    PANEL,
    TWELVE_BITS,
    VECTOR_BYTES,
)
from serve_app.engine.kernels.cpu.vectors import (
    FLOATS,
    HALF_WORDS,
    I32,
    I64,
    WORDS,
    call,
    fma,
    vector_at,
)

Use = Callable[[Any, list[Any]], None]
"""Emits what is done with a step's index and its vectors."""

_BYTES = ir.VectorType(ir.IntType(8), VECTOR_BYTES)
_BYTES_PER_COLUMN = {
    **dict.fromkeys((EIGHT_BITS, FLOAT8), 1),
    **dict.fromkeys((BFLOAT16, FLOAT16, FOUR_BITS, FOUR_BIT_WORDS, EIGHT_BIT_WORDS), 2),
    TWELVE_BITS: 6,
}
_FLOAT8_UNIT = 2.0**8  # between the biases of its exponent and of float16's
_SHUFFLE = "llvm.x86.avx512.pshuf.b.512" if LANES == 16 else "llvm.x86.avx2.pshuf.b"


@dataclass(frozen=True)
class Panel:
    """Each is an integer value of LLVM's."""

    start: Any
    stride: Any
    """The bytes from one step to the next."""
    steps: Any
    table: Any = None
    """The address of the 16 values that 4 bits stand for, or of a 12-bit panel's high bytes."""
    scales: Any = None
    """The address of float32 [2, groups, PANEL]: a weight is its code's value * scale + offset."""
    group: Any = None
    """So many steps share their scales."""


def step_bytes(kind: int) -> int:
    return PANEL * _BYTES_PER_COLUMN.get(kind, 4)


def for_each_step(b: Any, kind: int, panel: Panel, use: Use) -> None:
    """The kinds IN_WORDS give their codes' values, and the others their weights."""
    if kind == TWELVE_BITS:
        twelve_bit_steps(b, panel, use, as_pairs=kind in PAIRED)
    elif kind in (FOUR_BITS, EIGHT_BITS, FLOAT8):
        _scaled_steps(b, kind, panel, use)
    else:
        with cgutils.for_range(b, panel.steps) as loop:
            use(loop.index, _read_step(b, kind, panel, loop.index))


def scales_of(b: Any, panel: Panel, group: Any) -> list[tuple[Any, Any]]:
    """The scale and the offset of each half of the panel."""
    scales = b.add(panel.scales, b.mul(group, I64(4 * PANEL)))
    offsets = b.add(scales, b.mul(b.sdiv(panel.steps, panel.group), I64(4 * PANEL)))
    halves = (0, VECTOR_BYTES)
    return [(_load(b, FLOATS, scales, at), _load(b, FLOATS, offsets, at)) for at in halves]


def _scaled_steps(b: Any, kind: int, panel: Panel, use: Use) -> None:
    with cgutils.for_range(b, b.sdiv(panel.steps, panel.group)) as groups:
        halves = scales_of(b, panel, groups.index)
        with cgutils.for_range(b, panel.group) as loop:
            step = b.add(b.mul(groups.index, panel.group), loop.index)
            values = _read_step(b, kind, panel, step)
            use(step, [fma(b, value, *halves[at % 2]) for at, value in enumerate(values)])


def _read_step(b: Any, kind: int, panel: Panel, step: Any) -> list[Any]:
    start = b.add(panel.start, b.mul(step, panel.stride))
    if kind == FOUR_BITS:
        return _four_bit_floats(b, start, panel.table)
    if kind == FOUR_BIT_WORDS:
        return _four_bit_words(b, start, panel.table)
    return [_widened(b, kind, b.add(start, I64(at))) for at in (0, step_bytes(kind) // 2)]


def twelve_bit_steps(b: Any, panel: Panel, use: Use, as_pairs: bool) -> None:
    """A step is four inputs: one vector of indices into the table, and two of low bytes."""
    table = _load(b, _BYTES, panel.table)
    with cgutils.for_range(b, panel.steps) as loop:
        start = b.add(panel.start, b.mul(loop.index, panel.stride))
        indices = _load(b, WORDS, start)
        vectors = []
        for half in range(2):
            nibbles = b.and_(b.lshr(indices, _words(4 * half)), _words(0x0F0F0F0F))
            high = call(b, _SHUFFLE, _BYTES, table, b.bitcast(nibbles, _BYTES))
            low = _load(b, _BYTES, start, (1 + half) * VECTOR_BYTES)
            pairs = [b.bitcast(b.shuffle_vector(low, high, _interleave(n)), WORDS) for n in (0, 1)]
            if as_pairs:
                vectors += pairs
            else:
                vectors += [b.shl(pair, _words(16)) for pair in pairs]
                vectors += [b.and_(pair, _words(0xFFFF0000)) for pair in pairs]
        use(loop.index, [b.bitcast(vector, FLOATS) for vector in vectors])


def _interleave(side: int) -> Any:
    """Joins low and high bytes within each 16, which is one instruction."""
    places = [start + 8 * side + at for start in range(0, VECTOR_BYTES, 16) for at in range(8)]
    order = [byte for place in places for byte in (place, VECTOR_BYTES + place)]
    return ir.VectorType(I32, VECTOR_BYTES)(order)


def _four_bit_floats(b: Any, start: Any, table: Any) -> list[Any]:
    """A step is four inputs. Each word has two bytes for a column of each half of the panel."""
    tables = [_load(b, FLOATS, table, 4 * at) for at in range(0, 16, LANES)]
    codes = _load(b, WORDS, start)
    shifts = [of_input + of_half for of_input in (4, 0, 12, 8) for of_half in (0, 16)]
    return [_look_up(b, tables, b.lshr(codes, _words(shift))) for shift in shifts]


def _four_bit_words(b: Any, start: Any, table: Any) -> list[Any]:
    """A step is four inputs. The table has a vector of low bytes, and one of high bytes."""
    tables = [_load(b, _BYTES, table, at) for at in (0, VECTOR_BYTES)]
    codes = _load(b, WORDS, start)
    vectors = []
    for shift in (4, 0):
        nibbles = b.bitcast(b.and_(b.lshr(codes, _words(shift)), _words(0x0F0F0F0F)), _BYTES)
        low, high = (call(b, _SHUFFLE, _BYTES, each, nibbles) for each in tables)
        vectors += [b.shuffle_vector(low, high, _interleave(side)) for side in (0, 1)]
    return [b.bitcast(vector, FLOATS) for vector in vectors]


def _look_up(b: Any, tables: list[Any], nibbles: Any) -> Any:
    """Written lane by lane, which LLVM turns into a permute for each table."""
    within = b.and_(nibbles, _words(LANES - 1))
    found = []
    for table in tables:
        vector = FLOATS(None)
        for lane in map(I32, range(LANES)):
            value = b.extract_element(table, b.extract_element(within, lane))
            vector = b.insert_element(vector, value, lane)
        found.append(vector)
    is_low = b.icmp_unsigned("==", b.and_(nibbles, _words(LANES)), WORDS(None))
    return b.select(is_low, found[0], found[-1])


def _widened(b: Any, kind: int, start: Any) -> Any:
    """Half a step."""
    octets = ir.VectorType(ir.IntType(8), LANES)
    shorts = ir.VectorType(ir.IntType(16), LANES)
    float16s = ir.VectorType(ir.HalfType(), LANES)
    if kind == BFLOAT16:
        return b.bitcast(b.shl(b.zext(_load(b, shorts, start), WORDS), _words(16)), FLOATS)
    if kind == FLOAT16:
        return b.fpext(_load(b, float16s, start), FLOATS)
    if kind == EIGHT_BITS:
        return b.uitofp(_load(b, octets, start), FLOATS)
    if kind == EIGHT_BIT_WORDS:
        pairs = _load(b, ir.VectorType(ir.IntType(8), PANEL), start)
        return b.bitcast(b.zext(pairs, HALF_WORDS), FLOATS)
    if kind == FLOAT8:  # its bits fit into a float16, whose exponent has one more
        moved = b.shl(b.sext(_load(b, octets, start), shorts), shorts([7] * LANES))
        small = b.bitcast(b.and_(moved, shorts([0xBFFF] * LANES)), float16s)
        return b.fmul(b.fpext(small, FLOATS), FLOATS([_FLOAT8_UNIT] * LANES))
    return _load(b, FLOATS, start)


def _load(b: Any, vector: Any, address: Any, offset: int = 0) -> Any:
    return b.load(b.inttoptr(b.add(address, I64(offset)), vector.as_pointer()), align=1)


def _words(value: int) -> Any:
    return WORDS([value] * LANES)


def storing(b: Any, out: Any) -> Use:
    """Writes the vectors one after another, which gives a panel in FLOAT32, PAIRS or WORD_PAIRS."""

    def store(step: Any, vectors: list[Any]) -> None:
        for index, vector in enumerate(vectors):
            at = b.add(b.mul(step, I64(len(vectors) * LANES)), I64(index * LANES))
            b.store(vector, vector_at(b, out, at), align=4)

    return store

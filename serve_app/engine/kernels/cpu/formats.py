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
    EIGHT_BITS,
    FLOAT16,
    FOUR_BIT_PAIRS,
    FOUR_BITS,
    ITEM_BYTES,
    LANES,
    PAIRED,
    PANEL,
    TWELVE_BITS,
    VECTOR_BYTES,
)
from serve_app.engine.kernels.cpu.vectors import FLOATS, I32, I64, WORDS, call, vector_at

Use = Callable[[Any, list[Any]], None]
"""Emits what is done with a step's index and its vectors."""

_BYTES = ir.VectorType(ir.IntType(8), VECTOR_BYTES)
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
    group: Any = None
    """In 4 bits: so many steps share PANEL scales."""


def step_bytes(kind: int) -> int:
    if kind == TWELVE_BITS:
        return 3 * VECTOR_BYTES
    return VECTOR_BYTES if kind in (FOUR_BITS, FOUR_BIT_PAIRS) else PANEL * ITEM_BYTES[kind]


def for_each_step(b: Any, kind: int, panel: Panel, use: Use) -> None:
    if kind == TWELVE_BITS:
        twelve_bit_steps(b, panel, use, as_pairs=kind in PAIRED)
    elif kind in (FOUR_BITS, FOUR_BIT_PAIRS):
        _four_bit_steps(b, panel, use, as_pairs=kind in PAIRED)
    else:
        with cgutils.for_range(b, panel.steps) as loop:
            start = b.add(panel.start, b.mul(loop.index, panel.stride))
            use(loop.index, [_widened(b, kind, start, at) for at in (0, LANES)])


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


def _four_bit_steps(b: Any, panel: Panel, use: Use, as_pairs: bool) -> None:
    """A step is four inputs, in LANES words. Its vector `v` is nibble `v` of each word."""
    tables = [_load(b, FLOATS, panel.table, 4 * at) for at in range(0, 16, LANES)]
    columns = [(at // 2 if as_pairs else at) % PANEL for at in range(8 * LANES)]
    with cgutils.for_range(b, b.sdiv(panel.steps, panel.group)) as groups:
        scales = b.add(panel.scales, b.mul(groups.index, I64(4 * PANEL)))
        halves = [_load(b, FLOATS, scales, at) for at in (0, VECTOR_BYTES)]
        factors = [b.shuffle_vector(*halves, WORDS(columns[v * LANES :][:LANES])) for v in range(8)]
        with cgutils.for_range(b, panel.group) as loop:
            step = b.add(b.mul(groups.index, panel.group), loop.index)
            codes = _load(b, WORDS, b.add(panel.start, b.mul(step, panel.stride)))
            vectors = []
            for v, factor in enumerate(factors):
                vectors.append(b.fmul(_look_up(b, tables, b.lshr(codes, _words(4 * v))), factor))
            if as_pairs:
                narrow = ir.VectorType(ir.IntType(16), PANEL)
                name = "llvm.x86.avx512bf16.cvtne2ps2bf16.512"
                vectors = [call(b, name, narrow, vectors[v + 1], vectors[v]) for v in (0, 2, 4, 6)]
            use(step, [b.bitcast(vector, FLOATS) for vector in vectors])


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


def _widened(b: Any, kind: int, start: Any, column: int) -> Any:
    items = {BFLOAT16: ir.IntType(16), FLOAT16: ir.HalfType(), EIGHT_BITS: ir.IntType(8)}
    vector = ir.VectorType(items.get(kind, ir.FloatType()), LANES)
    stored = _load(b, vector, start, column * ITEM_BYTES[kind])
    if kind == BFLOAT16:
        return b.bitcast(b.shl(b.zext(stored, WORDS), _words(16)), FLOATS)
    if kind == EIGHT_BITS:
        return b.sitofp(stored, FLOATS)
    return b.fpext(stored, FLOATS) if kind == FLOAT16 else stored


def _load(b: Any, vector: Any, address: Any, offset: int = 0) -> Any:
    return b.load(b.inttoptr(b.add(address, I64(offset)), vector.as_pointer()), align=1)


def _words(value: int) -> Any:
    return WORDS([value] * LANES)


def storing(b: Any, out: Any) -> Use:
    """Writes the vectors one after another, which gives a panel in FLOAT32 or PAIRS."""

    def store(step: Any, vectors: list[Any]) -> None:
        for index, vector in enumerate(vectors):
            at = b.add(b.mul(step, I64(len(vectors) * LANES)), I64(index * LANES))
            b.store(vector, vector_at(b, out, at), align=4)

    return store

"""The one matrix routine that products, adapters and attention share.

Its inner loop is LLVM IR, because the sums must stay in vector registers. Each sum runs in one
fixed order, so a row's result is the same bit for bit, whichever rows are beside it.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from serve_app.engine.kernels.cpu.scalars import Pointer
from serve_app.engine.kernels.cpu.target import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    HAS_BFLOAT16_DOT,
    ITEM_BYTES,
    LANES,
    PAIRS,
    PANEL,
    ROWS,
)
from serve_app.engine.kernels.cpu.threads import compiled
from serve_app.engine.kernels.cpu.vectors import (
    FLOATS,
    I32,
    I64,
    POINTER,
    WORDS,
    call,
    fma,
    spread,
    vector_at,
)

_KINDS = (FLOAT32, BFLOAT16, FLOAT16, *([PAIRS] if HAS_BFLOAT16_DOT else []))
_CACHE_LINE = 64


@compiled
def multiply(
    kind: int,
    x: Pointer,
    x_stride: int,
    rows: int,
    w: int,
    w_stride: int,
    depth: int,
    out: Pointer,
    out_stride: int,
    columns: int,
    add: bool,
    upcoming: int,
) -> None:
    """out[:rows, :columns] = x[:rows, :depth] @ w[:depth, :columns], or += with `add`.

    `w` is an address, and its stride is in bytes. PANEL columns of it are always read, and
    `columns` is at most that. Meanwhile as much memory is prefetched from the address `upcoming`.
    """
    passes = (rows + ROWS - 1) // ROWS
    spare = _tile_on_the_stack()
    pace = w_stride // passes
    for index in range(passes):
        first = rows * index // passes
        count = rows * (index + 1) // passes - first
        target = out + first * out_stride
        sums, stride = (target, out_stride) if columns == PANEL else (spare, PANEL)
        if columns < PANEL and add:
            _copy(spare, PANEL, target, out_stride, count, columns)
        left = x + first * x_stride
        ahead = upcoming + index * depth * pace
        _tile(kind, count, left, x_stride, w, w_stride, depth, sums, stride, add, ahead, pace)
        if columns < PANEL:
            _copy(target, out_stride, spare, PANEL, count, columns)


@compiled
def prefetch(address: int, count: int) -> None:
    for offset in range(0, count, _CACHE_LINE):
        _prefetch_line(address + offset)


@intrinsic
def _prefetch_line(_: Any, address: Any) -> Any:
    return types.void(types.int64), lambda _, b, __, values: _emit_prefetch(b, values[0])


def _emit_prefetch(b: Any, address: Any) -> None:
    """Into the second-level cache: a whole panel would push the first level's data out."""
    line = b.inttoptr(address, I32.as_pointer())
    call(b, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(2), I32(1))


@compiled
def _copy(to: Pointer, to_stride: int, source: Pointer, stride: int, rows: int, count: int) -> None:
    for row in range(rows):
        for column in range(count):
            to[row * to_stride + column] = source[row * stride + column]


@intrinsic
def _tile_on_the_stack(_: Any) -> Any:
    return POINTER(), lambda _, b, *__: cgutils.alloca_once(b, ir.FloatType(), ROWS * PANEL)


@intrinsic
def _tile(_: Any, *arguments: Any) -> Any:
    """Jumps to the loop that was unrolled for this kind and this number of rows."""
    number = types.int64
    wanted = (number, number, POINTER, *[number] * 4, POINTER, number, types.boolean)

    def emit(_: Any, builder: Any, __: Any, values: Any) -> None:
        kind, rows, *rest = cgutils.unpack_tuple(builder, values[0])
        done = builder.append_basic_block()
        switch = builder.switch(builder.add(builder.mul(kind, I64(ROWS)), rows), done)
        for each_kind in _KINDS:
            for count in range(1, ROWS + 1):
                block = builder.append_basic_block()
                switch.add_case(I64(each_kind * ROWS + count), block)
                builder.position_at_end(block)
                _emit_tile(builder, each_kind, count, *rest)
                builder.branch(done)
        builder.position_at_end(done)

    return types.void(types.StarArgTuple([*wanted, number, number])), emit


def _emit_tile(b: Any, kind: int, rows: int, *values: Any) -> None:
    x, x_stride, w, w_stride, depth, out, out_stride, add, ahead, pace = values
    places = [
        [vector_at(b, out, b.add(b.mul(out_stride, I64(row)), I64(at))) for at in (0, LANES)]
        for row in range(rows)
    ]
    sums = [[cgutils.alloca_once_value(b, FLOATS(None)) for _ in pair] for pair in places]
    pairs = [pair for row in zip(places, sums, strict=True) for pair in zip(*row, strict=True)]
    with b.if_then(add):
        for place, total in pairs:
            b.store(b.load(place, align=4), total)

    with cgutils.for_range(b, depth) as loop:
        for offset in range(0, PANEL * ITEM_BYTES[kind], _CACHE_LINE):
            _emit_prefetch(b, b.add(b.add(ahead, b.mul(loop.index, pace)), I64(offset)))
        start = b.add(w, b.mul(loop.index, w_stride))
        weights = [_load(b, kind, b.add(start, I64(at * ITEM_BYTES[kind]))) for at in (0, LANES)]
        for row in range(rows):
            left = spread(b, b.load(b.gep(x, [b.add(b.mul(x_stride, I64(row)), loop.index)])))
            for weight, total in zip(weights, sums[row], strict=True):
                b.store(_multiply_add(b, kind, left, weight, b.load(total)), total)

    for place, total in pairs:
        b.store(b.load(total), place, align=4)


def _load(b: Any, kind: int, address: Any) -> Any:
    item = {BFLOAT16: ir.IntType(16), FLOAT16: ir.HalfType()}.get(kind, ir.FloatType())
    stored = b.load(b.inttoptr(address, ir.VectorType(item, LANES).as_pointer()), align=2)
    if kind == BFLOAT16:
        return b.bitcast(b.shl(b.zext(stored, WORDS), WORDS([16] * LANES)), FLOATS)
    return b.fpext(stored, FLOATS) if kind == FLOAT16 else stored


def _multiply_add(b: Any, kind: int, left: Any, right: Any, total: Any) -> Any:
    if kind != PAIRS:
        return fma(b, left, right, total)
    pairs = (b.bitcast(vector, WORDS) for vector in (right, left))
    return call(b, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, *pairs)


@intrinsic
def dequantize(_: Any, *arguments: Any) -> Any:
    """(codes, lines, scales, levels, out, as_pairs): expand 4-bit weights that share their scales.

    A line of codes is LANES words, and gives 4 * PANEL weights: vector v is nibble v of each word.
    `scales` has one value for each of the PANEL columns. `out` gets PAIRS or FLOAT32.
    """

    def emit(_: Any, b: Any, __: Any, values: Any) -> None:
        *rest, as_pairs = cgutils.unpack_tuple(b, values[0])
        with b.if_else(as_pairs) as branches:
            for branch, pairs in zip(branches, (HAS_BFLOAT16_DOT, False), strict=True):
                with branch:
                    _emit_dequantize(b, pairs, *rest)

    wanted = [POINTER, types.int64, POINTER, POINTER, POINTER, types.boolean]
    return types.void(types.StarArgTuple(wanted)), emit


def _emit_dequantize(b: Any, as_pairs: bool, *values: Any) -> None:
    codes, lines, scales, levels, out = values
    tables = [b.load(vector_at(b, levels, I64(at)), align=4) for at in range(0, 16, LANES)]
    halves = [b.load(vector_at(b, scales, I64(at)), align=4) for at in (0, LANES)]
    columns = [(at // 2 if as_pairs else at) % PANEL for at in range(8 * LANES)]
    factors = [b.shuffle_vector(*halves, WORDS(columns[v * LANES :][:LANES])) for v in range(8)]
    with cgutils.for_range(b, lines) as loop:
        line = b.load(vector_at(b, codes, b.mul(loop.index, I64(LANES))), align=4)
        line = b.bitcast(line, WORDS)
        vectors = []
        for v, factor in enumerate(factors):
            nibbles = b.lshr(line, WORDS([4 * v] * LANES))
            vectors.append(b.fmul(_look_up(b, tables, nibbles), factor))
        if as_pairs:
            narrow = ir.VectorType(ir.IntType(16), PANEL)
            name = "llvm.x86.avx512bf16.cvtne2ps2bf16.512"
            vectors = [call(b, name, narrow, vectors[v + 1], vectors[v]) for v in range(0, 8, 2)]
        for v, vector in enumerate(vectors):
            at = b.add(b.mul(loop.index, I64(len(vectors) * LANES)), I64(v * LANES))
            b.store(b.bitcast(vector, FLOATS), vector_at(b, out, at), align=4)


def _look_up(b: Any, tables: list[Any], nibbles: Any) -> Any:
    """Written lane by lane, which LLVM turns into a permute for each table."""
    within = b.and_(nibbles, WORDS([LANES - 1] * LANES))
    found = []
    for table in tables:
        vector = FLOATS(None)
        for lane in map(I32, range(LANES)):
            value = b.extract_element(table, b.extract_element(within, lane))
            vector = b.insert_element(vector, value, lane)
        found.append(vector)
    is_low = b.icmp_unsigned("==", b.and_(nibbles, WORDS([LANES] * LANES)), WORDS(None))
    return b.select(is_low, found[0], found[-1])

"""The one matrix routine that products, adapters and attention share.

Its inner loop is LLVM IR, because the sums must stay in vector registers. Each sum runs in one
fixed order, so a row's result is the same bit for bit, whichever rows are beside it.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from serve_app.engine.kernels.cpu.formats import Panel, for_each_step, scales_of, step_bytes
from serve_app.engine.kernels.cpu.scalars import Pointer
from serve_app.engine.kernels.cpu.target import (
    BFLOAT16,
    COMPRESSED,
    EIGHT_BITS,
    FLOAT8,
    FLOAT16,
    FLOAT32,
    FOUR_BIT_WORDS,
    FOUR_BITS,
    HAS_BFLOAT16_DOT,
    HAS_BYTE_SHUFFLE,
    IN_WORDS,
    LANES,
    PAIRED,
    PAIRS,
    PANEL,
    ROWS,
    TWELVE_BITS,
)
from serve_app.engine.kernels.cpu.threads import compiled, shared_routine
from serve_app.engine.kernels.cpu.vectors import (
    FLOATS,
    HALF_WORDS,
    I32,
    I64,
    POINTER,
    WORDS,
    call,
    fma,
    spread,
    vector_at,
)

COMPRESSED_ROWS = 2 * ROWS // 3
"""Expanding compressed weights takes registers, which leaves room for fewer rows at a time."""
KINDS = [FLOAT32, BFLOAT16, FLOAT16, FOUR_BITS, EIGHT_BITS, FLOAT8]
KINDS += [TWELVE_BITS, *IN_WORDS] if HAS_BYTE_SHUFFLE else []
KINDS += [PAIRS] if HAS_BFLOAT16_DOT else []
_MULTIPLY_WORDS = "llvm.x86.avx512.pmaddw.d.512" if LANES == 16 else "llvm.x86.avx2.pmadd.wd"
_CACHE_LINE = 64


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
    wanted = [number, number, POINTER, number, POINTER, number, types.boolean, *[number] * 8]

    def emit(_: Any, builder: Any, __: Any, values: Any) -> None:
        kind, rows, *rest = cgutils.unpack_tuple(builder, values[0])
        done = builder.append_basic_block()
        switch = builder.switch(builder.add(builder.mul(kind, I64(ROWS)), rows), done)
        for each_kind in KINDS:
            most_rows = COMPRESSED_ROWS if each_kind in COMPRESSED else ROWS
            for count in range(1, most_rows + 1):
                block = builder.append_basic_block()
                switch.add_case(I64(each_kind * ROWS + count), block)
                builder.position_at_end(block)
                builder.call(_tile_function(builder.module, each_kind, count, rest), rest)
                builder.branch(done)
        builder.position_at_end(done)

    return types.void(types.StarArgTuple(wanted)), emit


def _tile_function(module: Any, kind: int, rows: int, values: list[Any]) -> Any:
    """If the loops were inlined, every call would first compute the addresses of them all."""
    signature = ir.FunctionType(ir.VoidType(), [value.type for value in values])
    function = ir.Function(module, signature, module.get_unique_name(f"tile_{kind}_{rows}"))
    function.linkage = "internal"
    function.attributes.add("noinline")
    builder = ir.IRBuilder(function.append_basic_block())
    _emit_tile(builder, kind, rows, *function.args)
    builder.ret_void()
    return function


def _emit_tile(b: Any, kind: int, rows: int, *values: Any) -> None:
    x, x_stride, out, out_stride, add, ahead, pace, *panel = values
    places = [
        [vector_at(b, out, b.add(b.mul(out_stride, I64(row)), I64(at))) for at in (0, LANES)]
        for row in range(rows)
    ]
    sums = [[cgutils.alloca_once_value(b, FLOATS(None)) for _ in pair] for pair in places]
    pairs = [pair for row in zip(places, sums, strict=True) for pair in zip(*row, strict=True)]
    with b.if_then(add):
        for place, total in pairs:
            b.store(b.load(place, align=4), total)
    lines = [b.gep(x, [b.mul(x_stride, I64(row))]) for row in range(rows)]

    def accumulate(sums: list[list[Any]], first_step: Any, offset: Any, vectors: list[Any]) -> None:
        step = b.add(first_step, offset)
        for line_start in range(0, step_bytes(kind), _CACHE_LINE):
            _emit_prefetch(b, b.add(b.add(ahead, b.mul(step, pace)), I64(line_start)))
        inputs = len(vectors) // 2
        for index in range(inputs):
            at = b.add(b.mul(step, I64(inputs)), I64(index))
            for line, totals in zip(lines, sums, strict=True):
                left = spread(b, b.load(b.gep(line, [at])))
                for weight, total in zip(vectors[2 * index :], totals, strict=False):
                    b.store(_multiply_add(b, kind, left, weight, b.load(total)), total)

    if kind in IN_WORDS:
        _emit_groups(b, kind, Panel(*panel), lines, sums, accumulate)
    else:
        for_each_step(b, kind, Panel(*panel), partial(accumulate, sums, I64(0)))
    for place, total in pairs:
        b.store(b.load(total), place, align=4)


def _emit_groups(
    b: Any,
    kind: int,
    panel: Panel,
    lines: list[Any],
    sums: list[list[Any]],
    accumulate: Callable[..., None],
) -> None:
    """Each group is summed in integers, and then scaled. `inputs.py` says what a line holds."""
    pairs = b.mul(panel.steps, I64(2 if kind == FOUR_BIT_WORDS else 1))
    with cgutils.for_range(b, b.sdiv(panel.steps, panel.group)) as groups:
        first_step = b.mul(groups.index, panel.group)
        start = b.add(panel.start, b.mul(first_step, panel.stride))
        integers = [[cgutils.alloca_once_value(b, WORDS(None)) for _ in pair] for pair in sums]
        one_group = replace(panel, start=start, steps=panel.group)
        for_each_step(b, kind, one_group, partial(accumulate, integers, first_step))

        halves = scales_of(b, panel, groups.index)
        for line, totals, parts in zip(lines, sums, integers, strict=True):
            factors = b.gep(line, [b.add(pairs, b.mul(groups.index, I64(2)))])
            unit, inputs_total = (spread(b, b.load(b.gep(factors, [I64(at)]))) for at in (0, 1))
            for total, part, (scale, offset) in zip(totals, parts, halves, strict=True):
                shifted = fma(b, inputs_total, offset, b.load(total))
                b.store(fma(b, b.sitofp(b.load(part), FLOATS), b.fmul(unit, scale), shifted), total)


def _multiply_add(b: Any, kind: int, left: Any, right: Any, total: Any) -> Any:
    if kind in IN_WORDS:  # LLVM joins the two instructions where the CPU has VNNI
        words = (b.bitcast(vector, HALF_WORDS) for vector in (right, left))
        return b.add(total, call(b, _MULTIPLY_WORDS, WORDS, *words))
    if kind not in PAIRED:
        return fma(b, left, right, total)
    pairs = (b.bitcast(vector, WORDS) for vector in (right, left))
    return call(b, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, *pairs)


@shared_routine(types.int64, POINTER, *[types.int64] * 5, POINTER, *[types.int64] * 7)
def multiply_stored(
    kind: int,
    x: Pointer,
    x_stride: int,
    rows: int,
    w: int,
    w_stride: int,
    steps: int,
    out: Pointer,
    out_stride: int,
    columns: int,
    add: int,
    upcoming: int,
    table: int,
    scales: int,
    group: int,
) -> None:
    """`multiply`, for weights of any kind. The last three are as in `formats.Panel`."""
    most_rows = COMPRESSED_ROWS if kind in COMPRESSED else ROWS
    spare = _tile_on_the_stack()
    # An adapter's products are mostly one short pass, in which a division would show.
    passes = min(rows, 1)
    pace = w_stride
    if rows > most_rows:
        passes = (rows + most_rows - 1) // most_rows
        pace = w_stride // passes
    first = 0
    for index in range(passes):
        count = rows - first
        if index < passes - 1:
            count //= passes - index
        target = out + first * out_stride
        sums, stride = (target, out_stride) if columns == PANEL else (spare, PANEL)
        if columns < PANEL and add:
            _copy(spare, PANEL, target, out_stride, count, columns)
        _tile(
            kind, count, x + first * x_stride, x_stride, sums, stride, add != 0,
            upcoming + index * steps * pace, pace, w, w_stride, steps, table, scales, group,
        )  # fmt: skip
        if columns < PANEL:
            _copy(target, out_stride, spare, PANEL, count, columns)
        first += count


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
    multiply_stored(
        kind, x, x_stride, rows, w, w_stride, depth,
        out, out_stride, columns, add, upcoming, 0, 0, 0,
    )  # fmt: skip

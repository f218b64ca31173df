"""The Triton programs that read a QuantizedWeight. They unpack it in their tiles."""

import triton
import triton.language as tl

from serve_app.base.quantized.weight import Coding

_TABLE4 = tl.constexpr(Coding.TABLE4.value)
_INT8 = tl.constexpr(Coding.INT8.value)
_FLOAT8 = tl.constexpr(Coding.FLOAT8.value)
# The float 2 ** 23 has a whole number in its low bits. That is cheaper than a conversion.
_BITS_OF_BIG = tl.constexpr(0x4B000000)
_BIG = tl.constexpr(2.0**23)


@triton.jit
def _values_of(code: tl.tensor, levels: tl.tensor, coding: tl.constexpr) -> tl.tensor:
    """In float32. Integers come larger by _BIG."""
    if coding == _TABLE4:
        values = tl.load(levels + code.to(tl.int32))
    elif coding == _FLOAT8:  # its bits fit into a float16, which every card can read
        wide = code.to(tl.uint16)
        bits = (wide & 0x7F) << 7 | (wide & 0x80) << 8
        values = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    else:
        values = (code.to(tl.uint32) | _BITS_OF_BIG).to(tl.float32, bitcast=True)
    return values


@triton.jit
def unpacked_tile(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    gains: tl.tensor,
    levels: tl.tensor,
    output: tl.tensor,
    start: tl.tensor,
    width: tl.constexpr,
    coding: tl.constexpr,
    group: tl.constexpr,
    usual_zero: tl.constexpr,
    has_zeros: tl.constexpr,
    has_gains: tl.constexpr,
    input_tile: tl.constexpr,
) -> tl.tensor:
    """float32 [outputs, input_tile], from the input `start` on. `output` is a column of them."""
    per_byte: tl.constexpr = 2 if coding < _INT8 else 1  # the 4-bit codings come first
    groups: tl.constexpr = (input_tile + group - 1) // group
    outputs: tl.constexpr = output.shape[0]
    byte = start // per_byte + tl.arange(0, input_tile // per_byte)[None, :]
    code_at = codes + output * (width // per_byte) + byte
    code = tl.load(code_at, mask=byte < width // per_byte, other=0)
    if per_byte == 2:
        code = tl.interleave(code >> 4, code & 15)
    values = _values_of(code.reshape(outputs, groups, input_tile // groups), levels, coding)

    each = start // group + tl.arange(0, groups)[None, :]
    at = output * (width // group) + each
    scale = tl.load(scales + at, mask=each < width // group, other=0.0).to(tl.float32)
    if has_gains:
        scale *= tl.load(gains + output)
    if has_zeros:
        zero = tl.load(zeros + at, mask=each < width // group, other=0)
        values -= _values_of(zero, levels, coding)[:, :, None]
    elif usual_zero:
        values -= _BIG + usual_zero
    return (values * scale[:, :, None]).reshape(outputs, input_tile)


@triton.jit(do_not_specialize=["tokens"])
def quantized_product_kernel(
    inputs: tl.tensor,
    outputs: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    gains: tl.tensor,
    levels: tl.tensor,
    tokens: tl.int32,
    output_width: tl.constexpr,
    width: tl.constexpr,
    coding: tl.constexpr,
    group: tl.constexpr,
    usual_zero: tl.constexpr,
    has_zeros: tl.constexpr,
    has_gains: tl.constexpr,
    splits: tl.constexpr,
    token_tile: tl.constexpr,
    output_tile: tl.constexpr,
    input_tile: tl.constexpr,
) -> None:
    """`outputs` is [splits, tokens, output width]. The width is split to fill the card."""
    token = tl.program_id(0) * token_tile + tl.arange(0, token_tile)
    output = tl.program_id(1) * output_tile + tl.arange(0, output_tile)[:, None]
    read_output = tl.minimum(output, output_width - 1)
    split = tl.program_id(2)
    # The weights are the left operand, which tensor cores can take from registers.
    total = tl.zeros((output_tile, token_tile), tl.float32)
    for first in range(0, width, splits * input_tile):
        start = first + split * input_tile
        column = start + tl.arange(0, input_tile)[None, :]
        mask = (token < tokens)[:, None] & (column < width)
        x = tl.load(inputs + token[:, None] * width + column, mask=mask, other=0.0)
        weight = unpacked_tile(
            codes, scales, zeros, gains, levels, read_output, start,
            width, coding, group, usual_zero, has_zeros, has_gains, input_tile,
        )  # fmt: skip
        total = tl.dot(weight.to(x.dtype), x.T, total, input_precision="ieee")
    at = outputs + (split * tokens + token[None, :]) * output_width + output
    is_result = (token < tokens)[None, :] & (output < output_width)
    tl.store(at, total.to(outputs.dtype.element_ty), mask=is_result)


@triton.jit(do_not_specialize=["tokens"])
def sum_splits_kernel(
    parts: tl.tensor,
    outputs: tl.tensor,
    tokens: tl.int32,
    width: tl.constexpr,
    splits: tl.constexpr,
    column_tile: tl.constexpr,
) -> None:
    """Summing them here, and not atomically, keeps runs repeatable."""
    column = tl.program_id(1) * column_tile + tl.arange(0, column_tile)
    at = tl.program_id(0) * width + column
    total = tl.zeros((column_tile,), tl.float32)
    for split in tl.static_range(splits):
        total += tl.load(parts + split * tokens * width + at, mask=column < width, other=0.0)
    tl.store(outputs + at, total.to(outputs.dtype.element_ty), mask=column < width)


@triton.jit
def unpack_kernel(
    outputs: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    gains: tl.tensor,
    levels: tl.tensor,
    output_width: tl.constexpr,
    width: tl.constexpr,
    coding: tl.constexpr,
    group: tl.constexpr,
    usual_zero: tl.constexpr,
    has_zeros: tl.constexpr,
    has_gains: tl.constexpr,
    output_tile: tl.constexpr,
    input_tile: tl.constexpr,
) -> None:
    start = tl.program_id(0) * input_tile
    output = tl.program_id(1).to(tl.int64) * output_tile + tl.arange(0, output_tile)[:, None]
    weight = unpacked_tile(
        codes, scales, zeros, gains, levels, tl.minimum(output, output_width - 1), start,
        width, coding, group, usual_zero, has_zeros, has_gains, input_tile,
    )  # fmt: skip
    column = start + tl.arange(0, input_tile)[None, :]
    mask = (output < output_width) & (column < width)
    tl.store(outputs + output * width + column, weight.to(outputs.dtype.element_ty), mask=mask)

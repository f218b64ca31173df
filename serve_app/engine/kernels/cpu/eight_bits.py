"""bitsandbytes' 8-bit product, LLM.int8(), in which the inputs are rounded to 8 bits too.

A column in which any token has an outlier is not rounded. bitsandbytes looks at all tokens of a
call. We look at those of one run, which are what PEFT would have in a call for that row alone.
"""

import numpy as np

from serve_app.engine.kernels.cpu.scalars import (
    Pointer,
    f32,
    maximum,
    rounded_to_float16,
)
from serve_app.engine.kernels.cpu.threads import compiled, in_this_order

_LARGEST_CODE = 127
_STEP = _LARGEST_CODE * 6.200124e-05
"""bitsandbytes' constant is a little above 1 / 127 squared, which changes later codes."""


@compiled
def find_peaks(x: Pointer, stride: int, rows: int, inputs: int, peaks: Pointer) -> None:
    """The largest magnitude in each column."""
    for i in range(inputs):
        peaks[i] = 0
    for row in range(rows):
        line = x + row * stride
        for i in range(inputs):
            peaks[i] = maximum(peaks[i], abs(rounded_to_float16(line[i])))


@in_this_order
def _code(value: float, largest: float) -> float:
    """Ties are common among 16-bit values, so the last bit decides a code."""
    code: float = np.rint(value * (f32(_LARGEST_CODE) * (f32(1) / largest)))
    return code


@compiled
def round_inputs(x: Pointer, inputs: int, peaks: Pointer, threshold: float) -> None:
    """One token's, in place."""
    largest = f32(1e-30)
    for i in range(inputs):
        size = abs(rounded_to_float16(x[i]))
        largest = maximum(largest, size if size < threshold else f32(0))
    step = largest * f32(_STEP)
    for i in range(inputs):
        rounded = _code(rounded_to_float16(x[i]), largest) * step
        x[i] = rounded if peaks[i] < threshold else x[i]

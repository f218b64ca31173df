"""What the CPU offers, and the shapes and number formats that follow from it."""

import platform

import llvmlite.binding
import numba
import torch

from serve_app.errors import UnsupportedError

# NUMBA_CPU_FEATURES lets a test compile for a lesser CPU than the one that runs it.
_FEATURES = (numba.config.CPU_FEATURES or llvmlite.binding.get_host_cpu_features().flatten()).split(
    ","
)
if platform.machine().lower() not in ("arm64", "aarch64") and "+avx2" not in _FEATURES:
    raise UnsupportedError("the CPU has neither AVX2 nor Arm's vectors")

LANES = 16 if "+avx512f" in _FEATURES else 8
PANEL = 2 * LANES
"""How many columns of a weight matrix are multiplied at a time."""
ROWS = 12 if LANES == 16 else 6
"""How many rows are multiplied at a time. Their sums must fit in the vector registers."""
HAS_BFLOAT16_DOT = "+avx512bf16" in _FEATURES
HAS_BYTE_SHUFFLE = ("+avx512bw" if LANES == 16 else "+avx2") in _FEATURES
HAS_AMX = "+amx-bf16" in _FEATURES

# How a matrix is stored. In PAIRS, two bfloat16 values of one column lie together, which is what
# the dot instruction takes. The left matrix is then in bfloat16 too; otherwise it is in float32.
FLOAT32, BFLOAT16, FLOAT16, PAIRS, TWELVE_BITS = range(5)
ITEM_BYTES = (4, 2, 2, 4)
KINDS_OF_DTYPES = {torch.float32: FLOAT32, torch.bfloat16: BFLOAT16, torch.float16: FLOAT16}
PAIRED = (PAIRS, TWELVE_BITS if HAS_BFLOAT16_DOT else PAIRS)
"""The kinds that are multiplied as PAIRS."""
# Quantized codes become floats, or pairs of 16-bit integers. The left matrix then has those too.
FOUR_BITS, EIGHT_BITS, FLOAT8, FOUR_BIT_WORDS, EIGHT_BIT_WORDS, WORD_PAIRS = range(5, 11)
IN_WORDS = (FOUR_BIT_WORDS, EIGHT_BIT_WORDS, WORD_PAIRS)
COMPRESSED = (TWELVE_BITS, FOUR_BITS, EIGHT_BITS, FLOAT8, FOUR_BIT_WORDS, EIGHT_BIT_WORDS)
VECTOR_BYTES = 4 * LANES

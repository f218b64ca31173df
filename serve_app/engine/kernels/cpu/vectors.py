"""Emit LLVM's vector instructions, for the loops whose sums must stay in registers."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from serve_app.engine.kernels.cpu.target import LANES

I32 = ir.IntType(32)
I64 = ir.IntType(64)
FLOATS = ir.VectorType(ir.FloatType(), LANES)
WORDS = ir.VectorType(I32, LANES)
HALF_WORDS = ir.VectorType(ir.IntType(16), 2 * LANES)
POINTER = types.CPointer(types.float32)


def vector_at(b: Any, floats: Any, index: Any) -> Any:
    return b.bitcast(b.gep(floats, [index]), FLOATS.as_pointer())


def spread(b: Any, value: Any) -> Any:
    """One float in every lane."""
    vector = b.insert_element(FLOATS(None), value, I32(0))
    return b.shuffle_vector(vector, vector, WORDS(None))


def fma(b: Any, left: Any, right: Any, total: Any) -> Any:
    return call(b, f"llvm.fma.v{LANES}f32", FLOATS, left, right, total)


def call(b: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return b.call(cgutils.get_or_insert_function(b.module, signature, name), arguments)

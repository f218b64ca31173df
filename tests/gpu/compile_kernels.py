"""Compile each kernel at Mistral-7B's sizes. It runs apart, since the interpreter must be off."""

import re

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from serve_app.engine.kernels.gpu import programs

_ADAPTER = {"splits": 8, "token_tile": 16, "rank_tile": 16}
CONSTANTS = {
    programs.decode_attention_kernel: {"kv_heads": 8, "group": 4, "size": 128, "padded_group": 16}
    | {"padded_size": 128, "block_size": 32, "window": 4096, "softcap": 50.0},
    programs.scale_kernel: {"field": 3, "width": 4096, "period": 4096}
    | {"token_tile": 16, "column_tile": 128},
    programs.shrink_kernel: {**_ADAPTER, "width": 4096, "input_tile": 128},
    programs.expand_kernel: {**_ADAPTER, "column_tile": 128}
    | {"first_width": 4096, "second_width": 1024, "third_width": 1024},
}
TYPES = {"tables": "*i64", "positions": "*i64", "tiles": "*i64", "partial_sums": "*fp32"}
TYPES |= {"table_width": "i32", "index": "i32", "largest_rank": "i32"}
TYPES |= {"scale": "fp32", "default": "*fp32"}
SHARED_MEMORY = {75: 64 * 1024, 80: 99 * 1024, 90: 227 * 1024}  # the smallest of each family

for card, dtype in ((75, "*fp16"), (80, "*bf16"), (90, "*bf16")):
    for kernel, constants in CONSTANTS.items():
        signature = {
            name: "constexpr" if name in constants else TYPES.get(name, dtype)
            for name in kernel.arg_names
        }
        built = triton.compile(ASTSource(kernel, signature, constants), GPUTarget("cuda", card, 32))
        assert built.asm["cubin"]
        assert built.metadata.shared <= SHARED_MEMORY[card]
        print(re.search(r"\.target (sm_\d+)", built.asm["ptx"])[1])

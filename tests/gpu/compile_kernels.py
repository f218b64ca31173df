"""Compile each kernel at Mistral-7B's sizes. It runs apart, since the interpreter must be off."""

import re

import triton
from serve_app.engine.gpu import kernels
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

_LORA = {"width": 4096, "rank": 16, "splits": 8, "token_tile": 16, "rank_tile": 16}
CONSTANTS = {
    kernels.decode_attention_kernel: {"kv_heads": 8, "group": 4, "size": 128, "padded_group": 16}
    | {"padded_size": 128, "block_size": 32, "window": 4096, "softcap": 50.0},
    kernels.lora_shrink_kernel: {**_LORA, "input_tile": 128},
    kernels.lora_expand_kernel: {**_LORA, "output_tile": 128},
}
TYPES = {"tables": "*i64", "positions": "*i64", "tiles": "*i64", "partial_sums": "*fp32"}
TYPES |= {"table_width": "i32", "scale": "fp32"}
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

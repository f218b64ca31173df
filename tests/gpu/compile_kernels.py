"""Compile what a step of Mistral-7B's shape launches. It runs apart, with the interpreter off."""

import re

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from benchmarks import launches

POINTERS = {torch.float32: "*fp32", torch.int64: "*i64"}
SHARED_MEMORY = {75: 64 * 1024, 80: 99 * 1024, 90: 227 * 1024}  # the smallest of each family

calls = {}
with launches.stubbed_kernels(lambda name, arguments: calls.setdefault(name, []).append(arguments)):
    launches.make_engine(layers=1, small=False, with_adapters=False)
wanted = [(name, each[0]) for name, each in calls.items()]
wanted.append(("attention_kernel", calls["attention_kernel"][-1]))  # the one for prompts

for card, half in ((75, "*fp16"), (80, "*bf16"), (90, "*bf16")):
    for name, arguments in wanted:
        kernel, signature, constants = launches.triton_kernels()[name], {}, {}
        for parameter in kernel.params:
            value = arguments[parameter.name]
            if parameter.is_constexpr:
                signature[parameter.name], constants[parameter.name] = "constexpr", value
            elif isinstance(value, torch.Tensor):
                signature[parameter.name] = POINTERS.get(value.dtype, half)
            else:
                signature[parameter.name] = "fp32" if isinstance(value, float) else "i32"
        if "softcap" in constants:
            constants["softcap"] = 50.0
        built = triton.compile(ASTSource(kernel, signature, constants), GPUTarget("cuda", card, 32))
        assert built.asm["cubin"]
        assert built.metadata.shared <= SHARED_MEMORY[card]
        print(re.search(r"\.target (sm_\d+)", built.asm["ptx"])[1])
assert calls.keys() == launches.triton_kernels().keys()

"""Compile what steps of real models' shapes launch. It runs apart, with the interpreter off."""

import torch
import triton
from transformers import AutoConfig, AutoModelForCausalLM
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from benchmarks import launches
from serve_app.engine.assembly import gpu_kernels
from serve_app.engine.options import EngineOptions
from tests.support.bare import unchecked

POINTERS = {torch.float32: "*fp32", torch.int64: "*i64"}
SHARED_MEMORY = {75: 64 * 1024, 80: 99 * 1024, 90: 227 * 1024}  # the smallest of each family
NARROW = {"hidden_size": 256, "intermediate_size": 256}
# Each has a real model's heads, and the kernels that only it gives a new shape.
MODELS = {
    "mistral": ({}, ""),
    "qwen3_5_text": (
        {**NARROW, "layer_types": ["linear_attention", "full_attention"]},
        ("convolve", "recur"),
    ),
    "gpt_oss": (
        {**NARROW, "num_local_experts": 32},
        ("attention", "shrink_experts", "project_experts"),
    ),
    "gemma4_text": (
        {**NARROW, "vocab_size_per_layer_input": 320, "layer_types": ["full_attention"]},
        "attention",
    ),
}


def launches_of(family):
    """Each kernel's first launch, and attention's last, which is the one for prompts."""
    changes, kernels = MODELS[family]
    layers = len(changes.get("layer_types", [None]))
    config = AutoConfig.for_model(family, num_hidden_layers=layers, vocab_size=320, **changes)
    base = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    calls = {}
    with launches.stubbed_kernels(lambda name, given: calls.setdefault(name, []).append(given)):
        unchecked(base, EngineOptions(context_length=512, max_rows=2), gpu_kernels)
    found = [(name, each[0]) for name, each in calls.items()]
    found.append(("attention_kernel", calls["attention_kernel"][-1]))
    return [(name, arguments) for name, arguments in found if name.startswith(kernels)]


def compile_for(card, half, name, arguments):
    kernel = launches.triton_kernels()[name]
    signature = {}
    constants = {}
    for parameter in kernel.params:
        value = arguments[parameter.name]
        if parameter.is_constexpr:
            signature[parameter.name] = "constexpr"
            constants[parameter.name] = value
        elif isinstance(value, torch.Tensor):
            signature[parameter.name] = POINTERS.get(value.dtype, half)
        else:
            signature[parameter.name] = "fp32" if isinstance(value, float) else "i32"
    if "softcap" in constants:
        constants["softcap"] = 50.0
    options = {key: value for key, value in arguments.items() if key == "num_stages"}
    source = ASTSource(kernel, signature, constants)
    built = triton.compile(source, GPUTarget("cuda", card, 32), options)
    assert built.asm["cubin"]
    assert f".target sm_{card}" in built.asm["ptx"]
    return built.metadata.shared


wanted = [launch for family in MODELS for launch in launches_of(family)]
assert {name for name, _ in wanted} == launches.triton_kernels().keys()
for card, half in ((75, "*fp16"), (80, "*bf16"), (90, "*bf16")):
    for name, arguments in wanted:
        shared = compile_for(card, half, name, arguments)
        assert shared <= SHARED_MEMORY[card], (card, name, arguments.get("size"), shared)
        print(f"sm_{card}")

"""Compile what steps of real models' shapes launch. It runs apart, with the interpreter off."""

import re

import torch
import triton
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from benchmarks import launches
from serve_app.base.quantized.choice import layouts_in
from serve_app.base.quantized.parameter import QuantizedParameter
from serve_app.base.quantized.rounding import Rounding
from serve_app.base.quantized.weight import Coding
from serve_app.engine.assembly import gpu_kernels
from serve_app.engine.options import EngineOptions
from tests.support.bare import unchecked
from tests.support.kernels import random_quantized

POINTERS = {torch.float32: "*fp32", torch.int64: "*i64", torch.uint8: "*u8"}
SHARED_MEMORY = {75: 64 * 1024, 89: 99 * 1024, 90: 227 * 1024}  # a T4; an L4 or A10; an H100
ALIGNED = [["tt.divisibility", 16]]
READS_ADAPTERS = ("shrink_kernel", "expand_kernel", "shrink_experts_kernel")
NARROW = {"hidden_size": 256, "intermediate_size": 256}
HYBRID = {**NARROW, "layer_types": ["linear_attention", "full_attention"]}
WIDE_HEADS = {**NARROW, "vocab_size_per_layer_input": 320, "layer_types": ["full_attention"]}
# Each has a real model's heads, and the kernels that only it gives a new shape.
MODELS = [
    ("mistral", torch.bfloat16, {}, ""),
    ("mistral", torch.float32, NARROW | {"head_dim": 128}, "attention"),
    ("qwen3_5_text", torch.bfloat16, HYBRID, ("convolve", "recur", "attention")),
    (
        "gpt_oss",
        torch.bfloat16,
        NARROW | {"num_local_experts": 32},
        ("attention", "shrink_experts", "project_experts"),
    ),
    ("gemma4_text", torch.bfloat16, WIDE_HEADS, "attention"),
    ("deepseek_v3", torch.bfloat16, NARROW, ("attention", "rotate")),
    ("t5", torch.bfloat16, {"decoder_start_token_id": 0}, "attention"),
]
PACKED = ("quantized_product", "sum_splits", "unpack", "project_experts")


def models():
    """Each with the kernels to compile for it."""
    for family, dtype, changes, kernels in MODELS:
        yield make_model(family, dtype, changes), kernels
    for coding in Coding:
        base = make_model("qwen3_moe", torch.bfloat16, {"hidden_size": 512, "num_experts": 8})
        extras = {Coding.INT4: "zeros order", Coding.TABLE4: "levels gains"}.get(coding, "")
        for name in layouts_in(base, Rounding("int4")):
            module, _, key = name.rpartition(".")
            weight = random_quantized(coding, 32, extras, base.get_parameter(name).shape)
            setattr(base.get_submodule(module), key, QuantizedParameter.of(weight, base.dtype))
        yield base, PACKED


def make_model(family, dtype, changes):
    layers = len(changes.get("layer_types", [None]))
    config = AutoConfig.for_model(family, num_hidden_layers=layers, vocab_size=320, **changes)
    auto = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    return auto.from_config(config, dtype=dtype).eval()


def launches_of(base, kernels, card):
    """Each kernel's first launch, and attention's last, which is the one for prompts."""

    def for_the_card(base):
        made = gpu_kernels(base)
        made.has_tensor_cores = card >= 80
        return made

    calls = {}
    with launches.stubbed_kernels(lambda name, given: calls.setdefault(name, []).append(given)):
        unchecked(base, EngineOptions(context_length=512, max_rows=2), for_the_card)
    found = [(name, each[0]) for name, each in calls.items()]
    found.append(("attention_kernel", calls["attention_kernel"][-1]))
    if "quantized_product_kernel" in calls:  # its second launch has the larger tiles of tokens
        found.append(("quantized_product_kernel", calls["quantized_product_kernel"][1]))
    return [(name, arguments) for name, arguments in found if name.startswith(kernels)]


def compile_for(card, name, arguments):
    """With the alignment that a real launch states, which decides how loops are pipelined."""
    kernel = launches.triton_kernels()[name]
    signature = {}
    constants = {}
    attributes = {}
    for index, parameter in enumerate(kernel.params):
        value = arguments[parameter.name]
        if parameter.is_constexpr:
            signature[parameter.name] = "constexpr"
            constants[parameter.name] = value
        elif isinstance(value, torch.Tensor):
            signature[parameter.name] = POINTERS.get(value.dtype, "*fp16" if card < 80 else "*bf16")
            attributes[index,] = ALIGNED
        else:
            signature[parameter.name] = "fp32" if isinstance(value, float) else "i32"
    if "softcap" in constants:
        constants["softcap"] = 50.0
    options = {key: value for key, value in arguments.items() if key.startswith("num_")}
    source = ASTSource(kernel, signature, constants, attributes)
    return triton.compile(source, GPUTarget("cuda", card, 32), options)


compiled = set()
for base, kernels in models():
    for card, most_shared in SHARED_MEMORY.items():
        if card == 75 and base.config.model_type == "deepseek_v3":
            continue  # a latent of 512 does not fit a T4's shared memory, so PyTorch serves there
        for name, arguments in launches_of(base, kernels, card):
            built = compile_for(card, name, arguments)
            which = (card, base.config.model_type, base.dtype, name)
            assert f".target sm_{card}" in built.asm["ptx"]
            assert built.metadata.shared <= most_shared, (*which, built.metadata.shared)
            if name in READS_ADAPTERS:
                assert not re.search(r"ld\.global\.[bu]16", built.asm["ptx"]), which
            compiled.add(name)
            print(f"sm_{card}")
assert compiled == launches.triton_kernels().keys()

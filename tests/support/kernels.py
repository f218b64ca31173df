"""The one comparison that every set of kernels must pass."""

import peft
import torch

from serve_app.base.experts import stacked_experts
from serve_app.base.quantized.parameter import QuantizedParameter
from serve_app.base.quantized.weight import Coding, QuantizedWeight
from serve_app.engine.assembly import plain_kernels
from serve_app.engine.options import EngineOptions
from tests.support import tiny
from tests.support.bare import adapter_of, finish, make_row, started, unchecked
from tests.support.families import FAMILIES

OPTIONS = EngineOptions(context_length=128, max_rows=8, kv_tokens=1024, step_tokens=48)
PROMPTS = [list(range(5, 36)), [9, 8, 7]]


def tiers(architecture, device="cpu", only=(), **changes):
    """A PEFT model for each thing that the kernels do, by name."""

    def model():
        return tiny.make_model(architecture, **changes).to(device)

    base = model()
    linears = tiny.linear_targets(base)
    weighted = [(name, each) for name, each in base.named_modules() if hasattr(each, "weight")]
    norms = [name for name, module in weighted if "Norm" in type(module).__name__]
    configs = {
        "lora": tiny.lora(r=20, target_modules=linears, lora_bias=True, rank_pattern={"k_proj": 3}),
        "dora": tiny.lora(r=3, use_dora=True, target_modules=linears[::2]),
        "ia3": peft.IA3Config(target_modules=linears, feedforward_modules=linears[-1:]),
        "norms": peft.LNTuningConfig(target_modules=norms),
        "tokens": peft.TrainableTokensConfig(token_indices=[7, 9]),
        "prefix": peft.PrefixTuningConfig(num_virtual_tokens=3),
        "segment": peft.FourierFTConfig(target_modules=linears[:2], n_frequency=50),
    }
    if architecture in FAMILIES:
        del configs["prefix"]
    if stacked_experts(base):
        configs["experts"] = tiny.lora_on_experts(base)
    configs = {name: config for name, config in configs.items() if name in (only or configs)}
    return {"base": base} | {name: tiny.trained(model(), each) for name, each in configs.items()}


def compare_with_plain_kernels(
    architecture, make_kernels, device="cpu", count=3, start=started, **changes
):
    """A window that is one token too wide leaves these tokens the same, but not the logits."""
    models = tiers(architecture, device, **changes)
    base = models["base"]
    engine = start(base, OPTIONS, make_kernels)
    plain = unchecked(base, OPTIONS, plain_kernels)
    # Unwritten slots may hold anything, and no kernel may let that reach an answer.
    with torch.inference_mode():
        for cache in (engine.runner.cache, plain.runner.cache):
            for layer in cache.layers.values():
                layer.keys.fill_(torch.nan)
                layer.values.fill_(torch.nan)
            for states in cache.states.values():
                states[1:] = torch.nan
    run = engine.runner.run
    steps = []

    def run_both(chunks, named):
        hidden = run(chunks, named)
        expected = plain.runner.logits(plain.runner.run(chunks, named), chunks, named)
        steps.append((engine.runner.logits(hidden, chunks, named).clone(), expected))
        return hidden

    engine.runner.run = run_both
    cases = [(model, PROMPTS[name != "lora"]) for name, model in models.items()]
    rows = [make_row(adapter_of(model, base), prompt, count) for model, prompt in cases]
    assert finish(engine, rows) == [
        tiny.generate(*case, count, eos_token_id=None) for case in cases
    ]
    for ours, theirs in steps:
        torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)


QUANTIZED = {
    "int4": {"coding": Coding.INT4, "group": 32},
    "int4, zero points, reordered": {"coding": Coding.INT4, "group": 64, "extras": "zeros order"},
    "table": {"coding": Coding.TABLE4, "group": 16, "extras": "levels gains"},
    "int8": {"coding": Coding.INT8, "group": 128, "extras": "zeros"},
    "float8": {"coding": Coding.FLOAT8, "group": 128},
}


def random_quantized(coding, group, extras="", shape=(70, 384), scale_dtype=torch.float16):
    """Every code occurs. The weights are of about the size 0.05."""
    *experts, outputs, inputs = shape
    codes = torch.randint(256, (*experts, outputs, inputs * coding.bits // 8), dtype=torch.uint8)
    if coding is Coding.FLOAT8:
        codes[codes & 127 == 127] = 1  # or they would be NaN
    groups = (*experts, outputs, inputs // group)
    optional = {
        "zeros": torch.randint(2**coding.bits, groups, dtype=torch.uint8),
        "gains": torch.rand(*experts, outputs, 1) + 0.5,
        "levels": torch.arange(-8.0, 8) * 0.75,
        "order": torch.rand(*experts, inputs).argsort(),
    }
    scales = (0.2 * torch.randn(groups) / 2**coding.bits).to(scale_dtype)
    chosen = {name: optional[name] for name in extras.split()}
    return QuantizedWeight(coding=coding, codes=codes, scales=scales, **chosen)


def quantized_linear(weight, dtype):
    module = torch.nn.Linear(*weight.shape[::-1], dtype=dtype, device=weight.codes.device)
    module.weight = QuantizedParameter.of(weight, dtype)
    return module.requires_grad_(False)

"""The start-up probe's random LoRAs: as the engine takes them, and in PEFT's own layers."""

import warnings
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora.layer import LoraLayer, ParamWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel

from serve_app.adapters.adapter import LinearChange, LoweredAdapter, base_adapter
from serve_app.adapters.peft.formulas import NAME, expert_factors
from serve_app.base.encoders import POOLER
from serve_app.base.experts import expert_weights, stacked_experts, stores_inputs_first
from serve_app.base.linears import inner_linears, weight_matrix
from serve_app.base.towers import backbone_of
from serve_app.base.views import make_view

_RANK = 4
_STRENGTH = 0.15
"""What a LoRA adds to a layer's output, as a share of that output."""


def random_lora(base: PreTrainedModel, name: str, random: torch.Generator) -> LoweredAdapter:
    linears = {}
    for target, module in _linears(base).items():
        linears[target] = _random_change(weight_matrix(module), random)
    for target, weight in _experts(base).items():
        linears[target] = _random_change(weight, random)
    return replace(base_adapter(base), digest=f"{name} probe", linears=linears)


def with_empty_lora(base: PreTrainedModel) -> Any:
    config = LoraConfig(
        r=_RANK,
        lora_alpha=_RANK,
        target_modules=list(_linears(base)),
        target_parameters=list(_experts(base)) or None,
    )
    with warnings.catch_warnings(action="ignore"):
        return get_peft_model(make_view(base), config).eval()


def fill_lora(reference: Any, adapter: LoweredAdapter) -> None:
    """`adapter` is a random LoRA, or the base."""
    for name, layer in reference.get_base_model().named_modules():
        if not isinstance(layer, LoraLayer):
            continue
        if isinstance(layer, ParamWrapper):
            name = f"{name.replace('.base_layer', '')}.{layer.parameter_name}"
        change = adapter.linears.get(name, LinearChange())
        a = change.a
        b = change.b
        if a is None or b is None:
            layer.lora_B[NAME].weight.zero_()
            continue
        if isinstance(layer, ParamWrapper):
            if expert_factors(layer).a_faces_outputs:
                a, b = b.mT, a.mT
            a = a.flatten(0, 1)
            b = b.permute(1, 2, 0).flatten(1)
        layer.lora_A[NAME].weight.copy_(a)
        layer.lora_B[NAME].weight.copy_(b)


def _linears(base: PreTrainedModel) -> dict[str, nn.Module]:
    """The backbone's, less a Mamba mixer's output, which PEFT refuses in some families."""
    mixers = (name for name, module in base.named_modules() if hasattr(module, "A_log"))
    refused = {f"{name}.out_proj" for name in mixers}
    refused |= {POOLER, f"{POOLER}.dense"}
    inside = set((base if base.config.is_encoder_decoder else backbone_of(base)).modules())
    linears = inner_linears(base).items()
    return {name: each for name, each in linears if each in inside and name not in refused}


def _experts(base: PreTrainedModel) -> dict[str, Tensor]:
    """As [experts, outputs, inputs]. Only one layer's, since a LoRA on them all is large."""
    return {
        f"{name}.{key}": weight.mT if stores_inputs_first(module) else weight
        for name, module in islice(stacked_experts(base).items(), 1)
        for key, weight in expert_weights(module).items()
    }


def _random_change(weight: Tensor, random: torch.Generator) -> LinearChange:
    """It is scaled to its layer: a large model's weights are small."""
    *stack, outputs, inputs = weight.shape
    gain = float(weight[..., :64, :].float().square().mean().sqrt()) * inputs**0.5
    a = torch.randn(*stack, _RANK, inputs, generator=random) / inputs**0.5
    b = torch.randn(*stack, outputs, _RANK, generator=random) * (_STRENGTH * gain / _RANK**0.5)
    return LinearChange(a, b)

"""Bring an adapter's saved tensors into the coordinates of a rescaled base."""

import math
from dataclasses import replace
from typing import Any

from peft.utils.other import get_pattern_key
from torch import Tensor
from transformers import PreTrainedModel

from serve_app.adapters.direct import MAGNITUDES, PLAIN_STARTS
from serve_app.adapters.read import SavedAdapter
from serve_app.adapters.rescaled.original import NormChange, Original, Scales
from serve_app.adapters.tensor_names import map_tensors
from serve_app.base.linears import inner_linears, weight_matrix
from serve_app.base.packed import with_weights
from serve_app.errors import UnsupportedError

# These only scale a layer's inputs or outputs, or work on embeddings, which keep their coordinates.
_UNAFFECTED = (
    "IA3",
    "PROMPT_TUNING",
    "P_TUNING",
    "MULTITASK_PROMPT_TUNING",
    "CPT",
    "TRAINABLE_TOKENS",
)
_CORRECTABLE = ("LORA", "DORA", "ADALORA", "LN_TUNING", "IA3", "TRAINABLE_TOKENS")

Parts = dict[str, Tensor]
"""One module's tensors, by what follows its name in theirs."""


def is_affected(saved: SavedAdapter, base: PreTrainedModel) -> bool:
    if saved.method not in _UNAFFECTED:
        return True
    inner = {name for name, module in base.named_modules() if "Norm" in type(module).__name__}
    inner.update(inner_linears(base))
    owners = (name.rpartition(".") for name in map_tensors(saved.tensors, base).names.values())
    return any(
        module.removesuffix(".base_layer") in inner and part in ("weight", "bias")
        for module, _, part in owners
    )


def corrected(saved: SavedAdapter, base: PreTrainedModel, original: Original) -> SavedAdapter:
    """Raises UnsupportedError, with a phrase that can follow 'because'."""
    if saved.method not in _CORRECTABLE:
        raise UnsupportedError(f"no correction is known for {saved.method}")
    if getattr(saved.config, "init_lora_weights", True) not in (*PLAIN_STARTS, "orthogonal"):
        raise UnsupportedError("PEFT would take its starting point from the rescaled weights")
    tensor_map = map_tensors(saved.tensors, base)
    if tensor_map.unplaced or getattr(saved.config, "target_parameters", None):
        raise UnsupportedError("it changes stacked experts, or layers that the base lacks")
    linears = inner_linears(base)
    tensors = dict(saved.tensors)
    for trained_name, name in tensor_map.modules.items():
        in_file = {
            full.removeprefix(f"{name}."): each
            for each, full in tensor_map.names.items()
            if full.startswith(f"{name}.")
        }
        parts = {part: saved.tensors[each].float() for part, each in in_file.items()}
        if name in linears:
            scales = original.scales_of(name)
            parts = {part: _in_a_linear(part, each, scales) for part, each in parts.items()}
            if saved.method == "DORA":
                weight = weight_matrix(with_weights(linears[name])).float().cpu()
                parts |= _magnitudes(parts, weight, scales, saved.config, trained_name)
        elif name in original.changed_norms:
            change = original.changed_norms[name]
            parts = {part: _in_a_norm(part, each, change) for part, each in parts.items()}
        tensors |= {in_file[part]: tensor for part, tensor in parts.items()}
    return replace(saved, tensors=tensors)


def _in_a_linear(part: str, tensor: Tensor, scales: Scales) -> Tensor:
    of_outputs = scales.of_outputs.cpu()
    if part.endswith("bias"):
        return tensor * of_outputs
    if part.startswith("lora_A"):
        return tensor * scales.of_inputs.cpu()
    if part.startswith("lora_B"):
        return tensor * of_outputs[:, None]
    if part.startswith(("lora_E", "ia3_l", MAGNITUDES)):
        return tensor
    raise UnsupportedError(f"it has a layer's own {part}")


def _magnitudes(parts: Parts, weight: Tensor, scales: Scales, config: Any, layer: str) -> Parts:
    """DoRA divides by the lengths of the merged weight's lines, which the scales have changed."""
    names = [part for part in parts if part.startswith(MAGNITUDES)]
    if not names:
        return {}
    a = parts["lora_A.weight"]
    alpha = config.alpha_pattern.get(
        get_pattern_key(config.alpha_pattern, layer), config.lora_alpha
    )
    scaling = alpha / (math.sqrt(len(a)) if config.use_rslora else len(a))
    merged = weight.addmm(parts["lora_B.weight"], a, alpha=scaling)
    as_trained = merged / scales.of_outputs.cpu()[:, None] / scales.of_inputs.cpu()
    growth = merged.norm(dim=1) / as_trained.norm(dim=1)
    return {name: parts[name] * growth for name in names}


def _in_a_norm(part: str, tensor: Tensor, change: NormChange) -> Tensor:
    offset = change.offset if part.endswith("weight") else 0
    return (tensor + offset) * change.factors.cpu() - offset

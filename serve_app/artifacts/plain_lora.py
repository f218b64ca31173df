"""Recognise adapters that are nothing but low-rank terms on linear layers."""

import dataclasses
import math
import re
from dataclasses import dataclass

import torch
from peft import LoraConfig
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from serve_app.artifacts.adapter_files import SavedAdapter, names_in_model

# Any other option that differs from its default sends the adapter to PEFT itself.
_UNDERSTOOD = frozenset(
    """task_type peft_type auto_mapping peft_version base_model_name_or_path revision
    inference_mode r target_modules exclude_modules lora_alpha lora_dropout fan_in_fan_out
    use_rslora init_lora_weights layers_to_transform layers_pattern rank_pattern alpha_pattern
    megatron_core eva_config qalora_group_size ensure_weight_tying runtime_config""".split()
)
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class LowRank:
    """Adds `scale * x @ a.T @ b.T` to a linear layer's output."""

    a: torch.Tensor  # [rank, in]
    b: torch.Tensor  # [out, rank]
    scale: float


LoraWeights = dict[str, LowRank]


class NotPlainLoraError(Exception):
    """The adapter needs PEFT to run it, or to say what is wrong with it."""


def linear_shapes(model: PreTrainedModel) -> dict[str, tuple[int, int]]:
    """The input and output widths of each linear layer but the output head."""
    shapes = {}
    for name, module in model.named_modules():
        if isinstance(module, Conv1D):
            shapes[name] = (module.nx, module.nf)
        elif isinstance(module, nn.Linear) and module is not model.get_output_embeddings():
            shapes[name] = (module.in_features, module.out_features)
    return shapes


def plain_lora(adapter: SavedAdapter, base: PreTrainedModel) -> LoraWeights:
    """The adapter's terms by module, if its tensors are exactly what its config calls for."""
    config = adapter.config
    if type(config) is not LoraConfig:
        raise NotPlainLoraError(f"{adapter.method} is not a plain LoRA")
    _refuse_special_options(config)
    try:
        return _terms(adapter, config, base)
    except (TypeError, AttributeError, re.error):
        raise NotPlainLoraError("its config has a value of the wrong kind") from None


def _terms(adapter: SavedAdapter, config: LoraConfig, base: PreTrainedModel) -> LoraWeights:
    shapes = linear_shapes(base)
    tensors = names_in_model(adapter.tensors, base)
    weights = {}
    for name in _targets(config, base, shapes):
        a, b = (tensors.pop(f"{name}.lora_{side}.weight", None) for side in "AB")
        if name not in shapes or a is None or b is None:
            raise NotPlainLoraError(f"it targets {name}, which is not an inner linear layer")
        rank = config.rank_pattern.get(get_pattern_key(config.rank_pattern, name), config.r)
        alpha_key = get_pattern_key(config.alpha_pattern, name)
        alpha = config.alpha_pattern.get(alpha_key, config.lora_alpha)
        inputs, outputs = shapes[name]
        if not rank or a.shape != (rank, inputs) or b.shape != (outputs, rank):
            raise NotPlainLoraError(f"the shapes of {name} differ from the base's")
        weights[name] = LowRank(a, b, alpha / (math.sqrt(rank) if config.use_rslora else rank))
    if tensors or 2 * len(weights) != len(adapter.tensors):
        raise NotPlainLoraError("it holds tensors besides its low-rank terms")
    return weights


def _refuse_special_options(config: LoraConfig) -> None:
    if config.init_lora_weights not in _INITS_THAT_KEEP_THE_BASE:
        raise NotPlainLoraError(f"{config.init_lora_weights} rewrites the base's weights")
    defaults = LoraConfig()
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if field.name not in _UNDERSTOOD and value and value != getattr(defaults, field.name):
            raise NotPlainLoraError(f"it sets {field.name}")


def _targets(
    config: LoraConfig, base: PreTrainedModel, shapes: dict[str, tuple[int, int]]
) -> list[str]:
    if not config.target_modules:
        raise NotPlainLoraError("it leaves the choice of targets to PEFT")
    if config.target_modules == "all-linear":
        config = dataclasses.replace(config, target_modules=list(shapes))
    return [name for name, _ in base.named_modules() if check_target_module_exists(config, name)]

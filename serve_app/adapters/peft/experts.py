"""LoRA on a mixture's experts, whose layout in files has changed twice."""

import math
from collections.abc import Iterable
from typing import Any

from packaging.version import Version
from peft import PeftModel
from peft.tuners.lora.layer import ParamWrapper
from peft.utils.other import get_pattern_key
from torch import Tensor

from serve_app.adapters.read import SavedAdapter
from serve_app.errors import LoadError
from serve_app.private.peft import has_swapped_features


def prepare_for_stacking(adapter: SavedAdapter, config: Any, unplaced: Iterable[str]) -> None:
    """Under transformers 4 each expert had its own terms. PEFT stacks them as it loads.

    It doubles rank and alpha where it joins gate and up, which keeps only alpha / r the same.
    """
    if not any(".experts." in name for name in unplaced):
        return
    patterns = [key for key in ("rank_pattern", "alpha_pattern") if getattr(config, key, None)]
    if getattr(config, "use_rslora", False) and not patterns:
        config.use_rslora = False
        config.lora_alpha = config.lora_alpha * math.sqrt(config.r)
    layers = {name.split(".lora_")[0] for name in unplaced}
    keys = [key for pattern in patterns for key in getattr(config, pattern)]
    on_experts = any(get_pattern_key(keys, layer) in keys for layer in layers)
    if on_experts or getattr(config, "use_rslora", False):
        raise LoadError(
            f"The adapter in {adapter.folder} has a LoRA on each expert, and sets {patterns[0]}"
            f"{'' if on_experts else ' with rsLoRA'}. PEFT cannot keep those scales when it stacks "
            "the experts. Merge the adapter with the transformers release that trained it."
        )


def in_todays_layout(adapter: SavedAdapter, model: PeftModel, tensors: dict[str, Tensor]) -> None:
    """Before PEFT 0.19, A faced the outputs of most stacked experts, and B their inputs."""
    if not getattr(adapter.config, "target_parameters", None):
        return
    # PEFT has written its version since 0.18.
    is_old = Version(adapter.peft_version or "0.17").release < (0, 19)
    for name, layer in model.named_modules():
        a, b = (tensors.get(f"{name}.lora_{side}.weight") for side in "AB")
        if not isinstance(layer, ParamWrapper) or a is None or b is None:
            continue
        is_square = layer.in_features == layer.out_features
        is_turned = (
            is_old if is_square else (a.shape[1], len(b)) == (layer.out_features, layer.in_features)
        )
        if has_swapped_features(layer) and is_turned:
            a = a.unflatten(0, (layer.num_experts, -1))
            b = b.unflatten(1, (-1, layer.num_experts))
            tensors[f"{name}.lora_A.weight"] = b.permute(2, 1, 0).flatten(0, 1)
            tensors[f"{name}.lora_B.weight"] = a.permute(2, 1, 0).flatten(1)

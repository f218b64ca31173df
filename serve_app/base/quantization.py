"""Quantize a base as it loads, or load one that was saved quantized."""

from collections.abc import Iterator
from typing import Any

import torch
from transformers import BitsAndBytesConfig, Mxfp4Config, PreTrainedConfig, PreTrainedModel

from serve_app.base.report import saved_tensor_names
from serve_app.files.locate import Artifact
from serve_app.findings import Code, Finding


def unpacks_experts(config: PreTrainedConfig, gpus: int) -> bool:
    """On a CPU, packed MXFP4 experts would need a kernel from the hub, and take no adapter."""
    return not gpus and _saved_quantization(config).get("quant_method") == "mxfp4"


def drop_a_stale_mark(config: PreTrainedConfig, artifact: Artifact) -> Iterator[Finding]:
    """Merging an adapter makes the weights whole again, and may leave the config as it was."""
    saved = _saved_quantization(config)
    if not (saved.get("load_in_4bit") or saved.get("load_in_8bit")):
        return
    if not any(name.endswith(("absmax", "SCB")) for name in saved_tensor_names(artifact)):
        del config.quantization_config
        yield Finding(
            Code.STALE_FILE,
            f"{artifact.name} has a quantization_config, but its weights are whole. They are "
            "served as they are.",
        )


def quantization_arguments(
    quantization: str | None, config: PreTrainedConfig, dtype: torch.dtype, gpus: int
) -> dict[str, Any]:
    """The arguments that make `from_pretrained` quantize."""
    if unpacks_experts(config, gpus):
        return {"quantization_config": Mxfp4Config(dequantize=True)}
    if quantization is None or getattr(config, "quantization_config", None):
        return {}  # weights that were saved quantized say how themselves
    if quantization == "8bit":
        return {"quantization_config": BitsAndBytesConfig(load_in_8bit=True)}
    four_bit = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
    )
    return {"quantization_config": four_bit}


def set_compute_dtype(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """A checkpoint in 4 bits brings the dtype of its own machine, which this card may lack."""
    for module in model.modules():
        if type(module).__name__ == "Linear4bit":
            module.compute_dtype = dtype
            module.compute_type_is_set = True


def unquantized_experts(model: PreTrainedModel) -> Iterator[Finding]:
    stacked = (p for name, p in model.named_parameters() if p.ndim == 3 and "experts" in name)
    share = sum(parameter.nbytes for parameter in stacked) / model.get_memory_footprint()
    if share:
        yield Finding(
            Code.UNQUANTIZED_EXPERTS,
            f"bitsandbytes does not quantize stacked experts, so {share:.0%} of this model's "
            "bytes stay as they are.",
        )


def _saved_quantization(config: PreTrainedConfig) -> dict[str, Any]:
    saved = getattr(config, "quantization_config", None)
    return saved if isinstance(saved, dict) else {}

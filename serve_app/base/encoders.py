"""Encoders: models whose tokens all see each other, and which generate nothing."""

from typing import Any

from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    PreTrainedConfig,
    PreTrainedModel,
)

POOLER = "pooler"
"""BERT's encoder holds this part of its classifier's head. It reads one row, and not a batch."""


def is_encoder(config: PreTrainedConfig) -> bool:
    if config.is_encoder_decoder or getattr(config, "is_decoder", False):
        return False
    if getattr(config, "use_bidirectional_attention", None) is True:  # as EmbeddingGemma
        return True
    if getattr(config, "is_causal", None) is False or type(config) in MODEL_FOR_MASKED_LM_MAPPING:
        return config.get_text_config() is config
    classes = getattr(config, "auto_map", None) or {}  # those of code that comes with the model
    generates = "AutoModelForCausalLM" in classes or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    return "AutoModelForMaskedLM" in classes and not generates


def encoder_of(model: Any) -> Any:
    """Less PEFT's wrapper and any head."""
    return without_peft(model).base_model


def without_peft(model: Any) -> Any:
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def first_position(model: PreTrainedModel) -> int:
    """RoBERTa and its kin count positions from after the padding token's id."""
    padding_id = getattr(getattr(model, "embeddings", None), "padding_idx", None)
    return 0 if padding_id is None else int(padding_id) + 1

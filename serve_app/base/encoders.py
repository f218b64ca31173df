"""Encoders: models whose tokens all see each other, and which generate nothing."""

from itertools import product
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
    if is_half_of_a_t5(config):
        return True
    if config.is_encoder_decoder or getattr(config, "is_decoder", False):
        return False
    if getattr(config, "use_bidirectional_attention", None) is True:  # as EmbeddingGemma
        return True
    if getattr(config, "is_causal", None) is False or type(config) in MODEL_FOR_MASKED_LM_MAPPING:
        return config.get_text_config() is config
    classes = getattr(config, "auto_map", None) or {}  # those of code that comes with the model
    generates = "AutoModelForCausalLM" in classes or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    return "AutoModelForMaskedLM" in classes and not generates


def is_half_of_a_t5(config: PreTrainedConfig) -> bool:
    """An encoder that was saved without its decoder, as Sentence-T5 and GTR are."""
    return any(name.endswith("T5EncoderModel") for name in config.architectures or ())


def hears_speech(config: PreTrainedConfig) -> bool:
    return bool(config.model_type == "whisper")


def alignment_heads(model: Any) -> dict[int, list[int]]:
    """By layer, the heads of Whisper's cross-attention that follow the speech.

    Where the generation config names none, they are all heads of the later half of the layers.
    """
    named = getattr(model.generation_config, "alignment_heads", None)
    layers = model.config.decoder_layers
    later_half = product(range(layers // 2, layers), range(model.config.decoder_attention_heads))
    heads: dict[int, list[int]] = {}
    for layer, head in named or later_half:
        heads.setdefault(layer, []).append(head)
    return dict(sorted(heads.items()))


def token_embedding(model: PreTrainedModel) -> Any:
    """The one that its decoder calls, or a lone encoder. T5 never calls the one that it names."""
    if is_half_of_a_t5(model.config):
        return model.encoder.embed_tokens
    if model.config.is_encoder_decoder:
        return model.get_decoder().embed_tokens
    return model.get_input_embeddings()


def encoder_of(model: Any) -> Any:
    """Less PEFT's wrapper and any head."""
    return without_peft(model).base_model


def without_peft(model: Any) -> Any:
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def first_position(model: PreTrainedModel) -> int:
    """RoBERTa and its kin count positions from after the padding token's id."""
    padding_id = getattr(getattr(model, "embeddings", None), "padding_idx", None)
    return 0 if padding_id is None else int(padding_id) + 1

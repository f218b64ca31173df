"""The private parts of PEFT."""

from typing import Any


def has_swapped_features(param_wrapper: Any) -> bool:
    """Whether it takes a stacked weight to have its inputs last."""
    return bool(param_wrapper._did_swap_in_out_features)


def embedding_scale(lora_embedding: Any) -> Any:
    """What Gemma multiplies its embeddings by, and 1 for most models."""
    scale = lora_embedding._get_embed_scale()
    return 1 if scale is None else scale

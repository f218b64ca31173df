"""What a model's config says about its positions and its attention."""

import re
from typing import Any

from transformers import PreTrainedConfig

_UNSTATED_CONTEXT = 4096  # for models with relative positions, such as T5 and BLOOM
_THRESHOLD = re.compile(
    r"floor_scale|attention_chunk_size|keep_window_size|index_topk|attention_window"
    r"|(sparse|attention|moba)_(block|chunk)_(size|length)"
)


def context_length(config: PreTrainedConfig) -> int:
    text = config.get_text_config()
    for name in ("max_position_embeddings", "max_seq_len", "seq_length", "max_target_positions"):
        length = getattr(text, name, None)
        if length:
            stretch = [rope["factor"] for rope in _ropes(text) if rope["rope_type"] == "dynamic"]
            yarn = [
                rope["factor"] * rope.get("original_max_position_embeddings", length)
                for rope in _ropes(text)
                if rope["rope_type"] == "yarn" and rope.get("factor")
            ]
            return int(max([length * max(stretch, default=1), *yarn]))
    return _UNSTATED_CONTEXT


def source_length(config: PreTrainedConfig, context: int) -> int:
    """The most tokens that an encoder-decoder's encoder gives its decoder. 0 for other models."""
    if not config.is_encoder_decoder:
        return 0
    return int(getattr(config, "max_source_positions", context))


def rope_types(config: PreTrainedConfig) -> set[str]:
    return {rope["rope_type"] for rope in _ropes(config.get_text_config())}


def positions_depend_on_batch(config: PreTrainedConfig) -> bool:
    """Dynamic RoPE and LongRoPE rescale every row by the batch's largest position."""
    return not rope_types(config).isdisjoint(("dynamic", "longrope"))


def attention_thresholds(config: PreTrainedConfig) -> dict[str, int]:
    """Counts of tokens from which attention works in another way, by their keys in the config."""
    items = config.get_text_config().to_dict().items()
    return {key: count for key, count in items if _THRESHOLD.fullmatch(key) and type(count) is int}


def _ropes(config: PreTrainedConfig) -> list[dict[str, Any]]:
    parameters = getattr(config, "rope_parameters", None) or {}
    per_layer_type = [value for value in parameters.values() if isinstance(value, dict)]
    return [rope for rope in (parameters, *per_layer_type) if "rope_type" in rope]

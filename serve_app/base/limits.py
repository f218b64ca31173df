"""What a model's config says about the positions that it can take."""

from typing import Any

from transformers import PreTrainedConfig

_UNSTATED_CONTEXT = 4096  # for models with relative positions, such as T5 and BLOOM


def context_length(config: PreTrainedConfig) -> int:
    text = config.get_text_config()
    for name in ("max_position_embeddings", "max_seq_len", "seq_length"):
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


def positions_depend_on_batch(config: PreTrainedConfig) -> bool:
    """Dynamic RoPE and LongRoPE rescale every row by the batch's largest position."""
    ropes = _ropes(config.get_text_config())
    return any(rope["rope_type"] in ("dynamic", "longrope") for rope in ropes)


def _ropes(config: PreTrainedConfig) -> list[dict[str, Any]]:
    parameters = getattr(config, "rope_parameters", None) or {}
    per_layer_type = [value for value in parameters.values() if isinstance(value, dict)]
    return [rope for rope in (parameters, *per_layer_type) if "rope_type" in rope]

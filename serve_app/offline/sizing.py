"""Say from a model's config alone whether it fits a card. No weights are read or fetched."""

import torch
from transformers import AutoConfig

from serve_app.base import limits
from serve_app.base.linears import inner_linears
from serve_app.base.load import explaining_errors
from serve_app.base.towers import auto_class
from serve_app.engine.assembly import demand_of
from serve_app.engine.memory_plan import MemoryPlan, plan_memory
from serve_app.files.revisions import base_config_folder
from serve_app.runtime.loaders import continuous_options
from serve_app.settings import Settings

_BYTES_PER_WEIGHT = {"8bit": 1.0, "4bit": 0.5 + 4 / 64}  # a float32 scale for each block of 64


def plan_for_card(settings: Settings, card_bytes: int) -> MemoryPlan:
    folder = base_config_folder(
        settings.model, settings.revision, settings.checkpoint, settings.base_model
    )
    dtype = torch.float32 if settings.dtype == "float32" else torch.bfloat16
    trust = {"trust_remote_code": settings.trust_remote_code}
    with explaining_errors(folder), torch.device("meta"):
        config = AutoConfig.from_pretrained(folder, **trust)
        model = auto_class(config).from_config(config, dtype=dtype, **trust)

    saved = getattr(config, "quantization_config", None) or {}
    bits = next((b for b in _BYTES_PER_WEIGHT if saved.get(f"load_in_{b}")), settings.quantization)
    width = _BYTES_PER_WEIGHT[bits] if bits else saved.get("bits", 8 * dtype.itemsize) / 8
    in_linears = sum(m.get_parameter("weight").numel() for m in inner_linears(model).values())
    weights = in_linears * width + (model.num_parameters() - in_linears) * dtype.itemsize

    text = config.get_text_config()
    heads = getattr(text, "num_attention_heads", None) or 1
    size = getattr(text, "head_dim", None) or text.hidden_size // heads
    kv_heads = getattr(text, "num_key_value_heads", None) or heads
    kv_bytes = 2 * text.num_hidden_layers * kv_heads * size * dtype.itemsize
    context = limits.context_length(config)
    options = continuous_options(settings, min(context, settings.max_total_tokens or context))
    demand = demand_of(config, dtype, "cuda", int(weights), kv_bytes, options)
    return plan_memory(int(card_bytes * options.gpu_share), "cuda", demand)

"""Say from a model's config alone whether it fits a card. No weights are read or fetched."""

from dataclasses import dataclass, replace

import torch
from torch import nn
from transformers import AutoConfig

from serve_app.base import limits
from serve_app.base.encoders import is_encoder
from serve_app.base.load import explaining_errors
from serve_app.base.quantized.choice import planned_bytes, saved_format, wanted_format
from serve_app.base.quantized.format import SavedFormat
from serve_app.base.quantized.rounding import Rounding
from serve_app.base.towers import auto_class, backbone_of, is_wrapper
from serve_app.engine.cache.specs import CacheSpecs
from serve_app.engine.decoders.choice import cache_specs
from serve_app.engine.memory_plan import MemoryPlan, demand_of, plan_memory
from serve_app.engine.probe.checks import reason_for
from serve_app.errors import UnsupportedError
from serve_app.files.resolve import base_config_folder
from serve_app.runtime.image_memory import keeps_room_for_images
from serve_app.runtime.image_rows import REMEMBERED_BYTES
from serve_app.runtime.served_model import engine_options
from serve_app.settings import Settings


@dataclass(frozen=True)
class Sizing:
    plan: MemoryPlan
    why_padded: str | None
    """As far as the config shows. Only a replica's probe settles that it is not."""


def plan_for_card(settings: Settings, card_bytes: int) -> Sizing:
    """The plan that a replica would make."""
    folder = base_config_folder(settings)
    dtype = torch.float32 if settings.dtype == "float32" else torch.bfloat16
    trust = {"trust_remote_code": settings.trust_remote_code}
    with explaining_errors(folder), torch.device("meta"):
        config = AutoConfig.from_pretrained(folder, **trust)
        form = saved_format(config) or wanted_format(settings.quantization)
        model = auto_class(config).from_config(config, dtype=dtype, **trust).eval()

    reads_images = is_wrapper(config) and keeps_room_for_images(settings)
    kept = nn.ModuleList([backbone_of(model), model.get_output_embeddings()])
    parts = kept if is_wrapper(config) and not reads_images else model
    sizes = planned_bytes(model, form)
    held = set(parts.parameters())
    weights = sum(sizes[name] for name, each in model.named_parameters() if each in held)

    specs = CacheSpecs({})
    why_padded = None
    try:
        if settings.engine == "padded":
            raise UnsupportedError("the settings ask for it")
        if not is_encoder(config):
            specs = cache_specs(model)
    except Exception as error:  # whatever stops this also sends a replica to the padded engine
        why_padded = reason_for(error)
    options = engine_options(settings, limits.context_length(config))
    if reads_images:  # a replica also measures what reading one takes
        options = replace(options, image_bytes=REMEMBERED_BYTES)
    is_packed = isinstance(form, SavedFormat | Rounding)
    demand = demand_of(model, "cuda", weights, specs, options, is_packed=is_packed)
    return Sizing(plan_memory(int(card_bytes * options.gpu_share), "cuda", demand), why_padded)

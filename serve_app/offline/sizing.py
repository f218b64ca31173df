"""Say from a model's config alone how many cards it needs. No weights are read or fetched."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import nn
from transformers import PreTrainedModel

from serve_app.base import limits
from serve_app.base.load import empty_model
from serve_app.base.quantized.choice import planned_bytes
from serve_app.base.quantized.format import Format, SavedFormat
from serve_app.base.quantized.rounding import Rounding
from serve_app.base.towers import backbone_of, is_wrapper
from serve_app.engine.cache.specs import CacheSpecs
from serve_app.engine.decoders.choice import cache_specs
from serve_app.engine.faults import reason_for
from serve_app.engine.memory_plan import Demand, MemoryPlan, demand_of, plan_memory
from serve_app.engine.split_plan import plan_splits, possible_sizes
from serve_app.errors import UnsupportedError
from serve_app.files.resolve import base_config_folder
from serve_app.runtime.image_memory import keeps_room_for_images
from serve_app.runtime.image_rows import REMEMBERED_BYTES
from serve_app.runtime.served_model import engine_options
from serve_app.runtime.splitting import rank_count
from serve_app.settings import Settings


@dataclass(frozen=True)
class Sizing:
    plan: MemoryPlan
    """That of each card."""
    cards: int
    cards_needed: int | None
    """The fewest that it fits. None if no number does that it can be split into."""
    why_padded: str | None
    """As far as the config shows. Only a replica's probe settles that it is not."""


def plan_for_card(settings: Settings, card_bytes: int) -> Sizing:
    """The plan that a replica would make."""
    dtype = torch.float32 if settings.dtype == "float32" else torch.bfloat16
    folder = base_config_folder(settings)
    model, form = empty_model(folder, dtype, settings.quantization, settings.trust_remote_code)
    specs = CacheSpecs({})
    why_padded = None
    sizes = [1]
    try:
        if settings.engine == "padded":
            raise UnsupportedError("the settings ask for it")
        specs = cache_specs(model)
        with suppress(UnsupportedError):
            sizes = possible_sizes(model, form)
    except Exception as error:  # whatever stops this also sends a replica to the padded engine
        why_padded = reason_for(error)

    @cache
    def plan_for(cards: int) -> MemoryPlan:
        demand = _demand(settings, model, form, specs, cards)
        share = engine_options(settings, 0).gpu_share
        return plan_memory(int(card_bytes * share), "cuda", demand)

    gpus = 1 if settings.num_gpus == "auto" else math.ceil(settings.num_gpus)
    cards = rank_count(settings, gpus, model, form)
    needed = next((size for size in sizes if plan_for(size).fits), None)
    return Sizing(plan_for(cards), cards, needed, why_padded)


def _demand(
    settings: Settings, model: PreTrainedModel, form: Format | None, specs: CacheSpecs, cards: int
) -> Demand:
    config = model.config
    reads_images = is_wrapper(config) and keeps_room_for_images(settings)
    kept = nn.ModuleList([backbone_of(model), model.get_output_embeddings()])
    held = set((kept if is_wrapper(config) and not reads_images else model).parameters())
    planned = planned_bytes(model, form)
    sizes = {name: planned[name] for name, each in model.named_parameters() if each in held}
    splits = plan_splits(model, cards) if cards > 1 else {}
    unsplit = sum(size for name, size in sizes.items() if name not in splits)
    weights = unsplit + sum(sizes[name] // split.pieces for name, split in splits.items())
    options = engine_options(settings, limits.context_length(config))
    if reads_images:  # a replica also measures what reading one takes
        options = replace(options, image_bytes=REMEMBERED_BYTES)
    is_packed = isinstance(form, SavedFormat | Rounding)
    own_specs = specs.of_one_rank(cards)
    demand = demand_of(model, "cuda", weights, own_specs, options, is_packed=is_packed)
    return replace(demand, unsplit_bytes=unsplit) if splits else demand

"""LongRoPE's factors are chosen for each row, and not by the longest row of the batch."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel

from serve_app.base.limits import rope_types
from serve_app.engine.decoders.hooks.step import Step
from serve_app.errors import UnsupportedError


def survey(view: PreTrainedModel) -> int | None:
    """The most tokens that a row may have with the short factors. None without LongRoPE."""
    if "longrope" not in rope_types(view.config):
        return None
    rope = view.config.get_text_config().rope_parameters
    limit: int | None = rope.get("original_max_position_embeddings")
    if not limit or _starts_again(view, limit) or not _starts_again(view, limit + 1):
        raise UnsupportedError("its `generate` mixes LongRoPE's short and long factors in a row")
    return limit


def install(view: nn.Module, limit: int, step: Step) -> None:
    for module in list(view.modules()):
        if getattr(module, "rope_type", None) == "longrope":
            # Each call writes its frequencies into the module, so each kind gets its own.
            short = copy.deepcopy(module)
            long = copy.deepcopy(module)
            module.forward = partial(_angles, step, short, long, limit)


def _starts_again(view: Any, tokens: int) -> bool:
    """Whether `generate` drops its cache when a row reaches this many tokens."""
    cache = DynamicCache()
    keys = torch.zeros(1, 1, tokens - 1, 1, device="cpu")
    cache.update(keys, keys, 0)
    ids = torch.zeros(1, tokens, dtype=torch.long, device="cpu")
    return view.prepare_inputs_for_generation(ids, cache=cache).get("cache") is None


def _angles(
    step: Step, short: nn.Module, long: nn.Module, limit: int, x: Tensor, position_ids: Tensor
) -> tuple[Tensor, ...]:
    """Both modules choose by their largest position, so one gets none past the limit."""
    short_angles = short(x, position_ids.clamp(max=limit - 1))
    long_angles = long(x, nn.functional.pad(position_ids, (0, 1), value=limit))
    is_long = step.batch.is_long.bool()[:, None]
    pairs = zip(long_angles, short_angles, strict=True)
    return tuple(torch.where(is_long, first[:, :-1], second) for first, second in pairs)

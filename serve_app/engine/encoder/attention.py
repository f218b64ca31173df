"""An encoder's attention. Each row attends by itself, so that no other row can change it."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from serve_app.engine.decoders.hooks.positions import name_in
from serve_app.engine.decoders.hooks.step import Step
from serve_app.engine.masks import LAZY_MASKS, LazyMask, make_masks_lazy
from serve_app.engine.model.batch import Batch
from serve_app.engine.process import register_attention
from serve_app.errors import UnsupportedError
from serve_app.private.transformers import uses_the_attention_interface


def install(view: nn.Module, stack: Any, step: Step) -> set[nn.Module]:
    """Returns the tables of position biases, which it has taken over."""
    if not (uses_the_attention_interface(stack) or stack.config.model_type == "mpnet"):
        raise UnsupportedError("it does not use transformers' attention interface")
    register_attention(LAZY_MASKS, _attend)
    tables = set()
    module: Any
    for module in stack.modules():
        vars(module)["step"] = step
        if isinstance(getattr(module, "config", None), PreTrainedConfig):
            make_masks_lazy(module.config)
        if type(module).__name__ == "MPNetSelfAttention":
            module.forward = partial(_mpnets_attention, module)
        if hasattr(module, "relative_attention_bias"):
            _bias_for_the_longest_row(module, step)
            tables.add(module.relative_attention_bias)
            step.modules.refuse_changes_to(name_in(view, module.relative_attention_bias))
    return tables


def _bias_for_the_longest_row(module: Any, step: Step) -> None:
    """It depends only on distances, so each row takes a corner of it."""
    if hasattr(module, "compute_bias"):  # T5
        compute = module.compute_bias
        module.compute_bias = lambda *_, **__: compute(
            step.batch.longest_chunk, step.batch.longest_chunk
        )
    else:
        compute = module.compute_position_bias
        module.compute_position_bias = lambda x: compute(x[:, : step.batch.longest_chunk])


def _mpnets_attention(
    module: Any, x: Tensor, mask: LazyMask | None, position_bias: Tensor, *_: Any, **__: Any
) -> tuple[Tensor]:
    """Its own does not use transformers' attention interface."""
    shape = (*x.shape[:2], -1, module.attention_head_size)
    query, key, value = (
        each(x).view(shape).transpose(1, 2) for each in (module.q, module.k, module.v)
    )
    out, _weights = _attend(module, query, key, value, mask, position_bias=position_bias)
    return (module.o(out.flatten(2)),)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: LazyMask | None,
    scaling: float | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """All are [1, heads, tokens, size]. Whisper has its equally long rows on the first axis."""
    if softcap:
        raise UnsupportedError("its attention has a soft cap")
    step: Step = vars(module)["step"]
    if position_bias is None:
        mask = _window(attention_mask, step.batch)
    else:
        mask = _bias(position_bias, query.dtype, step.batch)
    heads = (_tokens_first(query), _tokens_first(key), _tokens_first(value))
    scale = query.shape[3] ** -0.5 if scaling is None else scaling
    out = step.kernels.attend_within_rows(heads, step.batch, scale, mask)
    return out.unflatten(0, (len(query), -1)), None


def _tokens_first(heads: Tensor) -> Tensor:
    return heads.transpose(1, 2).flatten(0, 1)


def _bias(position_bias: Tensor, dtype: torch.dtype, batch: Batch) -> Tensor:
    """All layers have the same."""
    if position_bias not in batch.masks:
        batch.masks[position_bias] = position_bias.to(dtype).contiguous()
    return batch.masks[position_bias]


def _window(lazy: LazyMask | None, batch: Batch) -> Tensor | None:
    """None where every token sees all others. A window is the same wherever a row lies."""
    if lazy is None:
        return None
    if lazy not in batch.masks:
        longest = range(batch.longest_chunk)
        mask = lazy.part(longest, longest)
        batch.masks[lazy] = mask[:0] if mask.all() else mask
    mask = batch.masks[lazy]
    return mask if len(mask) else None

"""An encoder's attention. Each row attends by itself, so that no other row can change it."""

from array import array
from functools import partial
from typing import Any, cast

from torch import Tensor, nn
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from transformers import PreTrainedConfig

from serve_app.engine.cache.tables import upload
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
        module.compute_bias = lambda *_, **__: compute(_longest(step.batch), _longest(step.batch))
    else:
        compute = module.compute_position_bias
        module.compute_position_bias = lambda x: compute(x[:, : _longest(step.batch)])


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
    """All are [1, heads, tokens, size]."""
    if softcap:
        raise UnsupportedError("its attention has a soft cap")
    if len(query) > 1:  # Whisper's rows are equally long, and lie side by side
        return scaled_dot_product_attention(query, key, value, scale=scaling).transpose(1, 2), None
    batch: Batch = vars(module)["step"].batch
    longest = _longest(batch)
    is_plain = position_bias is None and _mask(attention_mask, longest, batch) is None
    if is_plain and _has_flash_attention(query, key, value):
        queries, keys, values = (each[0].transpose(0, 1) for each in (query, key, value))
        edges = _edges(batch)
        together = varlen_attn(queries, keys, values, edges, edges, longest, longest, scale=scaling)
        return cast(Tensor, together)[None], None
    out = value.new_empty(1, batch.size, query.shape[1], value.shape[3])
    if position_bias is not None and position_bias not in batch.masks:
        batch.masks[position_bias] = position_bias.to(query.dtype).contiguous()
    for span in batch.spans:
        length = span.stop - span.start
        mask = _mask(attention_mask, length, batch)
        if position_bias is not None:
            mask = batch.masks[position_bias][..., :length, :length]
        out[:, span] = scaled_dot_product_attention(
            query[:, :, span],
            key[:, :, span],
            value[:, :, span],
            mask,
            scale=scaling,
            enable_gqa=query.shape[1] != key.shape[1],
        ).transpose(1, 2)
    return out, None


def _has_flash_attention(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """It takes all rows in one launch."""
    if not query.is_cuda or not query.shape == key.shape == value.shape or query.shape[3] % 8:
        return False
    return can_use_flash_attention(SDPAParams(query, key, value, None, 0.0, False, False))


def _longest(batch: Batch) -> int:
    return max(len(chunk.tokens) for chunk in batch.chunks)


def _edges(batch: Batch) -> Tensor:
    if "edges" not in batch.masks:
        edges = array("q", [0, *(span.stop for span in batch.spans)])
        batch.masks["edges"] = upload(edges, batch.tokens.device).int()
    return batch.masks["edges"]


def _mask(lazy: LazyMask | None, length: int, batch: Batch) -> Tensor | None:
    """None where every token sees all others. A window is the same wherever a row lies."""
    if lazy is None:
        return None
    if lazy not in batch.masks:
        longest = range(_longest(batch))
        mask = lazy.part(longest, longest)
        batch.masks[lazy] = mask[:0] if mask.all() else mask
    mask = batch.masks[lazy]
    return mask[:length, :length] if len(mask) else None

"""transformers' attention interface becomes `Kernels.attend`."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from serve_app.base.towers import backbone_of
from serve_app.engine.cache.specs import AttentionSpec
from serve_app.engine.cache.storage import LayerCache
from serve_app.engine.decoders.hooks import cross, images, latent
from serve_app.engine.decoders.hooks.step import Step
from serve_app.engine.process import register_attention
from serve_app.errors import UnsupportedError
from serve_app.private.transformers import set_attention

Attend = Callable[..., tuple[Tensor, None]]
"""Takes a module's name, the module, and its queries, keys and values: [1, heads, tokens, size].

It returns [1, tokens, heads, value size], and None for the attention weights.
"""

_IMPLEMENTATION = "peft_serve"
_KNOWN_TENSORS = frozenset({"position_ids", "cache_position", "s_aux"})
_BIAS = "position_bias"


def survey(view: PreTrainedModel) -> dict[str, AttentionSpec]:
    specs: dict[str, AttentionSpec] = {}
    keys_seen: dict[str, Tensor] = {}

    def note(
        name: str, module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, None]:
        if name in specs:
            raise UnsupportedError("one of its modules attends twice in a pass")
        # A layer that shares a cache presents the very tensor that its source did.
        source = next((other for other, seen in keys_seen.items() if seen is key), None)
        is_cross = key.shape[2] == cross.STAND_IN_TOKENS
        if is_cross:  # it shares the tensors of the self-attention before it
            source = next(reversed(specs))
        keys_seen[name] = key
        if hasattr(module, "compute_bias"):
            del kwargs[_BIAS]
        specs[name] = _spec(module, query, key, value, source, *args, **kwargs)
        if is_cross:
            specs[name] = replace(specs[name], is_cross=True)
        value_size = value.shape[3]
        if latent.is_latent(module):
            specs[name] = replace(specs[name], is_latent=True)
            value_size = module.v_head_dim
        if source and specs[source].window != specs[name].window:
            raise UnsupportedError("layers with different windows share a cache")
        return value.new_zeros(1, query.shape[2], query.shape[1], value_size), None

    _redirect(view, note)
    return specs


def install(
    view: PreTrainedModel, specs: Mapping[str, AttentionSpec], step: Step
) -> set[nn.Module]:
    """Returns the linear layers that it has taken over."""
    modules = {name: view.get_submodule(name) for name, spec in specs.items() if spec.is_latent}
    expansions = {
        name: latent.Expansion(name, module, specs[name].heads, step)
        for name, module in modules.items()
    }
    # Llama 4 scales some layers' queries by position, which it would count from the batch's start.
    tuning: list[Any] = [
        each for each in view.modules() if getattr(each, "attn_temperature_tuning", False)
    ]
    for module in tuning:
        module.attn_temperature_tuning = False
    _tabulate_biases(view, specs, step)
    scaled_by_position = {module for module in tuning if not module.use_rope}
    _redirect(view, partial(_attend, step, scaled_by_position, expansions))
    return {module.get_submodule(latent.EXPANSION) for module in modules.values()}


def _tabulate_biases(view: nn.Module, specs: Mapping[str, AttentionSpec], step: Step) -> None:
    """T5's position bias depends only on how far a key lies behind its query, up to a limit."""
    for name in specs:
        module: Any = view.get_submodule(name)
        if getattr(module, "has_relative_attention_bias", False):
            count = module.relative_attention_max_distance + 1
            table = module.compute_bias(count, count)[0, :, :, 0].float().contiguous()
            module.compute_bias = lambda *_, table=table, **__: table
            step.modules.refuse_changes_to(f"{name}.relative_attention_bias")


def _attend(
    step: Step,
    scaled_by_position: set[nn.Module],
    expansions: Mapping[str, latent.Expansion],
    name: str,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *_: object,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **__: object,
) -> tuple[Tensor, None]:
    batch = step.batch
    cache = step.cache.layers[name]
    if module in scaled_by_position:
        steps = ((batch.positions.float() + 1) / module.floor_scale).floor()
        query = (query * (steps.log1p() * module.attn_scale + 1)[:, None]).to(query.dtype)
    # Under tensor parallelism, a module whose projections are gathered brings every rank's heads.
    ranks = step.modules.ranks
    has_all_heads = query.shape[1] > cache.spec.heads
    if has_all_heads:
        query, key, value = (
            each[:, ranks.own_heads(each.shape[1])] for each in (query, key, value)
        )
    sinks = None if s_aux is None else s_aux[ranks.own_heads(len(s_aux))].float()
    if name in step.aligned_heads:
        [chunk] = batch.chunks
        step.alignments += [
            cross.attention_weights(query[0], cache, chunk, step.aligned_heads[name])
        ]
    if cache.spec.is_cross:
        queries = step.lines(query.transpose(1, 2))
        out = step.kernels.attend(queries, cache, batch.as_cross_attention_sees_it)
    elif name in expansions:
        routing = expansions[name].routing()
        query = expansions[name].into_the_latent(query, routing)
        attended = _attend_to_the_cache(step, cache, query, key, value, sinks)
        out = expansions[name].out_of_the_latent(attended, routing)
    else:
        out = _attend_to_the_cache(step, cache, query, key, value, sinks, position_bias)
    heads = cache.spec.heads
    if has_all_heads:
        out = ranks.gather_columns(out)
        heads *= ranks.size
    return step.returned(out, value).view(1, batch.size, heads, -1), None


def _attend_to_the_cache(
    step: Step,
    cache: LayerCache,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    bias: Tensor | None = None,
) -> Tensor:
    batch = step.batch
    parts = (query,) if cache.spec.source else (query, key, value)
    qkv = torch.cat([part.transpose(1, 2).reshape(batch.size, -1) for part in parts], dim=1)
    out = step.kernels.attend(step.lines(qkv), cache, batch, sinks=sinks, bias=bias)
    if batch.images:
        images.attend_ahead(query[0].transpose(0, 1), out, cache, batch)
    return out


def _redirect(view: PreTrainedModel, attend: Attend) -> None:
    register_attention(_IMPLEMENTATION, _dispatch)
    inside = set(backbone_of(view).modules())
    for name, module in view.named_modules():
        config = getattr(module, "config", None)
        if module in inside and isinstance(config, PreTrainedConfig):
            set_attention(config, _IMPLEMENTATION)
            # GPT-2 searches its input for this token, which makes the host wait for a GPU.
            config.pad_token_id = None
        if module in inside and latent.is_latent(module):
            latent.keep_compressed(module)
        if module in inside:
            vars(module)["paged_attention"] = partial(attend, name)


def _dispatch(module: nn.Module, *args: object, **kwargs: object) -> object:
    attend: Callable[..., object] = vars(module)["paged_attention"]
    return attend(module, *args, **kwargs)


def _spec(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    source: str | None,
    attention_mask: Tensor | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: object,
) -> AttentionSpec:
    for name, argument in others.items():
        if name not in _KNOWN_TENSORS and isinstance(argument, Tensor):
            raise UnsupportedError(f"its attention takes {name}")
    if attention_mask is not None or key.shape[:3] != value.shape[:3]:
        raise UnsupportedError("its attention has a mask or a shape of its own")
    window, is_chunked = _window(module, sliding_window or None)
    return AttentionSpec(
        heads=query.shape[1],
        kv_heads=key.shape[1],
        head_size=key.shape[3],
        value_size=value.shape[3],
        scale=query.shape[3] ** -0.5 if scaling is None else scaling,
        window=window,
        is_chunked=is_chunked,
        softcap=softcap,
        source=source,
    )


def _window(module: Any, passed: int | None) -> tuple[int | None, bool]:
    """Its size, and whether it is chunked. A short probe cannot show a wrong one.

    The mask would be made from the config, so that must agree with what the layer has passed.
    """
    config = getattr(module, "config", None)
    sliding = getattr(config, "sliding_window", None) or None
    kinds = getattr(config, "layer_types", None)
    if not kinds:
        if passed != sliding:
            raise UnsupportedError("it applies its sliding window through the mask alone")
        return passed, False
    kind = kinds[module.layer_idx]
    if kind == "chunked_attention":
        return module.config.attention_chunk_size, True
    window = sliding if kind == "sliding_attention" else None
    if passed not in (None, window):
        raise UnsupportedError("its layers and its config disagree about a sliding window")
    return window, False

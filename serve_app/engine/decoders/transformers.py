"""The decoder of any other model: transformers' own class, with our products and attention."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import ModelOutput

from serve_app.base.linears import inner_linears
from serve_app.base.views import make_view
from serve_app.engine.cache.specs import AttentionSpec, CacheSpecs, PagedCache
from serve_app.engine.kernels.weights import Linear
from serve_app.engine.model.batch import Batch, Segment
from serve_app.engine.model.ends import Head
from serve_app.engine.model.modules import AdaptableModules
from serve_app.engine.process import register_attention
from serve_app.errors import UnsupportedError

Attend = Callable[..., tuple[Tensor, None]]
"""Takes a module's name and its queries, keys and values, each [1, heads, tokens, head size].

It returns [1, tokens, heads, head size], and None for the attention weights.
"""

_IMPLEMENTATION = "peft_serve"
_HARMLESS_ARGUMENTS = frozenset({"dropout", "position_ids", "use_cache", "cache_position"})


def cache_specs(model: PreTrainedModel) -> CacheSpecs:
    """Each layer states what it needs, in a pass over one token."""
    specs: dict[str, AttentionSpec] = {}

    def note(name: str, query: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
        if name in specs:
            raise UnsupportedError("one of its modules attends twice in a pass")
        specs[name] = _spec(query, *args, **kwargs)
        return _without_attending(name, query)

    view = make_view(model)
    _set_attention(view, note)
    _run_one_token(view)
    return specs


class _Pass(threading.local):
    """What the patched modules need. A loading adapter is checked on a thread of its own."""

    batch: Batch
    embeddings: Tensor
    cache: PagedCache
    segments: Sequence[Segment]


class TransformersDecoder:
    def __init__(self, modules: AdaptableModules) -> None:
        self._modules = modules
        self._kernels = modules.kernels
        self._pass = _Pass()
        self._model = modules.view()
        backbone = self._model.get_decoder()
        self._run_backbone = backbone.forward

        _set_attention(self._model, _without_attending)
        output_class = type(_run_one_token(self._model))
        _set_attention(self._model, self._attend)
        self._patch_layers(backbone)
        self._model.get_input_embeddings().forward = lambda _: self._pass.embeddings
        # With a backbone that passes its input on, the model is just its head and whatever it
        # does to the logits afterwards, such as Gemma's soft cap.
        backbone.forward = lambda *_, **inputs: output_class(inputs["inputs_embeds"])
        self._head = Head(modules)
        self._model.get_output_embeddings().forward = self._run_head

    def hidden_states(self, embeddings: Tensor, batch: Batch, cache: PagedCache) -> Tensor:
        self._pass.batch = batch
        self._pass.cache = cache
        self._pass.embeddings = embeddings.to(self._kernels.model_dtype)[None]
        ids = batch.tokens.clamp(max=self._model.config.get_text_config().vocab_size - 1)
        output = self._run_backbone(
            input_ids=ids[None], position_ids=batch.positions[None], use_cache=False
        )
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def logits(self, hidden: Tensor, segments: Sequence[Segment]) -> Tensor:
        self._pass.segments = segments
        logits: Tensor = self._model(inputs_embeds=hidden[None], use_cache=False).logits[0]
        return logits

    def _patch_layers(self, backbone: nn.Module) -> None:
        ends = (self._model.get_input_embeddings(), self._model.get_output_embeddings())
        inside = set(backbone.modules())
        linears = inner_linears(self._model)
        for name, module in self._model.named_modules():
            if module in ends or module not in inside:
                continue
            if name in linears:
                module.forward = partial(self._project, self._modules.add_linear(name))
            elif module._parameters and not module._modules:
                module.forward = partial(self._with_peft_layers, name, module.forward)

    def _project(self, linear: Linear, x: Tensor) -> Tensor:
        batch = self._pass.batch
        rows = x.reshape(batch.size, linear.inputs).to(self._kernels.dtype).contiguous()
        return self._modules.project(rows, linear, batch).to(x.dtype).view(*x.shape[:-1], -1)

    def _with_peft_layers(
        self, name: str, forward: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        out = forward(*args, **kwargs)
        batch = self._pass.batch
        if any(name in segment.adapter.layers for segment in batch.segments):
            x = args[0]
            # Heads may be as many as tokens, but tokens lie outermost in memory.
            dim = max((d for d in range(x.ndim) if x.shape[d] == batch.size), key=x.stride)
            self._modules.run_peft_layers(name, x, out, batch, dim)
        return out

    def _run_head(self, x: Tensor) -> Tensor:
        return self._head(x[0].to(self._kernels.dtype), self._pass.segments)[None]

    def _attend(
        self, name: str, query: Tensor, key: Tensor, value: Tensor, *_: object, **__: object
    ) -> tuple[Tensor, None]:
        batch = self._pass.batch
        qkv = torch.cat([tensor[0].transpose(0, 1) for tensor in (query, key, value)], dim=1)
        qkv = qkv.to(self._kernels.dtype).reshape(batch.size, -1).contiguous()
        out = self._kernels.attend(qkv, self._pass.cache.layers[name], batch, rotary=None)
        return out.to(value.dtype).view(1, batch.size, query.shape[1], -1), None


def _set_attention(view: PreTrainedModel, attend: Attend) -> None:
    register_attention(_IMPLEMENTATION, _dispatch)
    inside = set(view.get_decoder().modules())
    for name, module in view.named_modules():
        config = getattr(module, "config", None)
        if module in inside and isinstance(config, PreTrainedConfig):
            config._attn_implementation = _IMPLEMENTATION
            # GPT-2 searches its input for this token, which makes the host wait for a GPU.
            config.pad_token_id = None
            vars(module)["paged_attention"] = partial(attend, name)


def _dispatch(module: nn.Module, *args: object, **kwargs: object) -> object:
    attend: Callable[..., object] = vars(module)["paged_attention"]
    return attend(*args, **kwargs)


def _run_one_token(view: PreTrainedModel) -> ModelOutput:
    one_token = torch.zeros(1, 1, dtype=torch.long, device=view.device)
    return view.get_decoder()(input_ids=one_token, use_cache=False)


def _without_attending(name: str, query: Tensor, *_: object, **__: object) -> tuple[Tensor, None]:
    return query.transpose(1, 2).contiguous(), None


def _spec(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: object,
) -> AttentionSpec:
    for name, argument in others.items():
        if name not in _HARMLESS_ARGUMENTS and isinstance(argument, Tensor):
            raise UnsupportedError(f"its attention takes {name}")
    if attention_mask is not None or key.shape != value.shape:
        raise UnsupportedError("its attention has a mask or a shape of its own")
    return AttentionSpec(
        heads=query.shape[1],
        kv_heads=key.shape[1],
        head_size=key.shape[3],
        scale=key.shape[3] ** -0.5 if scaling is None else scaling,
        window=sliding_window,
        softcap=softcap,
    )

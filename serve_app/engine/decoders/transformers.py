"""The decoder of any other model: transformers' own class, with our products and attention."""

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig

from serve_app.base.linears import inner_linears
from serve_app.base.views import make_view
from serve_app.engine.cache.specs import AttentionSpec, LayerCache, PagedCache
from serve_app.engine.kernels.weights import Linear
from serve_app.engine.model.batch import Batch, Segment
from serve_app.engine.model.ends import Head
from serve_app.engine.model.modules import AdaptableModules
from serve_app.errors import UnsupportedError

_IMPLEMENTATION = "peft_serve"
_HARMLESS_ARGUMENTS = frozenset({"dropout", "position_ids", "use_cache", "cache_position"})


class _Pass(threading.local):
    """What the patched modules need. A loading adapter is checked on a thread of its own."""

    batch: Batch
    embeddings: Tensor
    caches: Iterator[LayerCache]
    segments: Sequence[Segment]


class TransformersDecoder:
    def __init__(self, modules: AdaptableModules) -> None:
        self._modules, self._kernels = modules, modules.kernels
        self._pass = _Pass()
        self._model = model = make_view(modules.model)
        self._backbone = model.get_decoder()
        self._run_backbone = self._backbone.forward
        self.attention_specs: list[AttentionSpec] = []

        AttentionInterface.register(_IMPLEMENTATION, _dispatch)
        self._set_attention(self._note_spec)
        one_token = torch.zeros(1, 1, dtype=torch.long, device=model.device)
        output_class = type(self._backbone(input_ids=one_token, use_cache=False))
        self._set_attention(self._attend)

        ends = (model.get_input_embeddings(), model.get_output_embeddings())
        inside, linears = set(self._backbone.modules()), inner_linears(model)
        for name, module in model.named_modules():
            if module in ends or module not in inside:
                continue
            if name in linears:
                module.forward = self._projecting(modules.add_linear(name))
            elif module._parameters and not module._modules:
                module.forward = self._with_peft_layers(name, module.forward)
        ends[0].forward = lambda _: self._pass.embeddings
        # With a backbone that passes its input on, the model is just its head and whatever it
        # does to the logits afterwards, such as Gemma's soft cap.
        self._backbone.forward = lambda *_, **inputs: output_class(inputs["inputs_embeds"])
        head = Head(modules)
        ends[1].forward = lambda x: head(x[0].to(self._kernels.dtype), self._pass.segments)[None]

    def hidden_states(self, embeddings: Tensor, batch: Batch, cache: PagedCache) -> Tensor:
        self._pass.batch, self._pass.caches = batch, iter(cache.layers)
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

    def _set_attention(self, attend: Callable[..., tuple[Tensor, None]]) -> None:
        for module in self._backbone.modules():
            if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
                config._attn_implementation = _IMPLEMENTATION
                # GPT-2 searches its input for this token, which makes the host wait for a GPU.
                config.pad_token_id = None
                vars(module)["paged_attention"] = attend

    def _projecting(self, linear: Linear) -> Callable[[Tensor], Tensor]:
        def forward(x: Tensor) -> Tensor:
            batch = self._pass.batch
            rows = x.reshape(batch.size, linear.inputs).to(self._kernels.dtype).contiguous()
            return self._modules.project(rows, linear, batch).to(x.dtype).view(*x.shape[:-1], -1)

        return forward

    def _with_peft_layers(self, name: str, base: Callable[..., Any]) -> Callable[..., Any]:
        def forward(*args: Any, **kwargs: Any) -> Any:
            out, batch = base(*args, **kwargs), self._pass.batch
            if any(name in segment.adapter.layers for segment in batch.segments):
                x = args[0]
                # Heads may be as many as tokens, but tokens lie outermost in memory.
                dim = max((d for d in range(x.ndim) if x.shape[d] == batch.size), key=x.stride)
                self._modules.run_peft_layers(name, x, out, batch, dim)
            return out

        return forward

    def _note_spec(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None = None,
        scaling: float | None = None,
        sliding_window: int | None = None,
        softcap: float | None = None,
        **others: object,
    ) -> tuple[Tensor, None]:
        """Stands in for attention in a first pass, to learn what each layer asks for."""
        for name, argument in others.items():
            if name not in _HARMLESS_ARGUMENTS and isinstance(argument, Tensor):
                raise UnsupportedError(f"its attention takes {name}")
        if attention_mask is not None or key.shape != value.shape:
            raise UnsupportedError("its attention has a mask or a shape of its own")
        heads, kv_heads, size = query.shape[1], key.shape[1], key.shape[3]
        scale = size**-0.5 if scaling is None else scaling
        spec = AttentionSpec(heads, kv_heads, size, scale, sliding_window, softcap)
        self.attention_specs.append(spec)
        return query.transpose(1, 2).contiguous(), None

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, *_: object, **__: object
    ) -> tuple[Tensor, None]:
        """Tensors come as [1, heads, tokens, head size], and go as [1, tokens, heads, size]."""
        batch = self._pass.batch
        qkv = torch.cat([tensor[0].transpose(0, 1) for tensor in (query, key, value)], dim=1)
        qkv = qkv.to(self._kernels.dtype).reshape(batch.size, -1).contiguous()
        out = self._kernels.attend(qkv, next(self._pass.caches), batch, rotary=None)
        return out.to(value.dtype).view(1, batch.size, query.shape[1], -1), None


def _dispatch(module: nn.Module, *args: object, **kwargs: object) -> object:
    attend: Callable[..., object] = vars(module)["paged_attention"]
    return attend(*args, **kwargs)

"""Run a flat batch through transformers' own model class, with our attention and LoRA."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from serve_app.artifacts.plain_lora import linear_shapes
from serve_app.artifacts.views import make_view
from serve_app.engine.attention import AttentionSpec
from serve_app.engine.backend import Backend, Product, Step
from serve_app.engine.lora import LoraBank, Site
from serve_app.engine.merge import Merger

_IMPLEMENTATION = "peft_serve"
_HARMLESS_ARGUMENTS = frozenset({"dropout", "position_ids", "use_cache", "cache_position"})


class UnsupportedError(Exception):
    """The continuous engine cannot match this model. The message follows the word 'because'."""


class TransformersForward:
    def __init__(
        self, base: PreTrainedModel, bank: LoraBank, backend: Backend, merger: Merger | None = None
    ) -> None:
        self._merger = merger or Merger()
        self._model = make_view(base)
        self._dtype = bank.dtype
        self._step: Step
        for name, (inputs, outputs) in linear_shapes(self._model).items():
            site = bank.add_site([name], inputs, [outputs])
            self._route(self._model.get_submodule(name), site, backend)
        self._route(self._model.get_output_embeddings(), None, backend)

        AttentionInterface.register(_IMPLEMENTATION, _dispatch)
        for module in self._model.modules():
            if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
                config._attn_implementation = _IMPLEMENTATION
                vars(module)["paged_attention"] = self._attend

    def __call__(self, step: Step) -> Tensor:
        """The logits after each chunk's last token."""
        self._step = step
        logits: Tensor = self._model(
            input_ids=step.layout.tokens[None],
            position_ids=step.layout.positions[None],
            logits_to_keep=step.layout.last_tokens,
            use_cache=False,
        ).logits
        return logits[0]

    def _route(self, module: Any, site: Site | None, backend: Backend) -> None:
        """Have a linear layer of any kind, quantized too, add each token's own LoRA term."""
        product: Product = module.forward
        packed = backend.pack is not None and type(module) in (nn.Linear, Conv1D)
        if backend.pack and packed:
            weight = module.weight.T if isinstance(module, Conv1D) else module.weight
            weight = self._merger.fold(site.modules[0], weight) if site else weight
            product = backend.pack(weight, module.bias)

        def forward(hidden: Tensor) -> Tensor:
            rows = hidden.reshape(-1, hidden.shape[-1])
            outputs = product(rows.float() if packed else rows)
            if site and site.rank:
                outputs = outputs.to(self._dtype).contiguous()
                self._step.add_lora(site, rows.to(self._dtype).contiguous(), outputs)
            return outputs.to(hidden.dtype).view(*hidden.shape[:-1], -1)

        module.forward = forward

    def _attend(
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
        """Tensors come as [1, heads, tokens, head size], and go as [1, tokens, heads, size]."""
        for name, argument in others.items():
            if name not in _HARMLESS_ARGUMENTS and isinstance(argument, Tensor):
                raise UnsupportedError(f"its attention takes {name}")
        if attention_mask is not None or key.shape != value.shape:
            raise UnsupportedError("its attention has a mask or a shape of its own")
        scale = query.shape[-1] ** -0.5 if scaling is None else scaling
        q, k, v = (tensor[0].transpose(0, 1).to(self._dtype) for tensor in (query, key, value))
        output = self._step.attend(q, k, v, AttentionSpec(scale, sliding_window, softcap))
        return output.to(value.dtype).contiguous()[None], None


def _dispatch(module: Any, *args: object, **kwargs: object) -> object:
    attend: Callable[..., object] = module.paged_attention
    return attend(*args, **kwargs)

"""Llama's forward pass with fused projections. On a CPU, each call saved is time saved."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu
from transformers import PreTrainedModel

from serve_app.engine.attention import AttentionSpec
from serve_app.engine.backend import Backend, Product, Step
from serve_app.engine.cpu.fusing import FusedLinear, fused_linears
from serve_app.engine.lora import LoraBank, Site
from serve_app.engine.merge import Merger

_FAMILY = ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")


def can_fuse(model: PreTrainedModel) -> bool:
    is_stock = type(model).__module__.startswith("transformers.models.")
    return is_stock and type(model).__name__ in _FAMILY and model.config.hidden_act == "silu"


def head_norm_weight(attention: Any, heads: tuple[int, int]) -> Tensor | None:
    """A row for each query head, then for each key head. Only Qwen3 has these norms."""
    if not hasattr(attention, "q_norm"):
        return None
    norms = zip((attention.q_norm, attention.k_norm), heads, strict=True)
    return torch.cat([norm.weight.expand(count, -1) for norm, count in norms])


@dataclass(frozen=True)
class _Projection:
    product: Product
    site: Site

    def __call__(self, rows: Tensor, step: Step) -> Tensor:
        outputs = self.product(rows)
        if self.site.rank:
            step.add_lora(self.site, rows, outputs)
        return outputs


class _RmsNorm:
    def __init__(self, weight: Tensor, epsilon: float) -> None:
        width = weight.shape[-1]
        self._weight = weight.float() * width**0.5
        self._floor = torch.tensor((epsilon * width) ** 0.5)

    def __call__(self, rows: Tensor) -> Tensor:
        # x / sqrt(mean(x²) + ε) = √n x / hypot(|x|, √(nε)), in half the operations of rms_norm.
        length = torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
        return rows.div(length.hypot_(self._floor)).mul_(self._weight)


@dataclass(frozen=True)
class _Layer:
    attention_norm: _RmsNorm
    query_key_value: _Projection
    head_norm: _RmsNorm | None
    spec: AttentionSpec
    output: _Projection
    mlp_norm: _RmsNorm
    gate_up: _Projection
    down: _Projection


class FusedLlamaForward:
    def __init__(
        self, model: Any, bank: LoraBank, backend: Backend, merger: Merger | None = None
    ) -> None:
        if backend.pack is None:
            raise ValueError("fused projections need packed weights")
        self._pack, self._lora, self._bank = backend.pack, backend.lora, bank
        self._config = config = model.config
        self._heads = (config.num_attention_heads, config.num_key_value_heads)
        self._embed, self._rotary = model.model.embed_tokens, model.model.rotary_emb
        merger = merger or Merger()
        self._layers = [
            self._fuse(layer, fused_linears(model, index, merger))
            for index, layer in enumerate(model.model.layers)
        ]
        self.windows = [layer.spec.window for layer in self._layers]
        self._norm = _RmsNorm(model.model.norm.weight, config.rms_norm_eps)
        self._head = self._pack(model.lm_head.weight, model.lm_head.bias)

    def __call__(self, step: Step) -> Tensor:
        """The logits after each chunk's last token."""
        heads, kv_heads = self._heads
        hidden, cos, sin = self.begin(step.layout.tokens, step.layout.positions)
        count, half = len(hidden), sin.shape[-1] // 2
        for layer in self._layers:
            fused = layer.query_key_value(layer.attention_norm(hidden), step)
            turning, value = fused.view(count, -1, 2 * half).split_with_sizes(
                (heads + kv_heads, kv_heads), 1
            )
            if layer.head_norm:
                turning = layer.head_norm(turning)
            turned = turning.roll(half, -1).mul_(sin).addcmul_(turning, cos)
            query, key = turned.split_with_sizes(self._heads, 1)
            attended = step.attend(query, key, value, layer.spec)
            attended = attended.reshape(count, -1)
            if layer is self._layers[-1] and count > len(step.layout.chunks):
                # Of a prompt's other tokens, the last layer needs only the keys and values.
                hidden, attended = (t[step.layout.last_tokens] for t in (hidden, attended))
                step = replace(step, add_lora=self._lora(step.layout.of_last_tokens()))
            hidden += layer.output(attended, step)
            gate, up = layer.gate_up(layer.mlp_norm(hidden), step).chunk(2, 1)
            hidden += layer.down(silu(gate).mul_(up), step)
        return self.finish(hidden)

    def begin(self, tokens: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The embeddings, and the rotary cosines and sines, with the sines' first half negated."""
        hidden = self._embed(tokens).float()
        cos, sin = (t.view(len(hidden), 1, -1) for t in self._rotary(hidden, positions[None]))
        sin[..., : sin.shape[-1] // 2].neg_()
        return hidden, cos, sin

    def finish(self, hidden: Tensor) -> Tensor:
        return self._head(self._norm(hidden))

    def _fuse(self, layer: Any, linears: Iterable[FusedLinear]) -> _Layer:
        attention, epsilon = layer.self_attn, self._config.rms_norm_eps
        per_head = head_norm_weight(attention, self._heads)
        window = getattr(attention, "sliding_window", getattr(self._config, "sliding_window", None))
        query_key_value, output, gate_up, down = map(self._project, linears)
        return _Layer(
            _RmsNorm(layer.input_layernorm.weight, epsilon),
            query_key_value,
            None if per_head is None else _RmsNorm(per_head, epsilon),
            AttentionSpec(
                attention.scaling, None if self._config.model_type == "llama" else window
            ),
            output,
            _RmsNorm(layer.post_attention_layernorm.weight, epsilon),
            gate_up,
            down,
        )

    def _project(self, linear: FusedLinear) -> _Projection:
        site = self._bank.add_site(linear.names, linear.weight.shape[1], linear.outputs)
        return _Projection(self._pack(linear.weight, linear.bias), site)

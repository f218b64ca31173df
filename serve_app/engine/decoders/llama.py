"""The decoder of the Llama family, written once for every device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from serve_app.base.limits import positions_depend_on_batch
from serve_app.engine.cache.specs import AttentionSpec, CacheSpecs
from serve_app.engine.cache.storage import Cache
from serve_app.engine.kernels.contract import Activation
from serve_app.engine.kernels.weights import Linear, Norm
from serve_app.engine.model.batch import Batch, Segment
from serve_app.engine.model.ends import LanguageHead
from serve_app.engine.model.modules import AdaptableModules

_FAMILY = ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")


def is_llama_family(model: PreTrainedModel) -> bool:
    is_stock = type(model).__module__.startswith("transformers.models.")
    if not is_stock or type(model).__name__ not in _FAMILY:
        return False
    return model.config.hidden_act == "silu" and not positions_depend_on_batch(model.config)


def cache_specs(model: PreTrainedModel) -> CacheSpecs:
    layers = enumerate(model.model.layers)
    return CacheSpecs({f"model.layers.{i}.self_attn": _spec(each.self_attn) for i, each in layers})


@dataclass(frozen=True, kw_only=True)
class _Layer:
    attention_name: str
    attention_norm: Norm
    query_key_value: Linear
    head_norms: Sequence[Norm]
    """Qwen3's norms of each query head and each key head."""
    output: Linear
    mlp_norm: Norm
    gate_up: Linear
    down: Linear


class LlamaDecoder:
    def __init__(self, modules: AdaptableModules) -> None:
        self._modules = modules
        model: Any = modules.model
        self._frequencies = model.model.rotary_emb.inv_freq.float()
        self._rotary_scale = model.model.rotary_emb.attention_scaling
        self._layers = [self._add_layer(index) for index in range(len(model.model.layers))]
        self._final_norm = self._add_norm("model.norm")
        self._head = LanguageHead(modules)

    def hidden_states(self, embeddings: Tensor, batch: Batch, cache: Cache) -> Tensor:
        kernels = self._modules.kernels
        norm = self._modules.norm
        project = self._modules.project
        # Each norm first adds the last block's output to the residual stream, in place.
        residual = embeddings
        update = None
        with kernels.queued():
            rotary = kernels.rotary(self._frequencies, self._rotary_scale, batch)
            for layer in self._layers:
                x = norm(residual, layer.attention_norm, batch, add=update)
                qkv = project(x, layer.query_key_value, batch)
                if layer.head_norms:
                    self._normalize_heads(qkv, layer, batch)
                attended = kernels.attend(qkv, cache.layers[layer.attention_name], batch, rotary)
                update = project(attended, layer.output, batch)
                x = norm(residual, layer.mlp_norm, batch, add=update)
                gated = kernels.gate(project(x, layer.gate_up, batch), Activation.SILU)
                update = project(gated, layer.down, batch)
            return norm(residual, self._final_norm, batch, add=update)

    def logits(self, hidden: Tensor, segments: Sequence[Segment]) -> Tensor:
        return self._head(hidden, segments)

    def _normalize_heads(self, qkv: Tensor, layer: _Layer, batch: Batch) -> None:
        for norm, columns in zip(layer.head_norms, layer.query_key_value.columns(), strict=False):
            self._modules.kernels.synchronize()
            normalized = self._modules.norm(qkv[:, columns].contiguous(), norm, batch)
            self._modules.kernels.synchronize()
            qkv[:, columns] = normalized

    def _add_norm(self, name: str) -> Norm:
        return self._modules.add_norm(name, self._modules.model.config.rms_norm_eps)

    def _add_layer(self, index: int) -> _Layer:
        add_linear = self._modules.add_linear
        add_norm = self._add_norm
        layer = f"model.layers.{index}"
        attention = f"{layer}.self_attn"
        has_head_norms = hasattr(self._modules.model.get_submodule(attention), "q_norm")
        return _Layer(
            attention_name=attention,
            attention_norm=add_norm(f"{layer}.input_layernorm"),
            query_key_value=add_linear(*(f"{attention}.{part}_proj" for part in "qkv")),
            head_norms=[add_norm(f"{attention}.{side}_norm") for side in "qk" if has_head_norms],
            output=add_linear(f"{attention}.o_proj"),
            mlp_norm=add_norm(f"{layer}.post_attention_layernorm"),
            gate_up=add_linear(f"{layer}.mlp.gate_proj", f"{layer}.mlp.up_proj"),
            down=add_linear(f"{layer}.mlp.down_proj"),
        )


def _spec(attention: Any) -> AttentionSpec:
    config = attention.config
    window = getattr(attention, "sliding_window", getattr(config, "sliding_window", None))
    return AttentionSpec(
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=attention.head_dim,
        value_size=attention.head_dim,
        scale=attention.scaling,
        window=None if config.model_type == "llama" else window,
    )

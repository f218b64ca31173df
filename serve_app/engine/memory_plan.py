"""One plan that divides a device's memory among weights, adapters, activations and the KV cache."""

from dataclasses import dataclass

import torch
from transformers import PreTrainedConfig

from serve_app.engine.cache.blocks import BLOCK_SIZE

_ADAPTER_SHARE = 0.2
_CPU_KV_TOKENS = 8192
# Of what is left for it. A CPU's memory is also the rest of the machine's.
_KV_SHARE = {"cpu": 0.3, "cuda": 0.9}
_GPU_OVERHEAD_BYTES = 2**30  # CUDA's context, cuBLAS's workspaces, the graphs, and fragmentation


@dataclass(frozen=True)
class Demand:
    """What the model and the settings ask for."""

    weights_bytes: int
    kv_bytes_per_token: int
    activation_bytes: int
    context_length: int
    max_rows: int
    adapter_bytes: int | None = None
    kv_tokens: int | None = None
    has_padded_rows: bool = False
    """The padded engine's calls make KV caches of their own, out of what the plan leaves."""


@dataclass(frozen=True)
class MemoryPlan:
    total_bytes: int
    weights_bytes: int
    activation_bytes: int
    adapter_bytes: int
    kv_bytes: int
    kv_tokens: int

    @property
    def spare_bytes(self) -> int:
        parts = (self.weights_bytes, self.activation_bytes, self.adapter_bytes, self.kv_bytes)
        return self.total_bytes - sum(parts)

    @property
    def fits(self) -> bool:
        return self.spare_bytes >= 0

    def __str__(self) -> str:
        rest = f"{_size(abs(self.spare_bytes))} {'spare' if self.fits else 'too little'}"
        return (
            f"of {_size(self.total_bytes)}: weights {_size(self.weights_bytes)}, activations "
            f"{_size(self.activation_bytes)}, adapters {_size(self.adapter_bytes)}, KV cache "
            f"{_size(self.kv_bytes)} ({self.kv_tokens} tokens), {rest}"
        )


def plan_memory(total_bytes: int, device_type: str, demand: Demand) -> MemoryPlan:
    """`total_bytes` is all that the replica may use, its weights included."""
    on_cpu = device_type == "cpu"
    activations = demand.activation_bytes + (0 if on_cpu else _GPU_OVERHEAD_BYTES)
    left = max(0, total_bytes - demand.weights_bytes - activations)
    adapters = demand.adapter_bytes or int(left * _ADAPTER_SHARE)
    share = _KV_SHARE[device_type] / (2 if demand.has_padded_rows else 1)
    affordable = int((left - adapters) * share) // demand.kv_bytes_per_token
    context = demand.context_length
    wanted = max(context, _CPU_KV_TOKENS) if on_cpu else context * demand.max_rows
    tokens = demand.kv_tokens or max(2 * BLOCK_SIZE, min(wanted, affordable))
    kv_bytes = tokens * demand.kv_bytes_per_token
    return MemoryPlan(total_bytes, demand.weights_bytes, activations, adapters, kv_bytes, tokens)


def activation_bytes(config: PreTrainedConfig, dtype: torch.dtype, tokens: int, rows: int) -> int:
    """An estimate for a step: one layer's tensors, and a few float32 copies of the rows' logits."""
    text = config.get_text_config()
    hidden = getattr(text, "hidden_size", 0)
    inner = getattr(text, "intermediate_size", None) or 4 * hidden
    widest: int = max(inner) if isinstance(inner, list) else inner
    logits: int = 4 * rows * text.vocab_size * 4
    return (tokens + rows) * (8 * hidden + 4 * widest) * dtype.itemsize + logits


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"

"""One plan that divides a device's memory among weights, adapters, activations and the KV cache."""

from dataclasses import dataclass

from transformers import PreTrainedModel

from serve_app.engine.cache.blocks import BLOCK_SIZE
from serve_app.engine.cache.specs import CacheSpecs, kv_bytes_per_token
from serve_app.engine.options import EngineOptions
from serve_app.errors import LoadError

_ADAPTER_SHARE = 0.2
_CPU_KV_TOKENS = 8192
_LEAST_CONTEXT = 1024
# Of what is left for it. A CPU's memory is also the rest of the machine's.
_KV_SHARE = {"cpu": 0.3, "cuda": 0.9}
_GPU_OVERHEAD_BYTES = 2**30  # CUDA's context, cuBLAS's workspaces, the graphs, and fragmentation


@dataclass(frozen=True)
class Demand:
    """What the model and the settings ask for."""

    weights_bytes: int
    kv_bytes_per_token: int
    """0 for the padded engine, whose calls each make a cache as they need one."""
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
    least_kv_tokens: int = 0
    """With fewer, the context would be too short to be of use."""

    @property
    def spare_bytes(self) -> int:
        parts = (self.weights_bytes, self.activation_bytes, self.adapter_bytes, self.kv_bytes)
        return self.total_bytes - sum(parts)

    @property
    def fits(self) -> bool:
        return self.spare_bytes >= 0 and self.kv_tokens >= self.least_kv_tokens

    def __str__(self) -> str:
        parts = [
            f"weights {_size(self.weights_bytes)}",
            f"activations {_size(self.activation_bytes)}",
            f"adapters {_size(self.adapter_bytes)}",
        ]
        if self.kv_tokens:
            parts.append(f"KV cache {_size(self.kv_bytes)} ({self.kv_tokens} tokens)")
        if self.spare_bytes < 0:
            parts.append(f"{_size(-self.spare_bytes)} too little")
        else:
            parts.append(f"{_size(self.spare_bytes)} spare")
        return f"of {_size(self.total_bytes)}: {', '.join(parts)}"


def demand_of(
    model: PreTrainedModel,
    device_type: str,
    weights_bytes: int,
    specs: CacheSpecs,
    options: EngineOptions,
    has_padded_rows: bool = False,
) -> Demand:
    """Only the config and the dtype of `model` are read."""
    step_tokens = options.step_tokens_on(device_type)
    return Demand(
        weights_bytes=weights_bytes,
        kv_bytes_per_token=kv_bytes_per_token(specs, model.dtype),
        activation_bytes=_activation_bytes(model, step_tokens, options.max_rows),
        context_length=options.context_length,
        max_rows=options.max_rows,
        adapter_bytes=options.adapter_bytes,
        kv_tokens=options.kv_tokens,
        has_padded_rows=has_padded_rows,
    )


def plan_memory(total_bytes: int, device_type: str, demand: Demand) -> MemoryPlan:
    """`total_bytes` is all that the replica may use, its weights included."""
    activations = demand.activation_bytes
    if device_type == "cuda":
        activations += _GPU_OVERHEAD_BYTES
    left = max(0, total_bytes - demand.weights_bytes - activations)
    adapters = demand.adapter_bytes or int(left * _ADAPTER_SHARE)
    kv_tokens = least_kv_tokens = 0
    if demand.kv_bytes_per_token:
        kv_tokens = demand.kv_tokens or _kv_tokens(left - adapters, device_type, demand)
        least_kv_tokens = demand.kv_tokens or min(demand.context_length, _LEAST_CONTEXT)
    return MemoryPlan(
        total_bytes=total_bytes,
        weights_bytes=demand.weights_bytes,
        activation_bytes=activations,
        adapter_bytes=adapters,
        kv_bytes=kv_tokens * demand.kv_bytes_per_token,
        kv_tokens=kv_tokens,
        least_kv_tokens=least_kv_tokens,
    )


def refuse_unless_it_fits(plan: MemoryPlan, demand: Demand) -> None:
    if plan.fits:
        return
    remedy = "Set `quantization: 4bit`, lower `max_total_tokens`, or give it more memory."
    if demand.kv_tokens or demand.adapter_bytes:
        remedy = (
            "Lower `kv_cache_tokens` or `batching.max_adapter_bytes`, or set `quantization: 4bit`."
        )
    raise LoadError(
        f"The model does not fit with a KV cache of {plan.least_kv_tokens} tokens. Memory {plan}. "
        f"{remedy}"
    )


def _kv_tokens(left_bytes: int, device_type: str, demand: Demand) -> int:
    share = _KV_SHARE[device_type]
    if demand.has_padded_rows:
        share /= 2
    affordable = int(left_bytes * share) // demand.kv_bytes_per_token
    wanted = demand.context_length * demand.max_rows
    if device_type == "cpu":
        wanted = max(demand.context_length, _CPU_KV_TOKENS)
    return max(2 * BLOCK_SIZE, min(wanted, affordable))


def _activation_bytes(model: PreTrainedModel, tokens: int, rows: int) -> int:
    """An estimate for a step: one layer's tensors, and a few float32 copies of the rows' logits."""
    text = model.config.get_text_config()
    hidden = getattr(text, "hidden_size", 0)
    inner = getattr(text, "intermediate_size", None) or 4 * hidden
    widest = max(inner) if isinstance(inner, list) else inner
    logits = 4 * rows * text.vocab_size * 4
    return int((tokens + rows) * (8 * hidden + 4 * widest) * model.dtype.itemsize + logits)


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"

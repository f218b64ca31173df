"""One plan that divides a device's memory among weights, adapters, activations and the cache."""

from dataclasses import dataclass, replace
from math import prod

from transformers import PreTrainedModel

from serve_app.base.encoders import is_encoder
from serve_app.base.experts import expert_weights, experts_per_token, stacked_experts
from serve_app.base.limits import source_length
from serve_app.base.linears import inner_linears, linear_shape
from serve_app.engine.cache.blocks import BLOCK_SIZE
from serve_app.engine.cache.specs import CacheSpecs
from serve_app.engine.cache.states import SLOTS_PER_ROW
from serve_app.engine.cache.windows import window_blocks_for
from serve_app.engine.options import EngineOptions
from serve_app.errors import LoadError

_ADAPTER_SHARE = 0.2
_CPU_KV_TOKENS = 8192
_CPU_SOURCES = 16
_LEAST_CONTEXT = 1024
# Of what is left for it. A CPU's memory is also the rest of the machine's.
_KV_SHARE = {"cpu": 0.3, "cuda": 0.9}
_STATE_SHARE = 0.5  # of the cache, at most, where there are keys and values too
_PLANNED_SLOTS_PER_ROW = SLOTS_PER_ROW + 1  # and one for drafts and reusable prefixes
_LEAST_SLOTS_WANTED = 64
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
    step_tokens: int = 0
    window: int = 0
    window_bytes_per_token: int = 0
    """The part of `kv_bytes_per_token` that no token needs once it is behind `window`."""
    state_bytes: int = 0
    """Those of one slot of recurrent state."""
    source_length: int = 0
    """The most tokens of an encoder that a row keeps in the KV cache, beside its own."""
    unsplit_bytes: int = 0
    """Under tensor parallelism, the part of `weights_bytes` that every rank holds."""

    @property
    def has_cache(self) -> bool:
        """False for an encoder, and for the padded engine, whose calls each make their own."""
        return bool(self.kv_bytes_per_token or self.state_bytes)


@dataclass(frozen=True)
class MemoryPlan:
    total_bytes: int
    weights_bytes: int
    activation_bytes: int
    adapter_bytes: int
    rows: int
    """How many may run at once. Each needs slots of state, so memory may allow fewer."""
    kv_bytes: int = 0
    kv_tokens: int = 0
    least_kv_tokens: int = 0
    """With fewer, the context would be too short to be of use."""
    window_bytes: int = 0
    window_tokens: int = 0
    """The pool of the layers with a window, if they have their own. `kv_bytes` is the others'."""
    state_bytes: int = 0
    state_slots: int = 0
    unsplit_bytes: int = 0

    @property
    def spare_bytes(self) -> int:
        cache = self.kv_bytes + self.window_bytes + self.state_bytes
        model = self.weights_bytes + self.activation_bytes + self.adapter_bytes
        return self.total_bytes - model - cache

    @property
    def fits(self) -> bool:
        return self.spare_bytes >= 0 and self.kv_tokens >= self.least_kv_tokens

    def __str__(self) -> str:
        weights = f"weights {_size(self.weights_bytes)}"
        if self.unsplit_bytes:
            weights += f" ({_size(self.unsplit_bytes)} of them not split, and held by every rank)"
        parts = [
            weights,
            f"activations {_size(self.activation_bytes)}",
            f"room for adapters {_size(self.adapter_bytes)}",
        ]
        if self.kv_bytes:
            parts.append(f"KV cache {_size(self.kv_bytes)} ({self.kv_tokens} tokens)")
        if self.window_tokens:
            size = _size(self.window_bytes)
            parts.append(f"KV cache of windows {size} ({self.window_tokens} tokens)")
        if self.state_slots:
            slots = f"{self.state_slots} slots, for {self.rows} rows"
            parts.append(f"recurrent state {_size(self.state_bytes)} ({slots})")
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
    is_packed: bool = False,
) -> Demand:
    """`model` may be on the meta device. `is_packed` is whether it has packed weights."""
    step_tokens = options.step_tokens_on(device_type)
    source_tokens = source_length(model.config, options.context_length)
    largest_pass = step_tokens
    if source_tokens or is_encoder(model.config):
        largest_pass = options.source_tokens_on(device_type) + (
            source_tokens or options.context_length
        )
    activation_bytes = _activation_bytes(model, largest_pass, options.max_rows)
    activation_bytes += (step_tokens + options.max_rows) * _latent_bytes(specs, model)
    if is_packed:
        activation_bytes += _unpacking_bytes(model)
    return Demand(
        weights_bytes=weights_bytes,
        kv_bytes_per_token=specs.kv_bytes_per_token(model.dtype),
        activation_bytes=activation_bytes + options.image_bytes,
        context_length=options.context_length,
        max_rows=options.max_rows,
        adapter_bytes=options.adapter_bytes,
        kv_tokens=options.kv_tokens,
        has_padded_rows=has_padded_rows,
        step_tokens=step_tokens,
        window=specs.widest_window,
        window_bytes_per_token=specs.window_bytes_per_token(model.dtype),
        state_bytes=specs.state_bytes,
        source_length=source_tokens,
    )


def plan_memory(total_bytes: int, device_type: str, demand: Demand) -> MemoryPlan:
    """`total_bytes` is all that the replica may use, its weights included."""
    activations = demand.activation_bytes
    if device_type == "cuda":
        activations += _GPU_OVERHEAD_BYTES
    left = max(0, total_bytes - demand.weights_bytes - activations)
    adapters = demand.adapter_bytes or int(left * _ADAPTER_SHARE)
    plan = MemoryPlan(
        total_bytes=total_bytes,
        weights_bytes=demand.weights_bytes,
        activation_bytes=activations,
        adapter_bytes=adapters,
        rows=demand.max_rows,
        unsplit_bytes=demand.unsplit_bytes,
    )
    if not demand.has_cache:
        return plan
    budget = int((left - adapters) * _KV_SHARE[device_type])
    if demand.has_padded_rows:
        budget //= 2
    if demand.state_bytes:
        plan = _with_states(plan, budget, demand)
    return _with_blocks(plan, budget - plan.state_bytes, device_type, demand)


def refuse_unless_it_fits(plan: MemoryPlan, demand: Demand) -> None:
    if plan.fits:
        return
    remedy = "Set `quantization: int4`, lower `max_total_tokens`, or give it more memory."
    if demand.kv_tokens or demand.adapter_bytes:
        remedy = (
            "Lower `kv_cache_tokens` or `batching.max_adapter_bytes`, or set `quantization: int4`."
        )
    raise LoadError(
        f"The model does not fit with a KV cache of {plan.least_kv_tokens} tokens. Memory {plan}. "
        f"{remedy}"
    )


def _with_states(plan: MemoryPlan, budget: int, demand: Demand) -> MemoryPlan:
    if demand.kv_tokens:
        budget -= demand.kv_tokens * demand.kv_bytes_per_token
    elif demand.kv_bytes_per_token:
        budget = int(budget * _STATE_SHARE)
    wanted = max(_PLANNED_SLOTS_PER_ROW * demand.max_rows, _LEAST_SLOTS_WANTED)
    slots = max(SLOTS_PER_ROW, min(wanted, budget // demand.state_bytes))
    rows = max(1, min(demand.max_rows, slots // _PLANNED_SLOTS_PER_ROW))
    return replace(plan, rows=rows, state_slots=slots, state_bytes=slots * demand.state_bytes)


def _with_blocks(plan: MemoryPlan, budget: int, device_type: str, demand: Demand) -> MemoryPlan:
    """Layers with a window get a pool of their own, if the others' can then be the larger."""
    wanted = (demand.context_length + demand.source_length) * plan.rows
    if device_type == "cpu" and demand.kv_bytes_per_token:
        wanted = max(demand.context_length, _CPU_KV_TOKENS) + _CPU_SOURCES * demand.source_length

    def tokens_in(room: int, bytes_per_token: int) -> int:
        affordable = room // bytes_per_token if bytes_per_token else wanted
        return demand.kv_tokens or max(2 * BLOCK_SIZE, min(wanted, affordable))

    def window_pool(rows: int) -> int:
        return window_blocks_for(rows, demand.window, demand.step_tokens) * BLOCK_SIZE

    undivided = tokens_in(budget, demand.kv_bytes_per_token)
    plan = replace(
        plan,
        kv_tokens=undivided,
        kv_bytes=undivided * demand.kv_bytes_per_token,
        least_kv_tokens=demand.kv_tokens or min(demand.context_length, _LEAST_CONTEXT),
    )
    if not demand.window:
        return plan
    window_cost = demand.window_bytes_per_token
    main_cost = demand.kv_bytes_per_token - window_cost
    window_tokens = window_pool(plan.rows)
    if not demand.kv_tokens:
        if device_type == "cuda":  # the windows at the ends of reusable prefixes need room too
            unwanted = budget - wanted * main_cost
            window_tokens = max(2 * window_tokens, max(budget // 10, unwanted) // window_cost)
        # The other layers come first, until they hold one whole context or half of the memory.
        sure = max(undivided, min(demand.context_length, tokens_in(budget // 2, main_cost)))
        window_tokens = min(window_tokens, (budget - sure * main_cost) // window_cost)
    kv_tokens = tokens_in(budget - window_tokens * window_cost, main_cost)
    if not window_pool(rows=1) <= window_tokens < kv_tokens - BLOCK_SIZE:
        return plan
    return replace(
        plan,
        kv_tokens=kv_tokens,
        kv_bytes=kv_tokens * main_cost,
        window_tokens=window_tokens,
        window_bytes=window_tokens * window_cost,
    )


def _activation_bytes(model: PreTrainedModel, tokens: int, rows: int) -> int:
    """An estimate for a step: one layer's tensors, and a few float32 copies of the rows' logits."""
    text = model.config.get_text_config()
    hidden = getattr(text, "hidden_size", 0)
    inner = getattr(text, "intermediate_size", None) or 4 * hidden
    widest = max(inner) if isinstance(inner, list) else inner
    per_token = 8 * hidden + 4 * widest
    for experts in stacked_experts(model).values():
        # A token has a line for each expert that it goes to, in and out of both products.
        widths = [width for each in expert_weights(experts).values() for width in each.shape[1:]]
        per_token = max(per_token, 8 * hidden + 2 * experts_per_token(text) * sum(widths))
    logits = 4 * rows * text.vocab_size * 4
    return int((tokens + rows) * per_token * model.dtype.itemsize + logits)


def _latent_bytes(specs: CacheSpecs, model: PreTrainedModel) -> int:
    """For one token. Each head's query and result are as wide as the latent, and are copied."""
    widths = (spec.heads * spec.head_size for spec in specs.attention.values() if spec.is_latent)
    return 5 * max(widths, default=0) * int(model.dtype.itemsize)


def _unpacking_bytes(model: PreTrainedModel) -> int:
    """PEFT unpacks a layer through float32, and adds a LoRA to a copy of a layer's experts."""
    sizes = [8 * prod(linear_shape(each)) for each in inner_linears(model).values()]
    for experts in stacked_experts(model).values():
        values = sum(each.numel() for each in expert_weights(experts).values())
        sizes.append(2 * values * model.dtype.itemsize)
    return max(sizes, default=0)


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"

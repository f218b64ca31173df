"""Build the continuous engine on the fastest kernels that pass the probe."""

import gc
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from serve_app.adapters.adapter import LinearChange
from serve_app.adapters.peft.lowering import base_adapter
from serve_app.base.limits import positions_depend_on_batch
from serve_app.base.linears import inner_linears, linear_shape
from serve_app.engine.cache.blocks import BLOCK_SIZE, BlockPool, blocks_for
from serve_app.engine.continuous.engine import ContinuousEngine
from serve_app.engine.continuous.scheduler import Scheduler
from serve_app.engine.continuous.sequence import Chunk
from serve_app.engine.continuous.speculation import Speculation
from serve_app.engine.kernels.plain.kernels import Kernels
from serve_app.engine.memory import available_bytes
from serve_app.engine.memory_plan import Demand, activation_bytes, plan_memory
from serve_app.engine.model.runner import Model, Runner, RunnerLimits
from serve_app.engine.probe import StartupProbe, reason_for
from serve_app.errors import LoadError, UnsupportedError

logger = logging.getLogger(__name__)

MakeKernels = Callable[[PreTrainedModel], Kernels]

_STEP_TOKENS = {"cpu": 256, "cuda": 2048}


@dataclass(frozen=True)
class ContinuousOptions:
    context_length: int
    max_rows: int = 64
    max_adapters: int = 16
    adapter_bytes: int | None = None
    step_tokens: int | None = None
    kv_tokens: int | None = None
    prefix_cache: bool = True
    speculation: bool = True
    tuning: bool = True
    gpu_share: float = 1.0
    """The part of the card's memory that this engine may count as its own."""
    has_padded_rows: bool = False

    def step_tokens_on(self, device_type: str) -> int:
        return self.step_tokens or _STEP_TOKENS[device_type]


def build_continuous(
    base: PreTrainedModel, options: ContinuousOptions, candidates: Sequence[MakeKernels] = ()
) -> tuple[ContinuousEngine, str]:
    """The engine and why it is trusted. Raises UnsupportedError if no kernels match PEFT."""
    _refuse_by_config(base)
    model, error = _first_that_matches(base, candidates or _candidates(base, options))
    if _lacks_tensor_cores(base.device) and type(model.kernels) is not Kernels:
        plain = _first_that_matches(base, [plain_kernels])
        model, error = min((model, error), plain, key=lambda pair: _step_seconds(pair[0]))
    reason = f"its logits match transformers + PEFT to {error:.1g} ({model.kernels.name})"
    return assemble(model, options), reason


def demand_of(
    config: PreTrainedConfig,
    dtype: torch.dtype,
    device_type: str,
    weights_bytes: int,
    kv_bytes_per_token: int,
    options: ContinuousOptions,
) -> Demand:
    step_tokens = options.step_tokens_on(device_type)
    return Demand(
        weights_bytes,
        kv_bytes_per_token,
        activation_bytes(config, dtype, step_tokens, options.max_rows),
        options.context_length,
        options.max_rows,
        options.adapter_bytes,
        options.kv_tokens,
        options.has_padded_rows,
    )


def assemble(model: Model, options: ContinuousOptions) -> ContinuousEngine:
    base, kernels, device = model.modules.model, model.kernels, model.kernels.device
    weights = base.get_memory_footprint()
    demand = demand_of(
        base.config, kernels.dtype, device.type, weights, model.kv_bytes_per_token, options
    )
    plan = plan_memory(weights + _free_bytes(device, options.gpu_share), device.type, demand)
    if plan.kv_bytes > plan.total_bytes - weights and device.type == "cuda":
        raise LoadError(
            f"The KV cache does not fit the card. Memory {plan}. Lower `kv_cache_tokens`."
        )
    blocks, rows = blocks_for(plan.kv_tokens), options.max_rows
    limits = RunnerLimits(
        blocks, rows, options.context_length, options.max_adapters, plan.adapter_bytes
    )
    runner = Runner(model, limits)
    # 8-bit layers pick their outlier columns from all tokens of a step, a draft's among them.
    draft_tokens = kernels.free_tokens if options.speculation and not _is_8bit(base) else 0
    runner.warm_up(max(rows, draft_tokens))
    step_tokens = options.step_tokens_on(device.type)
    scheduler = Scheduler(
        BlockPool(blocks), rows, step_tokens, options.prefix_cache, runner.adapters.fit
    )
    return ContinuousEngine(
        runner, scheduler, Speculation(draft_tokens, share_answers=options.prefix_cache), plan
    )


def plain_kernels(base: PreTrainedModel) -> Kernels:
    return Kernels(base.dtype, base.device)


def cpu_kernels(base: PreTrainedModel) -> Kernels:
    from serve_app.engine.kernels.cpu.kernels import CpuKernels

    has_room = available_bytes() > 2 * base.get_memory_footprint()
    return CpuKernels(base.dtype, packs=has_room)


def gpu_kernels(base: PreTrainedModel, graphs: bool = False) -> Kernels:
    from serve_app.engine.kernels.gpu.kernels import GpuKernels

    return GpuKernels(base.dtype, base.device, graphs)


def _candidates(base: PreTrainedModel, options: ContinuousOptions) -> list[MakeKernels]:
    """The fastest first."""
    if not options.tuning:
        return [plain_kernels]
    if base.device.type == "cpu":
        return [cpu_kernels, plain_kernels]
    if _is_8bit(base):  # its product waits for the card, which a graph cannot do
        return [gpu_kernels, plain_kernels]
    return [partial(gpu_kernels, graphs=True), gpu_kernels, plain_kernels]


def _first_that_matches(
    base: PreTrainedModel, candidates: Sequence[MakeKernels]
) -> tuple[Model, float]:
    probe, reason = None, ""
    for make_kernels in candidates:
        name = "its tuned kernels"
        try:
            probe = probe or StartupProbe(base)
            if base.device.type == "cuda":
                gc.collect()  # old views of the base would keep weights that the kernels move
            kernels = make_kernels(base)
            name = kernels.name
            model = Model(base, kernels)
            return model, probe.check(model)
        except Exception as error:
            reason = reason_for(error)
        logger.warning("The continuous engine will not use %s, because %s.", name, reason)
    raise UnsupportedError(reason)


def _lacks_tensor_cores(device: torch.device) -> bool:
    """Triton uses none before Ampere, so on a T4 plain PyTorch may be the faster."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)


def _step_seconds(model: Model) -> float:
    """The time for a prompt and then for decoding, with a few rows that have a LoRA."""
    base, blocks = model.modules.model, list(range(8))
    shapes = {name: linear_shape(module) for name, module in inner_linears(base).items()}
    terms = {
        n: LinearChange(torch.zeros(16, i), torch.zeros(o, 16)) for n, (i, o) in shapes.items()
    }
    lora = replace(base_adapter(base), digest="timed", linears=terms)
    runner = Runner(model, RunnerLimits(len(blocks), 8, len(blocks) * BLOCK_SIZE, 1, 2**62))
    runner.warm_up(8)
    steps = [[Chunk(lora, [0] * 128, 0, blocks, 1)], *[[Chunk(lora, [0], 128, blocks, 1)] * 8] * 16]
    runner.run(steps[0]).cpu()
    began = time.perf_counter()
    for chunks in steps:
        runner.run(chunks).cpu()
    return time.perf_counter() - began


def _refuse_by_config(base: PreTrainedModel) -> None:
    config = base.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    if base.config.is_encoder_decoder:
        raise UnsupportedError("it is an encoder-decoder model")
    if positions_depend_on_batch(base.config):
        raise UnsupportedError("its rotary scaling depends on the longest row of a batch")
    if others := kinds - {"full_attention", "sliding_attention"}:
        raise UnsupportedError(f"it has {min(others)} layers")
    if len({parameter.device for parameter in base.parameters()}) > 1:
        raise UnsupportedError("it is spread over several devices")


def _is_8bit(base: PreTrainedModel) -> bool:
    return getattr(base, "is_loaded_in_8bit", False)


def _free_bytes(device: torch.device, gpu_share: float) -> int:
    if device.type == "cpu":
        return available_bytes()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return min(free, int(total * gpu_share) - torch.cuda.memory_reserved(device))

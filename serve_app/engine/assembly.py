"""Build the continuous engine on the fastest kernels that pass the probe."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from transformers import PreTrainedModel

from serve_app.engine.batching.blocks import BLOCK_SIZE, BlockPool, blocks_for
from serve_app.engine.batching.scheduler import Scheduler
from serve_app.engine.continuous import ContinuousEngine
from serve_app.engine.kernels.plain import Kernels
from serve_app.engine.limits import positions_depend_on_batch
from serve_app.engine.memory import available_bytes
from serve_app.engine.model.runner import Model, Runner
from serve_app.engine.probe import StartupProbe, reason_for
from serve_app.engine.speculation import Speculation
from serve_app.errors import UnsupportedError

logger = logging.getLogger(__name__)

MakeKernels = Callable[[PreTrainedModel], Kernels]

_CPU_KV_TOKENS = 8192
# Shares of the memory that is free once the base has loaded. The rest is for activations.
_KV_SHARE = {"cpu": 0.25, "cuda": 0.6}
_ADAPTER_SHARE = 0.2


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


def build_continuous(
    base: PreTrainedModel, options: ContinuousOptions, candidates: Sequence[MakeKernels] = ()
) -> tuple[ContinuousEngine, str]:
    """The engine and why it is trusted. Raises UnsupportedError if no kernels match PEFT."""
    _refuse_by_config(base)
    model, error = _first_that_matches(base, candidates or _candidates(base, options))
    reason = f"its logits match transformers + PEFT to {error:.1g} ({model.kernels.name})"
    return assemble(model, options), reason


def assemble(model: Model, options: ContinuousOptions) -> ContinuousEngine:
    device = model.kernels.device
    on_cpu, free = device.type == "cpu", _free_bytes(device, options.gpu_share)
    context = options.context_length
    wanted = max(context, _CPU_KV_TOKENS) if on_cpu else context * options.max_rows
    affordable = int(free * _KV_SHARE[device.type]) // model.kv_bytes_per_token
    blocks = blocks_for(options.kv_tokens or max(2 * BLOCK_SIZE, min(wanted, affordable)))
    adapter_bytes = options.adapter_bytes or int(free * _ADAPTER_SHARE)
    runner = Runner(model, blocks, options.max_adapters, adapter_bytes)
    scheduler = Scheduler(
        BlockPool(blocks),
        options.max_rows,
        options.step_tokens or (256 if on_cpu else 2048),
        options.prefix_cache,
        runner.adapters.fit,
    )
    # 8-bit layers pick their outlier columns from all tokens of a step, a draft's among them.
    speculates = options.speculation and not _is_8bit(model.modules.model)
    speculation = Speculation(model.kernels.free_tokens if speculates else 0, options.prefix_cache)
    return ContinuousEngine(runner, scheduler, speculation)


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
            kernels = make_kernels(base)
            name = kernels.name
            model = Model(base, kernels)
            return model, probe.check(model)
        except Exception as error:
            reason = reason_for(error)
        logger.warning("The continuous engine will not use %s, because %s.", name, reason)
    raise UnsupportedError(reason)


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


def _free_bytes(device: torch.device, gpu_share: float) -> float:
    if device.type == "cpu":
        return available_bytes()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return min(free, total * gpu_share - torch.cuda.memory_reserved(device))

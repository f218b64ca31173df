"""Build the fastest continuous engine that passes the probe."""

import logging
from dataclasses import dataclass, replace
from importlib.util import find_spec

import psutil
import torch
from transformers import PreTrainedModel

from serve_app.artifacts.plain_lora import linear_shapes
from serve_app.engine.backend import PLAIN, Backend
from serve_app.engine.blocks import BLOCK_SIZE, BlockPool, blocks_for
from serve_app.engine.continuous import ContinuousEngine
from serve_app.engine.cpu import cpu_backend
from serve_app.engine.cpu.llama import FusedLlamaForward
from serve_app.engine.cpu.lone_row import LoneRow, is_worth_compiling, say_why_not
from serve_app.engine.cpu.memory import page_out
from serve_app.engine.forward import UnsupportedError
from serve_app.engine.interface import raise_if_fatal
from serve_app.engine.limits import positions_depend_on_batch
from serve_app.engine.probe import PROBE_BLOCKS, Probe
from serve_app.engine.row import Weights
from serve_app.engine.runner import Runner
from serve_app.engine.scheduler import Scheduler
from serve_app.engine.tolerance import TOLERANCE
from serve_app.errors import summary

logger = logging.getLogger(__name__)

_CPU_KV_TOKENS = 8192
_CPU_KV_SHARE = 0.25
_GPU_KV_SHARE = 0.7  # the rest is for activations, adapters and the padded engine


@dataclass(frozen=True)
class ContinuousOptions:
    context_length: int
    max_rows: int = 64
    max_adapters: int = 16
    step_tokens: int | None = None
    kv_tokens: int | None = None
    prefix_cache: bool = True
    tuning: bool = True
    gpu_share: float = 1.0
    """The part of the card's memory that this engine may count as its own."""
    only_adapter: Weights | None = None
    """Set where no other adapter can be asked for, so that this one may be merged."""
    compile_for: Weights | None = None
    """The weights whose rows may run compiled when they are alone."""


def build_continuous(
    model: PreTrainedModel, options: ContinuousOptions, backends: list[Backend] | None = None
) -> tuple[ContinuousEngine, str]:
    """The engine and why it is trusted. Raises UnsupportedError if no backend matches PEFT."""
    _refuse_by_config(model)
    runner, error = _first_that_matches(model, backends or _backends(model, options), options)
    runner.bank.clear()
    runner.cache.resize(blocks_for(options.kv_tokens or _kv_tokens(model, runner, options)))
    if options.compile_for:
        runner.lone_row = _lone_row(model, runner, options.compile_for)
    if runner.backend.pack:  # from here on, only the padded engine reads the unpacked weights
        page_out(model.get_submodule(name).weight for name in linear_shapes(model))
    step_tokens = options.step_tokens or (256 if model.device.type == "cpu" else 2048)
    scheduler = Scheduler(
        BlockPool(runner.cache.blocks),
        options.max_rows,
        options.max_adapters,
        step_tokens,
        options.prefix_cache,
    )
    routines = runner.backend.name + (", the adapter merged" if runner.merger.has_merged else "")
    reason = f"its logits match transformers + PEFT to {error:.1g} ({routines})"
    return ContinuousEngine(runner, scheduler), reason


def _refuse_by_config(model: PreTrainedModel) -> None:
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    if model.config.is_encoder_decoder:
        raise UnsupportedError("it is an encoder-decoder model")
    if positions_depend_on_batch(model.config):
        raise UnsupportedError("its rotary scaling depends on the longest row of a batch")
    if others := kinds - {"full_attention", "sliding_attention"}:
        raise UnsupportedError(f"it has {min(others)} layers")
    if len({parameter.device for parameter in model.parameters()}) > 1:
        raise UnsupportedError("it is spread over several devices")


def _backends(model: PreTrainedModel, options: ContinuousOptions) -> list[Backend]:
    """The fastest first."""
    if not options.tuning:
        return [PLAIN]
    if model.device.type == "cpu":
        tuned = cpu_backend(model)
        if tuned.merges and options.only_adapter:
            return [tuned, replace(tuned, merges=False), PLAIN]
        return [tuned, PLAIN]
    if find_spec("triton") is None:
        logger.warning("Triton is not installed, so the GPU kernels are off.")
        return [PLAIN]
    from serve_app.engine.gpu.kernels import TRITON

    if getattr(model, "is_loaded_in_8bit", False):  # its product waits for the host: no graphs
        return [TRITON, PLAIN]
    return [replace(TRITON, name=f"{TRITON.name} in CUDA graphs", graphs=True), TRITON, PLAIN]


def _first_that_matches(
    model: PreTrainedModel, backends: list[Backend], options: ContinuousOptions
) -> tuple[Runner, float]:
    probe, reason = None, ""
    for backend in backends:
        try:
            probe = probe or Probe(model)
            slots = max(2, options.max_adapters)
            runner = Runner(model, backend, slots, PROBE_BLOCKS, options.only_adapter)
            return runner, probe.check(runner)
        except UnsupportedError as error:
            reason = str(error)
        except Exception as error:
            raise_if_fatal(error)
            reason = f"the probe raised {summary(error, 200)}"
        logger.warning("The continuous engine will not use %s, because %s.", backend.name, reason)
    raise UnsupportedError(reason)


def _lone_row(model: PreTrainedModel, runner: Runner, weights: Weights) -> LoneRow | None:
    if not (isinstance(runner.forward, FusedLlamaForward) and is_worth_compiling(model)):
        return None
    if runner.backend.merges and runner.merger.remainder(weights).lora:
        return None  # too faint to merge, which LoneRow would find only after making its copy
    # Where the backend merges, the two ways have the same weights and the same precision.
    tolerance = TOLERANCE[torch.float32 if runner.backend.merges else model.dtype]
    try:
        return LoneRow(model, runner.forward, weights, tolerance)
    except Exception as error:
        say_why_not(error)
        return None


def _kv_tokens(model: PreTrainedModel, runner: Runner, options: ContinuousOptions) -> int:
    if model.device.type == "cpu":
        wanted = max(options.context_length, _CPU_KV_TOKENS)
        memory = psutil.virtual_memory().available * _CPU_KV_SHARE
    else:
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(model.device)
        own = total * options.gpu_share - torch.cuda.memory_reserved(model.device)
        wanted, memory = options.context_length * options.max_rows, min(free, own) * _GPU_KV_SHARE
    return max(2 * BLOCK_SIZE, min(wanted, int(memory) // runner.cache.bytes_per_token))

"""Count what a GPU decode step launches and waits for. It needs Triton, but no GPU.

The Triton kernels are replaced by stubs that only count. Each PyTorch operation counts as one
launch, except views and allocations. A real card may differ a little.
"""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any
from unittest import mock

import numpy as np
import peft
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.record import Figures
from serve_app.adapters.adapter import LoweredAdapter
from serve_app.base.experts import stacked_experts
from serve_app.base.views import make_view
from serve_app.engine.assembly import gpu_kernels
from serve_app.engine.cache.blocks import blocks_for
from serve_app.engine.cache.tables import BlockTables
from serve_app.engine.continuous.engine import ContinuousEngine
from serve_app.engine.continuous.sequence import Chunk
from serve_app.engine.kernels.gpu import attention, experts, layers, quantized, recurrence, sampling
from serve_app.engine.model.batch import Batch
from serve_app.engine.options import EngineOptions
from serve_app.engine.tasks.sampling import choose
from tests.support import tiny
from tests.support.bare import adapter_of, make_row, unchecked

SAMPLED = {"do_sample": True, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1}
FAMILIES: dict[str, dict[str, Any]] = {
    "mistral": {},
    "qwen3_5_text": {"layer_types": [*["linear_attention"] * 3, "full_attention"]},
    "qwen3_moe": {"num_experts": 16},
}
"""Changes to each one's default config, which has the widths of a real model."""
_SMALL = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 8}


@dataclass(frozen=True)
class Counts:
    launches_per_layer: float
    operations_to_sample: int
    waits: int


class _Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.launches = self.waits = 0

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self:
            opened = func.decompose(*args, **kwargs or {})
            if opened is not NotImplemented:
                return opened
        name = func.overloadpacket.__name__
        self.launches += not (func.is_view or "empty" in name or name == "_unsafe_view")
        # A tensor that is made from a list is copied from unpinned memory, which waits.
        self.waits += name in ("_local_scalar_dense", "nonzero", "lift_fresh")
        return func(*args, **kwargs or {})


def triton_kernels() -> dict[str, Any]:
    modules = (attention, experts, layers, quantized, recurrence, sampling)
    found = {name: value for module in modules for name, value in vars(module).items()}
    return {name: kernel for name, kernel in found.items() if name.endswith("_kernel")}


@contextmanager
def stubbed_kernels(on_launch: Callable[[str, dict[str, Any]], object]) -> Iterator[None]:
    random = np.random.default_rng(0)

    def stub(name: str) -> Callable[..., None]:
        def run(grid: object, warmup: bool, **arguments: Any) -> None:
            on_launch(name, arguments)
            if name == "sample_kernel":
                tokens = arguments["tokens"].numpy()
                tokens[:] = random.integers(5, 300, len(tokens))

        return run

    with ExitStack() as patches:
        for name, kernel in triton_kernels().items():
            patches.enter_context(mock.patch.object(kernel, "run", stub(name)))
        yield


def make_engine(
    family: str, layers: int, small: bool, with_adapters: bool = True
) -> tuple[ContinuousEngine, list[LoweredAdapter]]:
    """With six LoRAs, a DoRA and an IA3. On a mixture, one of the LoRAs is on the experts."""
    options = {"num_hidden_layers": layers, "vocab_size": 320, **FAMILIES[family]}
    if "layer_types" in options:
        options["layer_types"] = (options["layer_types"] * layers)[:layers]
    config = AutoConfig.for_model(family, **options | (_SMALL if small else {}))
    base = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    targets = tiny.linear_targets(base)
    lora = tiny.lora(r=16, target_modules=targets)
    configs = [
        *[lora] * 5,
        tiny.lora_on_experts(base) if stacked_experts(base) else lora,
        replace(lora, use_dora=True),
        peft.IA3Config(target_modules=targets, feedforward_modules=_down_projections(targets)),
    ]
    adapters = [
        adapter_of(tiny.trained(make_view(base), each), base) for each in configs if with_adapters
    ]
    engine_options = EngineOptions(
        context_length=512, max_rows=16, kv_tokens=2048, speculation=False
    )
    return unchecked(base, engine_options, gpu_kernels), adapters


def _down_projections(names: list[str]) -> list[str]:
    return [name for name in names if name.endswith("down_proj")]


def count_step(family: str, rows: int, small: bool) -> Counts:
    """A layer's launches are the mean over one round of the family's kinds of layers."""
    period = len(FAMILIES[family].get("layer_types", [None]))

    def measure(layers: int) -> tuple[int, int, int]:
        counter = _Counter()
        tolist = torch.Tensor.tolist

        def read_back(tensor: torch.Tensor) -> Any:
            counter.waits += 1
            return tolist(tensor)

        with stubbed_kernels(lambda *_: setattr(counter, "launches", counter.launches + 1)):
            engine, adapters = make_engine(family, layers, small)
            batch = [make_row(adapters[i % 8], [5, 6], 9, **SAMPLED) for i in range(rows)]
            for row in batch:
                engine.add(row)
            engine.step()
            counter.launches = 0
            with counter, mock.patch.object(torch.Tensor, "tolist", read_back):
                engine.step()
            step = counter.launches
            waits = counter.waits
            logits = torch.zeros(rows, 320)
            with counter:
                choose([row.task.sampler for row in batch], logits, engine.model.kernels)
        return step, counter.launches - step, waits

    one, _, _ = measure(period)
    more, to_sample, waits = measure(2 * period)
    return Counts((more - one) / period, to_sample, waits)


def layout_seconds(longest: int) -> float:
    """Python's work to lay out a decode step of 64 rows, one of which has this many tokens."""
    with stubbed_kernels(lambda *_: None):
        engine, adapters = make_engine("mistral", layers=1, small=True)
    placed = engine.runner.adapters.fetch(adapters[:1]) * 64
    times = []
    blocks = [list(range(blocks_for(length))) for length in (longest, *[200] * 63)]
    chunks = [
        Chunk(
            adapter=adapters[0].digest,
            tokens=[5],
            start=32 * len(table) - 1,
            slot=slot,
            blocks=table,
            outputs=1,
        )
        for slot, table in enumerate(blocks)
    ]
    tables = BlockTables(64, blocks_for(longest), [0], torch.device("cpu"))
    for _ in range(200):
        began = time.perf_counter()
        Batch(chunks, placed, tables, engine.model.kernels.tile_sizes)
        times.append(time.perf_counter() - began)
        chunks = [replace(chunk, known_blocks=len(chunk.blocks)) for chunk in chunks]
    return statistics.median(times)


def launches() -> Iterator[Figures]:
    for family in FAMILIES:
        yield {"family": family, **asdict(count_step(family, rows=16, small=True))}
    for longest in (200, 16_000):
        yield {"longest_of_64_rows": longest, "layout_ms": 1000 * layout_seconds(longest)}

"""Time what users meet on a GPU, on random models that are loaded from disk. Then run its tests.

It needs torch, triton, transformers, peft, psutil and pytest: no Ray, and no download. Each part
runs in a process of its own, under a time limit, so one that fails or hangs spares the others.
`--small` rehearses it on tiny models, on any machine.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import peft
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks import record
from benchmarks.fixtures import OUTPUT, eight_methods
from benchmarks.machine import best_seconds, read_bytes_per_s
from benchmarks.steps import Steps
from benchmarks.workloads import SAMPLING
from serve_app.adapters.adapter import base_adapter
from serve_app.base.experts import stacked_experts
from serve_app.base.load import load_base
from serve_app.base.quantized.parameter import weight_bytes
from serve_app.base.views import CopyOnWrite, make_view
from serve_app.engine.options import EngineOptions
from serve_app.engine.process import prepare_for_gpus, release_freed_memory
from serve_app.files.locate import locate
from tests.support import tiny
from tests.support.bare import adapter_of, started

_ROWS = 16
_MANY_ROWS = 128
_ADAPTERS = 8
_STEPS = 32
_ALL_SECONDS = 460
_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

# Each is a default config, which has a real model's widths, with these changes.
_MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "mistral": ("mistral", {"sliding_window": None}),
    "qwen3_5": ("qwen3_5_text", {"num_hidden_layers": 8, "vocab_size": 32000}),
    "qwen3_moe": ("qwen3_moe", {"num_hidden_layers": 4, "vocab_size": 32000}),
}

Timings = Iterator[tuple[str, float]]


def _from_disk(family: str, folder: Path, small: bool, quantization: str | None = None) -> Any:
    """As a replica loads it. The parts of one run share the saved model."""
    saved = folder / family
    if not saved.exists():
        _random_model(family, small).save_pretrained(saved)
        release_freed_memory()
    return load_base(locate(str(saved)), int(_DEVICE == "cuda"), "auto", quantization).model


def _random_model(family: str, small: bool) -> Any:
    if small:
        return tiny.make_model(family, max_position_embeddings=2048)
    kind, changes = _MODELS[family]
    with torch.device(_DEVICE):
        config = AutoConfig.for_model(kind, **changes)
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def _lora(model: Any) -> peft.LoraConfig:
    if stacked_experts(model):
        return tiny.lora_on_experts(model)
    return tiny.lora(r=16, lora_alpha=32, target_modules=tiny.linear_targets(model))


def _lowered(engine: Any, model: Any, config: Any, seed: int) -> Any:
    if getattr(config, "init_lora_weights", None) == "pissa":
        config.init_lora_weights = "pissa_niter_2"  # a full SVD of every layer takes minutes
    view = make_view(model)
    with CopyOnWrite(view), torch.device(model.device):
        trained = tiny.trained(view, config, seed, 0.002)
    return engine.model.modules.pack(adapter_of(trained, model))


def _started(model: Any, context: int) -> tuple[Any, list[Any]]:
    kv_tokens = max(2 * context, 256 * _MANY_ROWS)
    options = EngineOptions(context, max_rows=_MANY_ROWS, kv_tokens=kv_tokens, speculation=False)
    engine = started(model, options)
    print(f"Continuous engine: {engine.reason}. Memory {engine.limits.memory_plan}.", flush=True)
    return engine, [_lowered(engine, model, _lora(model), seed) for seed in range(_ADAPTERS)]


def _usual_steps(timer: Steps) -> Timings:
    yield "one row decoding", timer.decode_ms(1)
    yield "16 rows decoding", timer.decode_ms(_ROWS)
    yield "128 rows decoding", timer.decode_ms(_MANY_ROWS)
    yield "a prompt of 200 tokens beside 16 rows", timer.prompt_ms(200, beside_rows=_ROWS)
    yield "a prompt of 2,000 tokens", timer.prompt_ms(2000)


def dense(folder: Path, small: bool) -> Timings:
    model = _from_disk("mistral", folder, small)
    yield (
        "reading the weights once",
        1000 * weight_bytes(model) / read_bytes_per_s(_DEVICE),
    )
    longest = 2048 if small else 32768
    engine, loras = _started(model, 2 * longest)
    timer = Steps(engine, loras, _STEPS)
    yield from _usual_steps(timer)
    yield "one row of the base decoding", Steps(engine, [base_adapter(model)], _STEPS).decode_ms(1)
    yield "128 rows decoding, the card's own time", timer.card_ms(_MANY_ROWS)
    with mock.patch.object(engine.model.kernels, "runs_late", False):
        yield "128 rows decoding, without the overlap", timer.decode_ms(_MANY_ROWS)
    yield "16 rows sampling", timer.decode_ms(_ROWS, do_sample=True, **SAMPLING)
    for tokens in (longest // 4, longest):
        yield f"a prompt of {tokens:,} tokens", timer.prompt_ms(tokens, repeats=1)
    yield f"one row decoding after {longest:,} tokens", timer.decode_ms(1, longest)
    yield "a one-token prompt", timer.first_token_ms(loras[0], 1)
    engine.forget(loras[0])
    yield "the same, with its adapter not on the card", timer.first_token_ms(loras[0], 1)
    methods = [_lowered(engine, model, each, seed) for seed, each in enumerate(eight_methods())]
    yield "16 rows of 8 methods decoding", Steps(engine, methods, _STEPS).decode_ms(_ROWS)


def _usual(family: str, quantization: str | None = None) -> Callable[[Path, bool], Timings]:
    def part(folder: Path, small: bool) -> Timings:
        model = _from_disk(family, folder, small, quantization)
        return _usual_steps(Steps(*_started(model, 8192), _STEPS))

    return part


def padded_peft(folder: Path, small: bool) -> Timings:
    model = _from_disk("mistral", folder, small)
    config = _lora(model)
    config.task_type = "CAUSAL_LM"
    with torch.device(model.device):
        adapted = peft.get_peft_model(model, config, "a0")
        for index in range(1, _ADAPTERS):
            adapted.add_adapter(f"a{index}", config)
    prompts = torch.randint(3, 300, (_ROWS, 180), device=model.device)
    names = {"adapter_names": [f"a{index % _ADAPTERS}" for index in range(_ROWS)]}
    for name, ids, mixed in (("one row", prompts[:1], {}), ("16 rows", prompts, names)):
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "pad_token_id": 0}

        def generate(count: int, inputs: dict[str, Any] = inputs | mixed) -> object:
            return adapted.eval().generate(**inputs, max_new_tokens=count, min_new_tokens=count)

        long, short = (best_seconds(lambda n=count: generate(n), 1) for count in (_STEPS + 1, 1))
        yield f"{name} decoding", 1000 * (long - short) / _STEPS


# With the most seconds that each may take.
_PARTS = {
    "dense": (dense, 170),
    "hybrid": (_usual("qwen3_5"), 70),
    "mixture": (_usual("qwen3_moe"), 70),
    "peft": (padded_peft, 50),
    "4-bit": (_usual("mistral", "4bit"), 60),
    "int4": (_usual("mistral", "int4"), 70),
    "int8": (_usual("mistral", "int8"), 70),
    "int4 mixture": (_usual("qwen3_moe", "int4"), 70),
}


def _run_part(part: str, folder: Path, small: bool) -> None:
    card = "CPU"
    if _DEVICE == "cuda":
        prepare_for_gpus()
        card = torch.cuda.get_device_name()
    timings = _PARTS[part][0](folder, small)
    figures = ({"card": card, "part": part, "timed": name, "ms": ms} for name, ms in timings)
    with torch.no_grad():
        record.append("gpu", figures, folder / "rehearsal.jsonl" if small else record.RECORD)


def _run_all(folder: str) -> list[str]:
    """Returns the parts that failed. The tests get the time that is left."""
    commands = {
        part: (["benchmarks.gpu", "--part", part, "--folder", folder, *sys.argv[1:]], seconds)
        for part, (_, seconds) in _PARTS.items()
    }
    tests = ["pytest", "-q", "tests/gpu", "-k", "not real_cards and not counts"]
    commands["tests"] = (tests, _ALL_SECONDS)
    failed = []
    end = time.monotonic() + _ALL_SECONDS
    for part, (command, most_seconds) in commands.items():
        seconds = max(1, min(most_seconds, end - time.monotonic()))
        try:
            subprocess.run([sys.executable, "-m", *command], check=True, timeout=seconds)
        except subprocess.SubprocessError as error:
            print(f"The part {part!r} failed: {error}", flush=True)
            failed.append(part)
    return failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--part", choices=_PARTS, help="run only this, in this process")
    parser.add_argument("--folder", type=Path, help="where a part finds or saves its model")
    arguments = parser.parse_args()
    if not arguments.small and _DEVICE != "cuda":
        raise SystemExit("torch sees no GPU.")
    OUTPUT.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=OUTPUT) as folder:
        if arguments.part:
            _run_part(arguments.part, arguments.folder or Path(folder), arguments.small)
        elif failed := _run_all(folder):
            raise SystemExit(f"Failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()

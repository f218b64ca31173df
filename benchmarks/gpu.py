"""Time decoding on a random-weight model of Mistral-7B's shape, then run the GPU tests.

It needs torch, triton, transformers, peft, psutil and pytest: no Ray, and no download. Each part
runs in a process of its own, under a time limit, so one that fails or hangs spares the others.
`--small` rehearses it on a tiny model, on any machine.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import peft
import torch
from transformers import AutoModelForCausalLM, GenerationConfig, MistralConfig

from benchmarks.fixtures import eight_methods
from benchmarks.machine import best_seconds, read_bytes_per_s
from benchmarks.workloads import SAMPLING
from serve_app.base.views import CopyOnWrite, make_view
from serve_app.engine.options import EngineOptions
from serve_app.engine.process import prepare_for_gpus
from tests.support import tiny
from tests.support.bare import adapter_of, make_row, started

ROWS = 16
ADAPTERS = 8
PROMPT_TOKENS = 256
STEPS = 32
_ALL_SECONDS = 460
_MOST_SECONDS = {"engine": 190, "peft": 70, "transformers": 70, "tests": 200}

Report = Callable[[str, int, float], None]


def _lora() -> peft.LoraConfig:
    return tiny.lora(r=16, lora_alpha=32, task_type="CAUSAL_LM")


def _step_seconds(generate: Callable[[int], object]) -> float:
    """With the prompt's cost taken out."""
    long, short = (best_seconds(lambda n=count: generate(n), 1) for count in (STEPS + 1, 1))
    return (long - short) / STEPS


def time_engine(model: Any, prompts: torch.Tensor, report: Report) -> None:
    options = EngineOptions(512, max_rows=ROWS, kv_tokens=512 * ROWS, speculation=False)
    engine = started(model, options)
    print(f"Continuous engine: {engine.reason}. Memory {engine.limits.memory_plan}.", flush=True)

    def lowered(config: Any, seed: int) -> Any:
        if getattr(config, "init_lora_weights", None) == "pissa":
            config.init_lora_weights = "pissa_niter_2"  # a full SVD of every layer takes minutes
        view = make_view(model)
        with CopyOnWrite(view), torch.device(model.device):
            trained = tiny.trained(view, config, seed, 0.002)
        return engine.admit(adapter_of(trained, model), model).variants[0]

    def run(name: str, adapters: list[Any], **how: Any) -> None:
        rows = [
            make_row(adapters[i % ADAPTERS], p, 200, **how) for i, p in enumerate(prompts.tolist())
        ]
        for row in rows:
            engine.add(row)
        while any(len(row.task.answer) < 3 and not row.finished for row in rows):
            engine.step()
        began = time.perf_counter()
        tokens = sum(hasattr(event, "token") for _ in range(STEPS) for event in engine.step())
        if tokens != STEPS * ROWS:
            raise RuntimeError("Some rows failed.")
        report(name, ROWS, (time.perf_counter() - began) / STEPS)
        for row in rows:
            row.cancelled = True
        engine.step()

    loras = [lowered(_lora(), seed) for seed in range(ADAPTERS)]
    run("ours, 8 LoRAs", loras)
    run("ours, 8 LoRAs, sampled", loras, do_sample=True, **SAMPLING)
    run("ours, 8 methods", [lowered(each, seed) for seed, each in enumerate(eight_methods())])


def time_peft(model: Any, prompts: torch.Tensor, report: Report) -> None:
    with torch.device(model.device):
        adapted = peft.get_peft_model(model, _lora(), "a0").eval()
        for index in range(1, ADAPTERS):
            adapted.add_adapter(f"a{index}", _lora())
    names = {"adapter_names": [f"a{index % ADAPTERS}" for index in range(ROWS)]}
    for name, ids, mixed in (("one row", prompts[:1], {}), ("padded, 8 LoRAs", prompts, names)):
        inputs = {
            "input_ids": ids,
            "attention_mask": torch.ones_like(ids),
            "pad_token_id": 0,
            **mixed,
        }

        def generate(count: int, inputs: dict[str, Any] = inputs) -> object:
            return adapted.eval().generate(**inputs, max_new_tokens=count, min_new_tokens=count)

        report(f"PEFT, {name}", len(ids), _step_seconds(generate))


def time_transformers(model: Any, prompts: torch.Tensor, report: Report) -> None:
    from transformers import ContinuousBatchingConfig

    def generate(count: int) -> None:
        config = GenerationConfig(max_new_tokens=count, do_sample=False, eos_token_id=-1)
        batching = ContinuousBatchingConfig(num_blocks=64, max_batch_tokens=2048)
        outputs = model.generate_batch(prompts.tolist(), config, batching, progress_bar=False)
        if [len(each.generated_tokens) for each in outputs.values()] != [count] * ROWS:
            raise RuntimeError("Some rows failed.")

    report("transformers' batching, no adapter", ROWS, _step_seconds(generate))


PARTS = {"engine": time_engine, "peft": time_peft, "transformers": time_transformers}


@torch.no_grad()
def run_part(part: str, small: bool) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if small:
        model = tiny.make_model("mistral", sliding_window=None).to(device)
    else:
        prepare_for_gpus()  # as a replica does
        dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16
        with torch.device(device):  # the config's defaults are Mistral-7B's
            model = AutoModelForCausalLM.from_config(MistralConfig(), dtype=dtype).eval()
    limit = model.get_memory_footprint() / read_bytes_per_s(device)

    def report(name: str, rows: int, step: float) -> None:
        figures = f"{1000 * step:8.2f} ms a step{rows / step:9.0f} tokens/s{step / limit:7.2f}x"
        print(f"{name:36}{figures}", flush=True)

    if part == "engine":
        print(torch.cuda.get_device_name() if device == "cuda" else "CPU", model.dtype)
        report("reading the weights once", ROWS, limit)
    prompts = torch.randint(3, model.config.vocab_size, (ROWS, PROMPT_TOKENS), device=device)
    PARTS[part](model.requires_grad_(False), prompts, report)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--part", choices=PARTS, help="run only this, in this process")
    arguments = parser.parse_args()
    if not (arguments.small or torch.cuda.is_available()):
        raise SystemExit("torch sees no GPU.")
    if arguments.part:
        run_part(arguments.part, arguments.small)
        return
    commands = {part: ["benchmarks.gpu", "--part", part, *sys.argv[1:]] for part in PARTS}
    commands["tests"] = ["pytest", "-q", "tests/gpu", "-k", "not real_cards and not counts"]
    failed = []
    end = time.monotonic() + _ALL_SECONDS
    for part, command in commands.items():
        seconds = max(1, min(_MOST_SECONDS[part], end - time.monotonic()))
        try:
            subprocess.run([sys.executable, "-m", *command], check=True, timeout=seconds)
        except subprocess.SubprocessError as error:
            print(f"The part {part!r} failed: {error}", flush=True)
            failed.append(part)
    raise SystemExit(f"Failed: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()

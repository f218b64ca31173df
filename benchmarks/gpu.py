"""Run the GPU tests, then time decoding on a random-weight model of Mistral-7B's shape.

It needs torch, triton, transformers, peft, psutil and pytest: no Ray, and no download.
`--small` rehearses it on a tiny model, on any machine.
"""

import argparse
import subprocess
import sys
import time
from typing import Any

import peft
import torch
from transformers import AutoModelForCausalLM, MistralConfig

from benchmarks.machine import best_seconds, read_bytes_per_s
from serve_app.artifacts.views import make_view
from serve_app.engine.assembly import ContinuousOptions, build_continuous
from tests.support import tiny
from tests.support.bare import adapter_of, make_row

ROWS, ADAPTERS, PROMPT_TOKENS, STEPS = 16, 8, 256, 32


def _lora() -> peft.LoraConfig:
    return tiny.lora(r=16, lora_alpha=32, task_type="CAUSAL_LM")


def with_adapters(model: Any) -> Any:
    config = _lora()
    adapted = peft.get_peft_model(make_view(model), config, "a0")
    for index in range(1, ADAPTERS):
        adapted.add_adapter(f"a{index}", _lora())
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:
            torch.nn.init.normal_(parameter, std=0.01)
    return adapted.eval()


def peft_step_seconds(adapted: Any, prompts: torch.Tensor) -> float:
    """`generate` with a prompt's cost taken out. Rows of several adapters use `adapter_names`."""
    names = [f"a{index % ADAPTERS}" for index in range(len(prompts))]
    mixed = {"adapter_names": names} if len(names) > 1 else {}

    def seconds(count: int) -> float:
        lengths = {"max_new_tokens": count, "min_new_tokens": count, "pad_token_id": 0}
        inputs = {"input_ids": prompts, "attention_mask": torch.ones_like(prompts)}
        return best_seconds(lambda: adapted.generate(**inputs, **lengths, **mixed), 2)

    return (seconds(STEPS + 1) - seconds(1)) / STEPS


def engine_step_seconds(model: Any, prompts: torch.Tensor) -> float:
    options = ContinuousOptions(context_length=512, kv_tokens=512 * ROWS, speculation=False)
    engine, reason = build_continuous(model, options)
    print(f"Continuous engine: {reason}.")
    loras = (tiny.trained(make_view(model), _lora(), seed, 0.01) for seed in range(ADAPTERS))
    adapters = [adapter_of(lora, model) for lora in loras]
    rows = [make_row(adapters[i % ADAPTERS], p, 200) for i, p in enumerate(prompts.tolist())]
    for row in rows:
        engine.add(row)
    while any(len(row.answer) < 3 and not row.finished for row in rows):  # prefill and recording
        engine.step()
    began = time.perf_counter()
    tokens = sum(hasattr(event, "token") for _ in range(STEPS) for event in engine.step())
    if tokens != STEPS * ROWS:
        raise SystemExit("Some rows failed.")
    return (time.perf_counter() - began) / STEPS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true")
    small = parser.parse_args().small
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if small:
        model = tiny.make_model("mistral").to(device)
    elif device == "cpu":
        raise SystemExit("torch sees no GPU.")
    else:
        subprocess.run([sys.executable, "-m", "pytest", "-q", "tests/gpu"], check=True)
        dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16
        with torch.device(device):  # the config's defaults are Mistral-7B's
            model = AutoModelForCausalLM.from_config(MistralConfig(), dtype=dtype).eval()

    adapted = with_adapters(model)
    prompts = torch.randint(3, model.config.vocab_size, (ROWS, PROMPT_TOKENS), device=device)
    limit = model.get_memory_footprint() / read_bytes_per_s(device)
    steps = {
        "reading the weights once": (ROWS, limit),
        "PEFT, one request at a time": (1, peft_step_seconds(adapted, prompts[:1])),
        "PEFT, padded and mixed": (ROWS, peft_step_seconds(adapted, prompts)),
        "continuous engine": (ROWS, engine_step_seconds(model, prompts)),
    }
    print(torch.cuda.get_device_name() if device == "cuda" else "CPU", model.dtype)
    for name, (rows, step) in steps.items():
        print(
            f"{name:30}{1000 * step:8.2f} ms a step{rows / step:9.0f} tokens/s{step / limit:7.2f}x"
        )


if __name__ == "__main__":
    main()

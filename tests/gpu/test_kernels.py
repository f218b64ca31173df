"""The GPU path through the engine: on a card if there is one, else in Triton's interpreter."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from serve_app.engine.backend import PLAIN
from serve_app.engine.gpu import graphs, kernels
from serve_app.engine.runner import Runner
from serve_app.engine.scheduler import Scheduler
from triton.runtime.interpreter import interpreter_builder

from serve_app.engine.assembly import ContinuousOptions, build_continuous
from serve_app.engine.batching.blocks import BlockPool
from serve_app.engine.continuous import ContinuousEngine
from tests.support import tiny
from tests.support.bare import finish, make_row, weights_of

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
OPTIONS = ContinuousOptions(context_length=128, kv_tokens=512, step_tokens=24)
PROMPTS = [list(range(5, 35)), [9, 8, 7], list(range(60, 80))]


@pytest.fixture(autouse=True)
def no_unused_overflow_checks(monkeypatch):
    """Much of the interpreter's time goes to these, and it only asserts them in its debug mode."""
    options = replace(interpreter_builder.options, sanitize_overflow=False)
    monkeypatch.setattr(interpreter_builder, "options", options)


class EagerRecorder:
    """Replays on the recorded inputs, as a CUDA graph does, but by running the pass again."""

    def __call__(self, run, strict):
        return run


def mixed_batch(architecture, backend, count=3, probe=DEVICE != "cpu", **changes):
    """The probe would double a test's time in the interpreter."""

    def model():
        return tiny.make_model(architecture, **changes).to(DEVICE)

    adapted = [tiny.trained(model(), tiny.lora(r=rank), rank) for rank in (3, 20)] + [model()]
    if probe:
        engine, reason = build_continuous(model(), OPTIONS, [backend])
        assert backend.name in reason
    else:
        scheduler = Scheduler(BlockPool(16), 8, 2, OPTIONS.step_tokens, reuse=True)
        engine = ContinuousEngine(Runner(model(), backend, 2, 16), scheduler)
    pairs = list(zip(adapted, PROMPTS, strict=True))
    rows = [make_row(weights_of(each), prompt, count) for each, prompt in pairs]
    return engine, rows, [tiny.generate(m, p, count, eos_token_id=None) for m, p in pairs]


@pytest.mark.parametrize("architecture", ["mistral", "qwen3", "gpt2", "gemma2"])
def test_the_kernels_give_pefts_tokens(architecture, monkeypatch):
    """A window that is one token too wide leaves these tokens the same, but not the logits."""
    engine, rows, expected = mixed_batch(architecture, kernels.TRITON)
    runners = engine.runner.run, Runner(tiny.make_model(architecture).to(DEVICE), PLAIN, 2, 16).run
    steps = []

    def run_both(chunks):
        steps.append([run(chunks) for run in runners])
        return steps[-1][0].clone()

    monkeypatch.setattr(engine.runner, "run", run_both)
    assert finish(engine, rows) == expected
    ours, plain = map(torch.cat, zip(*steps, strict=True))
    torch.testing.assert_close(ours, plain, atol=1e-3, rtol=0)


def test_recorded_decode_steps_give_pefts_tokens(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(graphs, "CudaRecorder", EagerRecorder)
    backend = replace(kernels.TRITON, graphs=True)
    engine, rows, expected = mixed_batch("llama", backend, count=6, probe=True)
    assert finish(engine, rows) == expected
    assert engine.runner.graphs.recorded > 1


def test_launches_do_not_grow_with_adapters(monkeypatch):
    engine, rows, _ = mixed_batch("llama", kernels.TRITON, num_hidden_layers=1)
    launches = []
    for name in ("decode_attention_kernel", "lora_shrink_kernel", "lora_expand_kernel"):
        kernel = getattr(kernels, name)
        monkeypatch.setattr(
            kernel, "run", lambda *a, run=kernel.run, **k: launches.append(1) or run(*a, **k)
        )
    counts = []
    for batch in (rows[:1], rows):
        launches.clear()
        finish(engine, [make_row(row.weights, [5], 1) for row in batch])
        counts.append(len(launches))
    assert counts == [1 + 2 * 7] * 2


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        (replace(PLAIN, name="wrong", lora=lambda layout: lambda *_: None), "differ from PEFT's"),
        (replace(PLAIN, name="raising", decode_attention=lambda layout: 1 / 0), "ZeroDivision"),
    ],
)
def test_the_probe_falls_back_and_says_why(broken, cause, caplog):
    _, reason = build_continuous(tiny.make_model().to(DEVICE), OPTIONS, [broken, PLAIN])
    assert PLAIN.name in reason
    assert cause in caplog.text


@pytest.mark.parametrize("bits", ["8bit", "4bit"])
def test_the_kernels_on_a_quantized_base(base, adapters, bits):
    pytest.importorskip("bitsandbytes")
    from transformers import BitsAndBytesConfig

    config = BitsAndBytesConfig(**{f"load_in_{bits}": True})
    loading = {"quantization_config": config, "device_map": DEVICE}
    reference = tiny.Reference(base, adapters["one"], **loading)
    engine, _ = build_continuous(tiny.load_model(base, **loading), OPTIONS, [kernels.TRITON])
    row = make_row(weights_of(reference.model), PROMPTS[1], 3)
    assert finish(engine, [row]) == [reference.tokens(PROMPTS[1], 3, eos_token_id=None)]


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_card_takes_the_fastest_path(dtype):
    _, reason = build_continuous(tiny.make_model("mistral").to(DEVICE, dtype), OPTIONS)
    assert "CUDA graphs" in reason


def test_the_kernels_compile_for_real_cards(tmp_path):
    env = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.gpu.compile_kernels"]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.split() == [f"sm_{card}" for card in (75, 80, 90) for _ in range(3)]

"""The GPU path through the engine: on a card if there is one, else in Triton's interpreter."""

import copy
import os
import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch

pytest.importorskip("triton")

from triton.runtime.interpreter import interpreter_builder

from serve_app.engine.assembly import assemble, build_continuous, gpu_kernels, plain_kernels
from serve_app.engine.kernels.gpu import kernels, programs
from serve_app.engine.kernels.plain import Kernels
from serve_app.engine.model.runner import Model
from tests.support import tiny
from tests.support.bare import adapter_of, finish, make_row
from tests.support.kernels import OPTIONS, PROMPTS, compare_with_plain_kernels, tiers

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def no_unused_overflow_checks(monkeypatch):
    """Much of the interpreter's time goes to these, and it only asserts them in its debug mode."""
    options = replace(interpreter_builder.options, sanitize_overflow=False)
    monkeypatch.setattr(interpreter_builder, "options", options)


@pytest.fixture
def graph_kernels(monkeypatch):
    """Without a card, a replay runs the pass again on the recorded tensors, as a graph would."""
    if DEVICE == "cpu":
        monkeypatch.setattr(kernels, "CudaRecorder", lambda: lambda run: run)
    return partial(gpu_kernels, graphs=True)


@pytest.mark.parametrize("architecture", ["mistral", "qwen3", "gpt2", "gemma2"])
def test_the_kernels_give_pefts_tokens_and_the_plain_kernels_logits(architecture):
    compare_with_plain_kernels(architecture, gpu_kernels, DEVICE)


def test_one_recorded_step_serves_every_lowered_adapter(graph_kernels):
    base = tiny.make_model().to(DEVICE)
    engine, reason = build_continuous(base, replace(OPTIONS, speculation=False), [graph_kernels])
    assert "graphs" in reason
    models = tiers("llama", DEVICE)
    for names in (["lora", "dora", "base"], ["norms", "tokens", "prefix"]):
        rows = [make_row(adapter_of(models[name], base), PROMPTS[1], 4) for name in names]
        expected = [tiny.generate(models[name], PROMPTS[1], 4, eos_token_id=None) for name in names]
        assert finish(engine, rows) == expected
    assert engine.runner.graphs.recorded <= 3  # one for each of 1, 2 and 4 tokens


def test_a_recorded_step_verifies_drafts(graph_kernels):
    base = tiny.make_model(num_hidden_layers=1).to(DEVICE)
    engine = assemble(Model(base, graph_kernels(base)), OPTIONS)
    expected = tiny.generate(base, PROMPTS[1], 6, eos_token_id=None)
    for _ in range(2):
        assert finish(engine, [make_row(adapter_of(base, base), PROMPTS[1], 6)]) == [expected]
    assert engine.stats().batch.draft_tokens_accepted


def test_launches_do_not_grow_with_adapters(monkeypatch):
    base = tiny.make_model(num_hidden_layers=1).to(DEVICE)
    engine, launches = assemble(Model(base, gpu_kernels(base)), OPTIONS), []
    configs = [tiny.lora(r=3), tiny.lora(r=20), tiny.lora(use_dora=True)]
    adapters = [adapter_of(tiny.trained(copy.deepcopy(base), c), base) for c in configs]
    for name in ("decode_attention_kernel", "scale_kernel", "shrink_kernel", "expand_kernel"):
        kernel = getattr(programs, name)
        monkeypatch.setattr(
            kernel, "run", lambda *a, run=kernel.run, **k: launches.append(1) or run(*a, **k)
        )
    counts = []
    for batch in (adapters[:1], adapters):
        launches.clear()
        finish(engine, [make_row(adapter, [5], 1) for adapter in batch])
        counts.append(len(launches))
    assert counts == [1 + 3 + 2 * 4] * 2


class WithoutAdapters(Kernels):
    def project(self, x, linear, batch):
        return linear.product(x)


class Raising(Kernels):
    def attend(self, *_, **__):
        return 1 / 0


@pytest.mark.parametrize(
    ("broken", "cause"), [(WithoutAdapters, "differ from PEFT's"), (Raising, "ZeroDivision")]
)
def test_the_probe_falls_back_and_says_why(broken, cause, caplog):
    candidates = [lambda base: broken(base.dtype, base.device), plain_kernels]
    engine, _ = build_continuous(tiny.make_model().to(DEVICE), OPTIONS, candidates)
    assert type(engine.model.kernels) is Kernels
    assert cause in caplog.text


@pytest.mark.parametrize("bits", ["8bit", "4bit"])
def test_the_kernels_on_a_quantized_base(base, adapters, bits):
    pytest.importorskip("bitsandbytes")
    from transformers import BitsAndBytesConfig

    config = BitsAndBytesConfig(**{f"load_in_{bits}": True})
    loading = {"quantization_config": config, "device_map": DEVICE}
    reference = tiny.Reference(base, adapters["one"], **loading)
    model = tiny.load_model(base, **loading)
    engine, _ = build_continuous(model, OPTIONS, [gpu_kernels])
    row = make_row(adapter_of(reference.model, model), PROMPTS[1], 3)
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
    assert done.stdout.split() == [f"sm_{card}" for card in (75, 80, 90) for _ in range(4)]

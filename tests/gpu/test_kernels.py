"""The GPU path through the engine: on a card if there is one, else in Triton's interpreter."""

import copy
import inspect
import os
import re
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from functools import partial

import pytest
import torch

pytest.importorskip("triton")

import triton.language as tl
from triton.runtime.interpreter import interpreter_builder

from benchmarks import launches
from serve_app.engine import assembly
from serve_app.engine.assembly import assemble, build_continuous, gpu_kernels, plain_kernels
from serve_app.engine.kernels.gpu import kernels
from serve_app.engine.kernels.plain.kernels import Draw, Kernels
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


@pytest.fixture(autouse=True)
def short_splits(monkeypatch):
    """So that these short contexts are split too, and the interpreter has few programs to run."""
    monkeypatch.setattr(kernels.GpuKernels, "context_splits", 2)
    monkeypatch.setattr(kernels.GpuKernels, "least_split_blocks", 1)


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
    models, replayed, replay = tiers("llama", DEVICE), [], engine.runner.graphs.replay
    engine.runner.graphs.replay = lambda *a: replayed.append(replay(*a)) or replayed[-1]
    for names in (["lora", "dora", "base"], ["norms", "tokens", "prefix", "ia3"]):
        rows = [make_row(adapter_of(models[name], base), PROMPTS[1], 4) for name in names]
        expected = [tiny.generate(models[name], PROMPTS[1], 4, eos_token_id=None) for name in names]
        assert finish(engine, rows) == expected
        assert replayed[-1] is not None


def test_a_recorded_step_verifies_drafts(graph_kernels):
    base = tiny.make_model(num_hidden_layers=1).to(DEVICE)
    engine = assemble(Model(base, graph_kernels(base)), OPTIONS)
    expected = tiny.generate(base, PROMPTS[1], 6, eos_token_id=None)
    for _ in range(2):
        assert finish(engine, [make_row(adapter_of(base, base), PROMPTS[1], 6)]) == [expected]
    assert engine.stats().batch.draft_tokens_accepted


def test_a_step_meets_its_counts():
    """At a small width: none of the counts depends on it."""
    few, many = (launches.count_step(rows, layers=2, small=True) for rows in (8, 16))
    assert few == many
    assert few.launches_per_layer <= 20
    assert few.operations_to_sample <= 40
    assert few.waits == 1


def test_traffic_compiles_nothing_that_start_up_has_not(monkeypatch):
    """Triton compiles again for new constants, dtypes, alignments, and integers of a new kind."""
    seen = set()

    def kind_of(value, is_constant, is_specialized):
        if isinstance(value, torch.Tensor):
            return value.dtype, value.data_ptr() % 16
        return value if is_constant else is_specialized and (value == 1, value % 16 == 0)

    for name, kernel in launches.triton_kernels().items():
        parameters = inspect.signature(kernel.fn).parameters.values()
        free = re.findall(r'"(\w+)"', inspect.getsource(kernel.fn).partition("def ")[0])

        def run(*arguments, name=name, parameters=parameters, free=free, **_):
            pairs = zip(parameters, arguments, strict=True)
            kinds = [kind_of(v, p.annotation is tl.constexpr, p.name not in free) for p, v in pairs]
            seen.add((name, *kinds))
            if name == "sample_kernel":
                arguments[3].fill_(5)

        monkeypatch.setattr(kernel, "run", run)
    models = tiers("qwen3", DEVICE)
    base = models["base"]
    engine = assemble(Model(base, gpu_kernels(base)), OPTIONS)
    at_start = set(seen)
    models["wide"] = tiny.trained(tiny.make_model("qwen3").to(DEVICE), tiny.lora(r=37))
    adapters = [adapter_of(model, base) for model in models.values()]
    rows = [make_row(a, [5] * (1 + 9 * i), 3 + i, do_sample=i % 2) for i, a in enumerate(adapters)]
    finish(engine, rows)
    assert seen == at_start


@pytest.mark.parametrize(("heads", "kv_heads"), [(6, 1), (4, 4)])
def test_other_groups_of_heads(heads, kv_heads):
    shape = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "hidden_size": 60}
    base = tiny.make_model(num_hidden_layers=1, head_dim=10, **shape).to(DEVICE)
    engine, _ = build_continuous(base, OPTIONS, [gpu_kernels])
    expected = tiny.generate(base, PROMPTS[0], 3, eos_token_id=None)
    assert finish(engine, [make_row(adapter_of(base, base), PROMPTS[0], 3)]) == [expected]


def test_fused_weights_are_held_once():
    base = tiny.make_model().to(DEVICE)
    before = copy.deepcopy(base.state_dict())
    Model(base, gpu_kernels(base))
    attention = base.model.layers[0].self_attn
    weights = (attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight)
    assert len({weight.untyped_storage().data_ptr() for weight in weights}) == 1
    torch.testing.assert_close(base.state_dict(), before, atol=0, rtol=0)


def test_sampling_keeps_the_distribution_and_each_rows_seed(monkeypatch):
    monkeypatch.setattr(kernels, "_VOCABULARY_TILE", 16)
    sample = gpu_kernels(tiny.make_model().to(DEVICE)).sample
    shares = torch.full([40], 0.1 / 36, device=DEVICE)
    shares[[3, 17, 30, 39]] = shares.new_tensor([0.4, 0.25, 0.15, 0.1])
    scores = 0.5 * shares.log().repeat(240, 1)
    draws = [
        Draw(40, 0.5, top_p=0.7, seed=2**64 - 1 - row // 8, step=row % 8) for row in range(240)
    ]
    tokens = [token for token, _ in sample(scores, draws)]
    assert Counter(tokens) == pytest.approx({3: 120, 17: 75, 30: 45}, abs=22)
    assert sample(scores[:1], draws[77:78])[0][0] == tokens[77]
    assert {
        token
        for token, _ in sample(scores[:30], [replace(d, top_p=1, min_p=0.5) for d in draws[:30]])
    } == {3, 17}
    scores[1, 20], scores[2] = torch.nan, -torch.inf
    special = [Draw(40), Draw(40, 1), Draw(40), Draw(3), Draw(40, 9, top_p=0)]
    assert [token for token, _ in sample(scores[:5], special)] == [3, -1, -1, 0, 3]


@pytest.mark.parametrize("faster", ["Triton kernels", "plain PyTorch"])
def test_before_ampere_the_faster_kernels_are_chosen(monkeypatch, faster):
    timer = assembly._step_seconds
    monkeypatch.setattr(assembly, "_lacks_tensor_cores", lambda _: True)
    monkeypatch.setattr(assembly, "_step_seconds", lambda model: model.kernels.name != faster)
    base = tiny.make_model(num_hidden_layers=1).to(DEVICE)
    engine, _ = build_continuous(base, OPTIONS, [gpu_kernels])
    assert engine.model.kernels.name == faster
    assert faster != "plain PyTorch" or timer(engine.model) > 0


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
    assert done.stdout.split() == [f"sm_{card}" for card in (75, 80, 90) for _ in range(10)]

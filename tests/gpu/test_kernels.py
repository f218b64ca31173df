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
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

import triton
import triton.language as tl
from transformers import AutoModel
from triton.runtime.interpreter import interpreter_builder

from benchmarks import launches
from serve_app.base.quantized.choice import layouts_in
from serve_app.base.quantized.parameter import QuantizedParameter
from serve_app.base.quantized.rounding import Rounding
from serve_app.engine.assembly import gpu_kernels, plain_kernels
from serve_app.engine.cache.storage import CacheSizes
from serve_app.engine.kernels.contract import Draw, Workload
from serve_app.engine.kernels.gpu import attention_launch, kernels
from serve_app.engine.kernels.gpu.recorder import CudaRecorder
from serve_app.engine.kernels.gpu.sampling import exponential_noise
from serve_app.engine.kernels.plain.kernels import PlainKernels
from serve_app.engine.model.runner import BatchedModel, Runner, RunnerLimits
from serve_app.engine.probe.checks import StartupProbe
from serve_app.engine.probe.graphs import drop_graphs_unless_they_match
from serve_app.engine.reference import peft_logits
from serve_app.engine.tasks.row import Turn, advance
from serve_app.errors import UnsupportedError
from tests.support import encoders, tiny
from tests.support.bare import adapter_of, finish, make_row, started, unchecked
from tests.support.kernels import (
    OPTIONS,
    PROMPTS,
    QUANTIZED,
    compare_with_plain_kernels,
    quantized_linear,
    random_quantized,
    tiers,
)

pytestmark = pytest.mark.compiles

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ON_A_CARD = [torch.bfloat16] if DEVICE == "cuda" else []  # the interpreter lacks it


@pytest.fixture(autouse=True)
def no_unused_overflow_checks(monkeypatch):
    """Much of the interpreter's time goes to these, and it only asserts them in its debug mode."""
    options = replace(interpreter_builder.options, sanitize_overflow=False)
    monkeypatch.setattr(interpreter_builder, "options", options)


@pytest.fixture(autouse=True)
def short_splits(monkeypatch):
    """So that these short contexts are split too, and the interpreter has few programs to run."""
    monkeypatch.setattr(attention_launch, "MOST_SPLITS", 2)
    monkeypatch.setattr(attention_launch, "LEAST_SPLIT_BLOCKS", 1)
    monkeypatch.setattr(kernels, "_VOCABULARY_SPLITS", 2)


class RunsAgain(CudaRecorder):
    """Without a card, a replay runs the pass again on the recorded tensors, as a graph would."""

    def record(self, run):
        return run


@pytest.fixture
def graph_kernels(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(kernels, "CudaRecorder", RunsAgain)
    return partial(gpu_kernels, graphs=True)


@pytest.mark.parametrize("architecture", ["mistral", "qwen3", "gpt2", "gemma2"])
def test_the_kernels_give_pefts_tokens_and_the_plain_kernels_logits(architecture):
    compare_with_plain_kernels(architecture, gpu_kernels, DEVICE)


def test_one_recorded_step_serves_every_lowered_adapter(graph_kernels):
    base = tiny.make_model().to(DEVICE)
    engine = started(base, replace(OPTIONS, speculation=False), graph_kernels)
    assert "graphs" in engine.reason
    models, replayed, find = tiers("llama", DEVICE), [], engine.runner.graphs.find
    engine.runner.graphs.find = lambda *a: replayed.append(find(*a)) or replayed[-1]
    for names in (["base"], ["lora", "dora", "base"], ["norms", "tokens", "prefix", "ia3"]):
        rows = [make_row(adapter_of(models[name], base), PROMPTS[1], 4) for name in names]
        expected = [tiny.generate(models[name], PROMPTS[1], 4, eos_token_id=None) for name in names]
        assert finish(engine, rows) == expected
    assert all(each is not None for each in replayed)
    assert {each.workload for each in replayed} == set(Workload)


def test_a_recorded_step_verifies_drafts(graph_kernels):
    base = tiny.make_model(num_hidden_layers=1).to(DEVICE)
    engine = unchecked(base, OPTIONS, graph_kernels)
    expected = tiny.generate(base, PROMPTS[1], 6, eos_token_id=None)
    for _ in range(2):
        assert finish(engine, [make_row(adapter_of(base, base), PROMPTS[1], 6)]) == [expected]
    assert engine.stats().batch.draft_tokens_accepted


@pytest.mark.parametrize(
    "architecture", ["qwen3_5", "granite4", "gpt_oss", "deepseek_v3", "gemma4", "llama4"]
)
def test_recurrences_experts_and_unusual_attention(architecture, graph_kernels):
    """Every step is replayed, so the padding is tested too."""
    changes = {"attention_chunk_size": 24} if architecture == "llama4" else {}
    only = ("lora", "experts")
    compare_with_plain_kernels(
        architecture, graph_kernels, DEVICE, 3, unchecked, only=only, **changes
    )


@pytest.mark.parametrize("architecture", ["qwen3_5", "granite4"])
def test_a_long_prompt_is_recurred_in_chunks_that_end_where_a_state_is_kept(architecture):
    """The second row goes on from the state that the first one kept, in the middle of its run."""
    base = tiny.make_model(architecture).to(DEVICE)
    engine = unchecked(base, replace(OPTIONS, step_tokens=128, speculation=False), gpu_kernels)
    for prompt in ([7] * 40 + list(range(10, 45)), [7] * 40 + list(range(10, 34)) + [5, 6]):
        row = make_row(adapter_of(base, base), prompt, 1, top_logprobs=0)
        engine.add(row)
        [update] = [event for _ in range(3) for event in engine.step()]
        expected = peft_logits(base, prompt)[-1].log_softmax(-1).max().item()
        assert update.token.logprob == pytest.approx(expected, abs=1e-3)
    assert engine.scheduler.reused_tokens == 64


def test_a_recorded_step_saves_a_state_after_each_token_of_a_draft(graph_kernels):
    base = tiny.make_model("qwen3_5").to(DEVICE)
    assert "graphs" in started(base, OPTIONS, graph_kernels).reason  # the probe refuses a draft


@pytest.mark.parametrize(
    ("family", "most_launches"), [("mistral", 20), ("qwen3_5_text", 64), ("qwen3_moe", 70)]
)
def test_a_step_meets_its_counts(family, most_launches):
    """At a small width: none of the counts depends on it."""
    few, many = (launches.count_step(family, rows, small=True) for rows in (8, 16))
    assert few == many
    assert few.launches_per_layer <= most_launches
    assert few.operations_to_sample <= 40
    assert few.waits == 1


@pytest.mark.parametrize("architecture", ["qwen3", "qwen3_next"])
def test_traffic_compiles_nothing_that_start_up_has_not(monkeypatch, architecture):
    """Triton compiles again for new constants, dtypes, alignments, and integers of a new kind."""
    seen = set()

    def kind_of(value, is_constant, is_specialized):
        if isinstance(value, torch.Tensor):
            return value.dtype, value.data_ptr() % 16
        return value if is_constant else is_specialized and (value == 1, value % 16 == 0)

    for name, kernel in launches.triton_kernels().items():
        parameters = inspect.signature(kernel.fn).parameters.values()
        free = re.findall(r'"(\w+)"', inspect.getsource(kernel.fn).partition("def ")[0])

        def run(name=name, parameters=parameters, free=free, **arguments):
            pairs = [(parameter, arguments[parameter.name]) for parameter in parameters]
            kinds = [kind_of(v, p.annotation is tl.constexpr, p.name not in free) for p, v in pairs]
            seen.add((name, *kinds))
            if name == "sample_kernel":
                arguments["tokens"].fill_(5)

        monkeypatch.setattr(kernel, "run", run)
    models = tiers(architecture, DEVICE)
    base = models["base"]
    engine = unchecked(base, OPTIONS, gpu_kernels)
    at_start = set(seen)
    models["wide"] = tiny.trained(tiny.make_model(architecture).to(DEVICE), tiny.lora(r=37))
    adapters = [adapter_of(model, base) for model in models.values()]
    rows = [make_row(a, [5] * (1 + 9 * i), 3 + i, do_sample=i % 2) for i, a in enumerate(adapters)]
    finish(engine, rows)
    assert seen == at_start


def test_wide_heads_take_smaller_tiles(monkeypatch):
    monkeypatch.setattr(attention_launch, "_USUAL_HEAD_BYTES", 8)
    changes = {"only": ("lora",), "num_hidden_layers": 1}
    compare_with_plain_kernels("mistral", gpu_kernels, DEVICE, 3, unchecked, **changes)


@pytest.mark.parametrize(("heads", "kv_heads"), [(6, 1), (4, 4)])
def test_other_groups_of_heads(heads, kv_heads):
    shape = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "hidden_size": 60}
    base = tiny.make_model(num_hidden_layers=1, head_dim=10, **shape).to(DEVICE)
    engine = started(base, OPTIONS, gpu_kernels)
    expected = tiny.generate(base, PROMPTS[0], 3, eos_token_id=None)
    assert finish(engine, [make_row(adapter_of(base, base), PROMPTS[0], 3)]) == [expected]


def test_fused_weights_are_held_once():
    base = tiny.make_model().to(DEVICE)
    before = copy.deepcopy(base.state_dict())
    attention = base.model.layers[0].self_attn
    weights = (attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight)
    BatchedModel(base, gpu_kernels(base))
    fused = {weight.untyped_storage().data_ptr() for weight in weights}
    assert len(fused) == 1
    BatchedModel(base, gpu_kernels(base))  # as when the first candidate has failed
    assert {weight.untyped_storage().data_ptr() for weight in weights} == fused
    torch.testing.assert_close(base.state_dict(), before, atol=0, rtol=0)


def test_sampling_keeps_the_distribution_and_each_rows_seed(monkeypatch):
    monkeypatch.setattr(kernels, "_VOCABULARY_TILE", 16)
    on_the_card = gpu_kernels(tiny.make_model().to(DEVICE))

    def sample(scores, draws):
        return on_the_card.sample(scores, draws).tokens.tolist()

    shares = torch.full([40], 0.1 / 36, device=DEVICE)
    shares[[3, 17, 30, 39]] = shares.new_tensor([0.4, 0.25, 0.15, 0.1])
    scores = 0.5 * shares.log().repeat(240, 1)
    draws = [
        Draw(40, 0.5, top_p=0.7, seed=2**64 - 1 - row // 8, step=row % 8) for row in range(240)
    ]
    tokens = sample(scores, draws)
    assert Counter(tokens) == pytest.approx({3: 120, 17: 75, 30: 45}, abs=22)
    assert sample(scores[:1], draws[77:78])[0] == tokens[77]
    assert set(sample(scores[:30], [d._replace(top_p=1, min_p=0.5) for d in draws[:30]])) == {3, 17}
    scores[1, 20], scores[2] = torch.nan, -torch.inf
    special = [Draw(40), Draw(40, 1), Draw(40), Draw(3), Draw(40, 9, top_p=0)]
    assert sample(scores[:5], special) == [3, -1, -1, 0, 3]


@pytest.mark.parametrize("has_tensor_cores", [True, False])
def test_long_prompts_go_to_pytorchs_attention(monkeypatch, has_tensor_cores):
    """Before Ampere, even these do."""
    starts = []
    sdpa = attention_launch.attend_to_chunk

    def noted(query, cache, batch, index, sinks):
        starts.append(batch.chunks[index].start)
        return sdpa(query, cache, batch, index, sinks)

    def for_this_card(base):
        made = gpu_kernels(base)
        made.has_tensor_cores = has_tensor_cores
        return made

    monkeypatch.setattr(attention_launch, "attend_to_chunk", noted)
    monkeypatch.setattr(attention_launch, "_WORTH_SDPA", 40)
    base = tiny.make_model(num_hidden_layers=1).to(DEVICE)
    engine = unchecked(base, OPTIONS, for_this_card)
    prompt = list(range(5, 121))
    expected = tiny.generate(base, prompt, 3, eos_token_id=None)
    assert finish(engine, [make_row(adapter_of(base, base), prompt, 3)]) == [expected]
    assert starts == ([0, 48] if has_tensor_cores else [0, 48, 96])


def test_the_probes_long_row_shows_a_wrong_merge_of_splits(monkeypatch, graph_kernels):
    monkeypatch.setattr(attention_launch, "LEAST_SPLIT_BLOCKS", 8)
    base = tiny.make_model(num_hidden_layers=1, max_position_embeddings=1024).to(DEVICE)
    probe = StartupProbe(base, with_a_long_row=True)
    model = BatchedModel(base, graph_kernels(base))
    assert probe.check(model) < 1e-3

    def first_split_only(parts, log_totals, out):
        out[: len(parts)] = parts[:, :, 0].flatten(1)

    monkeypatch.setattr(attention_launch, "_merge", first_split_only)
    StartupProbe(base).check(model)
    with pytest.raises(UnsupportedError, match="differ from PEFT's"):
        probe.check(model)


@pytest.mark.parametrize("is_stale", [False, True])
def test_the_largest_graphs_are_checked_before_they_serve(monkeypatch, is_stale, caplog):
    class Recorder(RunsAgain):
        def record(self, run):
            recorded = run()
            return (lambda: recorded) if is_stale else run

    monkeypatch.setattr(kernels, "CudaRecorder", Recorder)
    base = tiny.make_model("lfm2").to(DEVICE)
    cache = CacheSizes(blocks=4, state_slots=6)
    limits = RunnerLimits(cache=cache, slots=4, context_length=64, adapters=1)
    runner = Runner(BatchedModel(base, gpu_kernels(base, graphs=True)), limits)
    runner.warm_up(rows=4, prompt_tokens=64)
    drop_graphs_unless_they_match(runner, limits)
    assert len(runner.graphs.shapes) == (0 if is_stale else 4)
    assert ("off by" in caplog.text) == is_stale


def test_the_kernels_in_16_bits():
    """In float16, since the interpreter has no bfloat16."""
    base = tiny.make_model("mistral").to(DEVICE, torch.float16)
    assert StartupProbe(base).check(BatchedModel(base, gpu_kernels(base))) < 0.02


@pytest.mark.parametrize("architecture", ["flan_t5", "bart"])
def test_cross_attention_and_position_biases(architecture, graph_kernels):
    base = tiny.make_model(architecture).to(DEVICE)
    assert StartupProbe(base).check(BatchedModel(base, graph_kernels(base))) < 1e-3


@pytest.mark.parametrize("kind", ["bert", "modernbert", "mpnet"])
def test_an_encoder_in_16_bits(tmp_path, kind):
    """A card attends to all texts in one launch, except in ModernBERT's layers with a window."""
    encoders.save_encoder(tmp_path, kind)
    base = AutoModel.from_pretrained(tmp_path, use_kernels=False).to(DEVICE, torch.float16)
    assert StartupProbe(base).check(BatchedModel(base, gpu_kernels(base))) < 0.02


def test_a_whole_draft_is_sampled_in_one_call():
    base = tiny.make_model(num_hidden_layers=1).to(DEVICE)
    how = {"do_sample": True, "seed": 4, "repetition_penalty": 1.3, "frequency_penalty": 0.5}
    engine = unchecked(base, replace(OPTIONS, speculation=False), gpu_kernels)
    [expected] = finish(engine, [make_row(adapter_of(base, base), PROMPTS[1], 7, **how)])
    row = make_row(adapter_of(base, base), PROMPTS[1], 7, **how)
    logits = peft_logits(base, PROMPTS[1] + expected)[len(PROMPTS[1]) - 1 : -1]
    wrong = (expected[4] + 1) % 300
    turn = Turn(row, row.task, logits, range(len(logits)), [*expected[:4], wrong, expected[5]])
    with mock.patch.object(
        engine.model.kernels, "sample", wraps=engine.model.kernels.sample
    ) as spy:
        advance([turn], engine.model.kernels)
    assert turn.new_tokens == expected[:5]
    assert spy.call_count == 1


@triton.jit
def noise_of(uniforms, noises, count: tl.constexpr):
    places = tl.arange(0, count)
    tl.store(noises + places, exponential_noise(tl.load(uniforms + places)))


def test_the_noise_is_right_at_the_smallest_draws():
    """An unlikely token wins only on these, and in float32 `1 - uniform` loses them."""
    steps = [0, 1, 2, 3, 10, 63, 64, 1000, 2**16, 2**20, 2**24, 21_474_000, 21_475_000]
    uniforms = torch.tensor([*steps, 2**26, 2**30, 2**31 - 128], device=DEVICE) * 2.0**-31
    noises = torch.empty_like(uniforms)
    noise_of[1,](uniforms, noises, len(uniforms))
    exact = -torch.log1p(-uniforms.double() - 2.0**-32)
    torch.testing.assert_close(noises.double(), exact, rtol=1e-3, atol=0)


def test_a_failed_recording_costs_only_the_graphs(monkeypatch, caplog):
    class SpoilsTheSecond(RunsAgain):
        recorded = 0

        def record(self, run):
            self.recorded += 1
            if self.recorded == 2:
                raise torch.AcceleratorError("operation not permitted when stream is capturing")
            return run

    monkeypatch.setattr(kernels, "CudaRecorder", SpoilsTheSecond)
    base = tiny.make_model(num_hidden_layers=1).to(DEVICE)
    engine = started(base, OPTIONS, partial(gpu_kernels, graphs=True))
    assert engine.model.kernels.name == "Triton kernels"
    assert engine.runner.graphs.shapes == []
    assert "not replayed" in caplog.text
    expected = tiny.generate(base, PROMPTS[1], 3, eos_token_id=None)
    assert finish(engine, [make_row(adapter_of(base, base), PROMPTS[1], 3)]) == [expected]


class WithoutAdapters(PlainKernels):
    def project(self, x, linear, batch):
        return linear.product(x)


class Raising(PlainKernels):
    def attend(self, *_, **__):
        return 1 / 0


@pytest.mark.parametrize(
    ("broken", "cause"), [(WithoutAdapters, "differ from PEFT's"), (Raising, "ZeroDivision")]
)
def test_the_probe_falls_back_and_says_why(broken, cause, caplog):
    candidates = [lambda base: broken(base.dtype, base.device), plain_kernels]
    engine = started(tiny.make_model().to(DEVICE), OPTIONS, *candidates)
    assert type(engine.model.kernels) is PlainKernels
    assert cause in caplog.text


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, *ON_A_CARD])
@pytest.mark.parametrize("kind", QUANTIZED)
def test_quantized_products(kind, dtype):
    torch.manual_seed(0)
    scale_dtype = torch.float16 if DEVICE == "cpu" else dtype
    weight = random_quantized(**QUANTIZED[kind], scale_dtype=scale_dtype).to(torch.device(DEVICE))
    module = quantized_linear(weight, dtype)
    product = kernels.GpuKernels(dtype, torch.device(DEVICE), graphs=False).product([module])
    for tokens in (3, 70, 300):  # each way of multiplying
        x = torch.randn(tokens, 384, device=DEVICE).to(dtype)
        exact = x.float() @ weight.unpack(dtype).float().T + module.bias
        assert (product(x) - exact).norm() / exact.norm() < max(torch.finfo(dtype).eps, 1e-6)


@pytest.mark.parametrize(
    ("architecture", "kind"),
    [("llama", "int4"), *(("qwen3_moe", kind) for kind in list(QUANTIZED)[1:3])],
)
def test_packed_weights_in_a_recorded_step(architecture, kind, graph_kernels):
    sizes = {"num_hidden_layers": 1, "intermediate_size": 64, "moe_intermediate_size": 64}
    base = tiny.make_model(architecture, **sizes).to(DEVICE)
    for name in layouts_in(base, Rounding("int4")):
        module, _, key = name.rpartition(".")
        weight = random_quantized(**QUANTIZED[kind], shape=base.get_parameter(name).shape)
        packed = QuantizedParameter.of(weight.to(base.device), base.dtype)
        setattr(base.get_submodule(module), key, packed)
    assert StartupProbe(base).check(BatchedModel(base, graph_kernels(base))) < 1e-3


@pytest.mark.parametrize("bits", ["8bit", "4bit"])
def test_the_kernels_on_a_quantized_base(base, adapters, bits):
    pytest.importorskip("bitsandbytes")
    from transformers import BitsAndBytesConfig

    config = BitsAndBytesConfig(**{f"load_in_{bits}": True})
    loading = {"quantization_config": config, "device_map": DEVICE}
    reference = tiny.Reference(base, adapters["one"], **loading)
    model = tiny.load_model(base, **loading)
    engine = started(model, OPTIONS, gpu_kernels)
    row = make_row(adapter_of(reference.model, model), PROMPTS[1], 3)
    assert finish(engine, [row]) == [reference.tokens(PROMPTS[1], 3, eos_token_id=None)]


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_card_takes_the_fastest_path(dtype):
    engine = started(tiny.make_model("mistral").to(DEVICE, dtype), OPTIONS)
    assert "Triton kernels" in engine.reason
    assert "replayed from graphs" in engine.reason


@pytest.mark.timeout(900)
def test_the_kernels_compile_for_real_cards(tmp_path):
    env = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.gpu.compile_kernels"]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert Counter(done.stdout.split()) == {"sm_75": 45, "sm_89": 49, "sm_90": 49}

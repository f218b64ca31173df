"""The compiled CPU kernels, on this CPU and as they are built for others."""

import os
import platform
import subprocess
import sys

import pytest
import torch
from transformers import BitsAndBytesConfig

from serve_app.adapters.adapter import base_adapter
from serve_app.base.linears import inner_linears, weight_matrix
from serve_app.base.quantized.weight import Coding
from serve_app.engine.assembly import cpu_kernels
from serve_app.engine.cache.tables import BlockTables
from serve_app.engine.continuous.sequence import Chunk
from serve_app.engine.kernels.cpu import target
from serve_app.engine.kernels.cpu.kernels import CpuKernels
from serve_app.engine.kernels.cpu.replay.recorder import CpuRecorder
from serve_app.engine.kernels.plain.kernels import PlainKernels
from serve_app.engine.kernels.weights import ExpertWeights
from serve_app.engine.model.batch import Batch
from serve_app.engine.model.runner import BatchedModel
from tests.support import tiny
from tests.support.bare import adapter_of, finish, make_row, started, unchecked
from tests.support.kernels import (
    OPTIONS,
    QUANTIZED,
    compare_with_plain_kernels,
    quantized_linear,
    random_quantized,
    tiers,
)

# No width is a multiple of a vector, and the vocabulary ends inside a panel.
ODD = {"hidden_size": 60, "intermediate_size": 77, "head_dim": 10, "vocab_size": 321}
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(autouse=True)
def three_threads():
    """More than the machine may have, so that threads are set aside in the middle of kernels."""
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(1)


@pytest.mark.parametrize("architecture", ["mistral", "qwen3", "gpt2", "gemma2"])
def test_the_kernels_give_pefts_tokens_and_the_plain_kernels_logits(architecture):
    compare_with_plain_kernels(architecture, cpu_kernels, count=8)


@pytest.mark.parametrize("packs", [True, False])
def test_odd_widths(packs):
    compare_with_plain_kernels("llama", lambda base: CpuKernels(base.dtype, packs), **ODD)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("inputs", [64, 77])
def test_products_in_each_dtype(dtype, inputs):
    torch.manual_seed(0)
    modules = [torch.nn.Linear(inputs, n, bias=n > 9, dtype=dtype) for n in (70, 9)]
    product = CpuKernels(dtype, packs=True).product(modules)
    for rows in range(1, 28):
        x = torch.randn(rows, inputs).to(dtype).float()
        exact = [x @ m.weight.float().T + (0 if m.bias is None else m.bias) for m in modules]
        torch.testing.assert_close(product(x), torch.cat(exact, dim=1), atol=1e-5, rtol=0)


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize(("kind", "nested"), [("nf4", False), ("fp4", True)])
def test_4_bit_products_keep_no_wider_copy(base, dtype, kind, nested):
    options = {"bnb_4bit_quant_type": kind, "bnb_4bit_use_double_quant": nested}
    config = BitsAndBytesConfig(load_in_4bit=True, **options)
    model = tiny.load_model(base, quantization_config=config, device_map="cpu")
    for module in inner_linears(model).values():
        product, weight = CpuKernels(dtype, packs=True).product([module]), weight_matrix(module)
        assert product.panels.codes.nbytes == weight.numel() // 2
        x = torch.randn(30, weight.shape[1]).to(dtype).float()
        if product.panels.kind in target.IN_WORDS:  # whose levels have 12 bits
            rounding = (product(x) - x @ weight.T).std()
            assert rounding < (x @ (weight - weight.to(dtype)).T).std()
        else:
            torch.testing.assert_close(product(x), x @ weight.T, atol=1e-5, rtol=0)
        assert torch.equal(product(x[:5]), product(x)[:5])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", QUANTIZED)
def test_quantized_products(kind, dtype):
    torch.manual_seed(0)
    weight = random_quantized(**QUANTIZED[kind], scale_dtype=dtype)
    module = quantized_linear(weight, dtype)
    product = CpuKernels(dtype, packs=True).product([module])
    x = torch.randn(61, 384)
    x[:, 7] *= 300  # as real activations have
    exact = x @ weight.unpack(torch.float32).T + module.bias
    together = product(x)
    assert (together - exact).norm() / exact.norm() < (1e-6 if dtype == torch.float32 else 2e-4)
    for rows in range(1, 28):
        assert torch.equal(product(x[:rows]), together[:rows])
    for outputs in (slice(0, 70), slice(35, 69)):
        given = weight.of_outputs(outputs).unpack(dtype)
        assert torch.equal(product.quantized(outputs).unpack(dtype), given)


@pytest.mark.parametrize("coding", [Coding.TABLE4, Coding.INT8])
def test_the_largest_sums_do_not_overflow_and_nan_stays(coding):
    extras = "levels" if coding is Coding.TABLE4 else ""
    weight = random_quantized(coding, 128, extras)
    weight.codes[:35], weight.codes[35:] = 0, 255
    module = quantized_linear(weight, torch.bfloat16)
    x = torch.tensor([1.0, -1e20, 0, torch.nan])[:, None].repeat(1, 384)
    exact = x @ weight.unpack(torch.float32).T + module.bias
    found = CpuKernels(torch.bfloat16, packs=True).product([module])(x)
    torch.testing.assert_close(found, exact, atol=1e-4, rtol=1e-3, equal_nan=True)


def test_8_bit_products_round_their_inputs_as_bitsandbytes_does(base):
    config = BitsAndBytesConfig(load_in_8bit=True)
    model = tiny.load_model(base, quantization_config=config, device_map="cpu")
    module = model.model.layers[0].mlp.down_proj
    product = CpuKernels(torch.float32, packs=True).product([module])
    assert product.panels.codes.nbytes == module.weight.numel()
    torch.manual_seed(0)
    for rows in (1, 9, 30):
        x = torch.randn(rows, 96)
        x[0, 5] = -40  # an outlier, whose column is not rounded
        torch.testing.assert_close(product(x), module(x), atol=2e-5, rtol=0)
        assert (product(x) - x @ weight_matrix(module).T).abs().max() > 1e-2


def test_on_an_8_bit_base_a_rows_outliers_change_no_other_row(tmp_path):
    model = tiny.make_model()
    model.model.layers[0].input_layernorm.weight.data *= 3
    model.save_pretrained(tiny.save_model(tmp_path))
    config = BitsAndBytesConfig(load_in_8bit=True)
    base = tiny.load_model(tmp_path, quantization_config=config, device_map="cpu")
    prompts = [[5, 6, 7], list(range(20, 50))]

    def logprobs(prompts):
        engine = unchecked(base, OPTIONS, cpu_kernels)
        rows = [make_row(adapter_of(base, base), each, 1, top_logprobs=0) for each in prompts]
        for row in rows:
            engine.add(row)
        return [event.token.logprob for event in engine.step()]

    assert logprobs(prompts) == [*logprobs(prompts[:1]), *logprobs(prompts[1:])]


@pytest.mark.skipif(not target.HAS_BYTE_SHUFFLE, reason="such a CPU keeps 16 bits")
def test_12_bits_lose_nothing():
    torch.manual_seed(0)
    module = torch.nn.Linear(256, 70, bias=False, dtype=torch.bfloat16).requires_grad_(False)
    rare = torch.tensor([1e30, -3e-30, 500.0, -0.0, 1e-39, 2e-20], dtype=torch.bfloat16)
    module.weight[[0, 1, 33, 40, 69, 69], [0, 7, 255, 3, 100, 101]] = rare
    product = CpuKernels(torch.bfloat16, packs=True).product([module])
    assert product.panels.weights.nbytes < 0.76 * 2 * 256 * (70 + -70 % target.PANEL)
    assert len(product.panels.misses)
    for outputs in (slice(0, 70), slice(33, 70)):
        bits = product.unpack(outputs).view(torch.int16)
        assert torch.equal(bits, module.weight[outputs].view(torch.int16))
    each_input = torch.eye(256)
    expected = module.weight.float().T
    torch.testing.assert_close(product(each_input), expected, atol=1e-37, rtol=0)
    torch.testing.assert_close(product(each_input[:8]), expected[:8], atol=1e-37, rtol=0)

    module.weight *= 10.0 ** torch.randint(-20, 0, module.weight.shape)
    too_varied = CpuKernels(torch.bfloat16, packs=True).product([module])
    assert too_varied.panels.weights.dtype == torch.bfloat16


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_rows_logprobs_are_the_same_bits_alone_and_in_a_batch(dtype):
    models = {name: model.to(dtype) for name, model in tiers("mistral").items()}
    base = models["base"]
    adapters = [adapter_of(models[name], base) for name in ("lora", "dora", "ia3", "lora", "base")]

    def logprobs(batch):
        engine, found = unchecked(base, OPTIONS, cpu_kernels), {}
        rows = [make_row(a, list(range(9, 30 + 7 * i)), 20, top_logprobs=0) for i, a in batch]
        for row in rows:
            engine.add(row)
        while not all(row.finished for row in rows):
            for event in engine.step():
                found.setdefault(event.row_id, []).append(event.token.logprob)
        return [found[row.id] for row in rows]

    everyone = list(enumerate(adapters))
    assert logprobs(everyone) == [logprobs([one])[0] for one in everyone]


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gpt2", "mixtral"])
@pytest.mark.parametrize("packs", [True, False])
def test_a_step_is_replayed_unless_pytorch_applies_adapters(architecture, packs):
    base = tiny.make_model(architecture)
    engine = started(base, OPTIONS, lambda base: CpuKernels(base.dtype, packs))
    row = make_row(adapter_of(base, base), [5, 6], 40)
    assert finish(engine, [row]) == [tiny.generate(base, [5, 6], 40, eos_token_id=None)]
    assert bool(engine.runner.graphs.shapes) == packs


@pytest.mark.parametrize(
    "run",
    [lambda x: x * x.tolist()[0], lambda x: x * x.sum().item(), lambda x: x[x > 0], torch.nonzero],
)
def test_a_pass_that_depends_on_its_values_is_not_recorded(run):
    with torch.inference_mode():
        x = torch.ones(3)
        assert CpuRecorder().record(lambda: run(x)) is None


def test_a_replay_follows_new_inputs_through_views_copies_and_reused_memory():
    def run():
        early = x.T.contiguous() + 1
        late = torch.nn.functional.layer_norm(x.exp().exp().neg(), [3]).half().float()
        late[:, 0] += early[0]
        return late.sort().values * early.T.sigmoid()

    with torch.inference_mode():
        x = torch.zeros(2, 3)
        replay = CpuRecorder().record(run)
        for _ in range(2):
            x.uniform_()
            torch.testing.assert_close(replay(), run())


@pytest.mark.parametrize("dtype", DTYPES)
def test_experts_in_each_dtype_come_back_as_they_were_packed(dtype):
    weight = torch.randn(3, 12, 45).to(dtype).mT
    packed = CpuKernels(dtype, packs=True).stack(ExpertWeights(weight, None))
    assert torch.equal(packed.unpack(slice(None)), weight)


@pytest.mark.parametrize("architecture", ["qwen3_next", "granite4"])
def test_recurrences_and_experts(architecture):
    compare_with_plain_kernels(architecture, cpu_kernels, only=("lora", "experts"))


@pytest.mark.skipif(not target.HAS_BFLOAT16_DOT, reason="every CPU with AMX has these instructions")
def test_long_prompts_go_to_the_library_where_there_is_amx(monkeypatch):
    monkeypatch.setattr(target, "HAS_AMX", True)
    product = CpuKernels(torch.bfloat16, packs=True).product([torch.nn.Linear(64, 40).bfloat16()])
    x = torch.randn(200, 64)
    calls = []
    linear = torch.nn.functional.linear
    monkeypatch.setattr(
        torch.nn.functional, "linear", lambda *a: calls.append(len(a[0])) or linear(*a)
    )
    torch.testing.assert_close(product(x)[:9], product(x[:9]), atol=0.02, rtol=0)
    assert calls == [200]


def test_pytorch_takes_over_if_the_kernels_cannot_be_built(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "serve_app.engine.kernels.cpu.kernels", None)
    assert "plain PyTorch" in started(tiny.make_model(), OPTIONS).reason
    assert "will not use its tuned kernels" in caplog.text


@pytest.mark.compiles
@pytest.mark.skipif(platform.machine() != "x86_64", reason="runs code for another x86 CPU")
def test_with_avx2_alone():
    lesser = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c"}
    command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "-p", "timeout", "-q"]
    command += [__file__, "-k", "not avx2 and not gpt2 and not amx and not replay"]
    done = subprocess.run(command, env=os.environ | lesser, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:]


@pytest.mark.parametrize("size", [10, 64, 80])
@pytest.mark.parametrize("has_bias", [False, True])
def test_an_encoders_rows_attend_as_in_pytorch_and_whatever_lies_beside_them(size, has_bias):
    torch.manual_seed(0)
    kernels = CpuKernels(torch.float32, packs=True)
    tables = BlockTables(slots=1, width=1, pools=[0], device=kernels.device)
    adapter = BatchedModel(tiny.make_model(), kernels).modules.to_device(
        base_adapter(tiny.make_model())
    )

    def attend(kernels, lengths, fused, bias):
        chunks = [
            Chunk(adapter="", tokens=[0] * n, start=0, slot=0, blocks=[0] * n, outputs=0)
            for n in lengths
        ]
        batch = Batch(chunks, [adapter] * len(chunks), tables, kernels.tile_sizes)
        return kernels.attend_within_rows(fused.unbind(1), batch, 0.3, bias)

    lengths = [33, 1, 200, 12, 97]
    fused = torch.randn(sum(lengths), 3, 2, size)
    bias = torch.randn(1, 2, 200, 200) if has_bias else None
    together = attend(kernels, lengths, fused, bias)
    plain = attend(PlainKernels(torch.float32, kernels.device), lengths, fused, bias)
    torch.testing.assert_close(together, plain, atol=2e-5, rtol=0)
    assert torch.equal(attend(kernels, [33], fused[:33], bias), together[:33])

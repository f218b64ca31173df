"""The comparison with PEFT lets no wrong adapter through, and raises no false alarm."""

from dataclasses import replace

import pytest
import torch

from serve_app.base.views import make_view, private_bytes
from serve_app.engine.assembly import plain_kernels
from serve_app.engine.kernels.plain.kernels import PlainKernels
from serve_app.engine.probe import checks as probe
from serve_app.engine.reference import peft_logits
from serve_app.errors import UnsupportedError
from tests.support import tiny
from tests.support.bare import started
from tests.support.hosting import hosting, request
from tests.support.kernels import OPTIONS


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_weak_adapter_that_lowering_drops_is_found_out(tmp_path, base, monkeypatch, dtype):
    strength = {"float32": 1e-5, "bfloat16": 2e-3}[dtype]
    folder = tiny.save_adapter(tmp_path, base, strength=strength)
    with hosting(folder, dtype=dtype) as host:
        assert host.info().adapters[0].tier == "lowered"
    lower = probe.lower
    monkeypatch.setattr(probe, "lower", lambda *a: replace(lower(*a), linears={}))
    with hosting(folder, dtype=dtype) as host:
        [info] = host.info().adapters
    assert info.tier == "by segment"
    assert "in another way than PEFT's" in info.engine_reason


@pytest.mark.parametrize("size", [0.2, 0.002])
def test_the_probes_lora_is_as_strong_as_the_layer_that_it_is_on(size):
    base = tiny.make_model(initializer_range=size)
    name = "model.layers.0.mlp.up_proj"
    change = probe.random_lora(base, "any", torch.Generator().manual_seed(0)).linears[name]
    assert 0.1 < (change.b @ change.a).norm() / base.get_submodule(name).weight.norm() < 0.2
    assert "match" in started(base.half(), OPTIONS).reason


@pytest.mark.parametrize("tuning", [True, False])
def test_in_bfloat16_the_error_is_no_larger_than_pefts(base, adapters, references, tuning):
    exact = references["one"]
    rounded = tiny.Reference(base, adapters["one"], dtype="bfloat16")
    with hosting(adapters["one"], dtype="bfloat16", tuning=tuning) as host:
        assert host.info().adapters[0].engine == "continuous"
        results = host.complete([request(prompt, top_logprobs=0) for prompt in tiny.PROMPTS])
    our_error = 0
    their_error = 0
    for prompt, result in zip(tiny.PROMPTS, results, strict=True):
        answer = [update.token for update in result.updates]
        ids = exact.tokenizer.encode(prompt) + [token.id for token in answer]
        truth = torch.tensor(exact.scores(ids)[-len(answer) :])
        our_error += torch.dist(torch.tensor([token.logprob for token in answer]), truth, 1)
        their_error += torch.dist(torch.tensor(rounded.scores(ids)[-len(answer) :]), truth, 1)
    assert our_error < 1.5 * their_error


def test_pefts_exact_logits_of_a_lora_on_experts_need_no_copy_of_them():
    base = tiny.make_model("qwen3_moe", moe_intermediate_size=24).bfloat16()
    model = tiny.trained(make_view(base), tiny.lora_on_experts(base))
    own_bytes = private_bytes([model], base)
    exact = peft_logits(model, [5, 6, 7], in_float32=True)
    assert private_bytes([model], base) == own_bytes
    torch.testing.assert_close(exact, peft_logits(model.float(), [5, 6, 7]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["gemma4", "qwen3_5_moe"])
def test_in_bfloat16_a_real_mistake_is_not_taken_for_rounding(family):
    class Forgetful(PlainKernels):
        def attend(self, qkv, cache, *args, **kwargs):
            narrow = replace(cache.spec, window=8)
            return super().attend(qkv, replace(cache, spec=narrow), *args, **kwargs)

    base = tiny.make_model(family, moe_intermediate_size=24).bfloat16()
    assert "match" in started(base, OPTIONS, plain_kernels).reason
    with pytest.raises(UnsupportedError, match="differ from PEFT's"):
        started(base, OPTIONS, lambda base: Forgetful(base.dtype, base.device))

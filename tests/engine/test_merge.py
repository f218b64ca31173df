"""A deployment's only adapter is merged, and neither its answers nor the base's change."""

import pytest
import torch

from serve_app.artifacts.plain_lora import LowRank
from serve_app.engine.cpu import cpu_backend
from serve_app.engine.merge import Merger
from serve_app.engine.row import Weights
from tests.support import tiny
from tests.support.hosting import hosting, request, tokens

pytestmark = pytest.mark.skipif(
    not torch.cpu.get_capabilities().get("avx2"), reason="weights are packed only with AVX2"
)


def is_merged(host):
    return "the adapter merged" in host.info().engine_reason


def pretend(monkeypatch, **features):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("llama", {}),
        ("qwen2", {"target_modules": ["k_proj", "up_proj"], "use_rslora": True}),
        ("gpt2", {"rank_pattern": {"c_attn": 2}}),
    ],
)
def test_the_adapter_and_the_base_share_a_batch(tmp_path, architecture, options):
    base = tiny.save_model(tmp_path / "base", architecture)
    adapter = tiny.save_adapter(tmp_path / "mine", base, tiny.lora(**options))
    references = {"mine": tiny.Reference(base, adapter), "base": tiny.Reference(base)}
    rows = [request(prompt, name, 20) for prompt in tiny.PROMPTS for name in references]
    expected = [references[row.adapter].tokens(row.prompt, 20) for row in rows]
    assert expected[::2] != expected[1::2]
    with hosting(adapter, batching={"max_running_adapters": 1}) as host:
        assert is_merged(host)
        assert tokens(host, *rows[::2]) == expected[::2]
        bank = host.loader.continuous.runner.bank
        assert not any(site.rank for site in bank._sites), "its own rows need no LoRA step"
        assert tokens(host, *rows) == expected


def test_only_a_plain_lora_with_no_company_is_merged(base, adapters):
    one, two, dora = adapters.values()
    for merged, model, settings in [
        (True, one, {}),
        (True, one, {"dtype": "float16"}),
        (False, one, {"adapters": {"two": two}}),
        (False, one, {"adapter_dir": base.parent}),
        (False, one, {"tuning": False}),
        (False, base, {"adapters": {"one": one}}),
        (False, dora, {}),
    ]:
        with hosting(model, **settings) as host:
            assert is_merged(host) == merged, (model, settings)


def test_a_term_that_float16_would_round_away_stays_a_lora():
    torch.manual_seed(0)
    weight, a, b = torch.randn(32, 32).half(), torch.randn(2, 32), torch.randn(32, 2)
    adapter = Weights("mine", {"strong": LowRank(a, b, 0.1), "faint": LowRank(a, b, 1e-4)})
    merger = Merger(adapter)
    assert merger.fold("faint", weight) is weight
    assert torch.allclose(merger.fold("strong", weight), weight + 0.1 * b @ a, atol=3e-3)
    assert list(merger.remainder(adapter).lora) == ["faint"]
    assert list(merger.remainder(Weights("base")).lora) == ["strong"]


def test_a_merge_that_fails_the_probe_keeps_the_other_tuning(monkeypatch, adapters, references):
    fold = Merger.fold
    monkeypatch.setattr(Merger, "fold", lambda self, name, w: 2 * fold(self, name, w) - w)
    with hosting(adapters["one"]) as host:
        assert host.info().engine_reason.endswith("packed for oneDNN)")
        assert tokens(host, request("the river")) == [references["one"].tokens("the river")]


@pytest.mark.parametrize(
    ("features", "routines"),
    [
        ({"avx2": True}, "packed for FBGEMM, the adapter merged)"),
        ({"neon": True}, "unpacked weights)"),
    ],
)
def test_bfloat16_is_as_close_to_float32_as_pefts_is(
    monkeypatch, base, adapters, references, features, routines
):
    pretend(monkeypatch, **features)
    rows = [request(p, name, 12, top_logprobs=0) for name in ("one", "base") for p in tiny.PROMPTS]
    with hosting(adapters["one"], dtype="bfloat16") as host:
        assert host.info().engine_reason.endswith(routines)
        results = host.complete(rows)
    plain = {"one": adapters["one"], "base": None}
    plain = {name: tiny.Reference(base, each, dtype="bfloat16") for name, each in plain.items()}
    ours = theirs = 0
    for row, result in zip(rows, results, strict=True):
        answer = [update.token for update in result.updates]
        exact, rounded = (logprobs(r[row.adapter], row.prompt, answer) for r in (references, plain))
        ours += (torch.tensor([token.logprob for token in answer]) - exact).abs().sum()
        theirs += (rounded - exact).abs().sum()
    assert ours < 1.5 * theirs


def logprobs(reference, prompt, answer):
    ids = torch.tensor([reference.tokenizer.encode(prompt) + [token.id for token in answer]])
    scores = reference.model(ids).logits[0, :-1].float().log_softmax(-1)
    return scores.gather(1, ids[0, 1:, None])[-len(answer) :, 0]


def test_nothing_is_merged_into_bfloat16_weights(monkeypatch):
    pretend(monkeypatch, avx2=True, avx512_bf16=True)
    assert not cpu_backend(tiny.make_model().bfloat16()).merges
    assert cpu_backend(tiny.make_model()).merges

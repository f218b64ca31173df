"""Each row of a mixed batch gets the tokens that plain transformers + PEFT give it alone."""

import pytest
import torch

from serve_app.base.linears import inner_linears
from serve_app.errors import LoadError
from serve_app.files.sources import DEMO_FOLDER
from tests.support import tiny
from tests.support.hosting import KERNELS, Watcher, hosting, request, tokens

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTINUOUS = "llama mistral qwen2 qwen3 gptj gpt2 gemma2 phi3 gpt_neox opt flan_t5".split()
PADDED_ONLY = ["bloom", "dynamic_rope"]
ENGINES = {
    "tuned": {"batching": {"max_step_tokens": 20}},
    "plain": {"batching": {"max_step_tokens": 20}, "tuning": False},
    "padded": {"engine": "padded"},
}


@pytest.fixture(scope="module", params=CONTINUOUS + PADDED_ONLY)
def family(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    base = tiny.save_model(folder / "base", request.param)
    first, *_, last = (name.split(".")[-1] for name in inner_linears(tiny.load_model(base)))
    configs = {
        "everywhere": tiny.lora(),
        "rslora": tiny.lora(r=8, use_rslora=True, target_modules=[first]),
        "patterns": tiny.lora(rank_pattern={first: 2}, alpha_pattern={last: 20}),
    }
    adapters = {
        name: tiny.save_adapter(folder / name, base, config, seed)
        for seed, (name, config) in enumerate(configs.items())
    }
    expected = {}
    for name, adapter in {"base": None, **adapters}.items():
        reference = tiny.Reference(base, adapter)
        # Two rows decode on, past the sliding window and into a second block.
        counts = (4, 6, 8, 36 if name in ("everywhere", "patterns") else 10)
        for prompt, count in zip(tiny.PROMPTS, counts, strict=True):
            expected[prompt, name, count] = reference.tokens(prompt, count)
    return request.param, base, adapters, expected


@pytest.mark.parametrize("engine", ENGINES)
def test_a_mixed_batch(family, engine):
    architecture, base, adapters, expected = family
    by_adapter = {
        str([ids for key, ids in expected.items() if key[1] == n]) for _, n, _ in expected
    }
    assert len(by_adapter) == 4, "every adapter must change the answers"
    assert max(map(len, expected.values())) == 36, "EOS must not end both long rows"
    with hosting(base, adapters=adapters, **ENGINES[engine]) as host:
        info = host.info()
        is_continuous = architecture in CONTINUOUS and engine != "padded"
        assert {a.engine for a in info.adapters} == {"continuous" if is_continuous else "padded"}
        assert (KERNELS in info.engine_reason) == (is_continuous and engine == "tuned")
        assert tokens(host, *(request(*key) for key in expected)) == list(expected.values())
        for key in list(expected)[1::4]:
            assert tokens(host, request(*key)) == [expected[key]]


@pytest.fixture(scope="module")
def smollm_answers():
    expected = {}
    for name in ("base", "ticket", "reply"):
        adapter = None if name == "base" else DEMO_FOLDER / name
        reference = tiny.Reference(SMOLLM, adapter, dtype=torch.float32)
        for prompt in ("Hi, this is Ana. My lamp stopped working.", "The capital of France"):
            expected[prompt, name, 10] = reference.tokens(prompt, 10)
    return expected


@pytest.mark.hub
@pytest.mark.parametrize("engine", ["continuous", "padded"])
def test_smollm2(smollm_answers, engine):
    with hosting(
        SMOLLM, adapters={n: f"demo:{n}" for n in ("ticket", "reply")}, engine=engine
    ) as h:
        assert tokens(h, *(request(*key) for key in smollm_answers)) == [*smollm_answers.values()]


def test_rows_that_join_a_running_batch(host, references):
    watcher = Watcher(host)
    rows = [request(p, name, 40) for p, name in zip(tiny.PROMPTS, references, strict=True)]
    for row in rows:
        watcher.submit(row)
        watcher.wait_for_start(row)
    for row in rows:
        assert watcher.outcome(row) == references[row.adapter].tokens(row.prompt, 40)


@pytest.mark.parametrize(
    "settings",
    [
        {"kv_cache_tokens": 192},
        {"kv_cache_tokens": 192, "prefix_cache": False},
        {"batching": {"max_running_adapters": 1, "max_running_rows": 2}},
    ],
)
def test_rows_that_must_wait_or_give_way(base, adapters, references, settings):
    rows = [request(prompt, name, 60) for prompt in tiny.PROMPTS for name in ("one", "two", "base")]
    with hosting(base, adapters=adapters, **settings) as host:
        assert tokens(host, *rows) == [references[r.adapter].tokens(r.prompt, 60) for r in rows]
        assert host.model.engines.default.scheduler.pool.is_consistent([])


def test_an_adapter_costs_its_own_bytes_and_gives_them_back(tmp_path, base, adapters, references):
    wide = tiny.save_adapter(tmp_path, base, tiny.lora(r=64))
    expected = {name: references[name].tokens("one") for name in ("one", "two")}
    expected["wide"] = tiny.Reference(base, wide).tokens("one")
    rank = 2 * 4 * (2 * 128 + 2 * 96 + 3 * 160)  # the bytes of one rank on every linear layer
    batching = {"max_adapter_bytes": 10 * rank}
    with hosting(base, adapters={**adapters, "wide": wide}, batching=batching) as host:
        held = []
        for name in ("one", "two", "wide", "two"):
            assert tokens(host, request("one", name)) == [expected[name]]
            held.append(host.gauges()["adapter_bytes_used"])
        padding = held[0] - 4 * rank  # around each tensor, whatever its rank
        assert 0 <= padding < rank
        assert held[1:] == [6 * rank + 2 * padding, 64 * rank + padding, 2 * rank + padding]
        assert tokens(host, *(request("one", name) for name in expected)) == [*expected.values()]
        assert host.gauges()["adapter_bytes_used"] == 64 * rank + padding


def test_a_prefix_is_reused_only_under_the_same_weights(base, adapters, references):
    opening = list(range(10, 110))
    with hosting(base, adapters={**adapters, "copy": adapters["one"]}) as host:
        reused = []
        for end, name in enumerate(("one", "two", "base", "one", "copy")):
            expected = references[name.replace("copy", "one")].tokens([*opening, end + 5])
            assert tokens(host, request([*opening, end + 5], name)) == [expected]
            reused.append(host.gauges()["prefix_tokens_reused"])
    assert reused == [0, 0, 0, 96, 192]


def test_a_burst_computes_its_shared_prefix_once(base, references):
    rows = [request([*range(10, 110), end]) for end in range(5, 10)]
    with hosting(base) as host:
        assert tokens(host, *rows) == [references["base"].tokens(row.prompt) for row in rows]
        assert host.gauges()["prefix_tokens_reused"] == 4 * 96


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_half_precision_scores_stay_close_to_float32(tmp_path, architecture, dtype):
    base = tiny.save_model(tmp_path / "base", architecture)
    adapters = {f"a{i}": tiny.save_adapter(tmp_path / f"a{i}", base, seed=i) for i in range(2)}
    rows = [
        request(prompt, name, 8, top_logprobs=0) for name in adapters for prompt in tiny.PROMPTS
    ]
    with hosting(base, adapters=adapters, dtype=dtype, engine="continuous") as host:
        assert KERNELS in host.info().engine_reason
        results = host.complete(rows)
    errors = []
    for row, result in zip(rows, results, strict=True):
        reference = tiny.Reference(base, adapters[row.adapter])
        prompt, answer = reference.tokenizer.encode(row.prompt), [u.token for u in result.updates]
        logits = reference.model(torch.tensor([prompt + [token.id for token in answer]])).logits
        exact = logits[0, len(prompt) - 1 :].log_softmax(-1)
        errors += [abs(exact[i, token.id].item() - token.logprob) for i, token in enumerate(answer)]
    assert sum(errors) / len(errors) < 0.06


def test_a_model_that_ignores_the_padding_mask(tmp_path):
    reference = tiny.Reference(tiny.save_model(tmp_path, "rwkv"))
    with hosting(tmp_path) as host:
        results = host.complete([request(p, count=1, top_logprobs=0) for p in tiny.PROMPTS])
    for prompt, result in zip(tiny.PROMPTS, results, strict=True):
        logits = reference.model(torch.tensor([reference.tokenizer.encode(prompt)])).logits[0, -1]
        best = logits.log_softmax(-1).max().item()
        assert result.updates[0].token.logprob == pytest.approx(best, abs=1e-4)


def test_insisting_on_an_engine_that_cannot_match_is_an_error(tmp_path):
    with (
        pytest.raises(LoadError, match="engine: auto"),
        hosting(tiny.save_model(tmp_path, "bloom"), engine="continuous"),
    ):
        pass

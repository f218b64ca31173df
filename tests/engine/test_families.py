"""Hybrids, mixtures and unusual attention: in the running batch, and with PEFT's answers."""

import itertools
import json
import re
from functools import partial

import peft
import pytest
import torch
from transformers import BitsAndBytesConfig

from serve_app.base.experts import stacked_experts
from serve_app.engine.assembly import cpu_kernels
from serve_app.engine.decoders.hooks.gates import activation_of
from serve_app.engine.kernels.contract import Activation
from serve_app.engine.model.runner import Runner
from serve_app.messages import Grammar, RowSpec
from tests.support import tiny
from tests.support.families import FAMILIES, LEFT_OUT
from tests.support.hosting import KERNELS, hosting, request, seeded, tokens
from tests.support.kernels import compare_with_plain_kernels

OPENING = list(range(10, 80))
# Shorter than a convolution; across LongRoPE's limit and a chunk's edge; and two with one opening.
PROMPTS = [[5], [7, 8, 9] * 14, [*OPENING, 5, 6], [*OPENING, *range(100, 130)]]
# So small that prompts are read in chunks, rows give way, and windows get a pool of their own.
TIGHT = {"kv_cache_tokens": 416, "batching": {"max_step_tokens": 30, "max_running_rows": 3}}


def save(folder, family, changes=None, **loading):
    """Returns the base's folder, the adapters' folders, and PEFT's models by name."""
    base = tiny.save_model(folder / "base", family, **changes or {})
    models = {"base": tiny.load_model(base, **loading)}
    configs = {"lora": tiny.lora(target_modules=tiny.linear_targets(models["base"]))}
    if stacked_experts(models["base"]):
        configs["experts"] = tiny.lora_on_experts(models["base"])
    for name, config in configs.items():
        models[name] = tiny.trained(tiny.load_model(base, **loading), config, strength=0.05)
        models[name].save_pretrained(folder / name)
    return base, {name: folder / name for name in configs}, models


@torch.no_grad()
def logprobs_of(model, prompt, answer):
    """At each place of the answer. With LongRoPE, they depend on how long the pass is."""
    ids = torch.tensor([prompt + answer[:-1]])
    if "longrope" in str(getattr(model.config, "rope_parameters", "")):
        ends = range(len(prompt), len(prompt) + len(answer))
        return torch.cat([model(input_ids=ids[:, :n]).logits[:, -1] for n in ends]).log_softmax(-1)
    return model(input_ids=ids, use_cache=False).logits[0, len(prompt) - 1 :].log_softmax(-1)


def answers(host, models, prompts=PROMPTS):
    """Sends all at once, and checks that each token is PEFT's likeliest, and as likely."""
    rows = [request(p, n, top_logprobs=0, ignore_eos=True) for p in prompts for n in models]
    found = []
    for row, result in zip(rows, host.complete(rows), strict=True):
        answer = [update.token.id for update in result.updates]
        expected = logprobs_of(models[row.adapter], row.prompt, answer)
        chosen = expected[range(len(answer)), answer].tolist()
        assert chosen == pytest.approx(expected.amax(-1).tolist(), abs=2e-3)
        assert [update.token.logprob for update in result.updates] == pytest.approx(
            chosen, abs=2e-3
        )
        found.append(answer)
    return found


@pytest.mark.parametrize("family", FAMILIES)
def test_a_mixed_batch_and_then_rows_alone(tmp_path, family):
    base, adapters, models = save(tmp_path, family)
    with hosting(base, adapters=adapters, **TIGHT) as host:
        info = host.info()
        assert f"({KERNELS}), and its decode steps are replayed" in info.engine_reason
        assert {adapter.tier for adapter in info.adapters} == {"lowered"}
        together = answers(host, models)
        assert len(set(map(tuple, together))) > 0.7 * len(together), "the answers must differ"
        for prompt in (PROMPTS[1], PROMPTS[3]):
            answers(host, {"lora": models["lora"]}, [prompt])
        assert host.gauges()["prefix_tokens_reused"] >= 64
        assert host.gauges()["draft_tokens_accepted"]
        assert host.model.engines.default.scheduler.caches.is_consistent([])


@pytest.mark.parametrize(
    ("family", "reason"),
    [
        ("jamba", "call mamba_scan_forward"),
        ("limited_time_step", "time_step_limit"),
        ("llama_with_long_rope", "mixes LongRoPE's"),
    ],
)
def test_a_family_that_cannot_join_is_padded_and_says_why(tmp_path, family, reason):
    assert family in LEFT_OUT
    base = tiny.save_model(tmp_path, family)
    with hosting(base) as host:
        assert host.info().engine == "padded"
        assert reason in host.info().engine_reason
        assert tokens(host, request(PROMPTS[1])) == [tiny.Reference(base).tokens(PROMPTS[1])]


@pytest.mark.parametrize(
    "family", ["gemma4", "qwen3_5_moe", "nemotron_h", "gpt_oss", "glm4_flash", "llama4"]
)
def test_every_tier_on_the_cpu_kernels_and_the_plain_ones(family):
    compare_with_plain_kernels(family, cpu_kernels, count=12)


@pytest.mark.parametrize("family", ["gemma4", "granite4", "qwen3_5_moe", "deepseek_v3"])
def test_bfloat16_passes_the_probe(tmp_path, family):
    # In 16 bits, transformers' own experts need widths that are multiples of 8.
    base, adapters, _ = save(tmp_path, family, {"moe_intermediate_size": 24})
    with hosting(base, adapters=adapters, dtype="bfloat16") as host:
        assert KERNELS in host.info().engine_reason
        assert {adapter.tier for adapter in host.info().adapters} == {"lowered"}


@pytest.mark.parametrize("family", ["qwen3_5_moe", "falcon_h1"])
def test_a_4_bit_base(tmp_path, family):
    four_bit = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base, adapters, models = save(tmp_path, family, quantization_config=four_bit, device_map="cpu")
    with hosting(base, adapters=adapters, quantization="4bit") as host:
        assert {adapter.tier for adapter in host.info().adapters} == {"lowered"}
        answers(host, models, PROMPTS[:3])


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """A host of a mixture with recurrent layers, and PEFT's models."""
    folder = tmp_path_factory.mktemp("hybrid")
    base, adapters, models = save(folder, "qwen3_next")
    others = {
        "router": tiny.lora(target_modules=["q_proj"], modules_to_save=["mlp.gate"]),
        "prompt": peft.PromptTuningConfig(num_virtual_tokens=3),
        "convolution": tiny.lora(target_modules=["q_proj"], modules_to_save=["conv1d"]),
    }
    for name, config in others.items():
        adapters[name] = tiny.save_adapter(folder / name, base, config)
    judge = tiny.save_classifier(folder / "judge", base, tiny.lora(target_modules=["in_proj_qkvz"]))
    with hosting(base, adapters=adapters | {"judge": folder / "judge"}, **TIGHT) as host:
        yield host, models | {"judge": judge}, folder


@pytest.mark.parametrize(
    ("name", "tier"), [("router", "by segment"), ("prompt", "lowered"), ("convolution", "padded")]
)
def test_other_methods_on_a_hybrid(hybrid, name, tier):
    host, _, folder = hybrid
    assert {adapter.name: adapter.tier for adapter in host.info().adapters}[name] == tier
    reference = tiny.Reference(folder / "base", folder / name)
    found = tokens(host, request(PROMPTS[2], name), request(PROMPTS[1], "experts"))
    assert found[0] == reference.tokens(PROMPTS[2])


def test_a_hybrid_scores_classifies_and_keeps_seeds_and_grammars(hybrid):
    host, models, _ = hybrid
    prompt = PROMPTS[3]
    sampled = {"do_sample": True, "seed": 3, "top_k": 0}
    rows = [
        request(prompt, "experts", 1, score_from=1, top_logprobs=0),
        RowSpec(prompt, adapter="judge", task="classify"),
        request(prompt, "lora", **sampled),
        request(
            prompt, "lora", 40, grammar=Grammar("regex", r"the answer is [0-9]{2}, said the doctor")
        ),
    ]
    scored, classified, drawn, constrained = host.complete(rows)
    expected = logprobs_of(models["experts"], prompt[:1], prompt[1:])[range(99), prompt[1:]]
    details = scored.start.prompt_details[1:]
    assert [token.logprob for token in details] == pytest.approx(expected.tolist(), abs=2e-3)
    expected = tiny.class_logits(models["judge"], prompt)
    assert classified.classification.logits == pytest.approx(expected.tolist(), abs=2e-3)
    draw = partial(tiny.generate, models["lora"], prompt, do_sample=True, top_k=0)
    assert [update.token.id for update in drawn.updates] == seeded(host, rows[2], draw)
    assert re.fullmatch(r"the answer is \d\d, said the doctor", constrained.text)
    [alone] = host.complete([request(prompt, "lora", 40, grammar=rows[3].options.grammar)])
    assert alone.text == constrained.text


def test_steps_that_fail_after_writing_their_states_change_no_answer(hybrid, monkeypatch):
    host, models, _ = hybrid
    run = Runner.run
    calls = itertools.count()

    def fails_late(runner, chunks, named):
        hidden = run(runner, chunks, named)
        if next(calls) % 3 == 0 and sum(len(chunk.tokens) for chunk in chunks) > 1:
            raise torch.OutOfMemoryError
        return hidden

    monkeypatch.setattr(Runner, "run", fails_late)
    generating = {name: model for name, model in models.items() if name != "judge"}
    answers(host, generating)
    answers(host, {"lora": models["lora"]}, PROMPTS[1:2])


def test_a_burst_computes_its_shared_state_once(hybrid):
    host, models, _ = hybrid
    before = host.gauges()["prefix_tokens_reused"]
    answers(host, {"lora": models["lora"]}, [[*range(200, 270), *[n] * 40] for n in (5, 6, 7)])
    assert host.gauges()["prefix_tokens_reused"] - before == 2 * 64


def test_a_lora_that_peft_would_reload_at_twice_its_rank(tmp_path):
    """PEFT shortens targets to `gate_proj`, which on loading means the stacked experts too."""
    layers = {"num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2}
    base = tiny.save_model(tmp_path / "base", "qwen3_next", **layers)
    model = tiny.load_model(base)
    config = tiny.lora_on_experts(model)
    config.target_modules = set(tiny.linear_targets(model))
    model = tiny.trained(model, config, strength=0.05)
    model.save_pretrained(tmp_path / "mine")
    assert (
        "gate_proj"
        in json.loads((tmp_path / "mine" / "adapter_config.json").read_text())["target_modules"]
    )
    with hosting(base, adapters={"mine": tmp_path / "mine"}) as host:
        assert host.info().adapters[0].tier == "lowered"
        answers(host, {"mine": model}, PROMPTS[:2])


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4"])
def test_a_second_lora_on_experts_loads_without_peft(tmp_path, family):
    base = tiny.save_model(tmp_path / "base", family)
    config = tiny.lora_on_experts(
        tiny.load_model(base), rank_pattern={"experts.down_proj": 5}, use_rslora=True
    )
    models = {}
    for seed, name in enumerate(("first", "second")):
        models[name] = tiny.trained(tiny.load_model(base), config, seed, strength=0.05)
        models[name].save_pretrained(tmp_path / name)
    with hosting(base, adapters={name: tmp_path / name for name in models}) as host:
        assert sum("of its layout" in each.engine_reason for each in host.info().adapters) == 1
        answers(host, models, PROMPTS[:2])


@pytest.mark.parametrize(
    ("function", "activation"),
    [
        (torch.nn.functional.silu, Activation.SILU),
        (torch.nn.GELU("tanh"), Activation.GELU_TANH),
        (torch.nn.GELU(), None),
        (lambda x: torch.nn.functional.silu(x.clamp(max=100)), None),
    ],
)
def test_a_gate_is_known_only_by_exactly_what_it_computes(function, activation):
    def gated(gate_up):
        gate, up = gate_up.chunk(2, dim=1)
        return function(gate) * up

    assert activation_of(gated) is activation


def test_terms_on_the_latents_expansion(tmp_path):
    """A shift and scales are exact too. PEFT's own layer needs whole keys and values."""
    base = tiny.save_model(tmp_path / "base", "glm4_flash")
    target = {"target_modules": ["kv_b_proj"]}
    configs = {
        "dora": tiny.lora(use_dora=True, **target),
        "shifted": tiny.lora(lora_bias=True, **target),
        "ia3": peft.IA3Config(feedforward_modules=[], **target),
        "oft": peft.OFTConfig(oft_block_size=4, **target),
    }
    folders = {
        n: tiny.save_adapter(tmp_path / n, base, each, strength=0.3) for n, each in configs.items()
    }
    prompt = list(range(10, 50))
    with hosting(base, adapters=folders) as host:
        found = tokens(host, *(request(prompt, name) for name in configs))
        tiers = [each.tier for each in host.info().adapters]
    assert found == [tiny.Reference(base, folder).tokens(prompt) for folder in folders.values()]
    assert tiers == ["lowered", "lowered", "lowered", "padded"]

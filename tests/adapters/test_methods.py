"""Every PEFT method, side by side on one base, against plain PEFT."""

import re
from dataclasses import replace
from functools import partial

import peft
import pytest
import torch
from transformers import BitsAndBytesConfig

from serve_app import EndpointHandler
from serve_app.adapters.peft import filling, lowering
from serve_app.base.linears import inner_linears, weight_matrix
from serve_app.engine.model.modules import AdaptableModules
from serve_app.errors import RequestError
from serve_app.findings import RefusedError
from serve_app.messages import Grammar
from tests.support import tiny
from tests.support.hosting import DEVICE, KERNELS, hosting, request, seeded, tokens
from tests.support.methods import (
    LOWERED,
    METHODS,
    OTHERS,
    PADDED,
    QV,
    VIRTUAL,
)

SHAPES = {"opt": {"num_key_value_heads": 4}}  # OPT has no such setting, but PEFT reads it
PROMPTS = tiny.PROMPTS[1:3]


def tier_of(host, name):
    [info] = [each for each in host.info().adapters if each.name == name]
    assert info.tensors_applied == info.tensors_saved
    if info.engine == "padded":
        return "padded"
    assert "once lowered" not in info.engine_reason
    return "lowered" if info.engine_reason.startswith("it is lowered") else "by segment"


def expected_tier(name):
    return "padded" if name in PADDED else "lowered" if name in LOWERED else "by segment"


def plain_answers(base, folder, name):
    """On the host's device, since PSOFT and AdaMSS depend on that device's SVD."""
    reference = tiny.Reference(base, folder, device_map=DEVICE)
    task = (
        {"task_ids": torch.tensor([0]).to(DEVICE)}
        if name in ("POLY", "MULTITASK_PROMPT_TUNING")
        else {}
    )
    return [reference.tokens(prompt, 8, **task) for prompt in PROMPTS]


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    root = tmp_path_factory.mktemp("zoo")
    base = tiny.save_model(root / "base", attention_bias=True)
    expected = {"base": plain_answers(base, None, "base")}
    for name, config in METHODS.items():
        folder = root / "adapters" / name
        tiny.save_adapter(folder, base, config, strength=0.3, device_map=DEVICE)
        expected[name] = plain_answers(base, folder, name)
    batching = {"max_running_adapters": 100, "max_running_rows": 200}
    with hosting(
        base, adapter_dir=root / "adapters", max_cached_adapters=100, batching=batching
    ) as host:
        yield host, expected


def test_the_table_has_every_method_of_peft():
    assert {*OTHERS, "LORA", "XLORA"} == {kind.value for kind in peft.PEFT_TYPE_TO_CONFIG_MAPPING}


@pytest.mark.parametrize("name", METHODS)
def test_alone(zoo, name):
    host, expected = zoo
    assert expected[name] != expected["base"]
    assert [tokens(host, request(prompt, name, 8))[0] for prompt in PROMPTS] == expected[name]
    assert tier_of(host, name) == expected_tier(name)


def test_all_at_once(zoo):
    host, expected = zoo
    answers = iter(tokens(host, *(request(p, name, 8) for name in expected for p in PROMPTS)))
    assert {name: [next(answers) for _ in PROMPTS] for name in expected} == expected


@pytest.mark.parametrize(("name", "shares"), [("dora", True), ("IA3", True), ("pissa", False)])
def test_the_base_is_copied_only_by_methods_that_rewrite_it(tmp_path, base, name, shares):
    with hosting(tiny.save_adapter(tmp_path, base, METHODS[name]), engine="padded") as host:
        ours = {p.data_ptr() for p in host.model.default.adapter.model.parameters()}
        assert all(p.data_ptr() in ours for p in host.model.base.model.parameters()) == shares


def test_the_padded_engine_serves_every_method_too(zoo):
    host, expected = zoo
    base = host.model.base.artifact.folder
    with hosting(base, adapter_dir=base.parent / "adapters", engine="padded") as padded:
        answers = iter(tokens(padded, *(request(p, n, 8) for n in expected for p in PROMPTS)))
        scored = [request(PROMPTS[1], name, 1, score_from=1) for name in expected]
        results = zip(expected, padded.complete(scored), host.complete(scored), strict=True)
    assert {name: [next(answers) for _ in PROMPTS] for name in expected} == expected
    for name, *both in results:
        plain, ours = ([token.logprob for token in each.start.prompt_details] for each in both)
        assert ours == pytest.approx(plain, abs=1e-3), name


@pytest.mark.parametrize("tuning", [True, False])
@pytest.mark.parametrize("architecture", ["gpt2", "gemma2", "qwen3", "opt", "gptj"])
def test_each_tier_on_other_decoders(tmp_path, architecture, tuning):
    base = tiny.save_model(tmp_path / "base", architecture, **SHAPES.get(architecture, {}))
    model = tiny.load_model(base)
    names = {module: name for name, module in model.named_modules()}
    embedding, linears = names[model.get_input_embeddings()], list(inner_linears(model))
    norms = [name for module, name in names.items() if "Norm" in type(module).__name__]
    configs = {
        "dora": tiny.lora(use_dora=True, bias="all"),
        "pissa": tiny.lora(init_lora_weights="pissa"),
        "embedding": tiny.lora(target_modules=[embedding, "lm_head"]),
        "trainable_token_indices": METHODS["trainable_token_indices"],
        "IA3": peft.IA3Config(target_modules=linears, feedforward_modules=linears[-1:]),
        "LN_TUNING": peft.LNTuningConfig(target_modules=norms),
        "PROMPT_TUNING": METHODS["PROMPT_TUNING"],
        "PREFIX_TUNING": METHODS["PREFIX_TUNING"],
        "FOURIERFT": peft.FourierFTConfig(target_modules=linears[:2], n_frequency=100),
    }
    adapters = {n: tiny.save_adapter(tmp_path / n, base, c) for n, c in configs.items()}
    expected = [ids for n, folder in adapters.items() for ids in plain_answers(base, folder, n)]
    with hosting(base, adapters=adapters, tuning=tuning) as host:
        assert (
            tokens(host, *(request(p, name, 8) for name in adapters for p in PROMPTS)) == expected
        )
        assert [tier_of(host, name) for name in adapters] == list(map(expected_tier, adapters))


def test_seeds_grammars_and_prefix_reuse_work_in_every_tier(zoo):
    host, _ = zoo
    base, opening = host.model.base.artifact.folder, list(range(10, 90))
    names = ["dora", "PROMPT_TUNING", "PREFIX_TUNING", "OFT", "modules_to_save"]
    references = [tiny.Reference(base, base.parent / "adapters" / name) for name in names]
    for seed in (1, 2):
        rows = [request([*opening, seed], name, seed=seed, temperature=1.5) for name in names]
        expected = [
            seeded(host, row, partial(each.tokens, row.prompt, do_sample=True, temperature=1.5))
            for row, each in zip(rows, references, strict=True)
        ]
        reused = host.gauges()["prefix_tokens_reused"]
        assert tokens(host, *rows) == expected
    assert host.gauges()["prefix_tokens_reused"] - reused == 64 * len(names)
    digits = Grammar("regex", "[0-9]{4}")
    results = host.complete([request(opening, name, grammar=digits) for name in names])
    assert all(re.fullmatch("[0-9]{4}", result.text) for result in results)


@pytest.mark.parametrize("saving", [{}, {"modules_to_save": ["norm"]}])
def test_alora_acts_from_its_last_invocation(tmp_path, base, references, saving):
    config = tiny.lora(alora_invocation_tokens=[7, 8], **saving)
    folder = tiny.save_adapter(tmp_path, base, config, strength=0.3)
    reference, opening = tiny.Reference(base, folder), list(range(10, 80))
    once = [*opening, 7, 8, *range(100, 140)]
    prompts = [opening, once, [*once, 7, 8, 5], [7, 8, *opening], [*opening[:31], 7, 8, 9, 9]]
    with hosting(folder) as host:
        assert tokens(host, request(opening, "base")) == [references["base"].tokens(opening)]
        reused = []
        for prompt in prompts:
            before = host.gauges()["prefix_tokens_reused"]
            assert tokens(host, request(prompt)) == [reference.tokens(prompt)]
            reused.append(host.gauges()["prefix_tokens_reused"] - before)
        assert host.info().adapters[0].engine == "continuous"
    assert reused == [0 if saving else 64, 64, 64, 0, 0]


def test_an_adapter_that_differs_from_peft_drops_a_tier(base, adapters, references, monkeypatch):
    def answer():
        with hosting(adapters["dora"]) as host:
            assert tokens(host, request("one")) == [references["dora"].tokens("one")]
            return host.info().adapters[0]

    formula = lowering.linear_change
    monkeypatch.setattr(lowering, "linear_change", lambda m: replace(formula(m), scale_out=None))
    info = answer()
    assert info.engine == "continuous"
    assert re.search("by segment.*once lowered, its logits differ", info.engine_reason)
    monkeypatch.setattr(AdaptableModules, "run_peft_layers", lambda *_: None)
    info = answer()
    assert (info.engine, "its logits differ" in info.engine_reason) == ("padded", True)


def test_a_tensor_that_peft_drops_is_not_counted_as_applied(adapters, monkeypatch, caplog):
    load = filling.set_peft_model_state_dict
    monkeypatch.setattr(
        filling,
        "set_peft_model_state_dict",
        lambda model, tensors: load(model, dict(sorted(tensors.items())[1:])),
    )
    with pytest.raises(RefusedError, match=r"down_proj.lora_A.*allow: \[lost_tensors\]"):
        EndpointHandler(adapters["one"])
    with hosting(adapters["one"], allow="lost_tensors") as host:
        [info] = host.info().adapters
    assert (info.tensors_applied, info.tensors_saved) == (27, 28)
    assert "down_proj.lora_A" in caplog.text


def test_rows_of_different_vocabularies_share_a_batch(tmp_path, base, references):
    adapters = {}
    cases = [(request([9, 5], "base"), partial(references["base"].tokens, [9, 5]))]
    for name, size, saving in [
        ("more", 352, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("trained", 323, {"trainable_token_indices": [320, 322]}),
        ("fewer", 300, {}),
    ]:
        model = tiny.load_model(base)
        model.resize_token_embeddings(size, mean_resizing=False)
        model = tiny.trained(model, tiny.lora(**saving))
        model.save_pretrained(adapters.setdefault(name, tmp_path / name))
        greedy = request([9, size - 1], name)
        sampled = request([9, size - 2], name, seed=3, top_k=0)
        cases.append((greedy, partial(tiny.generate, model, greedy.prompt)))
        cases.append(
            (sampled, partial(tiny.generate, model, sampled.prompt, do_sample=True, top_k=0))
        )
    with hosting(base, adapters=adapters) as host:
        expected = [
            seeded(host, row, plain) if row.options.seed else plain() for row, plain in cases
        ]
        assert tokens(host, *(row for row, _ in cases)) == expected
        assert {tier_of(host, name) for name in adapters} == {"lowered"}


def test_a_mixture_of_lora_experts(tmp_path, base):
    experts = {
        str(i): tiny.save_adapter(tmp_path / str(i), base, tiny.lora(**QV), i) for i in (0, 1)
    }
    paths = {name: str(folder) for name, folder in experts.items()}
    config = peft.XLoraConfig(hidden_size=64, xlora_size=8, adapters=paths)
    model = tiny.trained(tiny.load_model(base, use_cache=False), config)
    model.save_pretrained(tmp_path / "mixture")
    ids = tiny.make_tokenizer().encode(PROMPTS[1])
    with hosting(tmp_path / "mixture") as host:
        ours, plain = tokens(host, request(ids), request(ids, "base"))
    assert ours == tiny.generate(model, ids) != plain


def test_an_adapter_with_several_tasks_needs_one_named(tmp_path, base):
    folder = tiny.save_adapter(tmp_path, base, peft.PolyConfig(**QV, n_tasks=2), strength=0.3)
    reference = tiny.Reference(base, folder)
    with hosting(folder) as host:
        assert tokens(host, *(request("one", task_id=task) for task in (0, 1))) == [
            reference.tokens("one", task_ids=torch.tensor([task])) for task in (0, 1)
        ]
        with pytest.raises(RequestError, match="task_id: this adapter has 2 tasks"):
            tokens(host, request("one"))


@pytest.mark.hub
def test_flan_t5(tmp_path):
    base, prompts = "google/flan-t5-small", ["Translate to German: Good morning.", "Name a fruit."]
    configs = {
        "lora": tiny.lora(target_modules=["q", "v"]),
        "ia3": peft.IA3Config(),
        "prefix": peft.PrefixTuningConfig(**VIRTUAL, token_dim=6 * 64),
        "prompt": peft.PromptTuningConfig(**VIRTUAL),
    }
    adapters = {
        n: tiny.save_adapter(tmp_path / n, base, c, strength=0.05) for n, c in configs.items()
    }
    expected = {}
    for name, folder in {"base": None, **adapters}.items():
        reference = tiny.Reference(base, folder)
        expected |= {(prompt, name, 6): reference.text(prompt, 6) for prompt in prompts}
    with hosting(base, adapters=adapters) as host:
        results = host.complete([request(*key) for key in expected])
    assert [result.text for result in results] == list(expected.values())


def quantized_reference(base, folder, bits):
    options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.float32}
    config = BitsAndBytesConfig(**{f"load_in_{bits}": True}, **options)
    return tiny.Reference(base, folder, quantization_config=config, device_map=DEVICE)


@pytest.mark.parametrize("engine", ["continuous", "padded"])
@pytest.mark.parametrize("bits", ["8bit", "4bit"])
def test_a_quantized_base(base, adapters, bits, engine):
    def plain(name):
        return quantized_reference(base, adapters[name], bits).tokens("the river", 6)

    with hosting(base, adapters=adapters, quantization=bits, engine=engine) as host:
        assert host.info().quantization == bits
        dora = tokens(host, request("the river", "dora", 6))
        one = tokens(host, request("the river", "one", 6))
    assert dora != one == [plain("one")]
    assert dora == [plain("dora")]


def test_dora_on_4_bits_is_dora_on_the_dequantized_weights(base, adapters):
    """This reference never runs a layer of bitsandbytes, so it cannot share a fault with us."""
    model, quantized = tiny.load_model(base), quantized_reference(base, None, "4bit").model
    for name, module in inner_linears(quantized).items():
        model.get_submodule(name).weight.data = weight_matrix(module).cpu()
    expected = tiny.generate(peft.PeftModel.from_pretrained(model, adapters["dora"]), [5, 6, 7], 20)
    with hosting(adapters["dora"], quantization="4bit") as host:
        assert tokens(host, request([5, 6, 7], count=20)) == [expected]


@pytest.mark.parametrize("bits", ["8bit", "4bit"])
def test_each_tier_on_a_quantized_base(zoo, bits):
    base = zoo[0].model.base.artifact.folder
    names = """dora bias_all modules_to_save embedding trainable_token_indices alora IA3 ADALORA
        VERA PROMPT_TUNING PREFIX_TUNING OFT ROAD""".split()
    adapters = {name: base.parent / "adapters" / name for name in names}
    expected = [quantized_reference(base, adapters[n], bits).tokens(PROMPTS[1], 6) for n in names]
    with hosting(base, adapters=adapters, quantization=bits) as host:
        rows = [request(PROMPTS[1], name, 6) for name in names]
        assert [tier_of(host, name) for name in names] == list(map(expected_tier, names))
        assert KERNELS in host.info().engine_reason
        if bits == "4bit":
            assert tokens(host, *rows) == expected
        else:  # an 8-bit layer picks its outlier columns from the whole batch
            assert [tokens(host, row)[0] for row in rows] == expected

"""After one LoRA of a layout has been checked against PEFT, the others load without it."""

import shutil
from contextlib import closing
from dataclasses import replace

import peft
import pytest
import torch

from serve_app.adapters.direct import Recipe, recipe_from
from serve_app.adapters.read import read_adapter
from serve_app.errors import RequestError
from serve_app.files.locate import locate
from serve_app.files.versions import deciding_files
from serve_app.registry.link import RegistryLink
from serve_app.runtime import peft_road
from serve_app.runtime.host import ModelHost
from serve_app.settings import parse_settings
from tests.support import tiny
from tests.support.folders import config, tensors
from tests.support.hosting import hosting, request, tokens

PROMPT = "the river"
A = "base_model.model.model.layers.1.mlp.up_proj.lora_A.weight"
DIRECT = {
    "plain": {},
    "some targets": {"target_modules": ["q_proj", "v_proj"]},
    "a regex": {"target_modules": r".*\.1\..*(k|down)_proj"},
    "excluded": {"exclude_modules": ["o_proj"]},
    "some layers": {"target_modules": ["up_proj"], "layers_to_transform": [1]},
    "rsLoRA": {"use_rslora": True, "r": 6},
    "patterns": {"rank_pattern": {"k_proj": 3}, "alpha_pattern": {"v_proj": 5}},
    "a bias": {"lora_bias": True},
    "dropout": {"lora_dropout": 0.5},
    "DoRA": {"use_dora": True},
    "gaussian": {"init_lora_weights": "gaussian"},
    "random": {"init_lora_weights": False},
}
THROUGH_PEFT = {
    "a DoRA on the head": tiny.lora(use_dora=True, target_modules=["q_proj", "lm_head"]),
    "PiSSA": tiny.lora(init_lora_weights="pissa"),
    "orthogonal": tiny.lora(init_lora_weights="orthogonal"),
    "aLoRA": tiny.lora(alora_invocation_tokens=[7, 8]),
    "a saved head": tiny.lora(modules_to_save=["lm_head"]),
    "a LoRA on the head": tiny.lora(target_modules=["q_proj", "lm_head"]),
    "IA3": peft.IA3Config(),
}


@pytest.fixture
def peft_loads(monkeypatch):
    """The names of the folders for which a PEFT model is built."""
    names = []
    apply = peft_road.apply_adapter

    def noting(saved, base):
        names.append(saved.folder.name)
        return apply(saved, base)

    monkeypatch.setattr(peft_road, "apply_adapter", noting)
    return names


@pytest.fixture
def root(tmp_path):
    (tmp_path / "adapters").mkdir()
    return tmp_path / "adapters"


def terms(host, name):
    return list(host.catalog.find(name).adapter.tensors())


@pytest.mark.parametrize(
    ("architecture", "dtype", "options"),
    [
        *(pytest.param("llama", "float32", each, id=name) for name, each in DIRECT.items()),
        ("llama", "bfloat16", {"lora_alpha": 7}),
        ("llama", "float16", {"lora_alpha": 7, "lora_bias": True}),
        ("gpt2", "float32", {"fan_in_fan_out": True}),
        ("gpt2", "float32", {"fan_in_fan_out": True, "use_dora": True}),
        ("qwen2", "bfloat16", {"use_dora": True}),
        ("phi3", "float32", {}),
    ],
)
def test_both_roads_give_equal_terms(tmp_path, peft_loads, architecture, dtype, options):
    base = tiny.save_model(tmp_path / "base", architecture)
    lora = tiny.lora(**options)
    first, second = (tiny.save_adapter(tmp_path / f"s{seed}", base, lora, seed) for seed in (1, 2))
    with hosting(base, adapters={"first": first, "second": second}, dtype=dtype) as host:
        assert peft_loads == ["s1"]
        direct = terms(host, "second")
        assert not torch.equal(direct[-1], terms(host, "first")[-1])
        answer = tokens(host, request(PROMPT, "second"))
    with hosting(base, adapters={"second": second}, dtype=dtype) as host:
        assert peft_loads == ["s1", "s2"]
        torch.testing.assert_close(direct, terms(host, "second"), atol=0, rtol=0)
    if dtype == "float32":
        assert answer == [tiny.Reference(base, second).tokens(PROMPT)]


@pytest.mark.parametrize("method", THROUGH_PEFT)
def test_other_adapters_always_go_through_peft(tmp_path, base, peft_loads, method):
    named = {
        str(seed): tiny.save_adapter(tmp_path / str(seed), base, THROUGH_PEFT[method], seed)
        for seed in (1, 2)
    }
    with hosting(base, adapters=named) as host:
        assert tokens(host, request(PROMPT, "2")) == [
            tiny.Reference(base, named["2"]).tokens(PROMPT)
        ]
    assert peft_loads == ["1", "2"]


def with_a(change):
    return tensors(lambda saved: saved | {A: change(saved[A])})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (tensors(lambda saved: {k: v for k, v in saved.items() if k != A}), "lacks 1 tensors"),
        (with_a(lambda a: a.index_fill(1, torch.tensor([5]), torch.nan)), "NaN or infinite values"),
        (
            with_a(lambda a: a.index_fill(1, torch.tensor([5]), -torch.inf)),
            "NaN or infinite values",
        ),
        (with_a(lambda a: a.T.contiguous()), "does not fit"),
        (tensors(lambda saved: {k: v * 1e30 for k, v in saved.items()}), "NaN or infinite logits"),
        (tensors(lambda saved: {k: v * ("_A" in k) for k, v in saved.items()}), "no_effect"),
        (config(base_model_name_or_path="org/Another-7B"), "other_base"),
        (config(r=5), "does not fit"),
    ],
)
def test_a_known_layout_lets_nothing_bad_through(root, adapters, change, cause):
    change(shutil.copytree(adapters["one"], root / "bad"))
    with (
        hosting(adapters["one"], adapter_dir=root) as host,
        pytest.raises(RequestError, match=cause),
    ):
        tokens(host, request(PROMPT, "bad"))


def test_another_scale_is_another_layout(root, base, adapters):
    folder = shutil.copytree(adapters["one"], root / "strong")
    config(lora_alpha=32)(folder)
    with hosting(adapters["one"], adapter_dir=root) as host:
        answer = tokens(host, request(PROMPT, "strong"))
    assert answer == [tiny.Reference(base, folder).tokens(PROMPT)]


def test_a_recipe_that_differs_from_peft_is_not_used(
    root, adapters, references, peft_loads, monkeypatch
):
    convert = Recipe.convert

    def halved(recipe, saved, base):
        adapter = convert(recipe, saved, base)
        next(iter(adapter.linears.values())).b.mul_(0.5)
        return adapter

    monkeypatch.setattr(Recipe, "convert", halved)
    shutil.copytree(adapters["one"], root / "second")
    with hosting(adapters["one"], adapter_dir=root) as host:
        assert tokens(host, request(PROMPT, "second")) == [references["one"].tokens(PROMPT)]
    assert peft_loads == ["one", "second"]


def test_a_dora_that_has_trained_only_its_magnitudes_has_an_effect(
    root, base, adapters, peft_loads
):
    untrained = peft.get_peft_model(tiny.load_model(base), tiny.lora(use_dora=True))
    untrained.save_pretrained(root / "untrained")
    tensors(lambda saved: {k: v.bfloat16().float() for k, v in saved.items()})(root / "untrained")
    shutil.copy(adapters["dora"] / "adapter_config.json", root / "untrained")
    scaled = shutil.copytree(root / "untrained", root / "scaled")
    tensors(lambda saved: {k: v * (1.5 if "magnitude" in k else 1) for k, v in saved.items()})(
        scaled
    )
    with hosting(adapters["dora"], adapter_dir=root) as host:
        answer = tokens(host, request(PROMPT, "scaled"))
        with pytest.raises(RequestError, match="no_effect"):
            tokens(host, request(PROMPT, "untrained"))
    assert answer == [tiny.Reference(base, scaled).tokens(PROMPT)]
    assert peft_loads == ["dora"]


def test_a_dora_on_a_convolution_gets_no_recipe(tmp_path):
    base = tiny.save_model(tmp_path / "base", "lfm2")
    model = tiny.load_model(base)
    convolution = next(m for m in model.modules() if isinstance(m, torch.nn.Conv1d))
    lora = tiny.lora(use_dora=True, target_modules=r".*\.conv\.conv", r=convolution.groups)
    artifact = locate(str(tiny.save_adapter(tmp_path / "dora", base, lora)))
    saved = read_adapter(artifact, deciding_files(artifact))
    assert recipe_from(saved, peft_road.apply_adapter(saved, model)) is None


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
def test_a_later_replica_needs_peft_only_for_new_layouts(
    tmp_path, root, peft_loads, monkeypatch, architecture
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    base = tiny.save_model(tmp_path / "base", architecture)
    model = tiny.make_model(architecture)
    lora = tiny.lora() if architecture == "llama" else tiny.lora_on_experts(model)
    kinds = {"first": lora, "second": lora, "scaled": replace(lora, lora_alpha=3)}
    for seed, (name, kind) in enumerate(kinds.items()):
        tiny.save_adapter(root / name, base, kind, seed)
    settings = parse_settings({"model": base, "adapter_dir": root, "dtype": "float32"})

    def replica_answers(name):
        link = RegistryLink.alone()
        link.is_shared = True
        with closing(ModelHost(settings, 0, link=link)) as host:
            answer = tokens(host, request(PROMPT, name))
        assert answer == [tiny.Reference(base, root / name).tokens(PROMPT)]

    for name in kinds:
        replica_answers(name)
    assert peft_loads == ["first", "scaled"]
    for file in (tmp_path / "cache").glob("peft-serve/proofs/*/*"):
        file.write_text(file.read_text()[:50])
    replica_answers("second")
    assert peft_loads[2:] == ["second"]

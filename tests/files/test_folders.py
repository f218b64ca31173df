"""Folders as people really save them are served, and broken ones are explained."""

import json
import shutil

import httpx2
import huggingface_hub
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import BitsAndBytesConfig

from serve_app.errors import LoadError, RequestError
from tests.support import tiny
from tests.support.folders import CONFIG, WEIGHTS, config, edit_json, renamed, tensors
from tests.support.hosting import hosting, request, tokens

PROMPT = tiny.PROMPTS[2]
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"


def as_bin(folder, extra=None):
    torch.save(load_file(folder / WEIGHTS) | (extra or {}), folder / "adapter_model.bin")
    (folder / WEIGHTS).unlink()


def saved_on_windows(folder):
    text = (folder / CONFIG).read_text().replace("\n", "\r\n")
    (folder / CONFIG).write_bytes(text.encode("utf-8-sig"))


def with_a_training_tokenizer(folder):
    tokenizer = tiny.make_tokenizer()
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "right"
    tokenizer("x", padding="max_length", truncation=True, max_length=3)
    tokenizer.save_pretrained(folder)


def saved_by_mlx(folder):
    base = json.loads((folder / CONFIG).read_text())["base_model_name_or_path"]
    saved = load_file(folder / WEIGHTS).items()
    terms = {
        n[len("base_model.model.") : -len(".weight")].lower(): t.T.contiguous() for n, t in saved
    }
    save_file(terms, folder / "adapters.safetensors")
    (folder / WEIGHTS).unlink()
    (folder / CONFIG).write_text(json.dumps({"model": base, "lora_parameters": {"scale": 2}}))


def half_zeros(name=WEIGHTS):
    def damage(folder):
        content = (folder / name).read_bytes()
        (folder / name).write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))

    return damage


def answer(folder, **settings):
    with hosting(folder, **settings) as host:
        return tokens(host, request(PROMPT))[0]


@pytest.fixture
def folder(tmp_path, adapters):
    return shutil.copytree(adapters["one"], tmp_path / "my adapter")


USABLE = {
    "bin": as_bin,
    "torch.compile": renamed(lambda n: "_orig_mod." + n),
    "compiled inside": renamed(
        lambda n: n.replace("base_model.model.", "base_model.model._orig_mod.")
    ),
    "DDP": renamed(lambda n: "module." + n),
    "no prefix": renamed(lambda n: n.removeprefix("base_model.model.")),
    "backbone only": renamed(lambda n: n.removeprefix("base_model.model.model.")),
    "wrapped twice": renamed(lambda n: "base_model.model." + n),
    "adapter name left in": renamed(lambda n: n.replace(".weight", ".default.weight")),
    "newer keys": config(use_future=False, future_size=16, other_config=None, patterns={}),
    "older keys": config(enable_lora=None, merge_weights=False, rank_pattern=None),
    "numbers as text": config(r="4", lora_alpha="8.0", use_dora="False", lora_dropout="0.1"),
    "whole numbers with a point": config(r=4.0),
    "lower case": config(peft_type="lora", task_type="causal_lm"),
    "the first PEFT": config(merge_weights=True),
    "MLX": saved_by_mlx,
    "no task type": config(task_type=None),
    "Windows": saved_on_windows,
    "training tokenizer": with_a_training_tokenizer,
}


@pytest.mark.parametrize("engine", ["continuous", "padded"])
@pytest.mark.parametrize("change", USABLE)
def test_usable_adapters(folder, references, change, engine):
    USABLE[change](folder)
    before = {file: file.read_bytes() for file in folder.iterdir()}
    with hosting(folder, engine=engine) as host:
        assert tokens(host, request(PROMPT)) == [references["one"].tokens(PROMPT)]
        [info] = host.info().adapters
    assert (info.tensors_applied, info.tensors_saved, info.engine) == (28, 28, engine)
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


BROKEN = {
    "LFS pointer": (lambda f: (f / WEIGHTS).write_text(LFS_POINTER), "Git LFS.*git lfs pull"),
    "empty file": (lambda f: (f / WEIGHTS).write_text(""), "is empty"),
    "cut file": (lambda f: (f / WEIGHTS).write_bytes((f / WEIGHTS).read_bytes()[:-9]), "damaged"),
    "half zeros": (half_zeros(), "is zeros.*partly copied"),
    "split layers": (
        renamed(lambda n: n.replace("up_proj", "w3")),
        "terms for w3.*splits or fuses",
    ),
    "no weights": (lambda f: (f / WEIGHTS).unlink(), "holds no weights"),
    "no config": (lambda f: (f / CONFIG).unlink(), "no adapter_config.json"),
    "cut config": (lambda f: (f / CONFIG).write_text('{"r": '), "not valid JSON"),
    "pickled object": (lambda f: as_bin(f, {"x": shutil.Error()}), "Python objects"),
    "no tensors": (tensors(lambda t: {}), "ZeRO-3"),
    "ZeRO-3": (tensors(lambda t: {n: torch.empty(0) for n in t}), "ZeRO-3"),
    "diverged": (tensors(lambda t: {n: v * torch.nan for n, v in t.items()}), "NaN.*diverged"),
    "missing": (tensors(lambda t: dict(list(t.items())[1:])), "lacks 1 tensors.*down_proj.lora_A"),
    "extra": (tensors(lambda t: t | {"stray.weight": torch.ones(2)}), "fit nowhere.*stray"),
    "foreign names": (renamed(lambda n: n.replace("layers", "blocks")), "lacks 28 tensors"),
    "fewer targets": (config(target_modules=["q_proj"]), "24 tensors that fit nowhere"),
    "wrong rank": (config(r=8), "does not fit"),
    "null base": (config(base_model_name_or_path=None), "does not name its base.*base_model"),
    "trainer's path": (config(base_model_name_or_path="/scratch/run/x"), "training machine"),
    "Windows path": (config(base_model_name_or_path="C:\\models\\x"), "training machine"),
    "unknown switch": (config(use_future=True), "switches on use_future"),
    "unknown method": (config(peft_type="FUTURE"), "peft_type 'FUTURE'"),
    "classifier with no head": (config(task_type="SEQ_CLS"), "needs its head's weights"),
    "token classifier": (config(task_type="TOKEN_CLS"), "needs its head's weights"),
    "unserved task": (config(task_type="QUESTION_ANS"), "task_type 'QUESTION_ANS'"),
    "mistyped value": (config(lora_alpha="big"), "adapter"),
    "mistyped pattern": (config(target_modules="(unclosed"), "adapter"),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_broken_adapters(folder, fault):
    damage, message = BROKEN[fault]
    damage(folder)
    with pytest.raises(LoadError, match=message):
        answer(folder)


@pytest.mark.parametrize("fault", ["diverged", "half zeros", "cut file"])
def test_a_broken_expert_of_an_x_lora(tmp_path, base, adapters, fault):
    experts = {"0": str(adapters["one"]), "1": str(adapters["one"])}
    mixture = peft.XLoraConfig(hidden_size=64, xlora_size=8, adapters=experts)
    tiny.trained(tiny.load_model(base, use_cache=False), mixture).save_pretrained(tmp_path)
    damage, message = BROKEN[fault]
    damage(tmp_path / "1")
    with pytest.raises(LoadError, match=f"1/{WEIGHTS}.*{message}"):
        answer(tmp_path)


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [("gpt2", {}), ("t5", {}), ("llama", {"hidden_size": 32}), ("llama", {"num_hidden_layers": 3})],
)
def test_the_wrong_base(tmp_path, folder, architecture, changes):
    config(target_modules=r".*_proj")(folder)
    with pytest.raises(LoadError, match="`base_model`"):
        answer(folder, base_model=tiny.save_model(tmp_path / "other", architecture, **changes))


def test_base_model_overrides_the_named_one(folder, base, references):
    config(base_model_name_or_path="/scratch/run/x")(folder)
    assert answer(folder, base_model=base) == references["one"].tokens(PROMPT)


def test_a_trainer_folder(tmp_path, adapters, references):
    expected = {name: reference.tokens(PROMPT) for name, reference in references.items()}
    for step, name in {90: "one", 100: "two", 200: "one"}.items():
        shutil.copytree(adapters[name], tmp_path / f"checkpoint-{step}")
    assert answer(tmp_path) == expected["one"]
    (tmp_path / "checkpoint-200" / WEIGHTS).write_text("")  # the run died while saving
    assert answer(tmp_path, allow="broken_checkpoint") == expected["two"]
    assert answer(tmp_path, checkpoint=90) == expected["one"]
    with pytest.raises(LoadError, match="no subfolder checkpoint-7.*checkpoint-100"):
        answer(tmp_path, checkpoint="checkpoint-7")
    shutil.copytree(adapters["dora"], tmp_path, dirs_exist_ok=True)
    assert answer(tmp_path) == expected["dora"]


def test_an_adapter_of_a_model_without_its_head_does_not_generate(folder):
    config(task_type=None, auto_mapping={"base_model_class": "LlamaModel"})(folder)
    with pytest.raises(RequestError, match="is an embedding model"):
        answer(folder)


def test_merged_weights_beside_their_adapter(folder, base, references):
    tiny.Reference(base, folder).model.merge_and_unload().save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    with pytest.raises(LoadError, match="both.*weights: full.*weights: adapter"):
        answer(folder)
    expected = references["one"].tokens(PROMPT)
    assert answer(folder, weights="full") == answer(folder, weights="adapter") == expected


def sharded(folder):
    (folder / "model.safetensors").unlink()
    tiny.make_model().save_pretrained(folder, max_shard_size="100KB")


def sharded_as_qwen_does(folder):
    sharded(folder)
    for file in folder.glob("model-*"):
        file.rename(folder / file.name.replace("model-", "model.safetensors-"))
    index = folder / "model.safetensors.index.json"
    index.write_text(index.read_text().replace('"model-', '"model.safetensors-'))


@pytest.mark.parametrize(
    "change",
    [
        sharded,
        sharded_as_qwen_does,
        lambda folder: edit_json(folder / "config.json", use_cache=False),
        renamed(lambda name: "_orig_mod." + name, "model.safetensors"),
        renamed(lambda name: "module." + name, "model.safetensors"),
    ],
)
def test_usable_full_models(tmp_path, base, references, change):
    change(shutil.copytree(base, tmp_path, dirs_exist_ok=True))
    assert answer(tmp_path) == references["base"].tokens(PROMPT)


def needs_remote_code(folder):
    classes = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    edit_json(folder / "config.json", model_type="custom", auto_map=classes)
    (folder / "custom.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class Config(LlamaConfig):\n    model_type = 'custom'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: sharded(f) or next(f.glob("model-*")).unlink(), "lacks the shards"),
        (tensors(lambda t: dict(list(t.items())[1:]), "model.safetensors"), "would be random"),
        (tensors(lambda t: {n: torch.empty(0) for n in t}, "model.safetensors"), "ZeRO-3"),
        (lambda f: edit_json(f / "config.json", num_hidden_layers=1), "has no place for"),
        (lambda f: (f / "tokenizer.json").unlink(), "no tokenizer.*`tokenizer`"),
        (lambda f: (f / "tokenizer.json").write_text(LFS_POINTER), "Git LFS"),
        (half_zeros("model.safetensors"), "is zeros"),
        (tensors(lambda t: {n: v * torch.nan for n, v in t.items()}, "model.safetensors"), "NaN"),
        (needs_remote_code, "trust_remote_code: true"),
    ],
)
def test_broken_full_models(tmp_path, base, damage, message):
    damage(shutil.copytree(base, tmp_path, dirs_exist_ok=True))
    with pytest.raises(LoadError, match=message):
        answer(tmp_path)


def test_remote_code_runs_when_allowed(tmp_path, base, references, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    needs_remote_code(shutil.copytree(base, tmp_path / "model"))
    assert answer(tmp_path / "model", trust_remote_code=True) == references["base"].tokens(PROMPT)


@pytest.mark.parametrize("saving", [{"modules_to_save": ["embed_tokens", "lm_head"]}, {}])
def test_added_tokens(tmp_path, base, saving):
    tokenizer, model = tiny.make_tokenizer(), tiny.load_model(base)
    tokenizer.add_tokens(["<tool>"])
    model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=64, mean_resizing=False)
    model = tiny.trained(model, tiny.lora(**saving))
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    ids = tokenizer.encode("the <tool> river")
    assert 320 in ids
    with hosting(tmp_path) as host:
        assert tokens(host, request("the <tool> river")) == [tiny.generate(model, ids)]


def test_a_base_that_was_saved_in_4_bit(tmp_path, base, adapters):
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    tiny.load_model(base, quantization_config=quantization, device_map="cpu").save_pretrained(
        tmp_path
    )
    tiny.make_tokenizer().save_pretrained(tmp_path)
    expected = tiny.Reference(tmp_path, adapters["one"], device_map="cpu").tokens(PROMPT)
    assert answer(adapters["one"], base_model=tmp_path) == expected


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_an_eos_that_only_the_adapter_names(folder, references, file):
    whole = references["one"].tokens(PROMPT)
    (folder / file).write_text(json.dumps({"eos_token_id": [whole[3]]}))
    assert answer(folder) == whole[: whole.index(whole[3]) + 1]


@pytest.mark.hub
def test_a_hub_id_with_a_revision():
    reference = tiny.Reference("distilbert/distilgpt2")
    assert answer("distilbert/distilgpt2@main") == reference.tokens(PROMPT)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        ("GatedRepoError", "gated.*HF_TOKEN"),
        ("RepositoryNotFoundError", "spelling.*HF_TOKEN"),
        ("RevisionNotFoundError", "no such revision"),
    ],
)
def test_hub_refusals(monkeypatch, error, message):
    def refuse(*args, **kwargs):
        response = httpx2.Response(403, request=httpx2.Request("GET", "http://127.0.0.1"))
        raise getattr(huggingface_hub.errors, error)("refused", response=response)

    monkeypatch.setattr(huggingface_hub.HfApi, "model_info", refuse)
    with pytest.raises(LoadError, match=message):
        answer("someone/model")

"""Whatever was saved is used, is harmless, or is refused with its code."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import BitsAndBytesConfig, LlamaModel

from serve_app import EndpointHandler
from serve_app.base.identity import is_same_base
from serve_app.errors import LoadError, RequestError
from serve_app.files.locate import locate
from serve_app.findings import RefusedError
from tests.support import tiny
from tests.support.folders import CONFIG, WEIGHTS, config, edit_json, tensors
from tests.support.hosting import hosting, request, tokens

FULL = "model.safetensors"
PROMPT = "the river"
VALUE_HEAD = {"v_head.summary.weight": torch.ones(1, 64)}
UP = "model.layers.0.mlp.up_proj"


def adding(extra):
    return tensors(lambda saved: saved | extra, FULL)


def served(folder, **settings):
    """Its answer, and the codes that `/info` shows."""
    with hosting(folder, **{"engine": "padded", **settings}) as host:
        return tokens(host, request(PROMPT))[0], [each.code for each in host.info().findings]


def assert_refused_unless_allowed(folder, code, cause, answer, caplog, **settings):
    with pytest.raises(RefusedError, match=rf"{cause}.*`allow: \[{code}\]`") as caught:
        served(folder, **settings)
    assert str(folder.parent) not in str(caught.value)
    assert served(folder, allow=[code], **settings) == (answer, [code])
    assert str(caught.value.findings[0]) in caplog.text


def trainer_state(folder):
    for name in ("optimizer.pt", "rng_state_0.pth", "training_args.bin", "adapter_model.bin"):
        torch.save({}, folder / name)


def base_config(**changes):
    def write(folder):
        base = json.loads((folder / CONFIG).read_text())["base_model_name_or_path"]
        edit_json(shutil.copy(f"{base}/config.json", folder / "config.json"), **changes)

    return write


def generation_config(**values):
    return lambda folder: (folder / "generation_config.json").write_text(json.dumps(values))


def empty_above_a_checkpoint(folder):
    shutil.copytree(folder, folder.with_name("copy")).rename(folder / "checkpoint-5")
    save_file({}, folder / WEIGHTS)


def broken_newer_checkpoint(folder):
    whole = folder.rename(folder.with_name("whole"))
    for step in (5, 10):
        shutil.copytree(whole, folder / f"checkpoint-{step}")
    (folder / "checkpoint-10" / WEIGHTS).write_bytes(b"half")


def trls_value_head(folder):
    """PPO trains one beside its policy, which generates without it."""
    base_config()(folder)
    torch.save(VALUE_HEAD, folder / "pytorch_model.bin")


@pytest.mark.parametrize(
    "change",
    [
        trainer_state,
        trls_value_head,
        base_config(use_cache=False, pad_token_id=2, dtype="float16"),
        generation_config(num_beams=1, pad_token_id=0, transformers_version="4.40"),
    ],
)
def test_what_cannot_change_an_answer_needs_no_allow(tmp_path, adapters, references, change):
    change(shutil.copytree(adapters["one"], tmp_path / "mine"))
    assert served(tmp_path / "mine") == (references["one"].tokens(PROMPT), [])


@pytest.mark.parametrize(
    ("change", "code", "cause"),
    [
        (
            base_config(rope_parameters={"rope_type": "linear", "factor": 2.0}),
            "other_config",
            "rope",
        ),
        (lambda f: save_file(VALUE_HEAD, f / "value_head.safetensors"), "value_head", "reward"),
        (lambda f: torch.save({}, f / "non_lora_trainables.bin"), "unused_weights", "non_lora"),
        (empty_above_a_checkpoint, "broken_checkpoint", "checkpoint: checkpoint-5"),
        (broken_newer_checkpoint, "broken_checkpoint", "checkpoint-10 cannot be used"),
        (generation_config(num_beam_groups=2), "generation_config", "num_beam_groups"),
        (generation_config(watermarking_config={"bias": 2}), "generation_config", "watermark"),
        (generation_config(repetition_penalty=-1), "generation_config", "repetition_penalty"),
    ],
)
def test_beside_an_adapter(tmp_path, adapters, references, caplog, change, code, cause):
    folder = shutil.copytree(adapters["one"], tmp_path / "mine")
    change(folder)
    assert_refused_unless_allowed(folder, code, cause, references["one"].tokens(PROMPT), caplog)


def newer_shards(folder):
    tiny.load_model(folder).save_pretrained(folder, max_shard_size="200KB")
    old = {name: torch.randn_like(t) for name, t in tiny.make_model().state_dict().items()}
    save_file(old, folder / FULL)


def shard_of_another_name(folder):
    shard = (folder / FULL).rename(folder / "hf_model-0001-of-0001.safetensors")
    index = {"metadata": {}, "weight_map": dict.fromkeys(load_file(shard), shard.name)}
    (folder / f"{FULL}.index.json").write_text(json.dumps(index))


def index_of_deleted_shards(folder):
    index = {
        "metadata": {},
        "weight_map": dict.fromkeys(load_file(folder / FULL), "gone.safetensors"),
    }
    (folder / f"{FULL}.index.json").write_text(json.dumps(index))


def marked_as_4_bit(folder):
    mark = BitsAndBytesConfig(load_in_4bit=True).to_dict()
    edit_json(folder / "config.json", quantization_config=mark)


@pytest.mark.parametrize(
    ("change", "notes"),
    [
        (shard_of_another_name, []),
        (adding(VALUE_HEAD), []),
        (adding({f"{UP}.bias": torch.zeros(96), "model.rotary_emb.inv_freq": torch.ones(8)}), []),
        (index_of_deleted_shards, []),
        (newer_shards, ["stale_file"]),
        (marked_as_4_bit, ["stale_file"]),
    ],
)
def test_a_full_model_whose_meaning_is_clear_is_served(tmp_path, base, references, change, notes):
    change(shutil.copytree(base, tmp_path / "mine"))
    assert served(tmp_path / "mine") == (references["base"].tokens(PROMPT), notes)


@pytest.mark.parametrize(
    ("change", "code", "cause"),
    [
        (adding({"value_head.weight": torch.ones(1, 64)}), "value_head", "reward"),
        (adding({"model.layers.0.self_attn.k_scale": torch.ones(1)}), "unknown_tensors", "k_scale"),
        (lambda f: tiny.save_adapter(f / "lora_adapter", f), "inner_adapter", "lora_adapter"),
        (
            generation_config(penalty_alpha=0.6, eos_token_id=2),
            "generation_config",
            "penalty_alpha",
        ),
    ],
)
def test_in_a_full_model(tmp_path, base, references, caplog, change, code, cause):
    folder = shutil.copytree(base, tmp_path / "mine")
    change(folder)
    assert_refused_unless_allowed(folder, code, cause, references["base"].tokens(PROMPT), caplog)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (adding({f"{UP}.bias": torch.ones(96)}), "no place for.*up_proj.bias"),
        (adding({f"{UP}.weight_scale": torch.ones(1)}), "weight_scale.*quantized"),
        (lambda f: edit_json(f / "config.json", quantization={"group_size": 64}), "MLX"),
        (lambda f: index_of_deleted_shards(f) or (f / FULL).unlink(), "shards.*are gone"),
    ],
)
def test_what_a_full_model_cannot_do_without(tmp_path, base, change, cause):
    change(shutil.copytree(base, tmp_path / "mine"))
    with pytest.raises(LoadError, match=cause):
        served(tmp_path / "mine")


@pytest.mark.parametrize("engine", ["continuous", "padded"])
def test_an_adapter_that_changes_nothing(tmp_path, base, adapters, references, caplog, engine):
    answer = references["base"].tokens(PROMPT)
    off = shutil.copytree(adapters["one"], tmp_path / "off")
    config(lora_alpha=0)(off)
    assert_refused_unless_allowed(
        off, "no_effect", "lora_alpha is 0", answer, caplog, engine=engine
    )
    fresh = tiny.save_adapter(tmp_path / "fresh", base, strength=0)
    assert_refused_unless_allowed(fresh, "no_effect", "before it", answer, caplog, engine=engine)
    alora = tiny.save_adapter(tmp_path / "alora", base, tiny.lora(alora_invocation_tokens=[7, 8]))
    assert served(alora, engine=engine) == (answer, [])


@pytest.fixture(scope="module")
def named_base(tmp_path_factory):
    """A host whose base has a name as people write them, and a way to offer it an adapter."""
    root = tmp_path_factory.mktemp("named")
    base = tiny.save_model(root / "Meta-Llama-3.1-8B-Instruct")
    (root / "adapters").mkdir()
    with hosting(base, adapter_dir=root / "adapters") as host:
        yield host, root / "adapters"


@pytest.mark.parametrize(
    ("named", "is_the_same"),
    [
        ("meta-llama/Meta-Llama-3.1-8B-Instruct", True),
        ("meta-llama/Llama-3.1-8B-Instruct", True),
        ("unsloth/meta-llama-3.1-8b-instruct-unsloth-bnb-4bit", True),
        ("/mnt/models/LLM-Research/Meta-Llama-3___1-8B-Instruct/", True),
        ("D:\\models\\Meta-Llama-3.1-8B-Instruct", True),
        (f"/cache/models--meta-llama--Llama-3.1-8B-Instruct/snapshots/{'a' * 40}", True),
        ("/opt/ml/input/data/model", True),
        (None, True),
        ("/data/Llama-3.1-8B-Instruct-merged", False),
        ("meta-llama/Llama-3.1-8B", False),
        ("meta-llama/Meta-Llama-3-8B-Instruct", False),
        ("/mnt/models/Mistral-7B-v0.3", False),
    ],
)
def test_the_base_that_an_adapter_names(named_base, adapters, references, named, is_the_same):
    host, root = named_base
    name = str(len(list(root.iterdir())))
    config(base_model_name_or_path=named)(shutil.copytree(adapters["one"], root / name))
    if is_the_same:
        assert tokens(host, request(PROMPT, name)) == [references["one"].tokens(PROMPT)]
    else:
        with pytest.raises(RequestError, match=r"was trained on.*allow: \[other_base\]"):
            tokens(host, request(PROMPT, name))


@pytest.mark.parametrize(
    ("named", "served_as", "is_the_same"),
    [
        ("/m/Qwen2___5-0___5B-Instruct", "Qwen/Qwen2.5-0.5B-Instruct", True),
        ("/m/google_gemma-2-2b", "google/gemma-2-2b", True),
        ("unsloth/mistral-7b-bnb-4bit", "mistralai/Mistral-7B-v0.1", True),
        ("Qwen/Qwen2.5-7B-Instruct", "/models/qwen", True),
        ("Qwen/Qwen2.5-7B-Instruct", "/opt/ml/model", None),
        ("unsloth/mistral-7b-bnb-4bit", "mistralai/Mistral-7B-v0.3", False),
        ("/data/Qwen3-8B-Base", "Qwen/Qwen3-8B", False),
        ("Qwen/Qwen2.5-7B-Instruct", "/models/llama", False),
    ],
)
def test_two_names_of_a_base(tmp_path, named, served_as, is_the_same):
    assert is_same_base(named, [served_as], tmp_path) == is_the_same


def test_where_both_bases_are_here_their_weights_decide(tmp_path, base, adapters):
    other = tiny.save_model(tmp_path / base.name, initializer_range=0.1)
    with pytest.raises(RefusedError, match="other_base"):
        served(other, adapters={"one": adapters["one"]})
    assert served(other, adapters={"one": adapters["one"]}, base_model=base)[1] == []
    copy = shutil.copytree(base, tmp_path / "renamed")
    assert served(copy, adapters={"one": adapters["one"]})[1] == []


def test_an_adapter_on_an_adapter(adapters):
    with pytest.raises(LoadError, match="itself an adapter.*merge_and_unload"):
        served(adapters["one"], base_model=adapters["two"])


@pytest.mark.parametrize("engine", ["auto", "padded"])
def test_a_model_that_cannot_run_does_not_start(tmp_path, base, monkeypatch, engine):
    with pytest.raises(LoadError, match="adapter.*NaN or infinite logits"):
        served(tiny.save_adapter(tmp_path, base, strength=1e30), engine=engine)
    monkeypatch.setattr(LlamaModel, "forward", lambda *_, **__: 1 / 0)
    with pytest.raises(LoadError, match="first forward pass raises ZeroDivisionError"):
        served(base, engine=engine)


def test_a_base_whose_path_names_no_model_takes_adapters_of_only_one(tmp_path, base, adapters):
    shutil.copytree(base, tmp_path / "model")
    for name, trained_on in (
        ("a", "Qwen/Qwen3-8B"),
        ("b", "Qwen/Qwen3-8B-GPTQ-Int4"),
        ("c", "org/Phi-4"),
    ):
        file = shutil.copytree(adapters["one"], tmp_path / name) / "adapter_config.json"
        config = json.loads(file.read_text()) | {"base_model_name_or_path": trained_on}
        file.write_text(json.dumps(config))
    with hosting(tmp_path / "model", adapters={n: tmp_path / n for n in "ab"}) as host:
        assert [each.code for each in host.info().findings] == ["unverified_base"] * 2
    settings = {"base_model": tmp_path / "model", "adapters": {"c": tmp_path / "c"}}
    with pytest.raises(LoadError, match=r"'org/Phi-4'.*Qwen3-8B.*other_base"):
        EndpointHandler(tmp_path / "a", **settings)


@pytest.mark.parametrize(
    "keys",
    [{"token_healing": True}, {"dola_layers": "high"}, {"of_a_later_release": 2}, {"max_time": 1}],
    ids=str,
)
def test_a_generation_config_has_only_keys_that_are_known(tmp_path, adapters, keys):
    shutil.copytree(adapters["one"], tmp_path / "mine")
    (tmp_path / "mine" / "generation_config.json").write_text(json.dumps(keys))
    with pytest.raises(LoadError, match=rf"sets {min(keys)}.*generation_config"):
        EndpointHandler(tmp_path / "mine")


def test_an_index_that_was_left_behind_is_named(tmp_path, base):
    shutil.copytree(base, tmp_path / "full", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(tiny.load_model(base).state_dict(), tmp_path / "full" / "pytorch_model.bin")
    index = {"weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}}
    (tmp_path / "full" / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(LoadError, match=r"model\.safetensors\.index\.json whose shards are gone"):
        EndpointHandler(tmp_path / "full")


def test_a_link_to_a_checkpoint_keeps_its_runs_tokenizer(tmp_path, adapters):
    shutil.copytree(adapters["one"], tmp_path / "run" / "checkpoint-5")
    tiny.make_tokenizer("{{ messages }}").save_pretrained(tmp_path / "run")
    (tmp_path / "latest").symlink_to(tmp_path / "run" / "checkpoint-5")
    linked = locate(str(tmp_path / "latest"), "adapter")
    assert linked.tokenizer_folder == tmp_path / "run"
    assert linked == locate(str(tmp_path / "run" / "checkpoint-5"), "adapter")

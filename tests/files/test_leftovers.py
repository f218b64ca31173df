"""Whatever was saved is used, harmless, or named."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import BitsAndBytesConfig, LlamaModel

from serve_app.errors import LoadError
from tests.support import tiny
from tests.support.folders import CONFIG, WEIGHTS, config, edit_json, tensors
from tests.support.hosting import hosting, request, tokens

FULL, PROMPT = "model.safetensors", "the river"
VALUE_HEAD = {"v_head.summary.weight": torch.ones(1, 64)}
UP = "model.layers.0.mlp.up_proj"


def adding(extra):
    return tensors(lambda saved: saved | extra, FULL)


def served(folder, caplog, **settings):
    """Its answer, and the warnings that loading gave."""
    with hosting(folder, **settings) as host:
        warned = [r.getMessage() for r in caplog.records if r.name.startswith("serve_app")]
        return tokens(host, request(PROMPT))[0], " ".join(warned)


def trainer_state(folder):
    for name in ("optimizer.pt", "rng_state_0.pth", "training_args.bin", "adapter_model.bin"):
        torch.save({}, folder / name)


def base_config(**changes):
    def write(folder):
        base = json.loads((folder / CONFIG).read_text())["base_model_name_or_path"]
        edit_json(shutil.copy(f"{base}/config.json", folder / "config.json"), **changes)

    return write


def empty_above_a_checkpoint(folder):
    shutil.copytree(folder, folder.with_name("copy")).rename(folder / "checkpoint-5")
    save_file({}, folder / WEIGHTS)


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        (trainer_state, None),
        (base_config(use_cache=False, pad_token_id=2, dtype="float16"), None),
        (base_config(rope_parameters={"rope_type": "linear", "factor": 2.0}), "rope_parameters"),
        (lambda f: save_file(VALUE_HEAD, f / "value_head.safetensors"), "reward model"),
        (
            lambda f: base_config()(f) or torch.save(VALUE_HEAD, f / "pytorch_model.bin"),
            "value head",
        ),
        (lambda f: torch.save({}, f / "non_lora_trainables.bin"), "non_lora_trainables.bin"),
        (empty_above_a_checkpoint, "newest checkpoint"),
    ],
)
def test_beside_an_adapter(tmp_path, adapters, references, caplog, change, warning):
    change(shutil.copytree(adapters["one"], tmp_path / "mine"))
    answer, warned = served(tmp_path / "mine", caplog)
    assert answer == references["one"].tokens(PROMPT)
    assert warning in warned if warning else not warned


def newer_shards(folder):
    tiny.load_model(folder).save_pretrained(folder, max_shard_size="200KB")
    old = {name: torch.randn_like(t) for name, t in tiny.make_model().state_dict().items()}
    save_file(old, folder / FULL)


def shard_of_another_name(folder):
    shard = (folder / FULL).rename(folder / "hf_model-0001-of-0001.safetensors")
    index = {"metadata": {}, "weight_map": dict.fromkeys(load_file(shard), shard.name)}
    (folder / f"{FULL}.index.json").write_text(json.dumps(index))


def marked_as_4_bit(folder):
    mark = BitsAndBytesConfig(load_in_4bit=True).to_dict()
    edit_json(folder / "config.json", quantization_config=mark)


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        (shard_of_another_name, None),
        (adding({f"{UP}.bias": torch.zeros(96), "model.rotary_emb.inv_freq": torch.ones(8)}), None),
        (adding(VALUE_HEAD), "value head"),
        (adding({"model.layers.0.self_attn.k_scale": torch.ones(1)}), "k_scale"),
        (newer_shards, FULL),
        (marked_as_4_bit, "quantization_config"),
        (lambda f: tiny.save_adapter(f / "lora_adapter", f), "subfolder lora_adapter"),
    ],
)
def test_in_a_full_model(tmp_path, base, references, caplog, change, warning):
    change(shutil.copytree(base, tmp_path / "mine"))
    answer, warned = served(tmp_path / "mine", caplog)
    assert answer == references["base"].tokens(PROMPT)
    assert warning in warned if warning else not warned


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (adding({f"{UP}.bias": torch.ones(96)}), "no place for.*up_proj.bias"),
        (adding({f"{UP}.weight_scale": torch.ones(1)}), "weight_scale.*quantized"),
        (lambda f: edit_json(f / "config.json", quantization={"group_size": 64}), "MLX"),
    ],
)
def test_what_a_full_model_cannot_do_without(tmp_path, base, caplog, change, cause):
    change(shutil.copytree(base, tmp_path / "mine"))
    with pytest.raises(LoadError, match=cause):
        served(tmp_path / "mine", caplog)


@pytest.mark.parametrize("engine", ["continuous", "padded"])
def test_an_adapter_that_changes_nothing_says_so(tmp_path, base, adapters, caplog, engine):
    config(lora_alpha=0)(shutil.copytree(adapters["one"], tmp_path / "off"))
    named = {
        "off": tmp_path / "off",
        "fresh": tiny.save_adapter(tmp_path / "fresh", base, strength=0),
    }
    alora = tiny.save_adapter(tmp_path / "alora", base, tiny.lora(alora_invocation_tokens=[7, 8]))
    _, warned = served(base, caplog, adapters={**named, "alora": alora}, engine=engine)
    assert "'off' changes nothing. Its lora_alpha is 0" in warned
    assert "'fresh' changes nothing" in warned
    assert "alora" not in warned


def test_an_adapter_on_an_adapter(adapters, caplog):
    with pytest.raises(LoadError, match="itself an adapter.*merge_and_unload"):
        served(adapters["one"], caplog, base_model=adapters["two"])


@pytest.mark.parametrize("engine", ["auto", "padded"])
def test_a_model_that_cannot_run_does_not_start(tmp_path, base, caplog, monkeypatch, engine):
    with pytest.raises(LoadError, match="adapter.*NaN or infinite logits"):
        served(tiny.save_adapter(tmp_path, base, strength=1e30), caplog, engine=engine)
    monkeypatch.setattr(LlamaModel, "forward", lambda *_, **__: 1 / 0)
    with pytest.raises(LoadError, match="first forward pass raises ZeroDivisionError"):
        served(base, caplog, engine=engine)

"""The memory plan, and what a replica does about its cards. None of this needs one."""

import json
import shutil

import pytest
import torch
import transformers as hf
from typer.testing import CliRunner

from serve_app.base import load as base_model
from serve_app.cli import app
from serve_app.engine.memory_plan import Demand, plan_memory
from serve_app.errors import LoadError
from serve_app.files.locate import locate
from serve_app.runtime import gpus
from serve_app.runtime import loaders as loader
from serve_app.runtime.host import ModelHost
from serve_app.settings import parse_settings
from tests.support import tiny
from tests.support.hosting import hosting, request, tokens

GB = 10**9
MISTRAL = Demand(14_500_000_000, 131_072, 400_000_000, 32_768, 64)


def test_the_plan_gives_out_no_more_than_there_is():
    plan = plan_memory(24 * GB, "cuda", MISTRAL)
    assert (plan.fits, plan.spare_bytes < GB, plan.kv_tokens > 32_768) == (True, True, True)
    assert not plan_memory(15 * GB, "cuda", MISTRAL).fits
    chosen = Demand(**vars(MISTRAL) | {"adapter_bytes": 5 * GB})
    assert plan_memory(24 * GB, "cuda", chosen).kv_tokens < plan.kv_tokens / 2
    padded = Demand(**vars(MISTRAL) | {"has_padded_rows": True})
    assert plan_memory(24 * GB, "cuda", padded).spare_bytes > 3 * GB


@pytest.mark.parametrize(
    ("options", "fits", "weights_gb"),
    [(["24"], True, 14.5), (["12"], False, 14.5), (["12", "--quantization", "4bit"], True, 4.5)],
)
def test_check_sizes_a_model_from_its_config_alone(tmp_path, adapters, options, fits, weights_gb):
    hf.MistralConfig().save_pretrained(tmp_path)
    command = [
        "check",
        adapters["one"],
        "--base-model",
        tmp_path,
        "--json",
        "--gpu-memory",
        *options,
    ]
    result = CliRunner().invoke(app, list(map(str, command)))
    report = json.loads(result.stdout)
    assert (report["fits"], result.exit_code) == (fits, int(not fits))
    plan = report["memory_plan"]
    assert plan["weights_bytes"] / GB == pytest.approx(weights_gb, abs=0.1)
    assert plan["kv_bytes"] == plan["kv_tokens"] * 131_072


def test_the_plan_is_logged_and_shown(base, caplog):
    with caplog.at_level("INFO"):
        result = CliRunner().invoke(app, ["check", str(base)])
    assert "KV cache" in result.stdout.partition("Plan")[2]
    assert "activations" in caplog.text


@pytest.fixture
def no_cards(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)


def test_a_granted_gpu_that_is_not_there(base, no_cards):
    host = ModelHost(parse_settings({"model": base}), granted_gpus=1)
    host.close()
    assert (host.info().device, host.info().load["gpus_missing"]) == ("cpu", 1)
    for granted in (0, 1):
        with pytest.raises(LoadError, match="`require_gpu` is set"):
            ModelHost(parse_settings({"model": base, "require_gpu": True}), granted)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a card that does not work")
def test_a_card_that_cannot_run_names_the_driver(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(LoadError, match="GPU 0.*driver 580"):
        gpus.usable_gpus(1, is_required=False)
    monkeypatch.setattr(gpus, "_try_card", lambda _: None)
    assert gpus.usable_gpus(1, is_required=True) == 1
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_offloaded_layers_are_refused(tmp_path, base, monkeypatch):
    load = hf.AutoModelForCausalLM.from_pretrained
    on_the_host = (
        "model.embed_tokens",
        "model.layers.0",
        "model.norm",
        "model.rotary_emb",
        "lm_head",
    )
    places = {"model.layers.1": "disk"} | dict.fromkeys(on_the_host, "cpu")
    monkeypatch.setattr(
        hf.AutoModelForCausalLM,
        "from_pretrained",
        lambda *a, **k: load(*a, **k | {"device_map": places, "offload_folder": tmp_path}),
    )
    with pytest.raises(LoadError, match="does not fit its GPUs: .* would be offloaded"):
        base_model.load_base(locate(str(base)), gpus=2, dtype="float32")


def test_overflow_in_float16_fails_the_start(tmp_path):
    model = tiny.make_model()
    model.model.layers[0].mlp.up_proj.weight.data *= 5e4
    model.save_pretrained(tiny.save_model(tmp_path))
    with pytest.raises(LoadError, match="NaN.*float32"), hosting(tmp_path, dtype="float16"):
        pass


def test_experts_that_stay_unquantized_are_warned_of(tmp_path, caplog):
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "vocab_size": 320, "num_hidden_layers": 1}
    config = hf.Qwen3MoeConfig(**sizes, num_experts=8, moe_intermediate_size=64)
    hf.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    base_model.load_base(locate(str(tmp_path)), gpus=0, quantization="4bit")
    assert "stacked experts, so 69%" in caplog.text


def test_idle_peft_models_are_evicted_by_their_bytes_and_when_memory_runs_out(
    tmp_path, base, adapters, monkeypatch
):
    for name in "abcd":
        shutil.copytree(adapters["one"], tmp_path / name)
    size = sum(t.nbytes for t in loader.read_adapter(locate(str(adapters["one"]))).tensors.values())
    batching = {"max_adapter_bytes": int(2.5 * size)}
    with hosting(base, adapter_dir=tmp_path, engine="padded", batching=batching) as host:
        for name in "abc":
            tokens(host, request("one", name, 1))
        assert [each.name for each in host.info().adapters] == ["b", "c"]
        apply = loader.apply_adapter

        def needs_room(*arguments):
            if host.catalog.loaded():
                raise LoadError("No room.") from torch.OutOfMemoryError()
            return apply(*arguments)

        monkeypatch.setattr(loader, "apply_adapter", needs_room)
        tokens(host, request("one", "d", 1))
        assert [each.name for each in host.info().adapters] == ["d"]

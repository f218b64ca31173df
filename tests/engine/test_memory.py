"""The memory plan, and what a replica does about its cards. None of this needs one."""

import gc
import json
import os
import shutil
import weakref
from dataclasses import asdict, replace

import peft
import pytest
import torch
import transformers as hf
from typer.testing import CliRunner

from serve_app.adapters.read import read_adapter
from serve_app.base import load as base_model
from serve_app.base.linears import inner_linears
from serve_app.base.views import private_bytes
from serve_app.cli import app
from serve_app.engine.continuous import engine as continuous
from serve_app.engine.memory_plan import Demand, plan_memory
from serve_app.engine.probe import checks as probe
from serve_app.engine.process import prepare_for_gpus
from serve_app.errors import LoadError
from serve_app.files.locate import locate
from serve_app.files.versions import deciding_files
from serve_app.runtime import gpus, peft_road
from serve_app.runtime.host import ModelHost
from serve_app.settings import parse_settings
from tests.support import tiny
from tests.support.hosting import hosting, request, tokens

GB = 10**9
MISTRAL = Demand(14_500_000_000, 131_072, 400_000_000, 32_768, 64)


def saved_in(folder):
    artifact = locate(str(folder))
    return read_adapter(artifact, deciding_files(artifact))


def test_the_plan_gives_out_no_more_than_there_is():
    plan = plan_memory(24 * GB, "cuda", MISTRAL)
    assert (plan.fits, plan.spare_bytes < GB, plan.kv_tokens > 32_768) == (True, True, True)
    assert not plan_memory(15 * GB, "cuda", MISTRAL).fits
    chosen = Demand(**vars(MISTRAL) | {"adapter_bytes": 5 * GB})
    assert plan_memory(24 * GB, "cuda", chosen).kv_tokens < plan.kv_tokens / 2
    padded = Demand(**vars(MISTRAL) | {"has_padded_rows": True})
    assert plan_memory(24 * GB, "cuda", padded).spare_bytes > 3 * GB


def test_layers_with_a_window_get_a_pool_of_their_own_where_that_holds_more():
    mostly_local = replace(MISTRAL, window=512, window_bytes_per_token=114_688, step_tokens=2048)
    undivided = plan_memory(40 * GB, "cuda", MISTRAL)
    plan = plan_memory(40 * GB, "cuda", mostly_local)
    assert plan.fits
    assert 64 * 512 < plan.window_tokens < undivided.kv_tokens
    assert plan.kv_tokens > 3 * undivided.kv_tokens
    assert plan_memory(40 * GB, "cuda", replace(mostly_local, window=4096)) == undivided


def test_a_pool_for_windows_lets_a_small_card_hold_the_whole_context():
    mostly_local = replace(MISTRAL, window=1024, window_bytes_per_token=114_688, step_tokens=2048)
    assert plan_memory(19 * GB, "cuda", MISTRAL).kv_tokens < 20_000
    plan = plan_memory(19 * GB, "cuda", mostly_local)
    assert plan.fits
    assert plan.kv_tokens >= MISTRAL.context_length
    assert plan.rows == 64


def test_recurrent_state_gets_slots_and_fewer_rows_run_if_they_are_few():
    hybrid = replace(MISTRAL, state_bytes=50_000_000)
    roomy = plan_memory(80 * GB, "cuda", hybrid)
    assert roomy.rows == 64
    assert roomy.state_slots > 2 * 64
    tight = plan_memory(20 * GB, "cuda", hybrid)
    assert tight.fits
    assert 2 * tight.rows < tight.state_slots < 64
    assert plan_memory(20 * GB, "cuda", replace(hybrid, kv_tokens=18_000)).fits
    assert f"{tight.state_slots} slots, for {tight.rows} rows" in str(tight)


@pytest.mark.parametrize("family", ["gemma4", "qwen3_5_moe", "mamba2", "llama4", "phi4_mini"])
def test_check_prints_the_plan_that_a_replica_would_make(tmp_path, family, monkeypatch):
    """The replica plans as if its memory were that of the card."""
    folder = tiny.save_model(tmp_path, family)
    command = ["check", str(folder), "--gpu-memory=2", "--json", "--set=dtype=float32"]
    printed = json.loads(CliRunner().invoke(app, command).stdout)["memory_plan"]
    demand_of = continuous.demand_of
    monkeypatch.setattr(continuous, "demand_of", lambda m, _, *rest: demand_of(m, "cuda", *rest))
    monkeypatch.setattr(continuous, "plan_memory", lambda *a: plan_memory(2**31, "cuda", a[2]))
    with hosting(folder) as host:
        made = host.model.engines.default.limits.memory_plan
    # The replica's weights include a few buffers.
    assert printed == pytest.approx(asdict(made), rel=0.002)


def test_check_counts_shared_layers_once_and_latent_attention_compressed(tmp_path):
    def check(family, *flags):
        folder = tiny.save_model(tmp_path / family, family)
        return CliRunner().invoke(app, ["check", str(folder), *flags]).stdout

    report = json.loads(check("gemma4", "--json"))
    plan = report["memory_plan"]
    # Of its four layers, one keeps two heads of 24 for every token, and one two of 16 for a window.
    assert report["kv_bytes_per_token"] == 4 * 2 * (24 + 24)
    assert plan["window_bytes"] == plan["window_tokens"] * 4 * 2 * (16 + 16)
    # Each of two layers keeps a latent of 12 and a rotary key of 8.
    assert json.loads(check("deepseek_v3", "--json"))["kv_bytes_per_token"] == 4 * 2 * (12 + 8)
    assert "mamba_scan_forward" in check("jamba", "--gpu-memory=8")


@pytest.mark.parametrize(
    ("options", "fits", "weights_gb"),
    [(["24"], True, 14.5), (["12"], False, 14.5), (["12", "--quantization", "4bit"], True, 4.5)],
)
def test_check_sizes_a_model_from_its_config_alone(tmp_path, adapters, options, fits, weights_gb):
    hf.MistralConfig(sliding_window=None).save_pretrained(tmp_path)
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


def test_experts_that_stay_unquantized_are_noted(tmp_path):
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "vocab_size": 320, "num_hidden_layers": 1}
    config = hf.Qwen3MoeConfig(**sizes, num_experts=8, moe_intermediate_size=64)
    hf.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    [finding] = base_model.load_base(locate(str(tmp_path)), gpus=0, quantization="4bit").findings
    assert "stacked experts, so 69%" in finding.message


def test_idle_peft_models_are_evicted_by_their_bytes_and_when_memory_runs_out(
    tmp_path, base, adapters, monkeypatch
):
    for name in "abcd":
        shutil.copytree(adapters["one"], tmp_path / name)
    size = sum(t.nbytes for t in saved_in(adapters["one"]).tensors.values())
    batching = {"max_adapter_bytes": int(2.5 * size)}
    with hosting(base, adapter_dir=tmp_path, engine="padded", batching=batching) as host:
        for name in "abc":
            tokens(host, request("one", name, 1))
        assert [each.name for each in host.info().adapters] == ["b", "c"]
        apply = peft_road.apply_adapter

        def needs_room(*arguments):
            if host.catalog.loaded():
                raise LoadError("No room.") from torch.OutOfMemoryError()
            return apply(*arguments)

        monkeypatch.setattr(peft_road, "apply_adapter", needs_room)
        tokens(host, request("one", "d", 1))
        assert [each.name for each in host.info().adapters] == ["d"]


@pytest.mark.parametrize(
    "method",
    [tiny.lora(modules_to_save=["lm_head"]), peft.LoHaConfig(target_modules=["up_proj"])],
    ids=["lowered", "by segment"],
)
def test_the_byte_budget_holds_in_the_continuous_engine(tmp_path, base, method):
    for seed in range(4):
        tiny.save_adapter(tmp_path / str(seed), base, method, seed)
    size = (tmp_path / "0" / "adapter_model.safetensors").stat().st_size
    with hosting(base, adapter_dir=tmp_path, batching={"max_adapter_bytes": 3 * size}) as host:
        tokens(host, request("one", "0", 1))
        first = host.catalog.find("0").adapter
        held = weakref.ref(first.layers.get("model.layers.0.mlp.up_proj", first.buffer))
        del first
        for name in "123":
            tokens(host, request("one", name, 1))
        assert len(host.info().adapters) < 4
        assert host.gauges()["adapter_bytes_used"] <= 3 * size
        gc.collect()
        assert held() is None


def with_free_memory(monkeypatch, kv_tokens, base):
    """A device on which the plan leaves about this many tokens of KV cache."""
    with hosting(base) as host:
        plan = host.model.engines.default.limits.memory_plan
    kv_bytes = kv_tokens * plan.kv_bytes / plan.kv_tokens
    free = int(plan.activation_bytes + kv_bytes / 0.3 / 0.8)
    monkeypatch.setattr(continuous, "least_free_bytes", lambda *_: free)


def test_a_replica_with_no_room_for_a_context_does_not_start(tmp_path, monkeypatch):
    base = tiny.save_model(tmp_path, max_position_embeddings=8192)
    with_free_memory(monkeypatch, 64, base)
    with pytest.raises(LoadError, match="does not fit.*int4"):
        ModelHost(parse_settings({"model": base}), 0)


def test_a_context_that_memory_cuts_is_noted(tmp_path, monkeypatch):
    base = tiny.save_model(tmp_path, max_position_embeddings=8192)
    with_free_memory(monkeypatch, 2048, base)
    with hosting(base) as host:
        info = host.info()
    assert 1024 <= info.max_total_tokens < 8192
    assert [finding.code for finding in info.findings] == ["short_context"]


def test_adapters_load_before_the_cache_is_taken_and_padded_ones_keep_room(
    tmp_path, base, adapters, monkeypatch
):
    happened = []
    start = continuous.ContinuousEngine.start
    apply = peft_road.apply_adapter
    monkeypatch.setattr(peft_road, "apply_adapter", lambda *a: happened.append("load") or apply(*a))
    monkeypatch.setattr(
        continuous.ContinuousEngine,
        "start",
        lambda e, padded: happened.append(padded) or start(e, padded),
    )
    with hosting(base, adapters={"one": adapters["one"]}, adapter_dir=tmp_path):
        assert happened == ["load", False]
    tiny.save_adapter(tmp_path / "deeper", base, tiny.lora(layer_replication=[[0, 2], [0, 1]]))
    with hosting(base, adapter_dir=tmp_path):
        assert happened[2:] == [True]


def test_a_rewriting_method_holds_one_rewritten_weight_at_a_time(tmp_path, base):
    folder = tiny.save_adapter(tmp_path, base, tiny.lora(init_lora_weights="pissa"))
    model = tiny.load_model(base)
    saved = saved_in(folder)
    adapted = peft_road.apply_adapter(saved, model).model
    assert private_bytes([adapted], model) == sum(each.nbytes for each in saved.tensors.values())
    assert tiny.generate(adapted, [5, 6]) == tiny.Reference(base, folder).tokens([5, 6])


def test_running_out_of_memory_in_the_probe_is_no_mismatch(tmp_path, base, adapters, monkeypatch):
    shutil.copytree(adapters["one"], tmp_path / "one")
    failures = [torch.OutOfMemoryError()]
    logits = probe.peft_logits

    def short_of_memory_once(*arguments, **options):
        if failures:
            raise failures.pop()
        return logits(*arguments, **options)

    with hosting(base, adapter_dir=tmp_path) as host:
        monkeypatch.setattr(probe, "peft_logits", short_of_memory_once)
        tokens(host, request("one", "one", 1))
        assert not failures
        assert [each.tier for each in host.info().adapters] == ["lowered"]


def test_a_saved_4_bit_model_computes_in_the_dtype_that_is_asked_for(tmp_path, base):
    config = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16)
    tiny.load_model(base, quantization_config=config, device_map="cpu").save_pretrained(tmp_path)
    model = base_model.load_base(locate(str(tmp_path)), gpus=0, dtype="float16").model
    assert {linear.compute_dtype for linear in inner_linears(model).values()} == {torch.float16}


@pytest.mark.parametrize("chosen", [None, "max_split_size_mb:64"])
def test_the_allocator_can_give_back_what_fusing_frees(monkeypatch, chosen):
    applied = []
    parse = torch._C._accelerator_setAllocatorSettings
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", applied.append)
    monkeypatch.setattr(os, "environ", {"PYTORCH_ALLOC_CONF": chosen} if chosen else {})
    prepare_for_gpus()
    [settings] = applied
    parse(settings)  # which raises on a key that torch does not know
    parse("")
    *for_the_host, for_the_card = settings.split(",")
    assert for_the_card == (chosen or "expandable_segments:True")
    assert for_the_host == ["pinned_max_round_threshold_mb:1", "pinned_max_cached_size_mb:1"]


@pytest.mark.parametrize(
    ("architecture", "engine"), [("llama", "continuous"), ("t5", "continuous"), ("bloom", "padded")]
)
def test_the_plan_for_a_card_is_that_of_the_engine_that_would_run(tmp_path, architecture, engine):
    folder = str(tiny.save_model(tmp_path, architecture))
    report = json.loads(
        CliRunner().invoke(app, ["check", folder, "--gpu-memory=8", "--json"]).stdout
    )
    assert report["engine"] == engine
    assert bool(report["memory_plan"]["kv_tokens"]) == (engine == "continuous")


def test_check_says_how_many_cards_a_70b_base_needs(tmp_path):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8}
    hf.LlamaConfig(vocab_size=128256, **sizes, **heads).save_pretrained(tmp_path)

    def check(*flags):
        return CliRunner().invoke(app, ["check", str(tmp_path), *flags])

    assert "It needs 8 such cards" in " ".join(check("--gpu-memory=24").stdout.split())
    report = json.loads(check("--gpu-memory=80", "--set", "num_gpus=4", "--json").stdout)
    assert (report["fits"], report["cards_needed"]) == (True, 2)
    # The embedding and the head are whole on each card.
    assert report["memory_plan"]["unsplit_bytes"] == pytest.approx(4.2e9, rel=0.01)
    assert report["memory_plan"]["weights_bytes"] == pytest.approx(4.2e9 + 136.9e9 / 4, rel=0.01)

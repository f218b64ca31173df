"""Several ranks on the CPU, with gloo, give the tokens of transformers + PEFT."""

import os
import signal
from dataclasses import replace

import peft
import psutil
import pytest
import torch

from serve_app.adapters.peft.apply import apply_adapter
from serve_app.adapters.read import read_adapter
from serve_app.base.experts import stacked_experts
from serve_app.base.lazy import held_bytes, is_packed, weight_bytes
from serve_app.base.packed import with_weights
from serve_app.base.split.shard import Style
from serve_app.engine.reference import peft_logits
from serve_app.engine.split_plan import plan_splits
from serve_app.errors import Fault, RequestError, SettingsError
from serve_app.files.locate import locate
from serve_app.files.versions import deciding_files
from serve_app.messages import Options
from serve_app.ranks import leader
from serve_app.ranks.group import RankError
from tests.support import methods, tiny
from tests.support.hosting import hosting, request, tokens

TIGHT = {"kv_cache_tokens": 384, "batching": {"max_step_tokens": 50}}
BIASED = {"attention_bias": True, "mlp_bias": True}
BY_SEGMENT = {"OFT", "HRA", "ROAD", "saved_mlp"}
EVERY_LAYER = {"target_modules": "all-linear"}


def split(base, size, **settings):
    return hosting(base, tensor_parallel_size=size, num_gpus=0, **settings)


def assert_as_peft(host, base, folders, prompts=tiny.PROMPTS[:3], **loading):
    """All at once, so that the adapters share their steps."""
    rows = [request(prompt, name, 8) for name in folders for prompt in prompts]
    found = iter(tokens(host, *rows))
    for name, folder in folders.items():
        reference = tiny.Reference(base, folder, **loading)
        for prompt in prompts:
            assert next(found) == reference.tokens(prompt, 8), (name, prompt)


def tiers(host):
    return {each.name: each.tier for each in host.info().adapters}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A base with biases, and an adapter of each method."""
    folder = tmp_path_factory.mktemp("ranks")
    base = tiny.save_model(folder / "base", **BIASED)
    names = sorted(methods.LOWERED | BY_SEGMENT | {"LILY"})
    configs = {name: methods.METHODS[name] for name in names}
    configs["oft_everywhere"] = peft.OFTConfig(oft_block_size=8, **EVERY_LAYER)
    return base, {
        name: tiny.save_adapter(folder / name, base, each) for name, each in configs.items()
    }


@pytest.fixture(scope="module", params=[2, 4])
def host(request, trained):
    """The base has two KV heads, so four ranks share them."""
    base, _ = trained
    with split(base, request.param, adapter_dir=str(base.parent), **TIGHT) as host:
        assert len({rank.pid for rank in host.info().ranks}) == request.param
        yield host


def test_every_lowered_method_and_some_others_load_while_it_serves(host, trained):
    base, folders = trained
    for name, folder in folders.items():
        options = {"task_id": 0} if name == "MULTITASK_PROMPT_TUNING" else {}
        reference = tiny.Reference(base, folder)
        for prompt in tiny.PROMPTS[:2]:
            found, _ = tokens(host, request(prompt, name, 6, **options), request("one", "base", 6))
            given = {"task_ids": torch.tensor([0])} if options else {}
            assert found == reference.tokens(prompt, 6, **given), name
        tier = "lowered" if name in methods.LOWERED else "by segment"
        assert tiers(host)[name] == ("padded" if name in methods.PADDED else tier), name


@pytest.mark.parametrize("name", ["pissa", "olora", "PACA"])
def test_rank_0_holds_no_whole_weight_that_an_adapter_rewrites(host, trained, name):
    _, folders = trained
    artifact = locate(str(folders[name]))
    saved = read_adapter(artifact, deciding_files(artifact))
    model = apply_adapter(saved, with_weights(host.model.base.model)).model
    peft_logits(model, [5, 6, 7])
    layers = [layer for layer in model.modules() if hasattr(layer, "base_layer")]
    weights = [layer.base_layer.weight for layer in layers]
    if name != "PACA":
        weights += [layer.parked_weight._rewritten for layer in layers]
    assert weights
    assert all(held_bytes(each) <= 4 * each.numel() / 2 for each in weights)


def test_a_blend_is_pefts_weighted_sum(host, trained):
    base, folders = trained
    model = tiny.Reference(base, folders["lora"]).model
    model.load_adapter(folders["some_layers"], "other")
    model.add_weighted_adapter(["default", "other"], [0.7, -0.4], "sum", combination_type="cat")
    model.set_adapter("sum")
    row = replace(request([5, 6, 7], "lora"), blend=(("lora", 0.7), ("some_layers", -0.4)))
    assert tokens(host, row) == [tiny.generate(model, [5, 6, 7])]


def test_prefixes_drafts_and_late_tokens(host, trained, monkeypatch):
    base, folders = trained
    prompt = [*range(10, 40)] * 3
    expected = tiny.Reference(base, folders["dora"]).tokens(prompt, 30)
    before = host.gauges()
    for _ in range(3):
        assert tokens(host, request(prompt, "dora", 30)) == [expected]
    after = host.gauges()
    assert after["prefix_tokens_reused"] > before["prefix_tokens_reused"]
    assert after["draft_tokens_accepted"] > before["draft_tokens_accepted"]
    monkeypatch.setattr(host.model.engines.default.model.kernels, "runs_late", True)
    assert tokens(host, *(request(prompt, "dora", 30) for _ in range(9))) == [expected] * 9


def test_a_saved_head(host, trained):
    base, _ = trained
    model = tiny.save_classifier(base.parent / "judge", base)
    [result] = host.complete(
        [replace(request("the river", "judge"), options=Options(), task="classify")]
    )
    assert result.pooled.logits == pytest.approx(
        tiny.class_logits(model, "the river").tolist(), abs=1e-4
    )


def test_a_rank_holds_its_shard_and_listens_on_loopback(host):
    size = len(host.info().ranks)
    model = host.model.base.model
    mlp = model.model.layers[0].mlp.down_proj
    assert weight_bytes(mlp) == mlp.weight.nbytes // size + mlp.bias.nbytes
    assert "held by every rank" in str(host.model.engines.default.limits.memory_plan)
    sockets = psutil.Process(host.info().ranks[1].pid).net_connections("inet")
    assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}


@pytest.mark.parametrize(
    ("family", "size"),
    [
        ("gpt2", 2),
        ("phi4_mini", 4),
        ("gemma4_moe", 2),
        ("gpt_oss", 4),
        ("deepseek_v3", 2),
        ("llama4", 2),
        ("qwen3_next", 2),
        ("nemotron_h", 2),
    ],
)
def test_families(tmp_path, family, size):
    base = tiny.save_model(tmp_path / "base", family)
    model = tiny.load_model(base)
    configs = {"dora": tiny.lora(target_modules=tiny.linear_targets(model), use_dora=True)}
    if stacked_experts(model):
        configs["experts"] = tiny.lora_on_experts(model)
    folders = {
        name: tiny.save_adapter(tmp_path / name, base, each) for name, each in configs.items()
    }
    with split(base, size, adapters=folders, **TIGHT) as host:
        assert_as_peft(host, base, folders | {"base": None})
        assert set(tiers(host).values()) == {"lowered"}
        assert "CPU kernels" in host.info().engine_reason


@pytest.mark.parametrize(
    ("family", "layer", "style"),
    [
        ("llama", "self_attn.o_proj.weight", Style.ROW),
        ("gemma4", "self_attn.o_proj.weight", Style.ROW),
        ("gpt_oss", "self_attn.o_proj.weight", Style.ROW),
        ("deepseek_v3", "self_attn.kv_b_proj.weight", Style.COLUMN),
        ("qwen3_moe", "mlp.experts.down_proj", Style.ROW),
        ("olmo3", "self_attn.q_proj.weight", Style.GATHER),
        ("qwen3_5", "linear_attn.out_proj.weight", Style.GATHER),
    ],
)
def test_layers_are_paired_wherever_they_can_be(family, layer, style):
    splits = plan_splits(tiny.make_model(family).to("meta"), 2)
    assert splits[f"model.layers.0.{layer}"].style is style


@pytest.mark.parametrize("quantization", ["int4", "4bit"])
def test_a_base_that_is_rounded_as_it_loads(base, adapters, quantization):
    rows = [(prompt, name) for prompt in tiny.PROMPTS[:3] for name in adapters]
    answers = []
    for size in (1, 2):
        with split(base, size, adapters=adapters, quantization=quantization) as host:
            answers.append(tokens(host, *(request(*row) for row in rows)))
            assert set(tiers(host).values()) == {"lowered"}
            assert (
                is_packed(host.model.base.model.model.layers[0].mlp.down_proj.weight) or size == 1
            )
    assert answers[0] == answers[1]


def test_sizes_that_do_not_divide_are_refused_with_those_that_do(base):
    with pytest.raises(SettingsError, match="only among 1, 2, 4 ranks"), split(base, 3):
        pass
    with pytest.raises(SettingsError, match="Set `num_gpus: 4`"):
        hosting(base, tensor_parallel_size=4, num_gpus=2).__enter__()


@pytest.mark.parametrize(
    ("harm", "cause"), [(signal.SIGKILL, "status -9"), (signal.SIGSTOP, "silent for 10 s")]
)
def test_a_lost_rank_fails_the_host_with_its_own_error(base, harm, cause):
    with split(base, 2, limits={"stuck_after_s": 10}) as host:
        pid = host.info().ranks[1].pid
        os.kill(pid, harm)
        with pytest.raises(RequestError) as caught:
            tokens(host, request("the river"))
        assert caught.value.fault is Fault.UNAVAILABLE
        assert host.failure().startswith(f"Rank 1 (process {pid})")
        assert cause in host.failure()
    assert not psutil.pid_exists(pid)


def test_errors_and_twins(monkeypatch):
    monkeypatch.setattr(leader, "_GRACE_S", 1)
    ranks = leader.Leader(10)
    ranks.start(2, torch.device("cpu"))
    try:
        with pytest.raises(ZeroDivisionError):  # on all ranks, which stay in step
            ranks.call(divmod, 1, 0)
        assert ranks.call(ranks.sum, torch.tensor([3.0])).tolist() == [6.0]
        with pytest.raises(RankError, match="Rank 1 .* raised ZeroDivisionError"):
            ranks.call(eval, "ranks.least(1 // (1 - ranks.rank))", {"ranks": ranks})
    finally:
        ranks.close()

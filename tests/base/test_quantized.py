"""Quantized bases give what PEFT gives on their unpacked values, and stay packed."""

import copy
import json
import weakref

import pytest
import torch
from safetensors.torch import save_file

from serve_app.base.experts import expert_weights, stacked_experts
from serve_app.base.lazy import weight_bytes
from serve_app.base.linears import inner_linears, weight_matrix
from serve_app.base.load import load_base
from serve_app.base.quantized.parameter import QuantizedParameter
from serve_app.base.quantized.weight import QuantizedWeight
from serve_app.errors import LoadError
from serve_app.files.locate import locate
from serve_app.offline.sizing import plan_for_card
from serve_app.settings import parse_settings
from tests.support import tiny
from tests.support.hosting import KERNELS, hosting, request, tokens
from tests.support.methods import LOWERED, METHODS, PADDED
from tests.support.quantized import SCHEMES, WIDE, editing, save_with_twin

PROMPTS = tiny.PROMPTS[1:3]


def configs_for(model):
    targets = tiny.linear_targets(model)
    configs = {
        "lora": tiny.lora(target_modules=targets),
        "dora": tiny.lora(target_modules=targets, use_dora=True),
    }
    if stacked_experts(model):
        configs["experts"] = tiny.lora_on_experts(model)
    return configs


def save_adapters(folder, twin, configs, trained_on):
    """Returns their folders, and PEFT's models on the twin."""
    models = {"base": tiny.load_model(twin)}
    for name, config in configs.items():
        model = tiny.trained(tiny.load_model(twin), config, strength=0.05)
        model.active_peft_config.base_model_name_or_path = str(trained_on)
        model.save_pretrained(folder / name)
        models[name] = tiny.Reference(twin, folder / name).model
    return {name: folder / name for name in configs}, models


def assert_pefts_tokens(host, models):
    ids = [tiny.make_tokenizer().encode(prompt) for prompt in PROMPTS]
    cases = [(prompt, name) for name in models for prompt in ids]
    expected = [tiny.generate(models[name], prompt, 6) for prompt, name in cases]
    assert len(set(map(tuple, expected))) > len(cases) / 2, "the adapters must matter"
    found = tokens(host, *(request(prompt, name, 6) for prompt, name in cases))
    assert [name for (_, name), a, b in zip(cases, found, expected, strict=True) if a != b] == []


def matrices(model):
    experts = [each for m in stacked_experts(model).values() for each in expert_weights(m).values()]
    return [module.weight for module in inner_linears(model).values()] + experts


def assert_served_packed(folder, packed, twin, **settings):
    adapters, models = save_adapters(folder, twin, configs_for(tiny.load_model(twin)), packed)
    with hosting(packed, adapters=adapters, **settings) as host:
        info = host.info()
        assert KERNELS in info.engine_reason
        assert {adapter.tier for adapter in info.adapters} == {"lowered"}
        assert_pefts_tokens(host, models)
        base = host.model.base.model
        assert {type(weight) for weight in matrices(base)} == {QuantizedParameter}
        # They come back from the kernels, which hold the only copy.
        for ours, theirs in zip(matrices(base), matrices(models["base"]), strict=True):
            torch.testing.assert_close(ours.unpack().cpu(), theirs.data, atol=1e-6, rtol=0)
    return info, weight_bytes(base)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_format(tmp_path, scheme):
    packed, twin = save_with_twin(tmp_path, scheme, attention_bias=True)
    info, held = assert_served_packed(tmp_path, packed, twin)
    assert info.quantization in ("gptq", "awq", "fp8", "compressed-tensors")
    assert "replayed" in info.engine_reason or scheme == "gptq8_orders_apart"
    assert held == pytest.approx((packed / "model.safetensors").stat().st_size, rel=0.06)
    sizing = plan_for_card(parse_settings({"model": str(packed), "dtype": "float32"}), 10**10)
    assert sizing.plan.weights_bytes == pytest.approx(held, rel=0.06)


@pytest.mark.parametrize(
    ("architecture", "scheme"),
    [
        ("qwen3_moe", "gptq4_activation_order"),
        ("qwen3_moe", "block_fp8"),
        ("qwen3_moe", "nvfp4"),
        ("mixtral", "awq"),
        ("gpt2", "gptq4"),
        ("phi3", "w4a16_zero_points"),
    ],
)
def test_experts_and_other_decoders(tmp_path, architecture, scheme):
    assert_served_packed(tmp_path, *save_with_twin(tmp_path, scheme, architecture))


@pytest.mark.parametrize(
    ("architecture", "scheme"),
    [
        ("llama", "awq"),
        ("llama", "gptq4_activation_order"),
        ("qwen3_moe", "gptq4_activation_order"),
        ("qwen3_moe", "block_fp8"),
        ("mixtral", "nvfp4"),
        ("gpt2", "gptq4"),
    ],
)
def test_split_over_two_ranks(tmp_path, architecture, scheme):
    packed, twin = save_with_twin(tmp_path, scheme, architecture)
    adapters, models = save_adapters(tmp_path, twin, configs_for(tiny.load_model(twin)), packed)
    with hosting(packed, adapters=adapters, tensor_parallel_size=2, num_gpus=0) as host:
        assert {adapter.tier for adapter in host.info().adapters} == {"lowered"}
        assert_pefts_tokens(host, models)
        for ours, theirs in zip(
            matrices(host.model.base.model), matrices(models["base"]), strict=True
        ):
            assert ours.is_packed
            assert ours.shard.weight.numel() == theirs.numel() // 2
            torch.testing.assert_close(ours.unpack(), theirs.data, atol=1e-6, rtol=0)


@pytest.mark.parametrize("scheme", ["awq", "w8a8", "block_fp8", "nvfp4"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_in_16_bits(tmp_path, scheme, dtype):
    packed, twin = save_with_twin(tmp_path, scheme)
    prompt = list(range(5, 90))
    with hosting(packed, dtype=dtype) as host:
        assert KERNELS in host.info().engine_reason
        [result] = host.complete([request(prompt, count=1, score_from=1)])
    scores = torch.tensor([token.logprob for token in result.start.prompt_details[1:]])
    assert (scores - torch.tensor(tiny.Reference(twin).scores(prompt))).abs().mean() < 0.1


@pytest.mark.parametrize("engine", ["continuous", "padded"])
def test_every_lowered_method_and_some_others(tmp_path, engine):
    packed, twin = save_with_twin(tmp_path, "gptq4_zero_points", attention_bias=True)
    names = [*sorted(LOWERED), "saved_mlp", "OFT", "HIRA"]
    names.remove("MULTITASK_PROMPT_TUNING")  # whose reference needs a task
    adapters, models = save_adapters(tmp_path, twin, {n: METHODS[n] for n in names}, packed)
    with hosting(packed, adapters=adapters, engine=engine) as host:
        assert_pefts_tokens(host, models)
        lowered = {each.name for each in host.info().adapters if each.tier == "lowered"}
        assert {type(each) for each in matrices(host.model.base.model)} == {QuantizedParameter}
    assert lowered == (LOWERED & {*names} - PADDED if engine == "continuous" else set())


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "qwen3_moe", "gpt_oss", "llama4"])
@pytest.mark.parametrize(("bits", "most_error"), [("int4", 0.11), ("int8", 0.007)])
def test_rounding_while_loading(tmp_path, architecture, bits, most_error):
    base = tiny.save_model(tmp_path / "base", architecture, **WIDE)
    twin = tiny.load_model(base)
    rounded = load_base(locate(str(base)), 0, "float32", bits).model
    for ours, theirs in zip(matrices(rounded), matrices(twin), strict=True):
        assert 0 < (ours - theirs).norm() / theirs.norm() < most_error
        theirs.data = ours.unpack()
    twin.save_pretrained(tiny.save_model(tmp_path / "twin", architecture, **WIDE))
    info, held = assert_served_packed(tmp_path, base, tmp_path / "twin", quantization=bits)
    assert info.quantization == bits
    settings = parse_settings({"model": str(base), "dtype": "float32", "quantization": bits})
    assert plan_for_card(settings, 10**10).plan.weights_bytes == pytest.approx(held, rel=0.01)


def test_only_a_layer_at_a_time_is_ever_unpacked(tmp_path, monkeypatch):
    packed, twin = save_with_twin(tmp_path, "awq", num_hidden_layers=4)
    adapters, _ = save_adapters(tmp_path, twin, configs_for(tiny.load_model(twin)), packed)
    unpack = QuantizedWeight.unpack
    storages = []
    most_alive = 0

    def counted(weight, dtype):
        nonlocal most_alive
        values = unpack(weight, dtype)
        storages.append(weakref.ref(values.untyped_storage()))
        most_alive = max(most_alive, sum(each() is not None for each in storages))
        return values

    monkeypatch.setattr(QuantizedWeight, "unpack", counted)
    with hosting(packed, adapters=adapters) as host:
        tokens(host, request("one", "dora"))
    assert 1 <= most_alive <= 3


def test_a_write_changes_only_its_own_view(tmp_path):
    packed, _ = save_with_twin(tmp_path, "gptq4")
    layer = load_base(locate(str(packed)), 0).model.model.layers[0].mlp.up_proj
    before = weight_matrix(layer).float()
    view = copy.deepcopy(layer)
    view.weight.data[:, 0] = 7
    assert type(view.weight) is torch.nn.Parameter
    assert torch.equal(view.weight[:, 1:], before[:, 1:])
    assert (view.weight[:, 0] == 7).all()
    assert torch.equal(layer.weight, before)


UP = "model.layers.0.mlp.up_proj"


def setting(**changes):
    return lambda _, config: config["quantization_config"].update(changes)


def tensor(name, change):
    return lambda tensors, _: tensors.update({f"{UP}.{name}": change(tensors[f"{UP}.{name}"])})


def without(name):
    return lambda tensors, _: tensors.pop(f"{UP}.{name}")


def weights_of_the_group(**changes):
    def change(_, config):
        config["quantization_config"]["config_groups"]["group_0"]["weights"].update(changes)

    return change


@pytest.mark.parametrize(
    ("scheme", "damage", "message"),
    [
        ("gptq4", setting(quant_method="hqq"), "'hqq', which is not supported"),
        ("gptq4", setting(quant_method="modelopt"), "'modelopt', which is not supported"),
        ("gptq4", setting(bits=3), "GPTQ in 3 bits"),
        ("gptq4", setting(checkpoint_format="marlin"), "format 'marlin'"),
        ("gptq4", setting(bits=8), r"scales is \[\d, \d+\], and not"),
        ("gptq4", setting(group_size=64), "does not fit its quantization_config"),
        ("gptq4", setting(group_size=0), "group_size 0"),
        ("gptq4", setting(checkpoint_format="gptq_v2"), "not symmetric in the format gptq_v2"),
        ("gptq4", setting(dynamic={"-:.*up_proj": {}}), "up_proj is quantized, though"),
        ("gptq4", without("scales"), "up_proj.scales is missing"),
        ("gptq4", without("qweight"), "lacks 1 weights"),
        ("gptq4", tensor("scales", lambda each: each / 0), "scales holds NaN or infinity"),
        ("gptq4", tensor("g_idx", torch.zeros_like), "g_idx does not make groups of 32"),
        ("gptq4_activation_order", without("g_idx"), "g_idx is missing"),
        ("gptq4_zero_points", without("qzeros"), "qzeros is missing"),
        ("gptq4", lambda _, config: config.update(intermediate_size=64), "do not fit its config"),
        ("gptq4", lambda _, config: config.pop("quantization_config"), "quantization_config"),
        (
            "awq",
            lambda tensors, _: tensors.update({"model.layers.0.mlp.act.scales": torch.ones(192)}),
            "AWQ's scaled activations",
        ),
        ("awq", setting(version="gemv"), "AWQ in the version 'gemv'"),
        ("awq", tensor("qweight", lambda each: each.short()), "is torch.int16"),
        ("block_fp8", without("weight_scale_inv"), "has no scales"),
        ("block_fp8", setting(fmt="e5m2"), "format 'e5m2'"),
        ("block_fp8", setting(weight_block_size=[128, 128]), "weight_scale_inv is"),
        ("block_fp8", tensor("weight", lambda w: (w.float() / 0).to(w.dtype)), "holds NaN"),
        ("w8a8", without("weight_scale"), "has no scales"),
        ("w8a8", lambda _, config: config.pop("quantization_config"), "quantization_config"),
        ("w8a8", weights_of_the_group(num_bits=4), "does not fit in 4 bits"),
        ("w4a16", weights_of_the_group(num_bits=2), "int2 weights"),
        ("w4a16", setting(transform_config={"config_groups": {"R1": {}}}), "SpinQuant"),
        ("w4a16", setting(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        ("w4a16", setting(config_groups={"group_0": {"weights": {"a": 1}}}), "damaged"),
        ("w4a16", setting(ignore=["re:.*up_proj"]), "up_proj is quantized, though"),
        ("w4a16_zero_points", weights_of_the_group(symmetric=True), "is not symmetric"),
        ("w4a16_zero_points", without("weight_zero_point"), "weight_zero_point is missing"),
        ("nvfp4", without("weight_global_scale"), "weight_global_scale is missing"),
    ],
)
def test_what_is_unknown_or_damaged_is_refused(tmp_path, scheme, damage, message):
    packed, _ = save_with_twin(tmp_path, scheme, num_hidden_layers=1)
    with editing(packed) as (tensors, config):
        damage(tensors, config)
    with pytest.raises(LoadError, match=message):
        load_base(locate(str(packed)), 0)


@pytest.mark.parametrize("is_stacked", [True, False])
def test_llama_4s_experts_stacked_or_as_layers(tmp_path, is_stacked):
    packed, twin = save_with_twin(tmp_path, "block_fp8", "llama4")
    with editing(packed) as (tensors, _), editing(twin) as (values, _):
        for name in [name for name, each in tensors.items() if each.ndim == 3]:
            experts, key = name.rsplit(".", 1)
            saved = tensors.pop(name)
            found = [SCHEMES["block_fp8"](each if is_stacked else each.T) for each in saved]
            values[name] = torch.stack([each if is_stacked else each.T for _, each, _ in found])
            for ending in ("", "_scale_inv"):
                of_each = torch.stack([parts[f"weight{ending}"] for parts, _, _ in found])
                if is_stacked:
                    tensors[name + ending] = of_each
                    continue
                layers = key.removesuffix("_proj").split("_")
                for index, expert in enumerate(of_each):
                    for layer, part in zip(layers, expert.chunk(len(layers)), strict=True):
                        tensors[f"{experts}.{index}.{layer}_proj.weight{ending}"] = part.clone()
    info, _ = assert_served_packed(tmp_path, packed, twin)
    assert "replayed" in info.engine_reason


def as_early_releases_saved_it(tensors, config):
    config["compression_config"] = config.pop("quantization_config")
    tensors[f"{UP}.weight_g_idx"] = torch.full([128], -1, dtype=torch.int32)


def with_a_group_for_embeddings(_, config):
    groups = config["quantization_config"]["config_groups"]
    weights = groups["group_0"]["weights"] | {"num_bits": 8}
    others = {"first": {"targets": ["Embedding"], "weights": weights}}
    config["quantization_config"]["config_groups"] = others | groups


@pytest.mark.parametrize("change", [as_early_releases_saved_it, with_a_group_for_embeddings])
def test_other_configs_of_compressed_tensors(tmp_path, change):
    packed, twin = save_with_twin(tmp_path, "w4a16")
    with editing(packed) as (tensors, config):
        change(tensors, config)
    ours = load_base(locate(str(packed)), 0).model.get_parameter(f"{UP}.weight")
    assert torch.equal(ours, tiny.load_model(twin).get_parameter(f"{UP}.weight"))


def test_a_checkpoint_that_quantizes_only_its_kv_cache(tmp_path):
    with editing(tiny.save_model(tmp_path)) as (tensors, config):
        tensors["model.layers.0.self_attn.k_scale"] = torch.ones(1)
        scheme = {"kv_cache_scheme": {"num_bits": 8, "type": "float"}, "config_groups": {}}
        config["quantization_config"] = {"quant_method": "compressed-tensors", **scheme}
    assert load_base(locate(str(tmp_path)), 0).findings == ()


def test_experts_that_differ_are_unpacked_and_counted_so(tmp_path):
    packed, twin = save_with_twin(tmp_path, "gptq4", "qwen3_moe")
    with editing(packed) as (tensors, config), editing(twin) as (values, _):
        for name in [name for name in tensors if ".experts.1." in name]:
            del tensors[name]
        tensors |= {name: each.clone() for name, each in values.items() if ".experts.1." in name}
        config["quantization_config"]["dynamic"] = {r"-:.*experts\.1\.": {}}
    base = load_base(locate(str(packed)), 0, "float32")
    assert [finding.code for finding in base.findings] == ["unquantized_experts"]
    sizing = plan_for_card(parse_settings({"model": str(packed), "dtype": "float32"}), 10**10)
    assert sizing.plan.weights_bytes == pytest.approx(weight_bytes(base.model), rel=0.01)


def test_a_short_last_group_in_sharded_files(tmp_path):
    packed, twin = save_with_twin(tmp_path, "gptq4", intermediate_size=160)
    with editing(packed) as (tensors, config), editing(twin) as (values, _):
        config["quantization_config"]["group_size"] = 64
        for name in [name.removesuffix("scales") for name in tensors if name.endswith("scales")]:
            old = tensors[f"{name}scales"].float()
            for key in ("scales", "qzeros"):
                tensors[name + key] = tensors[name + key][::2]
            tensors[f"{name}g_idx"] //= 2
            factors = old[::2].repeat_interleave(2, dim=0)[: len(old)] / old
            values[f"{name}weight"] *= factors.repeat_interleave(32, dim=0).T
    (packed / "model.safetensors").unlink()
    files = {
        name: f"model-0000{1 + at % 2}-of-00002.safetensors" for at, name in enumerate(tensors)
    }
    for file in set(files.values()):
        save_file(
            {k: v.contiguous() for k, v in tensors.items() if files[k] == file}, packed / file
        )
    (packed / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": files})
    )
    assert_served_packed(tmp_path, packed, twin)


def test_a_damaged_expert_is_named(tmp_path):
    packed, _ = save_with_twin(tmp_path, "gptq4", "qwen3_moe")
    with editing(packed) as (tensors, _):
        del tensors["model.layers.1.mlp.experts.2.up_proj.scales"]
    with pytest.raises(LoadError, match=r"experts.2.up_proj.scales is missing"):
        load_base(locate(str(packed)), 0)


def test_a_generation_config_is_kept(tmp_path):
    packed, _ = save_with_twin(tmp_path, "awq")
    (packed / "generation_config.json").write_text('{"eos_token_id": [2, 7]}')
    assert load_base(locate(str(packed)), 0).model.generation_config.eos_token_id == [2, 7]

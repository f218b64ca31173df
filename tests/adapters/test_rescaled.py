"""An adapter of the original keeps its effect on a rescaled copy, or is refused."""

import json
import shutil
from functools import partial

import peft
import pytest
import torch

from serve_app.base.identity import is_same_base, is_this_very_copy
from serve_app.errors import LoadError
from serve_app.findings import RefusedError
from tests.support import tiny
from tests.support.hosting import hosting, request
from tests.support.methods import METHODS
from tests.support.quantized import WIDE, save_with_twin

PROMPT = list(range(5, 70))
SHAPE = {"num_key_value_heads": 4, "attention_bias": True, "initializer_range": 0.1}
RECIPE = "stage:\n  modifiers:\n    SmoothQuantModifier:\n      mappings: !!python/tuple [a, b]\n"
CORRECTED = {
    "lora": tiny.lora(lora_bias=True, bias="all"),
    "dora": tiny.lora(use_dora=True, use_rslora=True, alpha_pattern={"up_proj": 3}),
    "adalora": METHODS["ADALORA"],
    "ia3_and_norms": peft.IA3Config(
        target_modules=["v_proj"], feedforward_modules=[], modules_to_save=["input_layernorm"]
    ),
    "norms": peft.LNTuningConfig(target_modules=["input_layernorm"]),
}


@torch.no_grad()
def rescale(model, power=1, first_pair=0):
    """As AWQ does. The model computes what it did before. A `power` of -1 undoes it."""
    random = torch.Generator().manual_seed(0)
    is_gemma = model.config.model_type == "gemma2"
    for layer in model.model.layers:
        attention, mlp = layer.self_attn, layer.mlp
        mlp_norm = layer.pre_feedforward_layernorm if is_gemma else layer.post_attention_layernorm
        for before, after in [
            (layer.input_layernorm, [attention.q_proj, attention.k_proj, attention.v_proj]),
            (attention.v_proj, [attention.o_proj]),
            (mlp_norm, [mlp.gate_proj, mlp.up_proj]),
            (mlp.up_proj, [mlp.down_proj]),
        ][first_pair:]:
            scales = (0.4 * power * torch.randn(len(before.weight), generator=random)).exp()
            for tensor in before.parameters():
                offset = is_gemma and "Norm" in type(before).__name__
                tensor.copy_((tensor + offset).t().div(scales).t() - int(offset))
            for linear in after:
                linear.weight *= scales


def lay_out(folder, scheme="awq", architecture="llama", prepare=rescale):
    tiny.save_model(folder / "original", architecture, **WIDE, **SHAPE)
    return save_with_twin(folder, scheme, architecture, prepare, **SHAPE)[0]


def save_adapter(folder, name, config, trained_on=None):
    model = tiny.trained(tiny.load_model(folder / "original"), config)
    model.active_peft_config.base_model_name_or_path = trained_on or str(folder / "original")
    model.save_pretrained(folder / name)
    return folder / name


def scores_of(host, name):
    [result] = host.complete([request(PROMPT, name, 1, score_from=1)])
    return torch.tensor([token.logprob for token in result.start.prompt_details[1:]])


def reference_scores(base, adapter):
    return torch.tensor(tiny.Reference(base, adapter).scores(PROMPT))


@pytest.mark.parametrize(
    ("architecture", "scheme", "most_error"), [("llama", "awq", 0.2), ("gemma2", "w8a8", 0.01)]
)
def test_an_adapter_of_the_original_is_corrected(tmp_path, architecture, scheme, most_error):
    """The right value has the copy's rounding, in the coordinates of the original."""
    packed = lay_out(tmp_path, scheme, architecture)
    right = tiny.load_model(tmp_path / "twin")
    rescale(right, power=-1)
    right.save_pretrained(shutil.copytree(tmp_path / "twin", tmp_path / "right"))
    configs = CORRECTED | {"ia3": peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[])}
    adapters = {name: save_adapter(tmp_path, name, config) for name, config in configs.items()}
    with hosting(packed, adapters=adapters) as host:
        for name, folder in adapters.items():
            wanted = reference_scores(tmp_path / "right", folder)
            error = (scores_of(host, name) - wanted).abs().mean()
            uncorrected = (reference_scores(tmp_path / "twin", folder) - wanted).abs().mean()
            assert error < (1e-4 if name == "ia3" else most_error * uncorrected), name


@pytest.mark.parametrize("scheme", ["awq", "w8a8"])
def test_without_the_original_it_is_refused_until_the_setting_names_that(tmp_path, scheme):
    packed = lay_out(tmp_path, scheme)
    if scheme == "w8a8":
        (packed / "recipe.yaml").write_text(RECIPE)
    near = save_adapter(tmp_path, "near", tiny.lora())
    far = save_adapter(tmp_path, "far", tiny.lora(), trained_on="/opt/ml/model")
    prompt = save_adapter(tmp_path, "prompt", METHODS["PROMPT_TUNING"], "/opt/ml/model")
    serving = partial(hosting, packed, adapters={"near": near, "far": far, "prompt": prompt})
    refusal = pytest.raises(RefusedError, match=r"'far'.*`original_base`.*\[rescaled_base\]")
    with refusal, serving():
        pass
    with serving(original_base=tmp_path / "original") as host:
        assert torch.equal(scores_of(host, "far"), scores_of(host, "near"))
    with serving(allow="rescaled_base") as host:
        as_it_is = reference_scores(tmp_path / "twin", far)
        torch.testing.assert_close(scores_of(host, "far"), as_it_is, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("pissa", "its starting point"),
        ("OFT", "no correction is known for OFT"),
        ("PREFIX_TUNING", "no correction is known"),
        ("saved_mlp", "a layer's own weight"),
    ],
)
def test_what_cannot_be_corrected_is_refused(tmp_path, name, cause):
    packed = lay_out(tmp_path)
    adapter = save_adapter(tmp_path, name, METHODS[name])
    with pytest.raises(RefusedError, match=cause), hosting(adapter, base_model=packed):
        pass


@pytest.mark.parametrize("is_rescaled", [True, False])
def test_an_adapter_of_the_copy_or_a_copy_that_is_only_rounded(tmp_path, is_rescaled):
    """auto-round saves both kinds with the same config."""
    packed = lay_out(tmp_path, prepare=rescale if is_rescaled else None)
    adapter = save_adapter(tmp_path, "mine", METHODS["OFT"], str(packed) if is_rescaled else None)
    with hosting(packed, adapters={"mine": adapter}, original_base=tmp_path / "original") as host:
        as_it_is = reference_scores(tmp_path / "twin", adapter)
        torch.testing.assert_close(scores_of(host, "mine"), as_it_is, atol=1e-3, rtol=0)


def test_a_copy_with_the_early_key_of_compressed_tensors_is_corrected_alike(tmp_path):
    packed = lay_out(tmp_path, "w8a8")
    adapters = {"mine": save_adapter(tmp_path, "mine", tiny.lora())}
    with hosting(packed, adapters=adapters) as host:
        wanted = scores_of(host, "mine")
    config = json.loads((packed / "config.json").read_text())
    config["compression_config"] = config.pop("quantization_config")
    (packed / "config.json").write_text(json.dumps(config))
    with hosting(packed, adapters=adapters) as host:
        torch.testing.assert_close(scores_of(host, "mine"), wanted, atol=1e-3, rtol=0)


def test_a_copy_whose_norms_are_unchanged_is_corrected_too(tmp_path):
    packed = lay_out(tmp_path, prepare=partial(rescale, first_pair=3))
    right = tiny.load_model(tmp_path / "twin")
    rescale(right, power=-1, first_pair=3)
    right.save_pretrained(shutil.copytree(tmp_path / "twin", tmp_path / "right"))
    adapter = save_adapter(tmp_path, "mine", tiny.lora())
    wanted = reference_scores(tmp_path / "right", adapter)
    uncorrected = (reference_scores(tmp_path / "twin", adapter) - wanted).abs().mean()
    with hosting(packed, adapters={"mine": adapter}) as host:
        assert (scores_of(host, "mine") - wanted).abs().mean() < 0.2 * uncorrected


@pytest.mark.parametrize("served", ["quantized", "original"])
def test_an_adapter_of_another_rescaled_copy_is_refused_and_never_corrected(tmp_path, served):
    lay_out(tmp_path)
    adapter = save_adapter(tmp_path, "mine", tiny.lora(), trained_on="acme/original-AWQ")
    settings = {"adapters": {"mine": adapter}, "original_base": tmp_path / "original"}
    serving = partial(hosting, tmp_path / served, **settings)
    with pytest.raises(RefusedError, match="Serve it on that very copy"), serving():
        pass
    with serving(allow="rescaled_base") as host:
        values = tmp_path / served.replace("quantized", "twin")
        as_it_is = reference_scores(values, adapter)
        torch.testing.assert_close(scores_of(host, "mine"), as_it_is, atol=1e-3, rtol=0)


def test_another_model_is_no_original(tmp_path):
    packed = lay_out(tmp_path)
    other = tiny.save_model(tmp_path / "other", **WIDE, **SHAPE | {"initializer_range": 0.2})
    for folder in (other, packed):
        refusal = pytest.raises(LoadError, match="is not the unquantized model that quantized was")
        with refusal, hosting(packed, original_base=folder):
            pass


@pytest.mark.parametrize(
    "copy",
    [
        "Qwen/Qwen3-8B-FP8",
        "RedHatAI/Qwen3-8B-FP8-dynamic",
        "RedHatAI/Qwen3-8B-quantized.w4a16",
        "RedHatAI/Qwen3-8B-NVFP4",
        "Qwen/Qwen3-8B-GPTQ-Int4",
    ],
)
def test_a_quantized_copys_name_is_that_of_its_original(tmp_path, copy):
    assert is_same_base("Qwen/Qwen3-8B", [copy], tmp_path)
    assert is_same_base("Qwen/Qwen3-8B-Base", [copy], tmp_path) is False


@pytest.mark.parametrize(
    ("named", "served", "is_the_copy"),
    [
        ("Qwen/Qwen3-8B-AWQ", "Qwen/Qwen3-8B-AWQ", True),
        ("Qwen/Qwen3-8B-AWQ", "Qwen3-8B-AWQ", True),
        ("/training/Qwen3-8B-AWQ/", "Qwen/Qwen3-8B-AWQ", True),
        ("other/Qwen3-8B-AWQ", "Qwen/Qwen3-8B-AWQ", False),
        ("Qwen/Qwen3-8B", "Qwen/Qwen3-8B-AWQ", False),
        ("Qwen/Qwen3-8B", "Qwen3-8B", False),
        ("", "Qwen/Qwen3-8B-AWQ", False),
    ],
)
def test_which_names_mean_the_copy_itself(tmp_path, named, served, is_the_copy):
    assert is_this_very_copy(named, served, tmp_path) == is_the_copy

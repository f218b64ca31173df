"""Text fine-tunes of multimodal models, and adapters on experts, under each name they have had."""

import re

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from serve_app.base.linears import inner_linears
from serve_app.errors import LoadError
from tests.support import tiny
from tests.support.families import FAMILIES
from tests.support.folders import CONFIG, WEIGHTS, edit_json, renamed, tensors
from tests.support.hosting import hosting, request

TEXT = tiny.ARCHITECTURES["llama"][1] | {"vocab_size": 320, "head_dim": 16, "eos_token_id": 2}
TEXT |= {"initializer_range": 0.15, "pad_token_id": 0}
SIGHT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SIGHT |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
QWEN_SIGHT = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 64}
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
WRAPPERS = {
    "gemma3": ({}, SIGHT),
    "mistral3": ({"model_type": "mistral"}, SIGHT | {"model_type": "pixtral"}),
    "qwen2_5_vl": (MROPE, QWEN_SIGHT),
    "qwen3_vl": (MROPE, QWEN_SIGHT),
    "qwen3_5": (HYBRID, QWEN_SIGHT),
    "llama4": ({"num_local_experts": 2, "intermediate_size_mlp": 32}, SIGHT),
}
QV = ["q_proj", "v_proj"]
PROMPTS = [[5, 6], list(range(10, 80))]


def save(folder, config, auto=hf.AutoModelForCausalLM):
    torch.manual_seed(0)
    auto.from_config(config).save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return auto.from_pretrained(folder).eval()


def wrapper(folder, kind):
    text, vision = WRAPPERS[kind]
    config = hf.AutoConfig.for_model(kind, text_config=TEXT | text, vision_config=dict(vision))
    return save(folder, config, hf.AutoModelForImageTextToText)


def assert_serves(folder, model, prompts=PROMPTS, **settings):
    """Each row, sent beside the others, has the log probabilities that `model` gives it alone."""
    with hosting(folder, **settings) as host:
        results = host.complete([request(p, count=5, top_logprobs=0) for p in prompts])
        info = host.info()
    for prompt, result in zip(prompts, results, strict=True):
        answer = [update.token.id for update in result.updates]
        assert answer == tiny.generate(model, prompt, 5)
        first = model(input_ids=torch.tensor([prompt])).logits[0, -1].log_softmax(-1).max().item()
        assert result.updates[0].token.logprob == pytest.approx(first, abs=1e-3)
    return info


@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_wrapper_and_an_adapter_that_also_matched_its_tower(tmp_path, kind):
    model = wrapper(tmp_path / "base", kind)
    assert assert_serves(tmp_path / "base", model).engine == "continuous"
    model = tiny.trained(model, tiny.lora(target_modules=[*QV, "qkv"]))
    model.save_pretrained(tmp_path / "mine")
    [info] = assert_serves(tmp_path / "mine", model).adapters
    assert info.engine == "continuous"
    assert info.tensors_applied == info.tensors_saved


def test_gemma_4_reads_a_placeholder_without_an_image_as_padding(tmp_path):
    text = TEXT | FAMILIES["gemma4"][1]
    config = hf.Gemma4Config(text_config=text, image_token_id=300, audio_token_id=301)
    model = save(tmp_path, config, hf.AutoModelForImageTextToText)
    assert assert_serves(tmp_path, model, [[5, 6, 300], [301, 7, 8]]).engine == "continuous"


def test_added_tokens_with_embeddings_for_each_layer(tmp_path):
    model = tiny.load_model(tiny.save_model(tmp_path / "base", "gemma4"))
    model.resize_token_embeddings(324, mean_resizing=False)
    saved = ["embed_tokens", "embed_tokens_per_layer", "lm_head"]
    model = tiny.trained(model, tiny.lora(target_modules=["q_proj"], modules_to_save=saved))
    model.save_pretrained(tmp_path / "mine")
    [info] = assert_serves(tmp_path / "mine", model, [[5, 321, 323], [322, 7]]).adapters
    assert info.engine == "continuous"


def test_an_adapter_that_was_trained_on_a_wrappers_language_model(tmp_path):
    wrapper(tmp_path / "base", "llama4")
    text_only = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base").eval()
    model = tiny.trained(text_only, tiny.lora(target_modules=QV))
    model.save_pretrained(tmp_path / "mine")
    [info] = assert_serves(tmp_path / "mine", model).adapters
    assert info.tensors_applied == info.tensors_saved


@pytest.mark.parametrize(
    ("kind", "old"),
    [
        ("gemma3", "language_model.model."),
        ("gemma3", "model."),
        ("qwen2_5_vl", "model."),
        ("qwen3_5", "model."),
    ],
)
def test_names_that_gained_or_lost_language_model(tmp_path, kind, old):
    config = tiny.lora(
        target_modules=r".*language_model.*\.(up|down)_proj",
        alpha_pattern={"layers.1.mlp.up_proj": 40},
    )
    model = tiny.trained(wrapper(tmp_path / "base", kind), config)
    model.save_pretrained(tmp_path / "mine")
    renamed(lambda name: name.replace("model.language_model.", old))(tmp_path / "mine")
    edit_json(
        tmp_path / "mine" / CONFIG,
        target_modules=re.escape(old) + r"layers\.\d\.mlp\.(up|down)_proj",
        alpha_pattern={f"^{old}layers.1.mlp.up_proj": 40},
    )
    assert_serves(tmp_path / "mine", model)


def test_an_adapter_of_the_wrapper_on_the_text_model_alone(tmp_path, base, adapters, references):
    folder = tmp_path / "mine"
    references["one"].model.save_pretrained(folder)
    tower = {"base_model.model.model.vision_tower.q_proj.lora_A.weight": torch.ones(4, 8)}
    renamed(lambda name: name.replace(".layers.", ".language_model.layers."))(folder)
    tensors(lambda saved: saved | tower)(folder)
    assert_serves(folder, references["one"].model)


def test_a_term_that_was_never_trained_is_harmless_even_without_a_layer(tmp_path, references):
    references["one"].model.save_pretrained(tmp_path)
    layer = "base_model.model.model.layers.1.self_attn.gone_proj"
    idle = {f"{layer}.lora_A.weight": torch.ones(4, 8), f"{layer}.lora_B.weight": torch.zeros(8, 4)}
    tensors(lambda saved: saved | idle)(tmp_path)
    [info] = assert_serves(tmp_path, references["one"].model).adapters
    assert (info.tensors_applied, info.tensors_saved) == (28, 30)


def test_a_term_on_the_head_under_another_name(tmp_path, base):
    names = [*inner_linears(tiny.load_model(base)), "lm_head"]
    model = tiny.trained(tiny.load_model(base), tiny.lora(target_modules=names))
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    renamed(lambda name: name.replace("lm_head", "model.unembed_tokens"))(tmp_path)
    edit_json(tmp_path / CONFIG, target_modules="all-linear")
    assert_serves(tmp_path, model)


def mixture(folder, width=20):
    options = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": width}
    return save(folder / "base", hf.Qwen3MoeConfig(**TEXT, **options))


def save_a_term_on_each_expert(folder, scale, **options):
    """As under transformers 4. Returns the base with the terms added to its weights."""
    model, saved = mixture(folder), {}
    for index, layer in enumerate(model.model.layers):
        for expert in range(3):
            gate, up = layer.mlp.experts.gate_up_proj.data[expert].chunk(2)
            weights = {"gate": gate, "up": up, "down": layer.mlp.experts.down_proj.data[expert]}
            for part, weight in weights.items():
                name = f"base_model.model.model.layers.{index}.mlp.experts.{expert}.{part}_proj"
                a, b = torch.randn(4, weight.shape[1]) / 9, torch.randn(len(weight), 4) / 9
                saved |= {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
                weight += scale * b @ a
    targets = ["gate_proj", "up_proj", "down_proj"]
    config = tiny.lora(
        target_modules=targets, base_model_name_or_path=str(folder / "base"), **options
    )
    config.save_pretrained(folder / "mine")
    save_file(saved, folder / "mine" / WEIGHTS)
    return model


@pytest.mark.parametrize(("options", "scale"), [({}, 2), ({"use_rslora": True}, 4)])
def test_a_term_on_each_expert(tmp_path, options, scale):
    assert_serves(tmp_path / "mine", save_a_term_on_each_expert(tmp_path, scale, **options))


def test_scales_that_stacking_would_lose_are_refused(tmp_path):
    model = save_a_term_on_each_expert(tmp_path, 2, alpha_pattern={"up_proj": 1})
    with pytest.raises(LoadError, match="each expert.*alpha_pattern"):
        assert_serves(tmp_path / "mine", model)


@pytest.mark.parametrize("version", ["0.18.0", None, "0.22.0"])
@pytest.mark.parametrize("width", [20, 32], ids=["oblong", "square"])
def test_stacked_experts_in_either_layout(tmp_path, width, version):
    config = tiny.lora(target_modules=QV, target_parameters=["experts.gate_up_proj"])
    model = tiny.trained(mixture(tmp_path, width), config)
    model.save_pretrained(tmp_path / "mine")
    saved = load_file(tmp_path / "mine" / WEIGHTS)
    for name in [n for n in saved if "experts.lora_A" in n and version != "0.22.0"]:
        other = name.replace("lora_A", "lora_B")
        a, b = saved[name].view(3, 4, -1), saved[other].view(-1, 4, 3)
        saved[name] = torch.einsum("ore->ero", b).reshape(12, -1).contiguous()
        saved[other] = torch.einsum("eri->ire", a).reshape(-1, 12).contiguous()
    tensors(lambda _: saved)(tmp_path / "mine")
    edit_json(tmp_path / "mine" / CONFIG, peft_version=version)
    assert_serves(tmp_path / "mine", model)


def test_expert_targets_that_matched_nothing_in_training(tmp_path):
    model = tiny.trained(mixture(tmp_path), tiny.lora(target_modules=QV))
    model.save_pretrained(tmp_path / "mine")
    edit_json(tmp_path / "mine" / CONFIG, target_modules=[*QV, "gate_proj", "up_proj", "down_proj"])
    assert assert_serves(tmp_path / "mine", model).adapters[0].engine == "continuous"


@pytest.mark.parametrize(
    "config",
    [
        hf.Llama4TextConfig(**TEXT, num_local_experts=2, no_rope_layers=[1, 0], floor_scale=32),
        hf.Llama4TextConfig(**TEXT, num_local_experts=2, no_rope_layers=[1, 0], floor_scale=73),
        hf.DogeConfig(**TEXT | {"head_dim": 16}, keep_window_size=16),
    ],
    ids=["in the prompt", "in the answer", "top-k window"],
)
def test_padding_that_would_pass_a_models_threshold(tmp_path, config):
    model = save(tmp_path, config)
    for engine in ("padded", "auto"):
        assert_serves(tmp_path, model, [*PROMPTS, list(range(90, 130))], engine=engine)


def test_a_model_with_a_top_k_window_is_exact_to_the_last_bit(tmp_path):
    """A repeated token scores the same each time, so that bit decides which one is kept."""
    model = save(tmp_path, hf.DogeConfig(**TEXT, keep_window_size=16))
    prompt = [5, 6, 7, 8, 9] * 8
    plain = model.generate(
        torch.tensor([prompt]), max_new_tokens=8, output_logits=True, return_dict_in_generate=True
    )
    with hosting(tmp_path) as host:
        (result,) = host.complete([request(prompt, count=8, top_logprobs=0)])
    expected = [logits[0].log_softmax(-1).max().item() for logits in plain.logits]
    assert [update.token.logprob for update in result.updates] == expected


def test_a_model_that_ignores_its_mask_is_found_out(tmp_path, references, monkeypatch):
    forward = hf.LlamaModel.forward
    monkeypatch.setattr(
        hf.LlamaModel, "forward", lambda *a, attention_mask=None, **k: forward(*a, **k)
    )
    assert_serves(tiny.save_model(tmp_path), references["base"].model, engine="padded")


def test_yarn_lengthens_the_context(tmp_path):
    rope = {"rope_type": "yarn", "factor": 3.0, "original_max_position_embeddings": 32}
    folder = tiny.save_model(tmp_path, max_position_embeddings=32, rope_parameters=rope)
    assert assert_serves(folder, tiny.load_model(folder)).max_total_tokens == 96

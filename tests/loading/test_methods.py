"""Every PEFT method, side by side on one base, against plain PEFT."""

import peft
import pytest
import torch
from transformers import BitsAndBytesConfig

from serve_app.errors import RequestError
from tests.support import tiny
from tests.support.hosting import hosting, request, tokens

QV = {"target_modules": ["q_proj", "v_proj"]}
VIRTUAL = {"num_virtual_tokens": 4}
LORA_KIN = {
    "dora": {"use_dora": True},
    "modules_to_save": {"modules_to_save": ["lm_head", "norm"]},
    "bias_all": {"bias": "all"},
    "bias_lora_only": {"bias": "lora_only"},
    "lora_bias": {"lora_bias": True},
    "embedding": {"target_modules": ["embed_tokens", "lm_head", "q_proj"]},
    "pissa": {"init_lora_weights": "pissa"},
    "olora": {"init_lora_weights": "olora"},
    "trainable_token_indices": {"trainable_token_indices": list(range(0, 320, 2))},
    "layer_replication": {"layer_replication": [(0, 2), (1, 2)]},
    "alora": {"alora_invocation_tokens": [1]},
    "target_parameters": {"target_modules": [], "target_parameters": ["q_proj.weight"]},
}
PLAIN_LORA = {
    "lora": {},
    "gaussian": {"init_lora_weights": "gaussian", "lora_dropout": 0.5},
    "regex": {"target_modules": r".*\.1\..*(q|down)_proj"},
    "some_layers": {**QV, "layers_to_transform": [0]},
    "excluding": {"exclude_modules": ["k_proj"]},
}
OTHERS = {
    "ADALORA": {**QV, "total_step": 10},
    "ADAMSS": {**QV, "r": 8, "num_subspaces": 2},
    "ADAPTION_PROMPT": {"adapter_len": 4, "adapter_layers": 2},
    "BEFT": QV,
    "BOFT": QV,
    "C3A": {**QV, "block_size": 16},
    "CARTRIDGE": VIRTUAL,
    "CPT": {"cpt_token_ids": [9, 8, 7], "task_type": "CAUSAL_LM"},
    "DEFT": QV,
    "DELORA": QV,
    "FOURIERFT": {**QV, "n_frequency": 100},
    "FROD": {**QV, "progressbar": False},
    "GLORA": QV,
    "GRALORA": {**QV, "r": 4},
    "HIRA": QV,
    "HRA": QV,
    "IA3": {},
    "LILY": {**QV, "r": 4},
    "LN_TUNING": {},
    "LOHA": QV,
    "LOKR": QV,
    "MISS": {**QV, "r": 8},
    "MULTITASK_PROMPT_TUNING": VIRTUAL,
    "OFT": {**QV, "oft_block_size": 8},
    "OSF": QV,
    "PACA": {**QV, "random_seed": 0},
    "PEANUT": {**QV, "r": 4},
    "POLY": QV,
    "PREFIX_TUNING": VIRTUAL,
    "PROMPT_TUNING": VIRTUAL,
    "PSOFT": {**QV, "r": 8},
    "PVERA": {**QV, "r": 16},
    "P_TUNING": {**VIRTUAL, "encoder_hidden_size": 16},
    "RANDLORA": {**QV, "r": 8},
    "ROAD": {**QV, "group_size": 8},
    "SHADOW": {},
    "SHIRA": {**QV, "r": 4, "random_seed": 0},
    "SUPERTUNING": {**QV, "sparsity": 0.8},
    "TINYLORA": QV,
    "TRAINABLE_TOKENS": {"token_indices": list(range(0, 320, 2))},
    "UNILORA": QV,
    "VBLORA": {**QV, "vector_length": 16, "num_vectors": 8},
    "VERA": {**QV, "r": 16},
    "WAVEFT": {**QV, "n_frequency": 200},
}
METHODS = {
    **{name: tiny.lora(**options) for name, options in (PLAIN_LORA | LORA_KIN).items()},
    **{name: peft.PEFT_TYPE_TO_CONFIG_MAPPING[name](**options) for name, options in OTHERS.items()},
}
PROMPTS = tiny.PROMPTS[1:3]


def plain_answers(base, folder, name):
    reference = tiny.Reference(base, folder)
    task = {"task_ids": torch.tensor([0])} if name in ("POLY", "MULTITASK_PROMPT_TUNING") else {}
    return [reference.tokens(prompt, 8, **task) for prompt in PROMPTS]


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    root = tmp_path_factory.mktemp("zoo")
    base = tiny.save_model(root / "base", attention_bias=True)
    expected = {"base": plain_answers(base, None, "base")}
    for name, config in METHODS.items():
        folder = tiny.save_adapter(root / "adapters" / name, base, config, strength=0.3)
        expected[name] = plain_answers(base, folder, name)
    with hosting(base, adapter_dir=root / "adapters") as host:
        yield host, expected


def test_the_table_has_every_method_of_peft():
    assert {*OTHERS, "LORA", "XLORA"} == {kind.value for kind in peft.PEFT_TYPE_TO_CONFIG_MAPPING}


@pytest.mark.parametrize("name", METHODS)
def test_alone(zoo, name):
    host, expected = zoo
    assert expected[name] != expected["base"]
    assert [tokens(host, request(prompt, name, 8))[0] for prompt in PROMPTS] == expected[name]
    [info] = [each for each in host.info().adapters if each.name == name]
    print(name, info.engine_reason, info.tensors_applied, info.tensors_saved)


def test_all_at_once(zoo):
    host, expected = zoo
    answers = iter(tokens(host, *(request(p, name, 8) for name in expected for p in PROMPTS)))
    assert {name: [next(answers) for _ in PROMPTS] for name in expected} == expected


@pytest.mark.parametrize(("name", "shares"), [("dora", True), ("IA3", True), ("pissa", False)])
def test_the_base_is_copied_only_by_methods_that_rewrite_it(zoo, name, shares):
    host, _ = zoo
    served = host.catalog.acquire(name)
    host.catalog.release(served)
    ours = {parameter.data_ptr() for parameter in served.weights.model.parameters()}
    assert all(p.data_ptr() in ours for p in host.loader.model.parameters()) == shares


def test_a_mixture_of_lora_experts(tmp_path, base):
    experts = {
        str(i): tiny.save_adapter(tmp_path / str(i), base, tiny.lora(**QV), i) for i in (0, 1)
    }
    paths = {name: str(folder) for name, folder in experts.items()}
    config = peft.XLoraConfig(hidden_size=64, xlora_size=8, adapters=paths)
    model = tiny.trained(tiny.load_model(base, use_cache=False), config)
    model.save_pretrained(tmp_path / "mixture")
    ids = tiny.make_tokenizer().encode(PROMPTS[1])
    with hosting(tmp_path / "mixture") as host:
        ours, plain = tokens(host, request(ids), request(ids, "base"))
    assert ours == tiny.generate(model, ids) != plain


def test_an_adapter_with_several_tasks_needs_one_named(tmp_path, base):
    folder = tiny.save_adapter(tmp_path, base, peft.PolyConfig(**QV, n_tasks=2), strength=0.3)
    reference = tiny.Reference(base, folder)
    with hosting(folder) as host:
        assert tokens(host, *(request("one", task_id=task) for task in (0, 1))) == [
            reference.tokens("one", task_ids=torch.tensor([task])) for task in (0, 1)
        ]
        with pytest.raises(RequestError, match="task_id: this adapter has 2 tasks"):
            tokens(host, request("one"))


def test_flan_t5(tmp_path):
    base, prompts = "google/flan-t5-small", ["Translate to German: Good morning.", "Name a fruit."]
    configs = {
        "lora": tiny.lora(target_modules=["q", "v"]),
        "ia3": peft.IA3Config(),
        "prefix": peft.PrefixTuningConfig(**VIRTUAL, token_dim=6 * 64),
        "prompt": peft.PromptTuningConfig(**VIRTUAL),
    }
    adapters = {
        n: tiny.save_adapter(tmp_path / n, base, c, strength=0.05) for n, c in configs.items()
    }
    expected = {}
    for name, folder in {"base": None, **adapters}.items():
        reference = tiny.Reference(base, folder)
        expected |= {(prompt, name, 6): reference.text(prompt, 6) for prompt in prompts}
    with hosting(base, adapters=adapters) as host:
        results = host.complete([request(*key) for key in expected])
    assert [result.text for result in results] == list(expected.values())


@pytest.mark.parametrize("engine", ["continuous", "padded"])
@pytest.mark.parametrize("bits", ["8bit", "4bit"])
def test_a_quantized_base(base, adapters, bits, engine):
    options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.float32}
    config = BitsAndBytesConfig(**{f"load_in_{bits}": True}, **options)

    def plain(name):
        loading = {"quantization_config": config, "device_map": "cpu"}
        return tiny.Reference(base, adapters[name], **loading).tokens("the river", 6)

    with hosting(base, adapters=adapters, quantization=bits, engine=engine) as host:
        assert host.info().quantization == bits
        dora = tokens(host, request("the river", "dora", 6))
        one = tokens(host, request("the river", "one", 6))
    assert dora != one == [plain("one")]
    if bits == "4bit":  # on a CPU, plain PEFT fails on the second token of an 8-bit DoRA
        assert dora == [plain("dora")]

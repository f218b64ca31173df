"""A config for every PEFT method, and the tier in which each should run."""

import peft

from tests.support import tiny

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
    "saved_embedding": {"modules_to_save": ["embed_tokens"]},
    "saved_mlp": {**QV, "modules_to_save": ["mlp"]},
    "dora_on_the_ends": {"use_dora": True, "target_modules": ["embed_tokens", "lm_head"]},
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
METHODS["ia3_on_a_fused_input"] = peft.IA3Config(
    target_modules=["gate_proj", "k_proj"], feedforward_modules=["gate_proj"]
)
_NARROW = {"r": 2, "alpha": 6, "target_modules": ["q_proj", "v_proj", "up_proj"]}
LYCORIS = {
    "narrow_loha": peft.LoHaConfig(**_NARROW),
    "narrow_lokr": peft.LoKrConfig(**_NARROW),
    "lokr_of_two_terms": peft.LoKrConfig(**_NARROW, decompose_both=True),
}
METHODS |= LYCORIS
PADDED = {"layer_replication", "ADAPTION_PROMPT", "LILY", "SHADOW"}
LOWERED = {*PLAIN_LORA, *LORA_KIN, "ia3_on_a_fused_input"} - {"saved_mlp", "dora_on_the_ends"}
LOWERED |= LYCORIS.keys()
LOWERED |= set(
    """ADALORA CARTRIDGE CPT IA3 LN_TUNING MULTITASK_PROMPT_TUNING PACA PREFIX_TUNING PROMPT_TUNING
    P_TUNING TRAINABLE_TOKENS VERA""".split()
)

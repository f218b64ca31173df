"""Tiny configs of hybrids, mixtures and models with unusual attention, as changes to a Llama's."""

_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_HEADS = {"head_dim": 16}
_LOCAL = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
_SHARING = {
    **_HEADS,
    "sliding_window": 20,
    "num_hidden_layers": 4,
    "layer_types": _LOCAL["layer_types"] * 2,
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 4,
    "vocab_size_per_layer_input": 320,
    "tie_word_embeddings": False,
}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_DELTA_NET = {
    **_HYBRID,
    "head_dim": 32,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 40,
}
_QWEN3_5 = {
    **_DELTA_NET,
    "rope_parameters": {**_ROPE, "partial_rotary_factor": 0.5, "mrope_section": [4, 2, 2]},
}
_MAMBA = {"mamba_n_heads": 4, "mamba_n_groups": 2, "mamba_d_state": 6, "mamba_chunk_size": 32}
_TWO = {"num_experts_per_tok": 2}
_NARROW = {**_TWO, "moe_intermediate_size": 20}
_QWEN_MIXTURE = {**_NARROW, "num_experts": 5, "shared_expert_intermediate_size": 24}
_LATENT = {
    **_NARROW,
    "num_key_value_heads": 4,
    "q_lora_rank": 20,
    "kv_lora_rank": 12,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "n_routed_experts": 6,
}
_LONG_ROPE = {
    "original_max_position_embeddings": 48,
    "rope_parameters": {
        **_ROPE,
        "rope_type": "longrope",
        "original_max_position_embeddings": 48,
        "short_factor": [1.0, 1.0, 1.1, 1.1, 1.2, 1.3, 1.4, 1.5],
        "long_factor": [1.5, 2.0, 3.0, 4.0, 5.0, 7.0, 9.0, 12.0],
    },
}

ATTENTION = {
    "gemma3n": (
        "gemma3n_text",
        {**_SHARING, "laurel_rank": 4, "activation_sparsity_pattern": [0.9, 0.0, 0.0, 0.0]},
    ),
    "gemma4": ("gemma4_text", {**_SHARING, "global_head_dim": 24}),
    "phi4_mini": ("phi3", _LONG_ROPE),
    "olmo3": ("olmo3", _LOCAL),
}
HYBRIDS = {
    "qwen3_5": ("qwen3_5_text", _QWEN3_5),
    "lfm2": (
        "lfm2",
        {
            "layer_types": ["conv", "full_attention"],
            "block_multiple_of": 8,
            "tie_word_embeddings": False,
        },
    ),
    "falcon_h1": ("falcon_h1", {**_MAMBA, "mamba_d_ssm": 48, "mamba_rms_norm": True}),
    "bamba": ("bamba", {**_MAMBA, "attn_layer_indices": [1]}),
    "mamba2": (
        "mamba2",
        {"num_heads": 4, "head_dim": 32, "n_groups": 2, "state_size": 6, "chunk_size": 32},
    ),
}
MIXTURES = {
    "qwen3_moe": ("qwen3_moe", {**_NARROW, "num_experts": 5}),
    "mixtral": ("mixtral", {**_TWO, "num_local_experts": 3}),
    "gpt_oss": (
        "gpt_oss",
        {**_HEADS, **_LOCAL, **_TWO, "num_local_experts": 3, "rope_parameters": _ROPE},
    ),
    "deepseek_v3": (
        "deepseek_v3",
        {**_LATENT, "v_head_dim": 12, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1},
    ),
    "glm4_flash": ("glm4_moe_lite", {**_LATENT, "v_head_dim": 40}),
    "gemma4_moe": (
        "gemma4_text",
        {
            **_HEADS,
            **_LOCAL,
            "global_head_dim": 24,
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 3,
            "top_k_experts": 2,
            "moe_intermediate_size": 20,
            "tie_word_embeddings": False,
        },
    ),
    "llama4": (
        "llama4_text",
        {
            **_HEADS,
            **_TWO,
            "num_local_experts": 3,
            "intermediate_size_mlp": 32,
            "no_rope_layers": [1, 0],
            "attention_chunk_size": 40,
            "floor_scale": 24,
            "attn_scale": 0.6,
        },
    ),
    "qwen3_5_moe": ("qwen3_5_moe_text", {**_QWEN3_5, **_QWEN_MIXTURE}),
    "qwen3_next": ("qwen3_next", {**_DELTA_NET, **_QWEN_MIXTURE}),
    "lfm2_moe": (
        "lfm2_moe",
        {
            **_NARROW,
            "layer_types": ["conv", "full_attention"],
            "num_experts": 4,
            "num_dense_layers": 1,
            "tie_word_embeddings": False,
        },
    ),
    "granite4": (
        "granitemoehybrid",
        {
            **_HYBRID,
            **_MAMBA,
            "num_local_experts": 3,
            "shared_intermediate_size": 24,
            "attention_multiplier": 0.25,
        },
    ),
    "nemotron_h": (
        "nemotron_h",
        {
            **_HEADS,
            **_NARROW,
            "num_hidden_layers": 4,
            "layer_types": ["linear_attention", "moe", "full_attention", "mlp"],
            "mamba_num_heads": 4,
            "mamba_head_dim": 12,
            "n_groups": 2,
            "ssm_state_size": 6,
            "chunk_size": 32,
            "n_routed_experts": 4,
            "moe_shared_expert_intermediate_size": 24,
        },
    ),
}
FAMILIES = ATTENTION | HYBRIDS | MIXTURES
LEFT_OUT = {
    "jamba": (
        "jamba",
        {
            "attn_layer_period": 2,
            "attn_layer_offset": 1,
            "num_experts": 1,
            "num_experts_per_tok": 1,
            "use_mamba_kernels": False,
        },
    ),
    "limited_time_step": (
        "bamba",
        {**_MAMBA, "attn_layer_indices": [1], "time_step_limit": (0.1, 0.5)},
    ),
    "llama_with_long_rope": ("llama", {"rope_parameters": _LONG_ROPE["rope_parameters"]}),
}
"""Those that the padded engine serves."""

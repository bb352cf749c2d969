"""A tiny config for each family. Sizes are awkward on purpose, and each family's special features are on.

Use at least 12 tokens, so that the sliding windows matter.
"""

import copy

_TOKENS = {"vocab_size": 97, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
_DECODER = {
    "hidden_size": 48,
    "intermediate_size": 52,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "max_position_embeddings": 128,
    "rms_norm_eps": 1e-2,  # large, so that a wrong epsilon shows
    "rope_parameters": {"rope_type": "default", "rope_theta": 300.0},
}
_STRETCH = {"rope_theta": 300.0, "factor": 4.0, "original_max_position_embeddings": 32}
_WINDOW = {"use_sliding_window": True, "sliding_window": 5}
_QWEN_MOE = {"num_hidden_layers": 3, "moe_intermediate_size": 20, "num_experts_per_tok": 2}

_SETTINGS = {
    "llama": {
        "head_dim": 10,
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": True,
        "rope_parameters": {
            "rope_type": "llama3",
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            **_STRETCH,
        },
    },
    "mistral": {
        "head_dim": 10,
        "sliding_window": 5,
        "rope_parameters": {"rope_type": "linear", "rope_theta": 300.0, "factor": 2.0},
    },
    "qwen2": {
        **_WINDOW,
        "max_window_layers": 1,
        "rope_parameters": {"rope_type": "yarn", **_STRETCH},
    },
    "qwen3": {
        **_WINDOW,
        "max_window_layers": 1,
        "head_dim": 12,
        "attention_bias": True,
        "tie_word_embeddings": True,
    },
    "mixtral": {"num_local_experts": 5, "num_experts_per_tok": 2, "sliding_window": 5},
    "qwen2_moe": {
        **_QWEN_MOE,
        **_WINDOW,
        "max_window_layers": 2,
        "num_experts": 5,
        "mlp_only_layers": [1],
        "shared_expert_intermediate_size": 28,
        "norm_topk_prob": False,
    },
    "qwen3_moe": {
        **_QWEN_MOE,
        **_WINDOW,
        "head_dim": 12,
        "num_experts": 6,
        "decoder_sparse_step": 2,
        "norm_topk_prob": True,
    },
    "olmoe": {"intermediate_size": 20, "num_experts": 5, "num_experts_per_tok": 3, "clip_qkv": 1.5},
    "granitemoe": {
        "intermediate_size": 20,
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.2,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.5,
        "pad_token_id": 3,
        "tie_word_embeddings": True,
    },
    "deepseek_v3": {
        "num_hidden_layers": 3,
        "num_key_value_heads": 6,
        "q_lora_rank": 22,
        "kv_lora_rank": 18,
        "qk_nope_head_dim": 6,
        "qk_rope_head_dim": 8,
        "v_head_dim": 10,
        "attention_bias": True,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 20,
        "n_shared_experts": 2,
        "n_routed_experts": 6,
        "n_group": 2,
        "topk_group": 1,
        "num_experts_per_tok": 2,
        "routed_scaling_factor": 1.7,
        "rope_parameters": {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 0.7, **_STRETCH},
    },
    "gpt2": {
        "n_embd": 48,
        "n_inner": 52,
        "n_layer": 2,
        "n_head": 6,
        "n_positions": 128,
        "layer_norm_epsilon": 1e-2,
        "scale_attn_by_inverse_layer_idx": True,
    },
}
FAMILIES = tuple(_SETTINGS)


def tiny_config(family, **changes):
    """As a config.json."""
    base = {} if family == "gpt2" else _DECODER
    return copy.deepcopy({"model_type": family, **_TOKENS, **base, **_SETTINGS[family], **changes})

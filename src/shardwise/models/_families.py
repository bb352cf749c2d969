"""The built-in families. They are registered through the same hook as a plugin's."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from shardwise.core.opdef.hookspecs import hookimpl
from shardwise.models._config import Config, LatentConfig, MoEConfig, RopeConfig, Settings
from shardwise.models._family import Family


def _base(settings: Settings, **features: Any) -> Config:
    """What all the descendants of Llama have in common."""
    settings.choice("hidden_act", "silu", "swish")
    width, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
    kv_heads = settings.size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise ValueError(f"num_key_value_heads={kv_heads} must divide num_attention_heads={heads}")
    config = Config(
        vocab_size=settings.size("vocab_size"),
        hidden_size=width,
        intermediate_size=settings.size("intermediate_size"),
        num_hidden_layers=len(_layers(settings)),
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=settings.size("head_dim", width // heads),
        max_position_embeddings=settings.size("max_position_embeddings"),
        tie_word_embeddings=settings.flag("tie_word_embeddings"),
        norm_eps=settings.number("rms_norm_eps", 1e-6),
        rope=_rope(settings),
        attention_dropout=settings.number("attention_dropout", 0),
        padding_row=next(iter(settings.integers("pad_token_id")), None),
    )
    return replace(config, **features)


def _layers(settings: Settings) -> tuple[int, ...]:
    return tuple(range(settings.size("num_hidden_layers")))


def _rope(settings: Settings) -> RopeConfig:
    """Old configs have rope_theta and rope_scaling, and new ones put both in rope_parameters."""
    given = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
        raise ValueError(f"rope_parameters and rope_scaling must be one flat dict for all layers, got {given!r}")
    rope = Settings({"rope_type": given.get("type", "default")} | given)
    kind = rope.choice("rope_type", "default", "linear", "llama3", "yarn")
    for holder in (settings, rope):
        holder.choice("partial_rotary_factor", 1, None)
    base = rope.number("rope_theta", settings.number("rope_theta", 10000))
    if kind == "default":
        return RopeConfig(base=base)
    key, context = "original_max_position_embeddings", settings.size("max_position_embeddings")
    original = settings.size(key, rope.size(key, context))
    factor = rope.number("factor", context / original if kind == "yarn" else None)
    scaling = {name: value for name, value in rope.items() if name not in ("type", "rope_theta") and value is not None}
    return RopeConfig(base=base, scaling=scaling | {key: original, "factor": factor})


def _biases(settings: Settings) -> dict[str, bool]:
    return dict.fromkeys(("qkv_bias", "output_bias"), settings.flag("attention_bias"))


def _windows(settings: Settings, layers: Iterable[int]) -> dict[int, int]:
    window = settings.optional_size("sliding_window")
    return dict.fromkeys(layers, window) if window else {}


def _qwen_windows(settings: Settings, layers: Iterable[int]) -> dict[int, int]:
    """`layers` are those that slide if the config does not list each layer's type."""
    kinds, count = settings.get("layer_types"), len(_layers(settings))
    if kinds is not None:
        known = ("full_attention", "sliding_attention")
        if not isinstance(kinds, list) or len(kinds) != count or any(kind not in known for kind in kinds):
            raise ValueError(f"layer_types must have one of {known} for each of the {count} layers, got {kinds!r}")
        layers = [layer for layer, kind in enumerate(kinds) if kind == "sliding_attention"]
    return _windows(settings, layers) if settings.flag("use_sliding_window") else {}


def _moe(
    settings: Settings,
    count_key: str,
    hidden_key: str,
    layers: tuple[int, ...] | None = None,
    shared_hidden: int = 0,
    **options: Any,
) -> MoEConfig:
    count = settings.size("num_local_experts" if "num_local_experts" in settings else count_key)
    top_k = settings.size("num_experts_per_tok")
    if top_k > count:
        raise ValueError(f"num_experts_per_tok={top_k} is more than the {count} experts")
    return MoEConfig(
        layers=_layers(settings) if layers is None else layers,
        num_experts=count,
        top_k=top_k,
        hidden=settings.size(hidden_key),
        shared_hidden=shared_hidden,
        options=options,
    )


def _qwen_moe(settings: Settings, **features: Any) -> MoEConfig:
    dense, step = settings.integers("mlp_only_layers"), settings.size("decoder_sparse_step", 1)
    layers = tuple(layer for layer in _layers(settings) if layer not in dense and (layer + 1) % step == 0)
    normalize = settings.flag("norm_topk_prob")
    return _moe(settings, "num_experts", "moe_intermediate_size", layers, normalize=normalize, **features)


def _llama(settings: Settings) -> Config:
    return _base(settings, **_biases(settings), mlp_bias=settings.flag("mlp_bias"))


def _mistral(settings: Settings) -> Config:
    settings.choice("layer_types", None)  # which marks another architecture
    return _base(settings, windows=_windows(settings, _layers(settings)))


def _qwen2(settings: Settings) -> Config:
    later = _layers(settings)[settings.size("max_window_layers", least=0) :]
    return _base(settings, qkv_bias=True, windows=_qwen_windows(settings, later))


def _qwen3(settings: Settings) -> Config:
    return replace(_qwen2(settings), **_biases(settings), qk_norm="head")  # type: ignore[arg-type]


def _mixtral(settings: Settings) -> Config:
    jitter = settings.number("router_jitter_noise", 0)
    moe = _moe(settings, "num_experts", "intermediate_size", normalize=True, input_jitter=jitter)
    return _base(settings, windows=_windows(settings, _layers(settings)), moe=moe)


def _qwen2_moe(settings: Settings) -> Config:
    even = _layers(settings)[: settings.size("max_window_layers", least=0) : 2]
    moe = _qwen_moe(settings, shared_hidden=settings.size("shared_expert_intermediate_size"), shared_gate=True)
    return _base(settings, qkv_bias=settings.flag("qkv_bias"), windows=_qwen_windows(settings, even), moe=moe)


def _qwen3_moe(settings: Settings) -> Config:
    windows = _windows(settings, _layers(settings)) if settings.flag("use_sliding_window") else {}
    return _base(settings, **_biases(settings), qk_norm="head", windows=windows, moe=_qwen_moe(settings))


def _olmoe(settings: Settings) -> Config:
    moe = _moe(settings, "num_experts", "intermediate_size", normalize=settings.flag("norm_topk_prob"))
    clip = None if settings.get("clip_qkv") is None else settings.number("clip_qkv")
    return _base(settings, **_biases(settings), qk_norm="all", clip_qkv=clip, moe=moe)


def _granitemoe(settings: Settings) -> Config:
    if not (divisor := settings.number("logits_scaling", 1)):
        raise ValueError("logits_scaling must not be 0")
    return _base(
        settings,
        **_biases(settings),
        attention_scales=(settings.number("attention_multiplier", 1),) * len(_layers(settings)),
        embedding_multiplier=settings.number("embedding_multiplier", 1),
        residual_multiplier=settings.number("residual_multiplier", 1),
        logit_scale=1 / divisor,
        moe=_moe(settings, "num_experts", "intermediate_size", normalize=True),
    )


def _deepseek_v3(settings: Settings) -> Config:
    # The first three are read by DeepSeek's own code, and transformers implements only these values.
    settings.choice("scoring_func", "sigmoid")
    settings.choice("topk_method", "noaux_tc")
    settings.choice("moe_layer_freq", 1)
    settings.choice("num_key_value_heads", settings.size("num_attention_heads"), None)
    latent = LatentConfig(
        q_lora_rank=settings.optional_size("q_lora_rank"),
        kv_lora_rank=settings.size("kv_lora_rank", 512),
        qk_nope_head_dim=settings.size("qk_nope_head_dim", 128),
        qk_rope_head_dim=settings.size("qk_rope_head_dim", 64),
        v_head_dim=settings.size("v_head_dim", 128),
    )
    rope = replace(_rope(settings), interleaved=settings.flag("rope_interleave"))
    head_dim, scaling = latent.qk_nope_head_dim + latent.qk_rope_head_dim, Settings(rope.scaling or {})
    gain = 1 + 0.1 * scaling.number("mscale_all_dim", 0) * math.log(max(scaling.number("factor", 1), 1))
    moe = _moe(
        settings,
        "n_routed_experts",
        "moe_intermediate_size",
        layers=_layers(settings)[settings.size("first_k_dense_replace", 3, least=0) :],
        shared_hidden=settings.size("n_shared_experts", 1, least=0) * settings.size("moe_intermediate_size"),
        score="sigmoid",
        normalize=settings.flag("norm_topk_prob"),
        scale=settings.number("routed_scaling_factor", 2.5),
        groups=settings.size("n_group", 8),
        top_groups=settings.size("topk_group", 4),
        balance_rate=0.0,  # the bias is used, and stays as it is
    )
    scales = (gain**2 / math.sqrt(head_dim),) * len(_layers(settings))
    return _base(
        settings, **_biases(settings), head_dim=head_dim, latent=latent, rope=rope, attention_scales=scales, moe=moe
    )


def _gpt2(settings: Settings) -> Config:
    settings.choice("add_cross_attention", False)
    if settings.get("pruned_heads"):
        raise ValueError("pruned_heads is not implemented")
    width, heads, layers = settings.size("n_embd"), settings.size("n_head"), settings.size("n_layer")
    if width % heads:
        raise ValueError(f"n_head={heads} must divide n_embd={width}")
    activation = settings.choice("activation_function", "gelu_new", "gelu_pytorch_tanh", "gelu", "relu")
    scale = (width // heads) ** -0.5 if settings.flag("scale_attn_weights") else 1.0
    by_depth = settings.flag("scale_attn_by_inverse_layer_idx")
    return Config(
        vocab_size=settings.size("vocab_size"),
        hidden_size=width,
        intermediate_size=settings.size("n_inner", 4 * width),
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads,
        head_dim=width // heads,
        max_position_embeddings=settings.size("n_positions", 1024),
        tie_word_embeddings=settings.flag("tie_word_embeddings"),
        norm="layer",
        norm_eps=settings.number("layer_norm_epsilon", 1e-5),
        rope=None,
        attention_scales=tuple(scale / (layer + 1) if by_depth else scale for layer in range(layers)),
        qkv_bias=True,
        output_bias=True,
        activation=activation if activation in ("gelu", "relu") else "gelu_tanh",
        mlp_bias=True,
        embedding_dropout=settings.number("embd_pdrop", 0.1),
        attention_dropout=settings.number("attn_pdrop", 0.1),
        residual_dropout=settings.number("resid_pdrop", 0.1),
    )


def _experts(gate: str, up: str, down: str) -> dict[str, str]:
    return {"mlp.experts.gate_weight": gate, "mlp.experts.up_weight": up, "mlp.experts.down_weight": down}


_EACH_EXPERT = _experts(*(f"mlp.experts.{{expert}}.{name}_proj.weight" for name in ("gate", "up", "down")))
_FUSED_EXPERTS = _experts("mlp.experts.gate_up_proj", "mlp.experts.gate_up_proj", "mlp.experts.down_proj")
_MISTRAL = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "eos_token_id": 2}
_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28, "num_key_value_heads": 32}
_TWO_OF_EIGHT = {"num_experts": 8, "num_experts_per_tok": 2}

LLAMA = Family(
    model_type="llama",
    architecture="LlamaForCausalLM",
    configure=_llama,
    defaults={"max_position_embeddings": 2048, "eos_token_id": 2},
)
MISTRAL = Family(
    model_type="mistral",
    architecture="MistralForCausalLM",
    configure=_mistral,
    defaults=_MISTRAL | {"sliding_window": 4096},
)
QWEN2 = Family(model_type="qwen2", architecture="Qwen2ForCausalLM", configure=_qwen2, defaults=_QWEN)
QWEN3 = Family(
    model_type="qwen3", architecture="Qwen3ForCausalLM", configure=_qwen3, defaults=_QWEN | {"head_dim": 128}
)
MIXTRAL = Family(
    model_type="mixtral",
    architecture="MixtralForCausalLM",
    configure=_mixtral,
    defaults=_MISTRAL | _TWO_OF_EIGHT | {"rms_norm_eps": 1e-5, "rope_theta": 1e6},
    names={
        "mlp.gate": "block_sparse_moe.gate",
        **_experts(*(f"block_sparse_moe.experts.{{expert}}.{name}.weight" for name in ("w1", "w3", "w2"))),
    },
    fused_names={"mlp.gate": "mlp.gate", **_FUSED_EXPERTS},
)
QWEN2_MOE = Family(
    model_type="qwen2_moe",
    architecture="Qwen2MoeForCausalLM",
    configure=_qwen2_moe,
    defaults=_QWEN | {"num_key_value_heads": 16, "qkv_bias": True, "num_experts": 60, "num_experts_per_tok": 4},
    names={"mlp.shared": "mlp.shared_expert", "mlp.shared_gate": "mlp.shared_expert_gate", **_EACH_EXPERT},
    fused_names=_FUSED_EXPERTS,
)
QWEN3_MOE = Family(
    model_type="qwen3_moe",
    architecture="Qwen3MoeForCausalLM",
    configure=_qwen3_moe,
    defaults=_QWEN | {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8},
    names=_EACH_EXPERT,
    fused_names=_FUSED_EXPERTS,
)
OLMOE = Family(
    model_type="olmoe",
    architecture="OlmoeForCausalLM",
    configure=_olmoe,
    defaults={
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "num_experts": 64,
        "num_experts_per_tok": 8,
        "eos_token_id": 50279,
        "pad_token_id": 1,
    },
    names=_EACH_EXPERT,
    fused_names=_FUSED_EXPERTS,
)
GRANITEMOE = Family(
    model_type="granitemoe",
    architecture="GraniteMoeForCausalLM",
    configure=_granitemoe,
    defaults={**LLAMA.defaults, **_TWO_OF_EIGHT},
    names={
        "mlp.gate": "block_sparse_moe.router.layer",
        **_experts(*(f"block_sparse_moe.{name}_linear.weight" for name in ("input", "input", "output"))),
    },
    fused_names={
        "mlp.gate": "block_sparse_moe.router",
        **_experts(*(f"block_sparse_moe.experts.{name}_proj" for name in ("gate_up", "gate_up", "down"))),
    },
)
DEEPSEEK_V3 = Family(
    model_type="deepseek_v3",
    architecture="DeepseekV3ForCausalLM",
    configure=_deepseek_v3,
    defaults={
        "max_position_embeddings": 4096,
        "num_key_value_heads": 128,
        "q_lora_rank": 1536,
        "rope_interleave": True,
        "n_routed_experts": 256,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "eos_token_id": 1,
    },
    names={"mlp.shared": "mlp.shared_experts", "mlp.balance_bias": "mlp.gate.e_score_correction_bias", **_EACH_EXPERT},
    fused_names=_FUSED_EXPERTS,
    ignored=(*LLAMA.ignored, r"layers\.61\..*"),  # the layer that predicts a second token
)
GPT2 = Family(
    model_type="gpt2",
    architecture="GPT2LMHeadModel",
    configure=_gpt2,
    defaults={"tie_word_embeddings": True, "scale_attn_weights": True, "eos_token_id": 50256},
    names={
        "embed_tokens": "wte",
        "embed_positions": "wpe",
        "norm": "ln_f",
        "layers": "h",
        "input_layernorm": "ln_1",
        "post_attention_layernorm": "ln_2",
        **{f"self_attn.{name}_proj": "attn.c_attn" for name in "qkv"},
        "self_attn.o_proj": "attn.c_proj",
        "mlp.up_proj": "mlp.c_fc",
        "mlp.down_proj": "mlp.c_proj",
    },
    prefix="transformer.",
    transposed=False,
    ignored=(r"attn\.bias", r"attn\.masked_bias"),
)


@hookimpl
def register_families() -> list[Family]:
    return [LLAMA, MISTRAL, QWEN2, QWEN3, GPT2, MIXTRAL, QWEN2_MOE, QWEN3_MOE, OLMOE, GRANITEMOE, DEEPSEEK_V3]

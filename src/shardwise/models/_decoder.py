"""The layers of the one decoder. They are written as for one process, from what `nn` offers to everyone."""

from shardwise import nn
from shardwise._functions.shapes import broadcast_to, concat
from shardwise.core.tensor._tensor import Tensor, remade_for_backward
from shardwise.models._config import Config, LatentConfig, MoEConfig
from shardwise.nn import functional as F

_LATENT_EPS = 1e-6  # whatever the config says of the other norms


class Block(nn.Module):
    """Attention and then an MLP or a mixture of experts, each after a norm and added to the residual stream."""

    def __init__(self, config: Config, layer: int, rope: nn.RotaryEmbedding | None) -> None:
        moe = config.moe if config.moe and layer in config.moe.layers else None
        self.input_layernorm = norm(config)
        self.self_attn = _attention(config, layer, rope)
        self.post_attention_layernorm = norm(config)
        self.mlp = _mixture(config, moe) if moe else _mlp(config)
        self._config = config

    def forward(
        self, x: Tensor, table: Tensor | None, segment_ids: Tensor | None, real: Tensor | None, cache: nn.KVCache | None
    ) -> tuple[Tensor, nn.MoEStats | None]:
        """`table` has the rotary angles, and `real` is False for padding."""
        normed = remade_for_backward(self.input_layernorm, x) if x.requires_grad else self.input_layernorm(x)
        x = self._added(x, self.self_attn(normed, table, segment_ids=segment_ids, cache=cache))
        normed = self.post_attention_layernorm(x)
        y, stats = (
            self.mlp(normed, real, stats=cache is None) if isinstance(self.mlp, nn.MoE) else (self.mlp(normed), None)
        )
        return self._added(x, y), stats

    def _added(self, x: Tensor, branch: Tensor) -> Tensor:
        if self._config.residual_dropout and self.training:
            branch = F.dropout(branch, self._config.residual_dropout)
        return x + scaled(branch, self._config.residual_multiplier)


class MLP(nn.Module):
    def __init__(self, width: int, hidden: int, bias: bool, activation: str) -> None:
        self.up_proj = nn.Linear(width, hidden, bias)
        self.activation = {"gelu_tanh": nn.GELU("tanh"), "gelu": nn.GELU(), "relu": nn.ReLU()}[activation]
        self.down_proj = nn.Linear(hidden, width, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.activation(self.up_proj(x)))


class LatentAttention(nn.Module):
    """Attention whose keys and values are expanded from one short vector a token, which is all that is cached.

    Each head's query and key have plain features and then rotary ones. All heads share the key's rotary features.
    """

    def __init__(self, config: Config, sizes: LatentConfig, scale: float | None, rope: nn.RotaryEmbedding) -> None:
        width, heads, bias = config.hidden_size, config.num_attention_heads, config.qkv_bias
        if sizes.q_lora_rank is None:
            self.q_proj = nn.Linear(width, heads * config.head_dim, bias=False)
        else:
            self.q_a_proj = nn.Linear(width, sizes.q_lora_rank, bias)
            self.q_a_layernorm = nn.RMSNorm(sizes.q_lora_rank, _LATENT_EPS)
            self.q_b_proj = nn.Linear(sizes.q_lora_rank, heads * config.head_dim, bias=False)
        self.kv_a_proj_with_mqa = nn.Linear(width, sizes.kv_lora_rank + sizes.qk_rope_head_dim, bias)
        self.kv_a_layernorm = nn.RMSNorm(sizes.kv_lora_rank, _LATENT_EPS)
        self.kv_b_proj = nn.Linear(sizes.kv_lora_rank, heads * (sizes.qk_nope_head_dim + sizes.v_head_dim), bias=False)
        self.o_proj = nn.Linear(heads * sizes.v_head_dim, width, config.output_bias)
        self.rope, self._sizes, self._scale, self._config = rope, sizes, scale, config

    def forward(
        self, x: Tensor, table: Tensor, *, segment_ids: Tensor | None = None, cache: nn.KVCache | None = None
    ) -> Tensor:
        sizes, offset, key_ids = self._sizes, 0 if cache is None else cache.length, None
        q = self.q_proj(x) if sizes.q_lora_rank is None else self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x)))
        q_plain, q_rotary = self._by_head(q).split([sizes.qk_nope_head_dim], -1)
        latent, k_rotary = self.kv_a_proj_with_mqa(x).split([sizes.kv_lora_rank], -1)
        latent, k_rotary = self.kv_a_layernorm(latent), self.rope.rotate(k_rotary[:, None], table)
        if cache is not None:
            latent, k_rotary = cache.update(latent, k_rotary, segment_ids)
            key_ids = cache.segment_ids
        k_plain, v = self._by_head(self.kv_b_proj(latent)).split([sizes.qk_nope_head_dim], -1)
        seen = F.scaled_dot_product_attention(
            concat([q_plain, self.rope.rotate(q_rotary, table)], -1),
            concat([k_plain, broadcast_to(k_rotary, (*k_plain.shape[:-1], sizes.qk_rope_head_dim))], -1),
            v,
            is_causal=True,
            dropout_p=self._config.attention_dropout if self.training else 0.0,
            scale=self._scale,
            segment_ids=segment_ids,
            key_segment_ids=key_ids,
            query_offset=offset,
        )
        return self.o_proj(seen.swapaxes(1, 2).reshape(*x.shape[:2], seen.shape[1] * sizes.v_head_dim))

    def _by_head(self, x: Tensor) -> Tensor:
        heads = self._config.num_attention_heads
        return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def norm(config: Config) -> nn.Module:
    return (nn.RMSNorm if config.norm == "rms" else nn.LayerNorm)(config.hidden_size, config.norm_eps)


def rotary(config: Config) -> nn.RotaryEmbedding | None:
    if config.rope is None:
        return None
    dim = config.latent.qk_rope_head_dim if config.latent else config.head_dim
    return nn.RotaryEmbedding(dim, config.rope.base, config.rope.scaling, config.rope.interleaved)


def scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


def _attention(config: Config, layer: int, rope: nn.RotaryEmbedding | None) -> nn.Module:
    scale = config.attention_scales[layer] if config.attention_scales else None
    if config.latent and rope:
        return LatentAttention(config, config.latent, scale, rope)
    return nn.GroupedQueryAttention(
        config.hidden_size,
        config.num_attention_heads,
        config.num_key_value_heads,
        config.head_dim,
        bias=config.qkv_bias,
        output_bias=config.output_bias,
        qk_norm=config.qk_norm,
        eps=config.norm_eps,
        clip=config.clip_qkv,
        scale=scale,
        window=config.windows.get(layer),
        dropout=config.attention_dropout,
        rope=rope,
    )


def _mlp(config: Config) -> nn.Module:
    sizes = config.hidden_size, config.intermediate_size, config.mlp_bias
    return nn.GatedMLP(*sizes) if config.activation == "swiglu" else MLP(*sizes, config.activation)


def _mixture(config: Config, moe: MoEConfig) -> nn.Module:
    return nn.MoE(
        config.hidden_size,
        moe.hidden,
        moe.num_experts,
        moe.top_k,
        activation=config.activation,
        bias=False,
        shared=nn.GatedMLP(config.hidden_size, moe.shared_hidden) if moe.shared_hidden else None,
        **moe.options,
    )

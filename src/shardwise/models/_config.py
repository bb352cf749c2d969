"""What the decoder needs to know of a model, in the same terms for every family."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True)
class RopeConfig:
    """The arguments of `nn.RotaryEmbedding`."""

    base: float = 10000.0
    scaling: Mapping[str, Any] | None = None
    interleaved: bool = False


@dataclass(frozen=True, kw_only=True)
class LatentConfig:
    """The sizes of multi-head latent attention, under the names that DeepSeek gives them."""

    q_lora_rank: int | None
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int


@dataclass(frozen=True, kw_only=True)
class MoEConfig:
    """The mixtures of experts of a model.

    Attributes:
        layers: The numbers of the layers that have one. The others have a dense MLP.
        num_experts: The number of routed experts in each.
        top_k: How many of them a token uses.
        hidden: The width of an expert's MLP.
        shared_hidden: The width of the expert that every token uses, or 0 if there is none.
        options: More keyword arguments for `nn.MoE`, such as `normalize`, `score` and `shared_gate`.
    """

    layers: tuple[int, ...]
    num_experts: int
    top_k: int
    hidden: int
    shared_hidden: int = 0
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Config:
    """The sizes and features of a decoder. The sizes have the names that transformers gives Llama's.

    Attributes:
        max_position_embeddings: The context length that the model was trained for.
        norm: Whether the norms are `nn.RMSNorm` or `nn.LayerNorm`.
        rope: The rotary embedding, or None for a learned table of positions.
        windows: The sliding window of each layer that has one, by the layer's number.
        attention_scales: For each layer, what multiplies the scores. By default it is `1 / sqrt(head_dim)`.
        qk_norm: Whether queries and keys are normalised, for each "head" or across "all" heads.
        clip_qkv: A bound on the size of queries, keys and values.
        latent: If given, attention is multi-head latent attention.
        activation: "swiglu" for a gated MLP, or else that of a plain MLP.
        eos_token_ids: The tokens that end a generated text.
        pad_token_id: What fills a generated row after its end.
        padding_row: The row of the embedding that gets no gradient from lookups.
    """

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int
    tie_word_embeddings: bool = False
    norm: Literal["rms", "layer"] = "rms"
    norm_eps: float = 1e-6
    rope: RopeConfig | None = RopeConfig()
    windows: Mapping[int, int] = field(default_factory=dict)
    attention_scales: tuple[float, ...] | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: Literal["head", "all"] | None = None
    clip_qkv: float | None = None
    latent: LatentConfig | None = None
    activation: Literal["swiglu", "gelu_tanh", "gelu", "relu"] = "swiglu"
    mlp_bias: bool = False
    moe: MoEConfig | None = None
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logit_scale: float = 1.0
    embedding_dropout: float = 0.0
    attention_dropout: float = 0.0
    residual_dropout: float = 0.0
    initializer_range: float = 0.02
    eos_token_ids: tuple[int, ...] = ()
    pad_token_id: int | None = None
    padding_row: int | None = None


class Settings(dict[str, Any]):
    """A config.json over its family's defaults, with readers whose errors name the key."""

    def size(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        """An integer of at least `least`. `default` stands for a key that is absent or null."""
        value = self._given(key, default)
        if type(value) is not int or value < least:
            raise ValueError(f"{key} must be an integer of at least {least}, got {value!r}")
        return value

    def optional_size(self, key: str) -> int | None:
        """A positive integer, or None if the key is absent or null."""
        return None if self.get(key) is None else self.size(key)

    def number(self, key: str, default: float | None = None) -> float:
        """A finite number that is not negative. `default` stands for a key that is absent or null."""
        value = self._given(key, default)
        if type(value) not in (int, float) or not 0 <= value < math.inf:
            raise ValueError(f"{key} must be a finite number that is not negative, got {value!r}")
        return float(value)

    def flag(self, key: str) -> bool:
        """False if the key is absent or null."""
        return bool(self.choice(key, False, True, None))

    def integers(self, key: str) -> tuple[int, ...]:
        """One integer or a list of them. There are none if the key is absent or null."""
        value = self.get(key)
        values = [] if value is None else value if isinstance(value, list | tuple) else [value]
        if any(type(item) is not int for item in values):
            raise ValueError(f"{key} must be an integer or a list of integers, got {value!r}")
        return tuple(values)

    def choice(self, key: str, *implemented: Any) -> Any:
        """One of the `implemented` values, of which the first stands for an absent key."""
        value = self.get(key, implemented[0])
        if value not in implemented:
            raise ValueError(f"{key}={value!r} is not implemented; it must be {' or '.join(map(repr, implemented))}")
        return value

    def _given(self, key: str, default: Any) -> Any:
        value = default if self.get(key) is None else self[key]
        if value is None:
            raise ValueError(f"{key} is missing from the config")
        return value

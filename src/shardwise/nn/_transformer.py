"""The two halves of a transformer's block: attention, and a gated MLP."""

from typing import Literal

import numpy as np
from numpy.typing import DTypeLike

from shardwise.core.errors import naming
from shardwise.core.tensor._tensor import Tensor
from shardwise.nn import functional as F
from shardwise.nn._cache import KVCache
from shardwise.nn._layers import Linear, RMSNorm, require_sizes
from shardwise.nn._module import Module
from shardwise.nn._rotary import RotaryEmbedding


class GatedMLP(Module):
    """`down_proj(silu(gate_proj(x)) * up_proj(x))`, also known as SwiGLU."""

    def __init__(self, width: int, hidden: int, bias: bool = False, *, dtype: DTypeLike | None = None) -> None:
        require_sizes(self, width=width, hidden=hidden)
        self.gate_proj = Linear(width, hidden, bias, dtype=dtype)
        self.up_proj = Linear(width, hidden, bias, dtype=dtype)
        self.down_proj = Linear(hidden, width, bias, dtype=dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.swiglu(self.gate_proj(x), self.up_proj(x)))


class GroupedQueryAttention(Module):
    """Self-attention in which several heads of queries may share one of keys and values.

    Its `Linear` layers are `q_proj`, `k_proj`, `v_proj` and `o_proj`. To split it by heads, place the first three's
    weights as `Shard(1)`, and that of `o_proj` as `Shard(0)`.

    Args:
        width: The number of features of a token.
        heads: The number of heads of queries.
        kv_heads: The number of heads of keys and values, which must divide `heads`; by default `heads`.
        head_dim: The width of a head; by default `width / heads`.
        bias: Whether the projections have biases.
        output_bias: Whether `o_proj` has one, if that differs from `bias`.
        qk_norm: Adds the `RMSNorm`s `q_norm` and `k_norm`, over each "head" or across "all" heads.
        eps: The `eps` of those norms.
        clip: A bound on the size of queries, keys and values, which applies after the norms.
        scale: What the scores are multiplied by; by default `1 / sqrt(head_dim)`.
        window: A token sees only those that are less than this many positions away.
        is_causal: Whether a token sees only itself and earlier ones.
        dropout: The probability of dropping an attention weight while training.
        rope: The rotary embedding of queries and keys, which layers may share.
        dtype: The dtype of the parameters.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        kv_heads: int | None = None,
        head_dim: int | None = None,
        *,
        bias: bool = False,
        output_bias: bool | None = None,
        qk_norm: Literal["head", "all"] | None = None,
        eps: float = 1e-6,
        clip: float | None = None,
        scale: float | None = None,
        window: int | None = None,
        is_causal: bool = True,
        dropout: float = 0.0,
        rope: RotaryEmbedding | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        kv_heads = heads if kv_heads is None else kv_heads
        sizes = {"head_dim": head_dim, "window": window}
        require_sizes(
            self, width=width, heads=heads, kv_heads=kv_heads, **{k: n for k, n in sizes.items() if n is not None}
        )
        with naming("GroupedQueryAttention", width=width, heads=heads, kv_heads=kv_heads, head_dim=head_dim):
            if heads % kv_heads or (head_dim is None and width % heads):
                raise ValueError("kv_heads must divide heads, and heads must divide width unless head_dim is given")
            head_dim = head_dim or width // heads
            if rope is not None and rope.dim != head_dim:
                raise ValueError(f"rope must have the dim of a head, {head_dim}, but has {rope.dim}")
            if qk_norm not in (None, "head", "all"):
                raise ValueError(f"qk_norm must be None, 'head' or 'all', got {qk_norm!r}")
            if not 0 <= dropout <= 1 or (clip is not None and not clip > 0):
                raise ValueError("dropout must be between 0 and 1, and clip positive or None")
        self.heads, self.kv_heads, self.head_dim, self.qk_norm = heads, kv_heads, head_dim, qk_norm
        self.clip, self.scale, self.window, self.is_causal, self.dropout = clip, scale, window, is_causal, dropout
        self.q_proj = Linear(width, heads * head_dim, bias, dtype=dtype)
        self.k_proj = Linear(width, kv_heads * head_dim, bias, dtype=dtype)
        self.v_proj = Linear(width, kv_heads * head_dim, bias, dtype=dtype)
        self.o_proj = Linear(heads * head_dim, width, bias if output_bias is None else output_bias, dtype=dtype)
        self.q_norm, self.k_norm = (
            RMSNorm(head_dim * (count if qk_norm == "all" else 1), eps, dtype=dtype) if qk_norm else None
            for count in (heads, kv_heads)
        )
        self.rope = rope

    def forward(
        self, x: Tensor, table: Tensor | None = None, *, segment_ids: Tensor | None = None, cache: KVCache | None = None
    ) -> Tensor:
        """Attend over `x` [batch, seq, width], and over the earlier tokens in `cache`, to which these are added.

        `table` is `rope(positions)`; by default the positions count on from the cache's length. `segment_ids`
        [batch, seq] keeps packed documents apart, and is negative for padding.
        """
        self._check(x, table, cache)
        (batch, seq, _), offset, key_ids = x.shape, 0 if cache is None else cache.length, None
        q = self._by_head(self.q_proj(x), self.heads, self.q_norm)
        k = self._by_head(self.k_proj(x), self.kv_heads, self.k_norm)
        v = self._by_head(self.v_proj(x), self.kv_heads, None)
        if self.rope is not None:
            angles = self.rope(np.arange(offset, offset + seq)) if table is None else table
            q, k = self.rope.rotate(q, angles), self.rope.rotate(k, angles)
        if cache is not None:
            k, v = cache.update(k, v, segment_ids)
            key_ids = cache.segment_ids
        seen = F.scaled_dot_product_attention(
            q,
            k,
            v,
            self.is_causal,
            dropout_p=self.dropout if self.training else 0.0,
            scale=self.scale,
            segment_ids=segment_ids,
            key_segment_ids=key_ids,
            window=self.window,
            query_offset=offset,
        )
        return self.o_proj(seen.transpose(0, 2, 1, 3).reshape(batch, seq, self.heads * self.head_dim))

    def _by_head(self, x: Tensor, heads: int, norm: RMSNorm | None) -> Tensor:
        """A projection as [batch, heads, seq, head_dim], normalised and clipped."""
        if norm is not None and self.qk_norm == "all":
            x = norm(x)
        x = x.reshape(*x.shape[:2], heads, self.head_dim)
        if norm is not None and self.qk_norm == "head":
            x = norm(x)
        return (x if self.clip is None else x.clip(-self.clip, self.clip)).transpose(0, 2, 1, 3)

    def _check(self, x: Tensor, table: Tensor | None, cache: KVCache | None) -> None:
        if x.ndim != 3:
            raise ValueError(f"GroupedQueryAttention: x must be [batch, seq, width], got the shape {x.shape}")
        if table is not None and self.rope is None:
            raise ValueError("GroupedQueryAttention: a table of angles needs a layer that was made with rope=")
        if cache is not None and not self.is_causal:
            raise ValueError("GroupedQueryAttention: a cache needs is_causal=True, as its tokens cannot see later ones")

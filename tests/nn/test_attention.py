"""Attention, rotary embeddings and the cache, against NumPy, on any layout."""

import numpy as np
import pytest
from support.attention import CASES, attention, visible
from support.helpers import WORLD, assert_close, grid, if_parallel, kinds, line, randomly_placed, slow

import shardwise as sw
from shardwise import Replicate, Shard, nn
from shardwise.core.dispatch._dispatch import plan_misses
from shardwise.nn import functional as F

BY_HEAD = {"[qkv]_proj.weight": [Shard(1)], "o_proj.weight": [Shard(0)]}


def rotated(x, positions, base=10000.0):
    half = x.shape[-1] // 2
    turned = (x[..., :half] + 1j * x[..., half:]) * np.exp(1j * positions[..., None] / base ** (np.arange(half) / half))
    return np.concatenate([turned.real, turned.imag], -1)


@pytest.mark.parametrize("case", CASES)
def test_what_a_query_sees(case):
    compare_with_numpy(case, 4, 2, lambda x, rng: sw.tensor(x))


@pytest.mark.ranks
@pytest.mark.parametrize("kv_heads", [3, *slow(1)])
@pytest.mark.parametrize("case", ["all at once", *slow("window both ways", "packed both ways", "one token")])
def test_nine_heads_on_any_layout(case, kv_heads):
    for mesh in (line(), grid()):
        compare_with_numpy(case, 9, kv_heads, lambda x, rng, mesh=mesh: randomly_placed(x, mesh, rng))


def compare_with_numpy(case, heads, kv_heads, placed):
    (queries, keys, options), rng = CASES[case], np.random.default_rng(len(case) + kv_heads)
    shapes = (heads, queries, 5), (kv_heads, keys, 5), (kv_heads, keys, 3), (heads, queries, 3)
    *arrays, upstream = (rng.standard_normal((2, *shape)) for shape in shapes)
    expected = attention(*arrays, visible(queries, keys, **options), 0.3, upstream)
    # A mask takes the formula in place of the kernel.
    for mask in (None, np.ones(keys, bool)):
        q, k, v = (placed(x, rng).requires_grad_() for x in arrays)
        out = F.scaled_dot_product_attention(q, k, v, scale=0.3, attn_mask=mask, **options)
        out.backward(upstream)
        for found, wanted in zip((out, q.grad, k.grad, v.grad), expected, strict=True):
            assert_close(found, wanted)


@pytest.mark.ranks
@pytest.mark.parametrize("kv_heads", [WORLD, 1])
def test_split_heads_stay_split_and_need_no_communication(kv_heads):
    q = sw.randn((2, 2 * WORLD, 5, 4), mesh=line(), placements=[Shard(1)])
    k = sw.randn((2, kv_heads, 5, 4), mesh=line(), placements=[Shard(1) if kv_heads > 1 else Replicate()])
    with sw.trace() as trace:
        out = F.scaled_dot_product_attention(q, k, k, True, window=2, segment_ids=np.array([0, 0, 0, 1, 1]))
    assert kinds(trace) == []
    assert out.to_local().shape == (2, 2, 5, 4)


def layer_in_numpy(layer, x, seen, positions):
    weights = {name: value.numpy() for name, value in layer.state_dict().items()}

    def linear(name, x):
        return x @ weights[f"{name}_proj.weight"] + weights.get(f"{name}_proj.bias", 0)

    def by_head(name):
        y = linear(name, x)
        if (gain := weights.get(f"{name}_norm.weight")) is not None:
            y = y.reshape(*x.shape[:2], -1, len(gain))
            y = y / np.sqrt((y * y).mean(-1, keepdims=True) + 1e-6) * gain
        return np.clip(y, -(layer.clip or np.inf), layer.clip).reshape(*x.shape[:2], -1, 4).swapaxes(1, 2)

    q, k = (rotated(by_head(name), positions) for name in "qk")
    return linear("o", attention(q, k, by_head("v"), seen, layer.scale or 0.5).swapaxes(1, 2).reshape(*x.shape[:2], -1))


def placed_layer(heads, kv_heads, split, **options):
    sw.set_default_dtype("float64")
    layer = nn.GroupedQueryAttention(6, heads, kv_heads, 4, rope=nn.RotaryEmbedding(4), **options)
    for norm in (layer.q_norm, layer.k_norm) if layer.qk_norm else ():
        norm.weight.assign(sw.rand(norm.weight.shape) + 0.5)
    return sw.shard_layer(layer, line(), BY_HEAD if split == "heads" else {})


@pytest.mark.ranks
@pytest.mark.parametrize("split", ["heads", *slow("batch")])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "options"),
    [
        (9, 3, {"bias": True, "output_bias": False, "window": 5}),
        pytest.param(4, 2, {"qk_norm": "all", "clip": 0.8}, marks=pytest.mark.slow),
        pytest.param(2, 1, {"qk_norm": "head", "scale": 0.2}, marks=pytest.mark.slow),
    ],
)
def test_the_layer_with_and_without_a_cache(heads, kv_heads, options, split):
    layer, x = placed_layer(heads, kv_heads, split, **options), np.random.default_rng(0).standard_normal((2, 70, 6))
    ids = np.array([[0] * 70, [-1] * 4 + [0] * 66])
    positions = np.maximum((ids + 1).cumsum(1) - 1, 0)
    expected = layer_in_numpy(layer, x, visible(70, 70, True, layer.window, segment_ids=ids), positions[:, None])
    assert ("o_proj.bias" in layer.state_dict(), "k_proj.bias" in layer.state_dict()) == (False, "bias" in options)

    def run(part, cache=None):
        given = (
            sw.shard_tensor(a[:, part], line(), [Shard(0)] if split == "batch" else None) for a in (x, positions, ids)
        )
        return layer(next(given), layer.rope(next(given)), segment_ids=next(given), cache=cache).numpy()

    assert_close(run(np.s_[:]), expected)
    with sw.no_grad():
        cache = nn.KVCache()
        parts = [run(np.s_[start:stop], cache) for start, stop in [(0, 60), (60, 63), (63, 64), (64, 65), (65, 70)]]
    assert_close(np.concatenate(parts, 1), expected)


@pytest.mark.ranks
def test_decoding_makes_no_plans_and_copies_no_history():
    layer, cache = placed_layer(2 * WORLD, WORLD, "heads"), nn.KVCache(capacity=20)
    x = np.random.default_rng(0).standard_normal((1, 20, 6))
    parts, addresses = [], set()
    with sw.no_grad():
        for token in range(20):
            misses = plan_misses()
            with sw.trace() as trace:
                parts.append(layer(sw.tensor(x[:, token : token + 1]), cache=cache).numpy())
            assert token < 2 or (plan_misses(), kinds(trace)) == (misses, if_parallel(["all_reduce"]))
            addresses.add(sw.core.piece_of(cache._keys).array.ctypes.data)
    assert len(addresses) == 1
    assert cache._keys.to_local().shape == (1, 1, 20, 4)
    assert_close(np.concatenate(parts, 1), layer_in_numpy(layer, x, visible(20, 20, True), np.arange(20)))


def test_a_refused_update_leaves_the_cache_as_it_was():
    cache, k = nn.KVCache(), sw.ones((2, 1, 3, 4))
    cache.update(k, k[..., :2])
    for arguments, message in [
        ((k[:1], k[:1, ..., :2]), "must match the old"),
        ((k.astype("float64"), k), "dtype of the old"),
        ((k, k[..., :2], np.zeros((2, 3), int)), "every update"),
        ((k, k[:, :, :1]), "same tokens"),
        ((k.detach().requires_grad_(), k[..., :2]), "no_grad"),
    ]:
        with pytest.raises((TypeError, ValueError), match=rf"KVCache.update\(.*{message}"):
            cache.update(*arguments)
    keys, values = cache.update(2 * k[:, :, :1], 3 * k[:, :, :1, :2])
    assert cache.length == 4
    assert (keys[0, 0, :5, 0].tolist(), values[0, 0, :5, 0].tolist()) == ([1, 1, 1, 2, 0], [1, 1, 1, 3, 0])


def test_gated_mlp():
    sw.set_default_dtype("float64")
    mlp = sw.shard_layer(nn.GatedMLP(4, 7), line(), {"[gu]*.weight": [Shard(1)], "down_proj.weight": [Shard(0)]})
    x, (gate, up, down) = np.random.default_rng(0).standard_normal((3, 4)), (p.numpy() for p in mlp.parameters())
    assert_close(mlp(sw.tensor(x)), (x @ gate / (1 + np.exp(-x @ gate)) * (x @ up)) @ down)


X = sw.ones((2, 2, 3, 4))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.RotaryEmbedding(4, scaling={"rope_type": "dynamic", "factor": 2}), "'dynamic' is not implemented"),
        (lambda: nn.RotaryEmbedding(4, scaling={"type": "longrope"}), "'longrope' is not implemented"),
        (lambda: nn.RotaryEmbedding(4, scaling={"factor": 2}), "needs a rope_type"),
        (lambda: nn.RotaryEmbedding(4, scaling={"partial_rotary_factor": 0.5}), "partial_rotary_factor"),
        (lambda: nn.RotaryEmbedding(4, scaling={"type": "yarn", "factor": 2}), "original_max_position_embeddings"),
        (lambda: nn.RotaryEmbedding(3), "even"),
        (lambda: nn.RotaryEmbedding(4).rotate(X, nn.RotaryEmbedding(4)([0])), "as many positions"),
        (lambda: nn.GroupedQueryAttention(8, 4, 3), "kv_heads must divide"),
        (lambda: nn.GroupedQueryAttention(8, 4, rope=nn.RotaryEmbedding(4)), "dim of a head"),
        (lambda: nn.GroupedQueryAttention(4, 2, is_causal=False)(X[0], cache=nn.KVCache()), "needs is_causal"),
        (lambda: F.scaled_dot_product_attention(X, X, X, window=0), "window must be at least 1"),
        (lambda: F.scaled_dot_product_attention(X, X, X, segment_ids=np.ones((2, 3), bool)), "must be integers"),
        (lambda: F.scaled_dot_product_attention(X, X, X, segment_ids=np.ones((2, 1), int)), "id for each position"),
        (lambda: F.scaled_dot_product_attention(X, X, X, key_segment_ids=np.ones(3, int)), "needs segment_ids"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()

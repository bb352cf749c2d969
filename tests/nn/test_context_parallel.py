"""Attention by blocks of keys, for long sequences that are split or have dropout."""

import ml_dtypes
import numpy as np
import pytest
from support.attention import CASES, attention, visible
from support.helpers import WORLD, assert_close, grid, line, randomly_placed, slow

import shardwise as sw
from shardwise import Shard
from shardwise._estimate.dry_run import dry_run
from shardwise._estimate.machine import Machine
from shardwise.core import tiling_of
from shardwise.dist import Tiling
from shardwise.nn import functional as F
from shardwise.plugins.nn import attention as plugin
from shardwise.plugins.nn import striping


@pytest.fixture
def by_blocks(monkeypatch):
    """Short sequences go by blocks too, on any layout, and in several parts."""
    monkeypatch.setattr(plugin, "_goes_by_blocks", lambda q, k, key: True)
    monkeypatch.setitem(striping.LEAST_BYTES, "cpu", 900)


def arrays_for(case, heads, kv_heads, rng):
    queries, keys, _ = CASES[case]
    shapes = (heads, queries, 5), (kv_heads, keys, 5), (kv_heads, keys, 3), (heads, queries, 3)
    return [rng.standard_normal((2, *shape)) for shape in shapes]


def results(q, k, v, upstream, **options):
    sw.manual_seed(3)
    out = F.scaled_dot_product_attention(*(x.requires_grad_() for x in (q, k, v)), scale=0.3, **options)
    out.backward(upstream.astype(out.dtype))
    return out, q.grad, k.grad, v.grad


def along_the_sequence(array, rng):
    """At random cuts, so some shards may be empty."""
    offsets = (0, *sorted(rng.choice([0, array.shape[2] // 3, array.shape[2] - 1], WORLD - 1).tolist()), array.shape[2])
    tiling = Tiling.of(line(), array.shape).with_dim(2, (0,), offsets)
    return sw.ops.reshard_to(sw.shard_tensor(array, line(), [Shard(2)]), tiling).detach()


@pytest.mark.ranks
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("kv_heads", [3, 1])
def test_values_and_gradients_equal_numpys(case, kv_heads, by_blocks):
    (queries, keys, options), rng = CASES[case], np.random.default_rng(len(case) + kv_heads)
    *arrays, upstream = arrays_for(case, 6, kv_heads, rng)
    expected = attention(*arrays, visible(queries, keys, **options), 0.3, upstream)
    for placed in (along_the_sequence, lambda x, rng: randomly_placed(x, grid(), rng)):
        for found, wanted in zip(
            results(*(placed(x, rng) for x in arrays), upstream, **options), expected, strict=True
        ):
            assert_close(found, wanted)


@pytest.mark.ranks
@pytest.mark.parametrize("dtype", [np.float64, *slow(np.float32)])
@pytest.mark.parametrize(("dim", "p"), [(2, 0.4), (1, 0.4), (0, 0.4), (2, 1)])
def test_dropout_drops_what_the_formula_does(dim, p, dtype, by_blocks):
    *arrays, upstream = (x.astype(dtype) for x in arrays_for("all at once", 4, 2, np.random.default_rng(0)))
    options = CASES["all at once"][2] | {"dropout_p": p}
    expected = results(*map(sw.tensor, arrays), upstream, attn_mask=np.ones(1, bool), **options)
    found = results(*(sw.shard_tensor(x, line(), [Shard(dim)]) for x in arrays), upstream, **options)
    for pair in zip(found, expected, strict=True):
        assert_close(*pair, 1e-5 if dtype is np.float32 else 1e-10)


@pytest.mark.ranks
@pytest.mark.parametrize("spoilt", range(4))
@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_what_is_not_finite_spreads_as_in_one_process(spoilt, value, request):
    arrays = arrays_for("packed", 2, 2, np.random.default_rng(0))
    arrays[spoilt][0, 1, 50, 0] = value
    expected = results(*map(sw.tensor, arrays[:3]), arrays[3], **CASES["packed"][2])
    request.getfixturevalue("by_blocks")
    found = results(*(sw.shard_tensor(x, line(), [Shard(2)]) for x in arrays[:3]), arrays[3], **CASES["packed"][2])
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(
            *(np.where(np.isfinite(x), x, np.nan) for x in (ours.numpy(), theirs.numpy())), atol=1e-10
        )


@pytest.mark.ranks
@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_a_long_sequence_is_never_gathered(dtype):
    rng = np.random.default_rng(0)
    *arrays, upstream = (rng.standard_normal((1, heads, 2500, 32)).astype(dtype) for heads in (8, 4, 4, 8))
    expected = results(*map(sw.tensor, arrays), upstream, is_causal=True)
    placed = [sw.shard_tensor(x, line(), [Shard(2)]) for x in arrays]
    with sw.trace() as trace:
        found = results(*placed, upstream, is_causal=True)
    assert all(entry.nbytes * WORLD < arrays[1].nbytes / 2 for entry in trace.collectives if entry.kind == "all_gather")
    assert found[0].placements == [Shard(2)]
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype == theirs.dtype
        assert_close(ours.astype(np.float32), theirs.astype(np.float32), 1e-4 if dtype is np.float32 else 1e-2)


@pytest.mark.parametrize(("heads", "options"), [(8, {}), (1, {"window": 4096, "dropout_p": 0.1})])
def test_the_ranks_share_the_memory_and_the_work(heads, options):
    def step():
        q, k, v, upstream = (
            sw.ones((1, heads, 2**14, 512 // heads), mesh=sw.init_mesh(sp=-1), placements=[Shard(2)]) for _ in range(4)
        )
        F.scaled_dot_product_attention(*(x.requires_grad_() for x in (q, k, v)), True, **options).backward(upstream)

    alone, first, last = (dry_run(step, ranks, rank, Machine()) for ranks, rank in ((1, 0), (4, 0), (4, 3)))
    assert first.peak_bytes < 0.35 * alone.peak_bytes
    assert first.work.flops == pytest.approx(last.work.flops, rel=0.01)
    assert first.work.flops == pytest.approx(alone.work.flops / 4, rel=0.01)


@pytest.mark.ranks
@pytest.mark.parametrize("local", ["q", "k", "v", "segment_ids"])
def test_any_per_rank_operand_makes_the_result_per_rank(local, by_blocks):
    rng = np.random.default_rng(0)
    given = {name: rng.standard_normal((WORLD, 2, 6, 3)) for name in "qkv"}
    given["segment_ids"] = rng.integers(0, 2, (WORLD, 6))

    def attended(**options):
        operands = {name: sw.tensor(x[:1]) for name, x in given.items()}
        operands[local] = sw.shard_tensor(given[local], line(), [Shard(0)]).to_local().detach()
        inputs = [operands[name].requires_grad_() for name in "qkv"]
        out = F.scaled_dot_product_attention(**operands, **options)
        out.square().sum().backward()
        return out, *(x.grad for x in inputs)

    for found, expected in zip(attended(), attended(attn_mask=np.ones(1, bool)), strict=True):
        assert tiling_of(found) == tiling_of(expected)
        assert_close(found, expected)

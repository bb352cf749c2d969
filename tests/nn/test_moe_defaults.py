"""An MoE's routing in 16 bits, and random draws within the user's own experts."""

import numpy as np
import pytest
from support.helpers import assert_close, grid, line, place

import shardwise as sw
from shardwise import Replicate, Shard, nn
from shardwise.nn import functional as F

pytestmark = pytest.mark.ranks

R, S0, S1 = Replicate(), Shard(0), Shard(1)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("has_own_gate", [False, True])
def test_logits_that_16_bits_cannot_tell_apart(dtype, has_own_gate):
    gate = nn.Sequential(nn.Linear(2, 3, bias=False)).to(dtype) if has_own_gate else "topk"
    layer = sw.shard_layer(nn.MoE(2, 2, 3, top_k=1, gate=gate, dtype=dtype), line(), {"experts.*": [S0]})
    assert {parameter.dtype.name for parameter in layer.parameters()} == {dtype}
    for common in (0, 4):
        next(layer.gate.parameters()).assign([[0, 2**-10, 0], [common] * 3])
        y, stats = layer(sw.ones((2, 2), dtype=dtype, mesh=line(), placements=[S0]))
        assert stats.tokens_per_expert.tolist() == [0, 2, 0] and y.dtype == dtype


@pytest.mark.parametrize("gate", ["topk", "switch", "gshard"])
def test_a_bfloat16_layer_routes_as_its_float32_copy_does(gate):
    found, layer = [], nn.MoE(8, 4, 5, gate=gate, dtype="bfloat16")
    sw.shard_layer(layer, line(), {"experts.*": [S0]})
    x = sw.randn((400, 8), dtype="bfloat16", mesh=line(), placements=[S0])
    for dtype in ("bfloat16", "float32"):
        sw.manual_seed(1)
        y, stats = layer.to(dtype)(x.astype(dtype))
        (slope,) = sw.grad(y.astype("float32").square().mean() + stats.balance_loss + stats.z_loss, layer.gate.weight)
        found.append((stats, y.astype("float32"), slope.astype("float32")))
    for narrow, wide in zip(found[0][0], found[1][0], strict=True):
        assert narrow.dtype == wide.dtype
        assert_close(narrow, wide, 1e-6)
    for narrow, wide in zip(found[0][1:], found[1][1:], strict=True):
        assert_close(narrow, wide, 2e-2)


def test_dtype_reaches_the_stacks_of_own_experts():
    layer = nn.MoE(2, 2, 2, experts=[nn.Linear(2, 2), nn.Linear(2, 2)], dtype="float16")
    assert layer(sw.ones((3, 2), dtype="float16"))[0].dtype == layer.experts.weight.dtype == np.float16
    with pytest.raises(TypeError, match=r"MoE.*float dtype"):
        nn.MoE(2, 2, 2, dtype="int32")


class Noisy(nn.Module):
    """Its weight has as many rows as a rank may get, which must not pass for a draw by rows."""

    def __init__(self, generator):
        self.layer, self.generator = nn.Linear(2, 2), generator

    def forward(self, rows):
        h = F.dropout(rows @ F.dropout(self.layer.weight, 0.2) + self.layer.bias, 0.3)
        h = h + sw.randn((2, len(rows)), generator=self.generator).T * sw.rand(())
        return sw.recompute(F.dropout, h.flatten(), 0.3).reshape(rows.shape)


def outcome(experts, batch):
    sw.set_default_dtype(np.float64)
    sw.manual_seed(0)
    generator, array = sw.Generator(3), np.random.default_rng(0).standard_normal((2, 3, 2))
    layer = nn.MoE(2, 2, 3, capacity_factor=1, experts=[Noisy(generator) for _ in range(3)])
    if experts:
        sw.shard_layer(layer, grid(), {"experts.*": experts})
    x = place(array, grid(), batch) if batch else sw.tensor(array)
    first, second = layer(x)[0], sw.recompute(layer, x)[0]
    return first, second, *sw.grad((first * second).sum(), list(layer.parameters()))


@pytest.mark.parametrize(
    ("experts", "batch"), [([R, R], [R, S0]), ([R, R], [S0, S1]), ([R, S0], [S0, S1]), ([S0, S0], [R, R])]
)
def test_draws_within_own_experts_are_the_one_process_ones(experts, batch):
    expected = outcome(None, None)
    assert not np.allclose(expected[0].numpy(), expected[1].numpy())
    for found, wanted in zip(outcome(experts, batch), expected, strict=True):
        assert_close(found, wanted)


class Draws(nn.Linear):
    def forward(self, rows):
        return sw.rand_like(rows)


def test_no_two_rows_or_experts_share_their_draws():
    layer = sw.shard_layer(nn.MoE(8, 1, 2, top_k=1, experts=[Draws(1, 1), Draws(1, 1)]), line())
    x = sw.randn((200, 8), mesh=line(), placements=[S0])
    draws = (layer(x)[0] / F.softmax(layer.gate(x)).max(-1, True)).numpy()
    assert len(np.unique(draws)) > 1590 and abs(draws.mean() - 0.5) < 0.03

"""Sums that are split over ranks or over passes give the one-process value, in 16 bits and at the ends of the range."""

import numpy as np
import pytest
from support.helpers import WORLD, assert_close, grid, if_parallel, kinds, line, place

import shardwise as sw
from shardwise import Partial, Replicate, Shard, nn, optim
from shardwise.core import HALVES
from shardwise.nn import functional as F

pytestmark = pytest.mark.ranks

R, P, S0, S1 = Replicate(), Partial(), Shard(0), Shard(1)
halves = pytest.mark.parametrize("dtype", HALVES, ids=str)


def product(left, right, dtype="float32"):
    """`left @ right`, split along the inner dimension."""
    return sw.shard_tensor(left, line(), [S1], dtype=dtype) @ sw.shard_tensor(right, line(), [S0], dtype=dtype)


def saved_and_loaded(x, folder):
    target = {"x": sw.zeros_like(x)}
    sw.save_state_dict({"x": x}, folder)
    sw.load_state_dict(target, folder)
    return target["x"]


USES = {
    "as it is": lambda x: x,
    "a view": lambda x: x.T.reshape(-1)[::-1],
    "a sum": lambda x: (x + x - x).sum(),
    "a number": lambda x: x * 4 / 4,
    "a cast": lambda x: x.astype(x.dtype).astype("float32"),
    "a nonlinear op": F.relu,
    "a look-up": lambda x: x[np.array([0])],
    "joined": lambda x: sw.concat([x, x]).split(2)[1],
    "resharded": lambda x: sw.reshard(sw.reshard(x, line(), [P]), line(), [S0]),
    "placed again": lambda x: sw.shard_tensor(x, grid(), [P, R]),
    "assigned": lambda x: sw.zeros_like(x).assign(x),
}


@halves
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_16_bit_terms_are_not_rounded(use, dtype):
    # The terms 65280 + 256 and -65280 overflow in float16.
    pending = product([[256, -255]], [[256], [256]], dtype)
    assert (pending.placements, pending.dtype) == ([P], dtype)
    assert use(pending).item() == 256
    # The terms 255 * 255 and -255 * 254 need 16 digits.
    assert use(product([[255, -254]], [[255], [255]], dtype)).item() == 255


def test_float16_terms_that_overflow(shared_folder):
    pending = product([[300, -299]], [[300], [300]], "float16")
    assert pending.item() == saved_and_loaded(pending, shared_folder).item() == 300
    assert pending.to_local().dtype == np.float16
    assert sw.shard_tensor([6e4, 6e4, -6e4, -6e4 + 32], line(), [S0], dtype="float16").sum().item() == 32


def test_16_bit_terms_beside_a_split():
    left, right = np.float16([[300, -299]] * 4), np.float16([[300], [300]])
    pending = sw.shard_tensor(left, grid(), [S0, S1]) @ sw.shard_tensor(right, grid(), [R, S0])
    assert sw.flip(pending, 0).tolist() == sw.concat(pending.split(2)).tolist() == [[300]] * 4


def test_a_total_that_overflows_is_found():
    pending = product([[300, 300]], [[200], [200]], "float16")
    assert (pending / 4).item() == np.inf
    pending = product([[300, 300]], [[200], [200]], "float16")
    assert sw.ops.check_finite_and_unscale_([pending], 4.0).found_infinite.item()


@halves
def test_gradients_accumulate_in_float32(dtype):
    layer = sw.shard_layer(nn.Linear(3, 1).to(dtype), line())
    x = sw.ones((6, 3), dtype=dtype, mesh=line(), placements=[S0])
    for _ in range(601):
        layer(x).sum().backward()
    assert (layer.weight.grad.tolist(), layer.bias.grad.tolist()) == ([[3606]] * 3, [3606])


@halves
def test_the_uses_of_one_value_accumulate_in_float32(dtype):
    x = sw.ones(1, dtype=dtype, mesh=line(), requires_grad=True)
    hidden = x * 1
    sw.stack([hidden * 0.5 for _ in range(600)] + [hidden * 2048]).astype("float32").sum().backward()
    assert x.grad.item() == np.float32(2348).astype(dtype).astype(float)


@pytest.mark.parametrize("weight", ["float16", "transposed", "cast from float32"])
def test_the_scaler_decides_alike_on_every_layout(weight):
    def outcome(mesh, placements):
        w = sw.zeros((1, 1), dtype="float32" if "32" in weight else "float16", mesh=mesh, requires_grad=True)
        optimizer, scaler = optim.SGD([w], lr=1), optim.GradScaler(1024)
        x = sw.full((2, 1), 60, dtype="float16", mesh=mesh, placements=placements)
        y = x @ (w if weight == "float16" else w.T.astype("float16"))
        scaler.scale(y.astype("float32").sum()).backward()  # a gradient of 122880
        return scaler.step(optimizer), w.item()

    assert outcome(line(), [S0]) == outcome(line(), [R]) == outcome(None, None) == (True, -120)


SCALINGS = {
    "divided by zero": lambda x: x / 0,
    "by a tiny number": lambda x: x / 1e-38,
    "by a tensor": lambda x: x / (x[:1] > 99).sum().astype("float32"),
    "by a count of zero": lambda x: x / (x[:1] > 99).sum(),
    "times infinity": lambda x: x * np.inf,
    "times a large number": lambda x: 1e38 * x,
    "times an array": lambda x: x * np.float32([np.inf]),
    "scale": lambda x: sw.ops.scale(x, np.inf),
    "matmul": lambda x: x @ np.float32([[np.inf, 1e38]]),
    "linear": lambda x: F.linear(x, sw.tensor([[-np.inf]]), sw.ones(1)),
    "einsum": lambda x: sw.einsum("ij,jk->ik", x, sw.tensor([[np.inf]])),
}


@pytest.mark.parametrize("scaled", SCALINGS.values(), ids=SCALINGS)
def test_a_partial_sum_is_scaled_as_a_whole(scaled):
    expected = scaled(sw.tensor([[2.0]])).numpy()
    assert not np.isnan(expected).any()
    np.testing.assert_array_equal(scaled(product([[5, -3]], [[1], [1]])).numpy(), expected)


def test_zero_times_a_total_that_overflows():
    assert np.isnan((product([[3e38, 3e38]], [[1], [1]]) * 0).item())


def test_a_moderate_number_leaves_a_sum_partial_in_both_directions():
    w = sw.ones((2, 1), mesh=line(), requires_grad=True)
    with sw.trace() as trace:
        pending = product([[5, -3]], [[1], [1]]) * 3 / 4
        (sw.ones((5, 2), mesh=line(), placements=[S0]) @ (w * 0.5)).backward(np.ones((5, 1)))
    assert kinds(trace) == [] and pending.placements == w.grad.placements == [P]
    assert (pending.item(), w.grad.tolist()) == (1.5, [[2.5]] * 2)
    with sw.trace() as trace:
        pending * np.inf
    assert kinds(trace) == if_parallel(["all_reduce"])


def test_a_partial_gradient_is_scaled_as_a_whole():
    w = sw.zeros((1, 1), mesh=line(), requires_grad=True)
    (place(np.float32([[3], [-1]]), line(), [S0]) @ w.sqrt()).sum().backward()
    assert w.grad.item() == np.inf


@pytest.mark.parametrize("culprit", ["q", "k", "v", "upstream"])
def test_an_infinity_in_causal_attention_spreads_as_in_the_formula(culprit):
    def outcome(attend, placements):
        arrays = dict(zip(["q", "k", "v", "upstream"], np.random.default_rng(0).normal(size=(4, 70, 2)), strict=True))
        arrays[culprit][40, 0] = np.inf
        q, k, v = (sw.shard_tensor(arrays[name], line(), placements, requires_grad=True) for name in "qkv")
        out = attend(q, k, v)
        out.backward(arrays["upstream"])
        return [np.isfinite(x.numpy()) for x in (out, q.grad, k.grad, v.grad)]

    def fused(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    whole, split = outcome(fused, [R]), outcome(fused, [S0])
    formula = outcome(lambda q, k, v: F.softmax(sw.where(np.tri(70, dtype=bool), q @ k.T, -np.inf)) @ v, [R])
    assert_close(np.array(split), np.array(whole), 0)
    assert_close(whole[0], formula[0], 0)


IDENTITIES = {
    "plus": lambda x: +x,
    "to_local": lambda x: x.to_local(),
    "to": lambda x: x.to("cpu"),
    "dropout": lambda x: F.dropout(x, training=False),
    "a full slice": lambda x: x[:],
    "roll": lambda x: sw.roll(x, 0),
    "flip": lambda x: sw.flip(x, ()),
    "tile": lambda x: sw.tile(x, 1),
    "pad": lambda x: sw.pad(x, 0),
    "einsum": lambda x: sw.einsum("ij->ij", x),
    "broadcast_tensors": lambda x: sw.broadcast_tensors([x, x])[0],
    "local_map": sw.local_map(lambda x: x, [S0], [S0]),
}


@pytest.mark.parametrize("identity", IDENTITIES.values(), ids=IDENTITIES)
def test_no_gradient_flows_through_an_identity_under_no_grad(identity):
    for mesh, placements in [(None, None), (line(), [R]), (line(), [S0])]:
        p = sw.ones((WORLD, 2), mesh=mesh, placements=placements, requires_grad=True)
        assert identity(p).requires_grad
        with sw.no_grad():
            assert not identity(p).requires_grad

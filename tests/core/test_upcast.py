"""float16 and bfloat16: float32 arithmetic, rounded once."""

import numpy as np
import pytest
from support.helpers import assert_close

import shardwise as sw
from shardwise import Meta, nn, optim
from shardwise.core import FLOATS, HALVES
from shardwise.nn import functional as F

X = np.random.default_rng(0).standard_normal((6, 40))
IDS = np.array([5, 0, 5, 2, 1, 1])

pytestmark = pytest.mark.parametrize("dtype", HALVES, ids=str)


@pytest.mark.parametrize(
    "function",
    [
        *(
            sw.exp,
            sw.sin,
            sw.sum,
            sw.mean,
            sw.var,
            sw.max,
            sw.norm,
            sw.logsumexp,
            sw.cumsum,
            sw.sort,
            sw.tril,
            sw.median,
        ),
        *(F.gelu, F.silu, F.softmax, F.layer_norm, F.rms_norm, F.rotary_embedding),
        lambda x: x * 0.1,
        lambda x: 1e5 / x.clip(min=2),
        lambda x: x @ x.T,
        lambda x: x[IDS, ::-2],
        lambda x: sw.concat([x, x[x[:, 0] > 0]]),
        lambda x: sw.einsum("ij,kj,kl->il", x, x, x),
        lambda x: F.cross_entropy(x, IDS),
        lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    ],
)
def test_the_result_is_the_float32_one_rounded(function, dtype):
    narrow = sw.tensor(X, dtype, requires_grad=True)
    wide = sw.tensor(narrow.numpy(), np.float32, requires_grad=True)
    found, expected = function(narrow), function(wide)
    assert found.dtype == dtype
    assert found.numpy().tobytes() == expected.numpy().astype(dtype).tobytes()
    weights = np.random.default_rng(1).uniform(0, 0.5, found.shape).astype(dtype)
    found.backward(weights)
    expected.backward(weights)
    slopes = wide.grad.numpy()
    assert narrow.grad.dtype == np.float32
    np.testing.assert_allclose(narrow.grad.numpy(), slopes, atol=0.04 * np.abs(slopes).max())


def test_a_long_sum_does_not_stall(dtype):
    assert sw.ones(4096, dtype=dtype).sum().item() == 4096
    assert sw.full(10**5, 8.0, dtype=dtype).mean().item() == 8


def test_promotion(dtype):
    x, (other,) = sw.ones(2, dtype=dtype), {*HALVES} - {dtype}
    found = [(x + y).dtype for y in (2, 2.5, np.int8([1]), np.ones(1, other), np.float32([1]), np.float64([1]))]
    assert found == [dtype, dtype, dtype, np.float32, np.float32, np.float64]
    assert (sw.full((), 0.1, dtype=dtype) == 0.1).item()


def test_uniform_draws_stay_below_one(dtype):
    draws = sw.rand(10**5, dtype=dtype)
    assert draws.max().item() < 1 and abs(draws.mean().item() - 0.5) < 0.01


def test_training_keeps_its_state_in_float32(dtype):
    layer = nn.MoE(40, 8, 3).to(dtype)
    optimizer, x, losses = optim.AdamW(layer.parameters(), lr=0.01), sw.tensor(X, dtype), []
    for _ in range(30):
        loss = F.mse_loss(layer(x)[0], x)
        loss.backward()
        optim.clip_grad_norm_(layer.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 3
    assert (layer.gate.weight.dtype, optimizer.state_dict()["state"]["0"]["moment2"].dtype) == (dtype, np.float32)


def test_a_plugins_float32_kernel_serves(dtype):
    @sw.op(updates="total")
    def tally_(total: Meta, x: Meta) -> Meta:
        return x

    @tally_.kernel("cpu", dtypes=FLOATS, returns=True)
    def _(total, x):
        assert total.dtype == x.dtype == np.float32
        total += x
        return -x

    total, negated = tally_(sw.ones(2, dtype=dtype), sw.tensor([1, 2], dtype))
    assert total.dtype == negated.dtype == dtype
    assert_close(sw.stack([total, negated]).astype(float), [[2, 3], [-1, -2]])


def test_nothing_overflows_on_the_way(dtype):
    y = sw.tensor([128], dtype, requires_grad=True)
    ((sw.tensor([2**15], dtype) / y).astype(np.float32) * 1024).sum().backward()
    assert y.grad.item() == -2048
    q, k = sw.full((2, 64), 1e4, dtype=dtype), sw.full((2, 64), 1e-4, dtype=dtype)
    assert F.scaled_dot_product_attention(q, k, k, scale=1.0).tolist() == k.tolist()


def test_layer_norm_with_float32_weights(dtype):
    x, weight = sw.tensor(X, dtype), sw.ones(40, requires_grad=True)
    y = F.layer_norm(x, weight)
    assert y.tolist() == F.layer_norm(x).tolist()
    assert_close(sw.grad(y.sum(), weight)[0], F.layer_norm(x.astype(np.float32)).sum(0), 1e-6)


@pytest.mark.parametrize("norm", [F.rms_norm, F.layer_norm])
def test_16_bit_weights_beside_float32_activations(norm, dtype):
    def run(stored, trains):
        table, gain = (sw.tensor(x, dtype).astype(stored) for x in (X, X[0]))
        y = norm(F.embedding(IDS, table.requires_grad_(), dtype="float32"), gain.requires_grad_(trains))
        y.backward(X[IDS])
        return [y, table.grad, *[gain.grad] * trains]

    for trains in (False, True):
        for found, expected in zip(run(dtype, trains), run(np.float32, trains), strict=True):
            assert (found.dtype, found.tolist()) == (np.float32, expected.tolist())

"""The neural-network ops against their formulas in NumPy."""

import functools

import numpy as np
import pytest
from support import reference
from support.helpers import assert_close

import shardwise as sw
from shardwise.core.dispatch.mode import Mode
from shardwise.core.dispatch.mode_stack import using
from shardwise.nn import functional as F

rng = np.random.default_rng(0)
X = 3 * rng.standard_normal((70, 3, 37))


@pytest.fixture(params=[(np.float32, 2e-5), (np.float64, 1e-12)], ids=["float32", "float64"])
def check(request):
    dtype, tolerance = request.param

    def compare(function, expected, *arrays):
        result = function(*[sw.tensor(array, dtype) for array in arrays])
        assert result.dtype == dtype
        assert_close(result, expected, tolerance)

    return compare


def test_activations(check):
    check(F.relu, np.maximum(X, 0), X)
    check(F.silu, X / (1 + np.exp(-X)), X)
    check(F.swiglu, X / (1 + np.exp(-X)) * np.cos(X), X, np.cos(X))
    check(F.gelu, reference.gelu(X), X)
    check(lambda x: F.gelu(x, approximate="tanh"), reference.gelu_tanh(X), X)


@pytest.mark.parametrize("axis", [0, -1])
def test_softmax(check, axis):
    check(lambda x: F.softmax(x, axis), reference.softmax(X, axis), X)
    check(lambda x: F.log_softmax(x, axis), np.log(reference.softmax(X, axis)), X)


def test_softmax_of_extremes(check):
    x = np.array(
        [[-np.inf, 0, 0], [1e30, 0, -1e30], [-900, -900, -2000], [np.nan, 0, 0], [0, -np.nan, 0], [-np.inf] * 3]
    )
    check(F.softmax, [[0, 0.5, 0.5], [1, 0, 0], [0.5, 0.5, 0], *[[np.nan] * 3] * 3], x)


def test_norms(check):
    weight, bias = rng.standard_normal((2, 37))
    normed = (X - X.mean(-1, keepdims=True)) / np.sqrt(X.var(-1, keepdims=True) + 1e-5)
    check(F.layer_norm, normed, X)
    check(F.layer_norm, normed * weight + bias, X, weight, bias)
    check(F.rms_norm, X / np.sqrt((X * X).mean(-1, keepdims=True) + 1e-6) * weight, X, weight)


def test_layer_norm_sums_its_gradients_over_many_rows():
    weight, bias = (sw.ones(37, dtype=np.float64, requires_grad=True) for _ in range(2))
    F.layer_norm(sw.tensor(X), weight, bias).backward(X)
    assert_close(weight.grad, (X * F.layer_norm(sw.tensor(X)).numpy()).sum((0, 1)))
    assert_close(bias.grad, X.sum((0, 1)))


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("keys", [5, 9, 40])
def test_attention(check, is_causal, keys):
    q, k, v = (rng.standard_normal((2, 3, *shape)) for shape in [(9, 4), (keys, 4), (keys, 6)])
    scores = np.where(np.tri(9, keys) + (not is_causal), q @ k.swapaxes(-1, -2) / 2, -np.inf)
    check(lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal), reference.softmax(scores) @ v, q, k, v)


def test_cross_entropy(check):
    targets, weight = rng.integers(37, size=(70, 3)), rng.random(37)
    losses = -np.take_along_axis(np.log(reference.softmax(X)), targets[..., None], -1)[..., 0]
    check(lambda x: F.cross_entropy(x, targets), losses.mean(), X)
    weights = weight[targets] * (targets != 5)
    check(lambda x, w: F.cross_entropy(x, targets, w, ignore_index=5), np.average(losses, weights=weights), X, weight)


def test_linear_embedding_and_mse(check):
    weight, bias, ids = rng.standard_normal((37, 4)), rng.standard_normal(4), np.uint8([[3, 36], [0, 3]])
    check(F.linear, X @ weight + bias, X, weight, bias)
    check(lambda table: F.embedding(ids, table), weight[ids], weight)
    check(F.mse_loss, np.mean(4 * X * X), X, -X)


def test_empty_batches():
    x = sw.zeros((0, 2, 4), requires_grad=True)
    y = F.scaled_dot_product_attention(F.layer_norm(x), F.softmax(x), F.gelu(x), is_causal=True)
    y.sum().backward()
    assert y.shape == x.grad.shape == (0, 2, 4)


def test_dropout():
    x = sw.ones(20_000, requires_grad=True)
    y = F.dropout(x, 0.25)
    y.sum().backward()
    assert set(y.numpy()) == {0, np.float32(4 / 3)}
    assert abs((y == 0).mean().item() - 0.25) < 0.01
    assert_close(x.grad, y)
    assert_close(F.dropout(x, 1), np.zeros(20_000))
    assert_close(F.dropout(x, 0.25, training=False), x)


def test_more_activations(check):
    check(lambda x: F.leaky_relu(x, 0.2), np.where(X > 0, X, 0.2 * X), X)
    check(F.elu, np.where(X > 0, X, np.expm1(X)), X)
    check(F.softplus, np.logaddexp(30 * X, 0), 30 * X)
    check(F.logsigmoid, -np.logaddexp(-30 * X, 0), 30 * X)
    check(F.cosine_similarity, X @ X[0, 0] / np.linalg.norm(X, axis=-1) / np.linalg.norm(X[0, 0]), X, X[0, 0])
    check(F.normalize, X / np.linalg.norm(X, axis=-1, keepdims=True), X)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_embedding_multiplies_complex_pairs(check, interleaved):
    x, positions = X[:5, :, :6], np.array([7, 0, 100_000])
    real, imaginary = (np.s_[..., ::2], np.s_[..., 1::2]) if interleaved else (np.s_[..., :3], np.s_[..., 3:])
    for given, used in ((None, np.arange(3)), (positions, positions)):
        turned = (x[real] + 1j * x[imaginary]) * np.exp(1j * used[:, None] / 100.0 ** (np.arange(3) / 3))
        expected = np.empty_like(x)
        expected[real], expected[imaginary] = turned.real, turned.imag
        result = F.rotary_embedding(sw.tensor(x), given, base=100, interleaved=interleaved)
        assert_close(result, expected, 1e-9)
    check(lambda x: F.rotary_embedding(x, sw.zeros(1), interleaved=interleaved), x, x)


@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_with_masks_and_grouped_heads(check, is_causal):
    q, (k, v) = rng.standard_normal((2, 6, 4, 3)), rng.standard_normal((2, 2, 2, 5, 3))
    visible = rng.random((2, 1, 4, 5)) < 0.6
    visible[0, 0, 1] = False
    powers = np.exp(0.7 * q @ k.repeat(3, 1).mT) * visible * (np.tri(4, 5) if is_causal else 1)
    expected = powers / np.maximum(powers.sum(-1, keepdims=True), 1e-300) @ v.repeat(3, 1)
    for mask in (visible, np.where(visible, 0, -np.inf)):
        attend = functools.partial(F.scaled_dot_product_attention, is_causal=is_causal, attn_mask=mask, scale=0.7)
        check(attend, expected, q, k, v)
    query = sw.tensor(q, requires_grad=True)
    assert np.isfinite(sw.grad(attend(query, k, v).sum(), query)[0].numpy()).all()


def test_attention_dropout_drops_weights():
    weights = F.scaled_dot_product_attention(sw.zeros((50, 2)), sw.zeros((40, 2)), sw.eye(40), dropout_p=0.25).numpy()
    assert_close(np.unique(weights), [0, 1 / 30], 1e-6)
    assert abs((weights == 0).mean() - 0.25) < 0.04


@pytest.mark.parametrize(("reduction", "reduce"), [("mean", np.mean), ("sum", np.sum), ("none", np.asarray)])
def test_elementwise_losses(check, reduction, reduce):
    x, t = X[:4, 0, :5], rng.random((4, 5)).round(1)
    p, gap = 1 / (1 + np.exp(-x / 3)), np.abs(x - t)
    for function, expected, first in [
        (F.mse_loss, gap**2, x),
        (F.l1_loss, gap, x),
        (functools.partial(F.huber_loss, delta=2), np.where(gap < 2, gap**2 / 2, 2 * gap - 2), x),
        (F.binary_cross_entropy, -t * np.log(p) - (1 - t) * np.log(1 - p), p),
        (F.binary_cross_entropy, 100 * t, 0 * p),
        (F.binary_cross_entropy_with_logits, -t * np.log(p) - (1 - t) * np.log(1 - p), x / 3),
        (F.kl_div, t * (np.log(t + (t == 0)) - x), x),
    ]:
        check(functools.partial(function, reduction=reduction), reduce(expected), first, t)


def test_label_smoothing_and_reductions(check):
    x, labels, weight = X[:4, 0, :5], np.array([4, -100, 0, 0]), rng.random(5)
    scores, counted = np.log(reference.softmax(x)), labels >= 0
    hard = np.eye(5)[labels * counted] * counted[:, None]
    losses = -((0.8 * hard + 0.2 / 5 * counted[:, None]) * weight * scores).sum(1)
    smooth = functools.partial(F.cross_entropy, targets=labels, weight=weight, label_smoothing=0.2)
    check(functools.partial(smooth, reduction="none"), losses, x)
    check(smooth, losses.sum() / (hard * weight).sum(), x)
    check(lambda s: F.nll_loss(s, labels, weight, reduction="sum"), -(hard * weight * scores).sum(), scores)


@pytest.mark.parametrize("norm", [F.rms_norm, F.layer_norm])
def test_a_frozen_norm_computes_no_gradient_of_its_weight(norm):
    class Calls(Mode):
        def call(self, op, values):
            names.append(op.name)
            return super().call(op, values)

    for trains in (False, True):
        names, y = [], norm(sw.tensor(X, requires_grad=True), sw.ones(37, dtype=X.dtype, requires_grad=trains))
        with using(Calls()):
            y.backward(X)
        assert ("_norm_vector_grads" in names) == trains

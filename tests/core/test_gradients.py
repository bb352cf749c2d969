import numpy as np
import pytest
from support.helpers import assert_close, finite_differences

import shardwise as sw
from shardwise.core import remade_for_backward
from shardwise.nn import functional as F

X = np.array([[0.3, -1.2, 0.7], [1.5, 0.4, -0.6]])


def leaf(array=X):
    return sw.tensor(array, requires_grad=True)


def test_second_derivative():
    def first(array, create_graph=False):
        x = leaf(array)
        (slope,) = sw.grad((sw.tanh(x @ x.T) * x[:, :1].exp() / (2 + F.relu(x).sum())).mean(), x, create_graph)
        return x, (slope * slope).sum()

    x, value = first(X, create_graph=True)
    value.backward()
    assert_close(x.grad, finite_differences(lambda array: first(array)[1].item(), X), 1e-6)


def test_gradients_accumulate_over_uses_and_calls():
    x = leaf()
    (x * x + x).sum().backward()
    (3 * x).sum().backward()
    assert_close(x.grad, 2 * X + 4)


def test_grad_reaches_intermediates_and_leaves_dot_grad_alone():
    x, unused = leaf(), leaf()
    h = x * 2
    gradients = sw.grad((h * h).sum(), [h, x, unused, x])
    for gradient, expected in zip(gradients, [4 * X, 8 * X, 0 * X, 8 * X], strict=True):
        assert_close(gradient, expected)
    assert x.grad is None


def test_backward_from_a_seed_and_from_a_leaf():
    x, scalar = leaf(), leaf(np.array(2.0))
    (x * x).backward(X + 1)
    scalar.backward()
    assert_close(x.grad, 2 * X * (X + 1))
    assert scalar.grad.item() == 1


def test_an_unused_output_counts_as_zero():
    x = leaf()
    sw.split(x, 3, axis=1)[1].sum().backward()
    assert_close(x.grad, [[0, 1, 0]] * 2)


def test_ties_share_the_gradient():
    x = leaf(np.array([1.0, 3.0, 3.0]))
    (x.max() + sw.maximum(x, 1.0).sum()).backward()
    assert_close(x.grad, [0.5, 1.5, 1.5])


def test_power_has_finite_slopes_at_zero():
    x, y = leaf(np.array([0.0, 0.0])), leaf(np.array([0.0, 2.0]))
    (x**y).sum().backward()
    assert_close(x.grad, [0, 0])
    assert_close(y.grad, [0, 0])


def test_no_grad_and_detach_cut_the_tape():
    x = leaf()
    with sw.no_grad():
        assert not (x * 2).requires_grad
    assert not sw.no_grad()(lambda: x * 2)().requires_grad
    (x * x.detach()).sum().backward()
    assert_close(x.grad, X)


def test_the_tape_is_freed_unless_retained():
    x = leaf()
    loss = (x * x).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    assert_close(x.grad, 4 * X)
    with pytest.raises(RuntimeError, match="already run"):
        loss.backward()


def test_overwriting_a_saved_operand_is_an_error_and_changes_no_gradient():
    x, y = leaf(), leaf()
    loss = (x * x).sum() + y.sum()
    x.assign(0)
    with pytest.raises(RuntimeError, match=r"multiply.*overwritten"):
        loss.backward()
    assert y.grad is None


def test_a_missing_gradient_is_an_error_and_not_a_zero():
    x = leaf()
    with pytest.raises(NotImplementedError, match="no gradient"):
        sw.ops._gelu_grad(x, x, "none").sum().backward()


def test_a_long_chain_needs_no_deep_stack():
    x = h = leaf(np.array(1.0))
    for _ in range(50_000):
        h = h + 1
    h.backward()
    del h
    assert x.grad.item() == 1


def test_leaves_never_share_a_gradient_object():
    a, b = leaf(), leaf()
    ((a + b) * X).sum().backward()
    for first, second in [(a.grad, b.grad), sw.grad(((a + b) * X).sum(), [a, b])]:
        first.assign(0)
        assert_close(second, X)


@pytest.mark.parametrize("function", [lambda x: x.std(1), lambda x: x.norm(0.5, 1), lambda x: x.norm(3, 1)])
def test_a_row_of_zeros_has_a_zero_slope(function):
    x = sw.tensor([[0.0, 0, 0], [0, 2, 3]], requires_grad=True)
    (slope,) = sw.grad(function(x).sum(), x)
    assert slope[0].tolist() == [0, 0, 0] and slope.isfinite().all()


def test_huber_loss_curves_at_its_minimum():
    x = sw.zeros(2, requires_grad=True)
    (slope,) = sw.grad(F.huber_loss(x, sw.zeros(2), reduction="sum"), x, create_graph=True)
    assert sw.grad(slope.sum(), x)[0].tolist() == [1, 1]


def test_padding_nothing_keeps_its_history():
    x = sw.zeros((0, 2), requires_grad=True)
    assert sw.grad(sw.pad(x, 1).sum(), x)[0].shape == (0, 2)


def test_a_value_that_is_remade_for_backward():
    x, calls = sw.tensor([1.0, 2.0], requires_grad=True), []
    hidden = x * 3
    y = remade_for_backward(lambda x: calls.append(1) or x * x, hidden)
    (first,) = sw.grad((y * x).sum(), x, create_graph=True)
    assert first.tolist() == [27, 108] and len(calls) == 2
    assert sw.grad(first.sum(), x)[0].tolist() == [54, 108]

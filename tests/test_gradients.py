import numpy as np
import pytest
from helpers import assert_close, finite_differences
from samples import CASES, PLACING_OPS, Case, projected

import shardwise as sw
from shardwise.nn import functional as F

X = np.array([[0.3, -1.2, 0.7], [1.5, 0.4, -0.6]])


def leaf(array=X):
    return sw.tensor(array, requires_grad=True)


def test_every_op_declares_samples():
    assert {name for name in dir(sw.ops) if not getattr(sw.ops, name).samples} == PLACING_OPS


def test_only_these_public_ops_give_floats_without_a_gradient():
    without = set()
    for op, sample in (case.values for case in CASES):
        case = Case(op, sample)
        floats = any(out.dtype.kind == "f" for out in case([sw.tensor(array) for array in case.arrays]))
        if floats and not any(case.differentiable()) and not op.name.startswith("_"):
            without.add(op.name)
    assert without == {"full_like", "sgd_", "momentum_", "adamw_"}


@pytest.mark.parametrize(("op", "sample"), [case for case in CASES if any(Case(*case.values).differentiable())])
def test_gradient_equals_finite_differences(op, sample):
    case = Case(op, sample)
    tensors = [sw.tensor(a, requires_grad=d) for a, d in zip(case.arrays, case.differentiable(), strict=True)]
    outputs = case(tensors)
    chosen = [index for index, output in enumerate(outputs) if output.requires_grad]
    if not chosen:
        assert all(output.dtype.kind != "f" for output in outputs)
        return
    variables = [index for index, tensor in enumerate(tensors) if tensor.requires_grad]
    for index, gradient in zip(
        variables, sw.grad(projected(outputs, chosen), [tensors[i] for i in variables]), strict=True
    ):

        def value(array, index=index):
            arrays = [*case.arrays[:index], array, *case.arrays[index + 1 :]]
            return projected(case([sw.tensor(a) for a in arrays]), chosen).item()

        assert_close(gradient, finite_differences(value, case.arrays[index]), 1e-6)


@pytest.mark.parametrize(("op", "sample"), CASES)
def test_float32_agrees_with_float64(op, sample):
    case, results = Case(op, sample), []
    for dtype in (np.float32, np.float64):
        arrays = [array.astype(dtype) if array.dtype.kind == "f" else array for array in case.arrays]
        tensors = [sw.tensor(a, requires_grad=d) for a, d in zip(arrays, case.differentiable(), strict=True)]
        outputs = case(tensors)
        if chosen := [index for index, output in enumerate(outputs) if output.requires_grad]:
            variables = [tensor for tensor in tensors if tensor.requires_grad]
            gradients = sw.grad(projected(outputs, chosen), variables)
            assert [gradient.dtype for gradient in gradients] == [dtype] * len(variables)
            outputs += gradients
        results.append(outputs)
    for single, double in zip(*results, strict=True):
        assert_close(single, double, 2e-5)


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
    (slope,) = sw.grad(F.gelu(x).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="no gradient"):
        slope.sum().backward()


def test_a_long_chain_needs_no_deep_stack():
    x = h = leaf(np.array(1.0))
    for _ in range(50_000):
        h = h + 1
    h.backward()
    del h
    assert x.grad.item() == 1

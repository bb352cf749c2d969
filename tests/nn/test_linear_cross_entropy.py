"""The fused projection and cross-entropy, against the formulas in NumPy."""

import itertools
import tracemalloc

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.helpers import all_placements, assert_close, grid, line, place

import shardwise as sw
from shardwise import Replicate, Shard, nn, optim
from shardwise.kernels.cpu import products
from shardwise.kernels.ops import projection
from shardwise.nn import functional as F

LABELS = np.array([[3, 0, 10, -100], [-100, -100, -100, -100], [7, -100, 4, 10], [1, 1, 9, 8], [-100, 2, 5, 6]])


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(projection, "BLOCK_TOKENS", 5)
    monkeypatch.setattr(projection, "BLOCK_CLASSES", 3)


def operands(labels=LABELS, classes=11, width=6):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape) for shape in ((*labels.shape, width), (width, classes), classes)]


def by_numpy(x, weight, bias, labels, scale=1.0, upstream=None):
    """Each token's loss, and the gradients of x, weight and bias. By default they are those of the mean."""
    counted = labels != -100
    upstream = counted / counted.sum() if upstream is None else counted * upstream
    x = np.where(counted[..., None], x, 0)
    logits = (x @ weight + bias) * scale
    scores = logits - logits.max(-1, keepdims=True)
    scores -= np.log(np.exp(scores).sum(-1, keepdims=True))
    hot = labels[..., None] == np.arange(len(bias))
    slopes = ((np.exp(scores) - hot) * upstream[..., None] * scale).reshape(-1, len(bias))
    gradients = (slopes @ weight.T).reshape(x.shape), x.reshape(-1, len(weight)).T @ slopes, slopes.sum(0)
    return -np.where(hot, scores, 0).sum(-1), gradients


def check(arrays, labels, tensors, targets, scale=1.0, tolerance=1e-10):
    losses, gradients = by_numpy(*arrays, labels, scale)
    loss = F.linear_cross_entropy(*tensors[:2], targets, bias=tensors[2], logit_scale=scale)
    assert_close(loss, losses.sum() / (labels != -100).sum(), tolerance)
    loss.backward()
    for tensor, gradient in zip(tensors, gradients, strict=True):
        if tensor.requires_grad:
            assert_close(tensor.grad, gradient, tolerance)


@pytest.mark.ranks
@pytest.mark.parametrize(("labels", "classes"), [(LABELS, 11), (np.array([[1]]), 2)], ids=["uneven", "empty"])
def test_any_layout(labels, classes, small_blocks):
    arrays, rng = operands(labels, classes), np.random.default_rng(0)
    for mesh in (line(), grid()):
        pairs = list(itertools.product(all_placements(mesh, 3), all_placements(mesh, 2, partial=False)))
        for pair in rng.permutation(len(pairs))[:15]:
            others = [all_placements(mesh, ndim, partial=False) for ndim in (1, 2)]
            *placements, of_labels = *pairs[pair], *(options[rng.integers(len(options))] for options in others)
            tensors = [place(array, mesh, each, True) for array, each in zip(arrays, placements, strict=True)]
            check(arrays, labels, tensors, place(labels, mesh, of_labels), scale=0.7)


@pytest.mark.ranks
def test_split_classes_send_no_logits_and_no_weights():
    (x, weight, bias), mesh = operands(classes=900), line()
    tensors = [
        place(x, mesh, [Replicate()], True),
        place(weight, mesh, [Shard(1)], True),
        place(bias, mesh, [Shard(0)]),
    ]
    with sw.trace() as trace:
        F.linear_cross_entropy(*tensors[:2], LABELS, bias=tensors[2]).backward()
    assert all(collective.nbytes <= 2 * LABELS.size * 8 for collective in trace.collectives)
    assert tensors[1].grad.placements == [Shard(1)]


@pytest.mark.ranks
def test_a_tied_weight_under_zero_3():
    (x, weight, _), mesh = operands(), line()
    table = sw.shard_layer(nn.Linear(11, 6, bias=False, dtype="float64"), mesh)
    table.load_state_dict({"weight": weight.T})
    optimizer = sw.shard_optimizer(optim.SGD(table.parameters(), lr=1.0), sw.ShardingStage3("x"))
    F.linear_cross_entropy(place(x, mesh, [Shard(0)]), table.weight.T, place(LABELS, mesh, [Shard(0)])).backward()
    optimizer.step()
    assert_close(table.weight, (weight - by_numpy(x, weight, np.zeros(11), LABELS)[1][1]).T)


@pytest.mark.ranks
def test_impossible_classes_large_logits_and_garbage_in_ignored_tokens(small_blocks):
    (x, weight, bias), mesh = operands(), line()
    labels = np.where(LABELS < 0, -100, LABELS.clip(5))
    x[labels < 0], bias[:5] = np.nan, -np.inf  # a whole block, and on 3 ranks a whole shard
    arrays = 300 * x, weight, bias
    for of_weight in (Replicate(), Shard(1)):
        placements = Replicate(), of_weight, Replicate()
        check(arrays, labels, [place(a, mesh, [p], True) for a, p in zip(arrays, placements, strict=True)], labels)


@pytest.mark.parametrize("trains", [(True, False, False), (False, True, False), (False, False, True), (True,) * 3])
def test_a_16_bit_weight_gives_the_answer_of_float32(trains):
    x, weight, bias = operands(classes=2100)
    labels = np.where(LABELS > 8, 2099, LABELS)
    arrays = x.astype(np.float32), weight.astype(bfloat16), bias.astype(bfloat16)
    tensors = [sw.tensor(array, requires_grad=flag) for array, flag in zip(arrays, trains, strict=True)]
    check([array.astype(float) for array in arrays], labels, tensors, labels, scale=1 / 6, tolerance=1e-6)
    assert all(tensor.grad.dtype == np.float32 for tensor in tensors if tensor.requires_grad)


def test_reductions_and_another_ignored_label(small_blocks):
    x, weight, bias = operands()
    upstream, labels = np.random.default_rng(1).standard_normal(LABELS.shape), np.where(LABELS == 1, -100, LABELS)
    losses, gradients = by_numpy(x, weight, 0 * bias, labels, upstream=upstream)
    leaves, targets = [sw.tensor(array, requires_grad=True) for array in (x, weight)], abs(labels) % 99
    found = F.linear_cross_entropy(*leaves, targets.astype(np.uint8), ignore_index=1, reduction="none")
    found.backward(upstream)
    for each, expected in ((found, losses), (leaves[0].grad, gradients[0]), (leaves[1].grad, gradients[1])):
        assert_close(each, expected)
    assert_close(F.linear_cross_entropy(*leaves, targets, ignore_index=1, reduction="sum"), losses.sum())


def test_no_target_gives_nan_and_zero_gradients():
    leaves = [sw.tensor(array, requires_grad=True) for array in operands()[:2]]
    loss = F.linear_cross_entropy(*leaves, np.full_like(LABELS, -100))
    loss.backward()
    assert np.isnan(loss.item())
    assert not any(leaf.grad.any() for leaf in leaves)


def test_a_frozen_weight_costs_two_products_of_the_counted_tokens(monkeypatch):
    work, multiply = [], products._multiply
    monkeypatch.setattr(
        products, "_multiply", lambda x, y, *rest: work.append(len(x) * y.size) or multiply(x, y, *rest)
    )
    x, weight, _ = operands()
    F.linear_cross_entropy(sw.tensor(x, requires_grad=True), weight, LABELS).backward()
    assert sum(work) == 2 * (LABELS >= 0).sum() * weight.size
    work.clear()
    with sw.no_grad():
        F.linear_cross_entropy(sw.tensor(x, requires_grad=True), weight, LABELS)
    assert sum(work) == (LABELS >= 0).sum() * weight.size


def test_neither_the_logits_nor_a_copy_of_the_weight_is_held():
    x, weight, labels = sw.ones((128, 128), requires_grad=True), sw.ones((40000, 128), dtype=bfloat16), np.arange(128)
    F.linear_cross_entropy(x, weight.T, labels).backward()
    tracemalloc.start()
    try:
        F.linear_cross_entropy(x, weight.T, labels).backward()
        assert tracemalloc.get_traced_memory()[1] < 128 * 40000 * 4 / 5
    finally:
        tracemalloc.stop()


def test_a_16_bit_weight_that_trains_is_not_copied_either():
    x, weight = sw.ones((4, 128)), sw.ones((128, 40000), dtype=bfloat16, requires_grad=True)
    F.linear_cross_entropy(x, weight, np.arange(4)).backward()
    weight.grad = None
    tracemalloc.start()
    try:
        F.linear_cross_entropy(x, weight, np.arange(4)).backward()
        assert tracemalloc.get_traced_memory()[1] < 1.5 * weight.size * 4  # its gradient takes 1
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"targets": LABELS.clip(0) + 1}, IndexError, "label 11 is out of range"),
        ({"targets": LABELS[:, 1:]}, ValueError, r"targets \[\.\.\.\]"),
        ({"targets": LABELS * 1.0}, TypeError, "integer labels"),
        ({"weight": np.ones((11, 6))}, ValueError, r"weight \[n_in, classes\]"),
        ({"bias": np.ones(6)}, ValueError, r"bias \[classes\]"),
        ({"weight": np.ones((6, 11), np.float32)}, TypeError, "astype"),
        ({"logit_scale": 0.0}, ValueError, "positive"),
        ({"reduction": "average"}, (TypeError, ValueError), "mean"),
    ],
)
def test_bad_input(changes, error, message):
    x, weight, _ = operands()
    with pytest.raises(error, match=f"(?s)linear_cross_entropy.*{message}"):
        F.linear_cross_entropy(**{"x": x, "weight": weight, "targets": LABELS} | changes)


def test_a_second_derivative_is_refused():
    x, weight = (sw.tensor(array, requires_grad=True) for array in operands()[:2])
    with pytest.raises(NotImplementedError, match="use cross_entropy"):
        sw.grad(F.linear_cross_entropy(x, weight, LABELS), [x], create_graph=True)

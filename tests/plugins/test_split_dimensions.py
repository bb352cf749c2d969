"""An op along a split dimension exchanges summaries, or moves each entry once. It never gathers the dimension."""

import numpy as np
import pytest
from support.helpers import WORLD, assert_close, if_parallel, kinds, line

import shardwise as sw
from shardwise import Shard, nn
from shardwise.nn import functional as F

pytestmark = pytest.mark.ranks

LENGTH = 600
X = np.random.default_rng(0).standard_normal((2, LENGTH))
IDS = np.array([[599, 0, 300], [7, 7, 450]])

SUMMARISING = {
    "softmax": F.softmax,
    "log_softmax": F.log_softmax,
    "layer_norm": F.layer_norm,
    "rms_norm": F.rms_norm,
    "normalize": F.normalize,
    "cross_entropy": lambda x: F.cross_entropy(x, IDS[:, 0], X[0] ** 2, label_smoothing=0.1),
    "nll_loss": lambda x: F.nll_loss(x, IDS[:, 0]),
    "embedding": lambda x: F.embedding(IDS, x.T),
    "logsumexp": lambda x: x.logsumexp(1),
    "norm": lambda x: x.norm(3, 1),
    "prod": lambda x: (1 + x / 100).prod(1),
    "var": lambda x: x.var(1),
    "cumsum": lambda x: x.cumsum(1),
    "argmax": lambda x: x * x.argmax(1, keepdims=True) + x.argmin(),
    "topk": lambda x: sw.multiply(*x.topk(3)),
    "take": lambda x: x[:, IDS] + x[IDS % 2, IDS],
    "take_along_axis": lambda x: sw.take_along_axis(x, IDS),
    "scatter_add": lambda x: sw.scatter_add(x, IDS, x[:, :3].sum()),
    "mask": lambda x: x[:, x[0] > 0],
    "tril": lambda x: sw.tril(x, 300),
    "repeat": lambda x: x.repeat(2, 1),
    "einsum": lambda x: sw.einsum("ik,jk->ij", x, x),
    "bincount": lambda x: sw.bincount((x[0] > 0).astype(int), x[1]),
}
MOVING = {
    "concat": lambda x: sw.concat([x, X[:, :5], x * 2], 1),
    "split": lambda x: sw.multiply(*x.split(2, 1)),
    "flip": lambda x: x[:, ::-1],
    "pad": lambda x: sw.pad(x, ((0, 0), (3, 70))),
    "roll": lambda x: sw.roll(x, 7, 1),
    "tile": lambda x: sw.tile(x, 2),
}


def run(function, x):
    y = function(x.requires_grad_())
    (y * y).sum().backward()
    return y, x.grad


@pytest.mark.parametrize("name", SUMMARISING | MOVING)
def test_forward_and_backward(name):
    function = (SUMMARISING | MOVING)[name]
    with sw.trace() as trace:
        found = run(function, sw.shard_tensor(X, line(), [Shard(1)]))
    for tensor, expected in zip(found, run(function, sw.tensor(X)), strict=True):
        assert_close(tensor, expected, 1e-9)
    large = {c.kind for c in trace.collectives if c.nbytes > 150}
    if name in MOVING:
        assert large <= {"all_to_all"} and (found[0].placements == [Shard(1)] or WORLD == 1)
    else:
        assert not large


def test_a_table_and_its_ids_split_on_one_axis():
    table = sw.shard_layer(nn.Embedding(3, 2), line(), {"weight": [Shard(0)]})
    ids = np.arange(500) % 3
    with sw.trace() as trace:
        rows = table(sw.shard_tensor(ids, line(), [Shard(0)]))
    assert [(c.kind, c.shape) for c in trace.collectives] == if_parallel(
        [("all_gather", (500,)), ("reduce_scatter", (500, 2))]
    )
    assert rows.placements == [Shard(0)]
    assert_close(rows, table.weight.numpy()[ids])


def test_ties_and_nan_across_ranks():
    x = sw.shard_tensor([[1, 3, 3, 0, 3], [2, 2, np.nan, 5, np.nan]], line(), [Shard(1)])
    assert (x.argmax(1).tolist(), x.argmax().item(), x.topk(3).indices.tolist()) == ([1, 2], 7, [[1, 2, 4], [2, 4, 3]])


def test_a_label_out_of_range_is_caught_with_the_classes_split():
    with pytest.raises(IndexError, match="label 600 is out of range"):
        F.cross_entropy(sw.shard_tensor(X, line(), [Shard(1)]), sw.tensor([0, 600]))


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_an_ignored_token_may_have_any_logits(smoothing):
    logits = sw.shard_tensor([[1, 2, 3], [-np.inf] * 3], line(), [Shard(1)], requires_grad=True)
    F.cross_entropy(logits, sw.tensor([0, -100]), label_smoothing=smoothing).backward()
    assert logits.grad[1].tolist() == [0, 0, 0]


def test_a_mask_keeps_each_ranks_rows_where_they_are():
    x = sw.shard_tensor(X.T, line(), [Shard(0)])
    with sw.trace() as trace:
        kept = x[x[:, 0] > 0]
    assert kinds(trace) == if_parallel(["all_gather"]) and all(c.nbytes == 8 for c in trace.collectives)
    assert len(kept.to_local()) == (x.to_local()[:, 0] > 0).sum().item() and (WORLD == 1 or len(kept.to_local()) < 200)

"""Sparse embeddings train as dense ones do."""

import numpy as np
import pytest
from support.helpers import WORLD, assert_close, grid, line, place

import shardwise as sw
from shardwise import Replicate, Shard, nn, optim
from shardwise.nn import functional as F

pytestmark = pytest.mark.ranks

R, S0, S1 = Replicate(), Shard(0), Shard(1)
BATCHES = np.random.default_rng(0).integers(0, 7, (3, 2, 3, 2))
OPTIMIZERS = {
    "sgd": lambda p: optim.SGD(p, 0.1),
    "momentum": lambda p: optim.SGD(p, 0.1, 0.9, weight_decay=0.1),
    "adagrad": lambda p: optim.Adagrad(p, 0.1),
    "adam": lambda p: optim.Adam(p, 0.1),
    "adamw": lambda p: optim.AdamW(p, 0.1),
    "adamax": lambda p: optim.Adamax(p, 0.1),
    "dgc": lambda p: optim.DGCMomentum(p, 0.1, clip_norm=0.5),
}


@pytest.fixture(autouse=True)
def float64(fresh_state):
    sw.set_default_dtype(np.float64)


def trained(sparse, name, table=None, batch=None, stage=None, tied=False):
    sw.manual_seed(0)
    model = nn.Sequential(nn.Embedding(9, 4, sparse=sparse), nn.Tanh(), nn.Linear(4, 4))
    if table:
        sw.shard_layer(model, grid(), {"0.weight": table})
    optimizer = sw.shard_optimizer(OPTIMIZERS[name](model.parameters()), stage and stage("b"))
    scaler, norms = optim.GradScaler(4), []
    for micro_batches in BATCHES:
        for ids in micro_batches:
            y = model(place(ids, grid(), batch) if batch else ids)
            scaler.scale((y @ model[0].weight.T if tied else y).square().mean()).backward()
        assert isinstance(model[0].weight.grad, sw.SelectedRows) == (sparse and not tied)
        scaler.unscale_(optimizer)
        norms += [] if name == "dgc" else [optim.clip_grad_norm_(model.parameters(), 0.2).item()]
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return np.concatenate([norms, *(parameter.numpy().ravel() for parameter in model.parameters())])


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(
    ("table", "batch"), [(None, None), (None, [S0, S1]), ([R, R], [S0, S0]), ([R, S0], [S1, S0]), ([S0, S1], [R, S0])]
)
def test_sparse_and_dense_agree(name, table, batch):
    assert_close(trained(True, name, table, batch), trained(False, name))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("stage", [None, sw.ShardingStage1, sw.ShardingStage2, sw.ShardingStage3])
def test_under_zero_and_with_tied_weights(stage, tied):
    assert_close(trained(True, "adam", [R, R], [S0, S0], stage, tied), trained(False, "adam", tied=tied))


@pytest.mark.parametrize("table", [R, S0])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_lazy_step_touches_and_exchanges_only_the_rows_used(table, dtype):
    layer = sw.shard_layer(nn.Embedding(5000, 4, sparse=True).to(dtype), line(), {"weight": [table]})
    optimizer, before = optim.Adam(layer.parameters(), lr=0.1, lazy_mode=True), layer.weight.numpy()
    for ids in ([4999, 3, 3], [17]):
        with sw.trace() as trace:
            layer(place(np.array(ids), line(), [S0])).sum().backward()
            optimizer.step()
        optimizer.zero_grad()
        after = layer.weight.numpy()
        assert np.flatnonzero((after != before).any(1)).tolist() == sorted({*ids})
        assert sum(collective.nbytes for collective in trace.collectives) < 200
        before = after


def test_a_table_that_is_no_leaf_and_higher_derivatives_get_dense_gradients():
    weight, ids = place(np.arange(6.0).reshape(3, 2), line(), [S0], requires_grad=True), np.array([2, 2])
    F.embedding(ids, weight * 3, sparse=True).sum().backward()
    assert weight.grad.tolist() == [[0, 0], [0, 0], [6, 6]]
    (first,) = sw.grad(F.embedding(ids, weight, sparse=True).square().sum(), [weight], create_graph=True)
    assert sw.grad(first.sum(), [weight])[0].tolist() == [[0, 0], [0, 0], [4, 4]]


def test_in_a_pipeline():
    def run(sparse, meshes):
        sw.manual_seed(0)
        stages = [nn.Embedding(9, 4, sparse=sparse), nn.Linear(4, 9)]
        pipeline = sw.Pipeline([*map(sw.shard_layer, stages, meshes)], F.cross_entropy, micro_batches=2)
        optimizer, figures = optim.Adagrad(pipeline.parameters(), 0.1), []
        for ids, targets in BATCHES:
            figures += [pipeline.step(ids, targets).item(), optim.clip_grad_norm_(pipeline.parameters(), 0.1).item()]
            optimizer.step()
            optimizer.zero_grad()
        return figures

    assert_close(run(True, [line()[: max(WORLD // 2, 1)], line()[WORLD // 2 :]]), run(False, [line()] * 2))

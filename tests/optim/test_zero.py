"""What each ZeRO stage stores, and that it follows a parameter around."""

import gc

import numpy as np
import pytest
from support.helpers import WORLD, assert_close, line

import shardwise as sw
from shardwise import Replicate, Shard, nn, optim
from shardwise.core import piece_of
from shardwise.dist.runtime.world import current_transport

pytestmark = pytest.mark.ranks

R, S0, S1 = Replicate(), Shard(0), Shard(1)
STAGES = [sw.ShardingStage1, sw.ShardingStage2, sw.ShardingStage3]
X = np.random.default_rng(0).standard_normal((5, 7))


def loss_of(layer):
    return layer(sw.shard_tensor(X, line(), [S0], dtype=layer.weight.dtype)).square().mean()


def sharded(stage, make=lambda parameters: optim.AdamW(parameters, lr=0.1)):
    sw.manual_seed(0)
    layer = sw.shard_layer(nn.Linear(7, 3).to(np.float64), line())
    return layer, sw.shard_optimizer(make(layer.parameters()), stage and stage("x"))


def step(layer, optimizer, passes=1):
    for _ in range(passes):
        loss_of(layer).backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize(("stage", "expected"), [*zip(STAGES, [(R, sw.Partial()), (R, S0), (S0, S0)], strict=True)])
def test_what_is_split(stage, expected):
    layer, optimizer = sharded(stage)
    step(layer, optimizer)
    loss_of(layer).backward()
    if current_transport.get().overlaps:  # between machines, backward scatters the gradients under any stage
        expected = expected[0], S0
    assert (*layer.weight.placements, *layer.weight.grad.placements) == expected
    assert optimizer.state_dict()["state"]["0"]["moment2"].placements == [S0]


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("momentum", [0, 0.9])
def test_sgd_with_accumulated_gradients(stage, momentum):
    runs = [sharded(chosen, lambda parameters: optim.SGD(parameters, 0.1, momentum)) for chosen in (stage, None)]
    for run in runs * 2:
        step(*run, passes=2)
    assert_close(runs[0][0].weight, runs[1][0].weight)


@pytest.mark.parametrize("stage", STAGES)
def test_state_and_parameters_may_be_loaded_placed_and_resharded_midway(stage):
    (layer, optimizer), (plain, reference) = sharded(stage), sharded(None)
    step(plain, reference)
    layer.load_state_dict(plain.state_dict())
    optimizer.load_state_dict(reference.state_dict())
    for change in (
        lambda: None,
        lambda: sw.shard_layer(layer, line(), {"weight": [S1]}),
        lambda: sw.shard_layer(layer, line(), {"weight": [R]}),
        lambda: sw.shard_optimizer(optimizer, sw.ShardingStage1("x")),
    ):
        change()
        step(layer, optimizer)
        step(plain, reference)
        assert_close(layer.weight, plain.weight)
    assert layer.weight.placements == [R]


def test_stage_3_creates_only_its_shard():
    layer, _ = sharded(sw.ShardingStage3)
    assert layer.weight._initializer is not None
    piece = piece_of(layer.weight).array
    assert piece.base is None and len(piece) <= -(-7 // WORLD)


@pytest.mark.skipif(WORLD == 1, reason="the shard is the whole")
def test_stage_3_keeps_no_gathered_weight_for_backward():
    table = sw.shard_layer(nn.Embedding(11, 13), line())
    sw.shard_optimizer(optim.SGD(table.parameters(), 0.1), sw.ShardingStage3("x"))
    x = sw.ones((2, 11), mesh=line(), requires_grad=True)
    loss = (x @ table.weight @ table.weight.T).sum() + (x @ table.weight.split([1], 1)[1]).sum()
    tensors = [value for value in gc.get_objects() if issubclass(type(value), sw.Tensor) and value.size in (143, 132)]
    assert [tensor.placements for tensor in tensors] == [[S0]]
    loss.backward()
    weight = table.weight.numpy()
    assert_close(x.grad, np.ones((2, 11)) @ weight @ weight.T + weight[:, 1:].sum(1), 1e-4)


def test_stage_3_notices_a_step_before_backward():
    layer, optimizer = sharded(sw.ShardingStage3)
    stale = layer(sw.tensor(X, requires_grad=True)).sum()
    step(layer, optimizer)
    with pytest.raises(RuntimeError, match="overwritten"):
        stale.backward()


def test_bad_arguments():
    layer = nn.Linear(2, 2)
    optimizer = optim.SGD(layer.parameters(), 0.1)
    with pytest.raises(ValueError, match=r"shard_optimizer.*shard_layer first"):
        sw.shard_optimizer(optimizer, sw.ShardingStage1("x"))
    sw.shard_layer(layer, line())
    with pytest.raises(ValueError, match="no axis 'dp'"):
        sw.shard_optimizer(optimizer, sw.ShardingStage1("dp"))
    with pytest.raises(TypeError, match="such as ShardingStage1"):
        sw.shard_optimizer(optimizer, 3)

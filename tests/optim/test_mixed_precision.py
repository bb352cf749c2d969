"""Master weights and loss scaling."""

import numpy as np
import pytest
from support.helpers import RANK, WORLD, assert_close, if_parallel, line, place, slow

import shardwise as sw
from shardwise import Partial, Shard, nn, optim

pytestmark = pytest.mark.ranks


def ones(dtype, mesh=None):
    return sw.ones((5, 2), dtype=dtype, mesh=mesh or line(), requires_grad=True)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("stage", [None, sw.ShardingStage1, sw.ShardingStage3])
@pytest.mark.parametrize("kind", [optim.AdamW, *slow(optim.SGD, optim.Adagrad, optim.Adam, optim.Adamax)])
def test_updates_below_the_rounding_step_add_up(kind, stage, dtype):
    half, wide = ones(dtype), ones("float32")
    optimizers = [sw.shard_optimizer(kind([p], lr=2e-4), stage and stage("x")) for p in (half, wide)]
    for _ in range(40):
        for parameter, optimizer in zip((half, wide), optimizers, strict=True):
            parameter.sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_close(optimizers[0].state_dict()["state"]["0"]["master_param"], wide, 0)
    assert half.tolist() == wide.detach().astype(dtype).tolist() != np.ones((5, 2)).tolist()


def test_the_master_follows_an_assigned_parameter_and_survives_loading():
    parameter = ones("float16")
    optimizer = optim.SGD([parameter], lr=2.0**-14)
    master, parameter.grad = optimizer.state_dict()["state"]["0"]["master_param"], sw.ones_like(parameter)
    optimizer.step()
    parameter.assign(np.tile([1, 3], (5, 1)))
    optimizer.step()
    assert master.tolist()[0] == [1 - 2.0**-13, 3 - 2.0**-14]


def test_tiny_float16_gradients_survive_and_stay_partial():
    layer = sw.shard_layer(nn.Linear(2, 1, bias=False).to("float16"), line())
    layer.weight.assign(0)
    optimizer, scaler = optim.SGD(layer.parameters(), lr=2.0**30), optim.GradScaler(2.0**20)
    x = place(np.ones((4, 2), np.float16), line(), [Shard(0)])
    scaler.scale(layer(x).astype("float32").sum() * 2.0**-30).backward()
    with sw.trace() as trace:
        scaler.unscale_(optimizer)
    assert [c.nbytes for c in trace.collectives] == if_parallel([1]) and layer.weight.grad.placements == [Partial()]
    assert optim.clip_grad_norm_(layer.parameters(), 1).item() == pytest.approx(32**0.5 * 2.0**-30)
    assert scaler.step(optimizer) and layer.weight.tolist() == [[-4], [-4]]


def test_an_overflow_on_one_mesh_skips_the_step_on_all():
    near, far = ones("float32", line()[:1]), ones("float32", line()[WORLD - 1 :])
    shared = ones("float32")
    optimizer, scaler = optim.Adam([near, far, shared], lr=1), optim.GradScaler(8, growth_interval=2)
    history = []
    for factor in (1, np.inf, 1, 1, 1):
        for parameter in (near, far, shared):
            scaler.scale((parameter * (factor if parameter is far else 1)).sum()).backward()
        stepped = scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        history.append((stepped, scaler.get_scale()))
        state, scaler = scaler.state_dict(), optim.GradScaler(growth_interval=2)
        scaler.load_state_dict(state)
    assert history == [(True, 8), (False, 4), (True, 4), (True, 8), (True, 8)]
    assert_close(near if RANK == 0 else shared, np.full((5, 2), -3), 1e-5)


def test_a_forgotten_update_is_an_error():
    parameter = ones("float32")
    optimizer, scaler = optim.SGD([parameter], lr=1), optim.GradScaler()
    scaler.scale(parameter.sum()).backward()
    scaler.step(optimizer)
    with pytest.raises(RuntimeError, match=r"call update\(\)"):
        scaler.step(optimizer)
    assert not parameter.numpy().any()

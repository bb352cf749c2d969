"""Muon against its definition by singular values on any layout, and against PyTorch's."""

import numpy as np
import pytest
from support.helpers import all_placements, assert_close, grid, kinds, line, slow

import shardwise as sw
from shardwise import Shard, nn, optim

STAGES = [None, sw.ShardingStage1, sw.ShardingStage2, sw.ShardingStage3]


def by_singular_values(weight, grads, lr=0.1):
    mean = 0
    for grad in grads:
        mean = 0.95 * mean + 0.05 * grad
        left, values, right = np.linalg.svd(0.95 * mean + 0.05 * grad, full_matrices=False)
        values /= np.linalg.norm(values, axis=-1, keepdims=True)
        for _ in range(5):
            values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
        step = max(1, weight.shape[-1] / weight.shape[-2]) ** 0.5 * (left * values[..., None, :]) @ right
        weight = weight * (1 - lr * 0.1) - lr * step
    return weight


def trained(parameter, optimizer, grads):
    for grad in grads:
        (parameter * grad).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return parameter


def drawn(shape):
    weight, *grads = np.random.default_rng(0).standard_normal((4, *shape))
    return weight, grads


@pytest.mark.ranks
@pytest.mark.parametrize("shape", [(7, 2), *slow((2, 4, 5))])
def test_on_any_layout(shape):
    weight, grads = drawn(shape)
    for placements in all_placements(grid(), len(shape), partial=False):
        parameter = sw.shard_tensor(weight, grid(), placements, requires_grad=True)
        assert_close(trained(parameter, optim.Muon([parameter], 0.1), grads), by_singular_values(weight, grads))
        assert parameter.placements == placements


@pytest.mark.ranks
@pytest.mark.parametrize("saving", [1, *slow(0, 2, 3)])
def test_with_zero_and_a_checkpoint(saving, shared_folder):
    def made(stage, **options):
        layer = sw.shard_layer(nn.Linear(4, 7, bias=False, dtype="float64"), line())
        optimizer = sw.shard_optimizer(optim.Muon(layer.parameters(), **options), stage and stage("x"))
        return layer.weight, optimizer, {"model": layer, "optimizer": optimizer}

    (weight, grads), (parameter, optimizer, state) = drawn((4, 7)), made(STAGES[saving], lr=0.1)
    parameter.assign(weight)
    trained(parameter, optimizer, grads[:2])
    sw.save_state_dict(state, shared_folder / "run")
    parameter, optimizer, state = made(STAGES[saving - 2], ns_steps=1, adjust_lr_fn="match_rms_adamw")
    sw.load_state_dict(state, shared_folder / "run")
    assert_close(trained(parameter, optimizer, grads[2:]), by_singular_values(weight, grads))


@pytest.mark.ranks
def test_split_experts_need_no_communication_and_16_bits_keep_a_master():
    weight, grads = drawn((5, 3, 4))
    parameter = sw.shard_tensor(weight, line(), [Shard(0)], dtype="bfloat16", requires_grad=True)
    start, optimizer = parameter.numpy().astype(float), optim.Muon([parameter], 1e-3)
    trained(parameter, optimizer, grads[:2])
    (parameter * grads[2]).sum().backward()
    with sw.trace() as trace:
        optimizer.step()
    assert kinds(trace) == []
    assert_close(optimizer.state_dict()["state"]["0"]["master_param"], by_singular_values(start, grads, 1e-3), 1e-6)


def test_a_gradient_of_zero_only_decays():
    parameter = sw.ones((2, 3), requires_grad=True)
    assert_close(trained(parameter, optim.Muon([parameter], 0.5), [0.0]), np.full((2, 3), 0.95), 1e-7)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((3,), {}, "give the others to AdamW"),
        ((2, 3), {"adjust_lr_fn": "rms"}, "adjust_lr_fn"),
        ((2, 3), {"ns_coefficients": (1, 2)}, "three numbers"),
        ((2, 3), {"ns_steps": 2.5}, "ns_steps"),
    ],
)
def test_bad_arguments(shape, options, message):
    with pytest.raises(ValueError, match=f"Muon.*{message}"):
        optim.Muon([sw.ones(shape, requires_grad=True)], **options)


@pytest.mark.slow
@pytest.mark.parametrize("rounded", [True, False])
@pytest.mark.parametrize("shape", [(24, 8), (8, 24)])
@pytest.mark.parametrize(
    "options", [{}, {"nesterov": False, "momentum": 0.8, "ns_steps": 3}, {"adjust_lr_fn": "match_rms_adamw"}]
)
def test_it_equals_pytorchs(shape, options, rounded, monkeypatch):
    torch = pytest.importorskip("torch")
    if not rounded:
        monkeypatch.setattr(torch.Tensor, "bfloat16", lambda x: x.clone())
    weight, grads = drawn(shape)
    theirs, ours = torch.tensor(weight.T, requires_grad=True), sw.tensor(weight, requires_grad=True)
    trained(theirs, torch.optim.Muon([theirs], 0.1, **options), [torch.tensor(grad.T) for grad in grads])
    trained(ours, optim.Muon([ours], 0.1, **options), grads)
    error = np.linalg.norm(ours.numpy() - theirs.detach().numpy().T) / np.linalg.norm(ours.numpy() - weight)
    assert error < (0.03 if rounded else 1e-12)

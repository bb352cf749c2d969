"""Pipeline's own behaviour. test_styles.py trains a transformer with it."""

import numpy as np
import pytest
from support.helpers import RANK, WORLD, assert_close, line

import shardwise as sw
from shardwise import Replicate, nn, optim
from shardwise._parallel.pipeline.schedule import events
from shardwise.nn import functional as F

pytestmark = pytest.mark.ranks

X, Y = np.random.default_rng(0).standard_normal((2, 7, 3))
FIRST, LAST, OTHERS = sw.ProcessMesh([0]), sw.ProcessMesh([WORLD - 1]), sw.ProcessMesh(range(WORLD > 1, WORLD))


@pytest.fixture(autouse=True)
def float64(fresh_state):
    sw.set_default_dtype(np.float64)


class Fork(nn.Module):
    def __init__(self):
        self.layer, self.ranks = nn.Linear(3, 3), set()

    def forward(self, x, scale):
        self.ranks.add(RANK)
        h = self.layer(x) * scale
        return h, h.tanh(), x > 0, h.exp()


class Join(nn.Module):
    def __init__(self):
        self.layer = nn.Linear(3, 3)

    def forward(self, a, b, mask, unused):
        return self.layer(sw.where(mask, a, b)) + a[mask].sum() * 0


def everywhere(tensor):
    return sw.reshard(tensor, line(), [Replicate()])


@pytest.mark.parametrize("meshes", [(FIRST, OTHERS), (OTHERS, FIRST), (line(), LAST), (None, None)])
def test_several_values_between_meshes_of_any_shape(meshes):
    fork, join = Fork(), Join()
    expected = F.mse_loss(join(*fork(sw.tensor(X), sw.tensor(Y))), Y)
    (slope,) = sw.grad(expected, fork.layer.weight)
    fork.ranks.clear()
    for stage, mesh in zip((fork, join), meshes, strict=True):
        if mesh:
            sw.shard_layer(stage, mesh, {"*.weight": [sw.Shard(0)]})
    pipeline = sw.Pipeline([fork, join], F.mse_loss, 3)
    with sw.no_grad():
        assert_close(pipeline.step((X, Y), Y), expected)
    assert_close(F.mse_loss(everywhere(pipeline(X, Y)), Y), expected)
    assert fork.layer.weight.grad is None
    for _ in range(2):
        assert_close(pipeline.step([X, Y], Y), expected)
    assert_close(everywhere(fork.layer.weight.grad), 2 * slope)
    assert fork.ranks == ({RANK} if meshes[0] is None or meshes[0].contains(RANK) else set())


def test_ranks_outside_a_stage_know_that_its_gradients_hold_partial_sums():
    stages = [nn.Linear(3, 3), nn.Linear(3, 3)]
    (slope,) = sw.grad(F.mse_loss(stages[1](stages[0](X)), Y), stages[0].weight)
    pipeline = sw.Pipeline([sw.shard_layer(stages[0], OTHERS), sw.shard_layer(stages[1], FIRST)], F.mse_loss, 2)
    pipeline.step(sw.shard_tensor(X, OTHERS, [sw.Shard(0)]), Y)
    assert stages[0].weight.grad.placements == [sw.Partial()]
    assert_close(everywhere(stages[0].weight.grad), slope)


def test_clipping_gradients_that_the_pipeline_does_not_know_of():
    first, head = nn.Linear(3, 3), nn.Linear(3, 3)
    parameters = [*first.parameters(), *head.parameters()]
    expected = sum(slope.square().sum() for slope in sw.grad(F.mse_loss(head(first(X)), Y), parameters)).sqrt()
    sw.shard_layer(head, OTHERS)
    stages = [sw.shard_layer(first, FIRST), sw.shard_layer(nn.Identity(), OTHERS)]
    sw.Pipeline(stages, lambda output, y: F.mse_loss(head(output), y), 2).step(X, Y)
    assert_close(optim.clip_grad_norm_(parameters, 1.0), expected)


@pytest.mark.skipif(WORLD == 1, reason="needs two meshes")
def test_a_stage_that_was_placed_elsewhere_before_is_refused():
    stage = sw.shard_layer(sw.shard_layer(nn.Linear(3, 3), line()), FIRST)
    with pytest.raises(ValueError, match="only if a pattern"):
        sw.Pipeline([stage], F.mse_loss, 2).step(X, Y)


def test_dropout_depends_on_neither_the_schedule_nor_the_meshes():
    def losses(schedule, meshes):
        sw.manual_seed(0)
        stages = [sw.shard_layer(nn.Sequential(nn.Linear(3, 3), nn.Dropout()), mesh) for mesh in meshes]
        pipeline = sw.Pipeline(stages, F.mse_loss, 3, schedule)
        return [everywhere(pipeline.step(X, Y)).item() for _ in range(2)] + [sw.rand(()).item()]

    found = losses("gpipe", (FIRST, LAST))
    assert found[0] != found[1]
    assert_close(losses("1f1b", (LAST, line())), found)


def test_class_weights_through_weight_fn():
    layer, labels, weight = (
        sw.shard_layer(nn.Linear(3, 3), line()),
        np.array([0, 0, 0, 1, 2, 2, 1]),
        sw.tensor([1.0, 2, 9]),
    )
    pipeline = sw.Pipeline(
        [layer], lambda logits, y: F.cross_entropy(logits, y, weight), 3, weight_fn=lambda y: weight[y].sum()
    )
    assert_close(pipeline.step(X, labels), F.cross_entropy(layer(X), labels, weight))


@pytest.mark.parametrize(("schedule", "most"), [("gpipe", [8, 8, 8, 8]), ("1f1b", [4, 3, 2, 1])])
def test_how_many_micro_batches_each_stage_holds(schedule, most):
    order = [event for event in events(schedule, 4, 8, True) if not event.is_transfer]
    held = [np.cumsum([-1 if e.is_backward else 1 for e in order if e.stage == stage]) for stage in range(4)]
    assert [counts.max() for counts in held] == most and all(len(counts) == 16 and not counts[-1] for counts in held)


def test_bad_arguments():
    stage = sw.shard_layer(nn.Linear(3, 3), line())
    for message, call in {
        "schedule must be one of": lambda: sw.Pipeline([stage], F.mse_loss, 2, "zigzag"),
        "positive integer": lambda: sw.Pipeline([stage], F.mse_loss, 0),
        "one or more Modules": lambda: sw.Pipeline([], F.mse_loss, 2),
        "same number of samples": lambda: sw.Pipeline([stage], F.mse_loss, 2).step(X, Y[1:]),
        "stage 1 has parameters with no mesh": lambda: sw.Pipeline([stage, Join()], F.mse_loss, 2).step(X, Y),
        "no gradient leaves": lambda: sw.Pipeline([stage], F.mse_loss, 2).step(sw.tensor(X, requires_grad=True), Y),
        "one element": lambda: sw.Pipeline([stage], sw.subtract, 2).step(X, Y),
    }.items():
        with pytest.raises((TypeError, ValueError), match=f"^Pipeline.*{message}"):
            call()

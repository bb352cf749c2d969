"""Inputs on which other distributed-tensor and MoE libraries have gone wrong, each with its right value."""

import numpy as np
import pytest
from support.helpers import RANK, WORLD, assert_close, if_parallel, kinds, line, place

import shardwise as sw
from shardwise import Partial, Replicate, Shard, nn, optim
from shardwise.nn import functional as F

pytestmark = pytest.mark.ranks

R, P, S0, S1 = Replicate(), Partial(), Shard(0), Shard(1)
TWELVE = np.arange(1.0, 13).reshape(3, 4)


@pytest.fixture(autouse=True)
def float64(fresh_state):
    sw.set_default_dtype(np.float64)


def split(array, dim=0, **options):
    return sw.shard_tensor(np.asarray(array, np.float64), line(), [Shard(dim)], **options)


def trained(model, optimizer, loss, steps=3):
    for _ in range(steps):
        loss(model).backward()
        optimizer.step()
        optimizer.zero_grad()
    return np.concatenate([parameter.numpy() for parameter in model.parameters()], axis=None)


# Uneven and empty shards


def test_means_use_the_global_count():
    assert split(np.arange(9).reshape(3, 3)).mean().item() == 4
    assert split([[1, 2, 3, 4]]).mean().item() == 2.5
    x = split(TWELVE, requires_grad=True)
    loss = F.mse_loss(x, np.zeros((3, 4)))
    loss.backward()
    assert_close(loss, 650 / 12)
    assert_close(x.grad[0, 0], 1 / 6)


@pytest.mark.parametrize("dim", [0, 1])
def test_cross_entropy_with_class_weights_and_a_rank_whose_labels_are_all_ignored(dim):
    logits, weight = np.random.default_rng(0).standard_normal((5, 3)), np.array([1.0, 2.0, 7.0])
    scores = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    labels = sw.shard_tensor([-100, -100, -100, 2, 0], line(), [S0])
    assert_close(F.cross_entropy(split(logits, dim), labels), -(scores[3, 2] + scores[4, 0]) / 2)
    assert_close(F.cross_entropy(split(logits, dim), labels, weight), -(7 * scores[3, 2] + scores[4, 0]) / 8)


def test_uneven_shards_give_the_true_shape():
    rows = [3, 2, 0, 1][:WORLD]
    x = sw.dtensor_from_local(sw.full((rows[RANK], 2), float(RANK)), line(), [S0])
    assert_close(x, np.repeat(np.arange(WORLD), rows)[:, None] * np.ones(2))


@pytest.mark.parametrize("hidden", [7, 1])
def test_a_tensor_parallel_mlp_of_odd_width(hidden):
    def weights(placements):
        sw.manual_seed(0)
        model, x = nn.Sequential(nn.Linear(4, hidden), nn.Tanh(), nn.Linear(hidden, 3)), sw.randn((5, 4))
        if placements:
            sw.shard_layer(model, line(), placements)
        return trained(model, optim.AdamW(model.parameters(), lr=0.1), lambda model: model(x).square().mean())

    assert_close(weights({"0.weight": [S1], "2.weight": [S0]}), weights(None))


def test_a_round_trip_adds_no_padding():
    array = np.arange(10.0).reshape(5, 2)
    assert_close(sw.reshard(sw.reshard(sw.shard_tensor(array, line()), line(), [S0]), line(), [R]).to_local(), array)


@pytest.mark.parametrize("shape", [(12,), (2, 6)])
def test_reshaping_uneven_shards(shape):
    assert_close(split(TWELVE).reshape(shape), TWELVE.reshape(shape))


def test_extremes_with_empty_shards():
    assert split([-3]).max().item() == -3
    assert split([[10, 5, 3, 8], [1, 2, 9, 4]], 1).argmax(1).tolist() == [0, 2]
    assert np.isnan(split([1, 2, np.nan]).max().item())


def test_uneven_optimizer_state():
    def weights(stage):
        sw.manual_seed(0)
        model = sw.shard_layer(nn.Linear(7, 4), line())
        optimizer = sw.shard_optimizer(optim.AdamW(model.parameters(), lr=0.1), stage)
        return trained(model, optimizer, lambda model: model(split(np.eye(5, 7))).square().mean())

    assert_close(weights(sw.ShardingStage1("x")), weights(None))


# Partial sums and scalars


def test_partial_sums():
    x = place(np.array([5.0, -3.0]), line(), [P])
    with sw.trace() as trace:
        linear = [x + 5, x + sw.tensor(5.0), x * 1, x * 2, x * -5, x / 2, 1 - x]
    assert not trace.collectives
    assert_close(sw.stack(linear), [[10, 2], [10, 2], [5, -3], [10, -6], [-25, 15], [2.5, -1.5], [-4, 4]])
    with sw.trace() as trace:
        others = [F.relu(x), abs(x), x * x, 15 / x, abs(x * 2)]
    assert kinds(trace) == if_parallel(["all_reduce"])  # its consumers share it
    assert_close(sw.stack(others), [[5, 0], [5, 3], [25, 9], [3, -5], [10, 6]])
    assert x.max().item() == 5
    assert_close(abs(x.assign([1, -2])), [1, 2])


def test_a_bias_after_a_row_parallel_product_is_added_once():
    y = F.linear(split(np.ones((2, 5)), 1), split(np.ones((5, 3))), np.ones(3))
    assert y.placements == [P]
    assert_close(y, np.full((2, 3), 6))


def test_a_scalar_is_global_and_can_be_read_by_one_rank_alone():
    total, has_nan = split(TWELVE).sum(), sw.isnan(split([1, 2, np.nan])).any()
    with sw.trace() as trace:
        assert RANK or total.item() == 78
        assert bool(has_nan)
    assert not trace.collectives


@pytest.mark.parametrize("target", [R, S0])
def test_backward_through_resolving_a_sum(target):
    x = place(TWELVE, line(), [P], requires_grad=True)
    sw.reshard(x, line(), [target]).sum().backward()
    assert_close(x.grad, np.ones((3, 4)))


@pytest.mark.parametrize(
    "product",
    [lambda w, d: w * d, lambda w, d: w.to_local() * d.to_local(), sw.local_map(sw.multiply, [[R], [S0]], [S0])],
)
def test_a_replicated_weight_gets_the_whole_gradient(product):
    w = sw.ones(1, mesh=line(), requires_grad=True)
    product(w, split([1, 3])).sum().backward()
    assert w.grad.placements == [P]
    assert w.grad.tolist() == [4]


def test_clipping_gradients_that_different_ranks_hold():
    w = split([0, 0], requires_grad=True)
    (w * split([3, 4])).sum().backward()
    assert optim.clip_grad_norm_(w, 1).item() == 5
    assert_close(w.grad, [0.6, 0.8])


# Mutation and random numbers


def test_writing_to_rows_is_an_error_and_not_nothing():
    x = split(np.ones((4, 2)))
    with pytest.raises(TypeError, match="assign"):
        x[0:2] = 0
    with pytest.raises(TypeError, match="only a copy"):
        x[0:2].assign(0)


def test_an_optimizer_made_before_sharding_moves_the_weights():
    layer = nn.Linear(3, 2)
    optimizer, before = optim.SGD(layer.parameters(), lr=1), layer.weight.numpy()
    sw.shard_layer(layer, line(), {"weight": [S1]})
    trained(layer, optimizer, lambda layer: layer(sw.ones((1, 3))).sum(), steps=1)
    assert_close(layer.weight, before - 1)


@pytest.mark.parametrize("draw", [sw.randn, lambda *shape, **where: F.dropout(sw.ones(*shape, **where), 0.5)])
def test_one_seed_gives_one_global_array(draw):
    expected = draw((6, 4)).numpy()
    assert (expected[:3] != expected[3:]).any()
    for placement in (R, S0, S1):
        sw.manual_seed(0)
        assert_close(draw((6, 4), mesh=line(), placements=[placement]), expected, 0)


# Mixture of experts


def experts(count, top_k=2):
    return sw.shard_layer(nn.MoE(4, 5, count, top_k), line(), {"experts.*": [S0]})


def test_experts_that_nobody_picks():
    layer = experts(4)
    layer.gate.weight.assign(np.tile([2.0, 1, 0, 0], (4, 1)))
    layer(split(TWELVE))[0].sum().backward()
    for parameter in layer.experts.parameters():
        assert parameter.grad.numpy()[:2].any() and not parameter.grad.numpy()[2:].any()


def test_expert_gradients_have_no_factor_of_the_rank_count():
    def weights(make, x):
        sw.manual_seed(0)
        layer = make()
        return trained(layer, optim.SGD(layer.parameters(), lr=0.5), lambda layer: layer(x)[0].square().mean())

    tokens = np.random.default_rng(0).standard_normal((8, 4))
    assert_close(weights(lambda: experts(4), split(tokens)), weights(lambda: nn.MoE(4, 5, 4), tokens))


def test_a_token_gets_the_gradient_of_both_its_experts():
    layer = sw.shard_layer(nn.MoE(4, 5, 2, activation="relu"), line(), {"experts.*": [S0]})
    layer.gate.weight.assign(0)
    layer.experts.up_bias.assign(100)  # so that both are linear
    x = split(TWELVE, requires_grad=True)
    layer(x)[0].sum().backward()
    slopes = (layer.experts.up_weight.numpy() @ layer.experts.down_weight.numpy()).sum(2)
    assert_close(x.grad, np.tile(slopes.mean(0), (3, 1)))


def test_six_tokens_pick_one_expert_of_capacity_four():
    layer = sw.shard_layer(nn.MoE(4, 3, 3, top_k=1, capacity_factor=2), line(), {"experts.*": [S0]})
    layer.gate.weight.assign(0)
    y, stats = layer(split(np.ones((6, 4))))
    assert (stats.tokens_per_expert.tolist(), stats.dropped.item()) == ([4, 0, 0], 2)
    assert y.numpy().any(axis=1).tolist() == [True] * 4 + [False] * 2


def test_the_balance_loss_is_of_this_call_alone():
    layer, x = experts(2, 1), split(np.ones((4, 4)), requires_grad=True)
    layer.gate.weight.assign(np.log([[0.9, 0.1], [1, 1], [1, 1], [1, 1]]))
    slopes = []
    for run in (layer, layer, lambda x: sw.recompute(layer, x)):
        y, stats = run(x)
        slopes += sw.grad(y.sum() + stats.balance_loss, layer.gate.weight)
        assert_close(stats.balance_loss, 1.8)
        with sw.no_grad():
            for _ in range(3):
                layer(-x)
    assert_close(sw.stack(slopes[1:]), sw.stack(slopes[:1] * 2))

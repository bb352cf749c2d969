"""nn.MoE against a dense NumPy reference, whose gradients come from complex steps."""

import numpy as np
import pytest
import reference
from helpers import WORLD, assert_close, grid, if_parallel, kinds, line, own_block, place

import shardwise as sw
from shardwise import Partial, Replicate, Shard, nn

R, P, S0, S1 = Replicate(), Partial(), Shard(0), Shard(1)
WIDTH, HIDDEN = 3, 4


@pytest.fixture(autouse=True)
def float64(fresh_state):
    sw.set_default_dtype(np.float64)


def check(layer, x, array):
    parameters = {name: parameter.numpy() for name, parameter in layer.named_parameters()}
    direction = np.random.default_rng(1).standard_normal(array.shape)

    def reference_loss(values):
        y, balance, _ = reference.moe(values["x"], values, layer.top_k)
        return (y * direction).sum() + 0.3 * balance

    y, stats = layer(x)
    ((y * direction).sum() + 0.3 * stats.balance_loss).backward()
    expected, balance, served = reference.moe(array, parameters, layer.top_k)
    assert_close(y, expected)
    assert_close(stats.balance_loss, balance)
    assert (stats.tokens_per_expert.tolist(), stats.dropped.item()) == (served.tolist(), 0)
    assert all(placement == R for tensor in stats for placement in tensor.placements or ())
    values = parameters | {"x": array}
    for name, tensor in [*layer.named_parameters(), ("x", x)]:
        gradient = reference.complex_step_gradient(
            lambda v, name=name: reference_loss(values | {name: v}), values[name]
        )
        assert_close(tensor.grad, gradient)
    return y, stats


def tokens(*shape):
    return np.random.default_rng(0).standard_normal((*shape, WIDTH))


def expert_parallel(experts, top_k):
    return sw.shard_layer(nn.MoE(WIDTH, HIDDEN, experts, top_k), line(), {"*.experts.*": [S0]})


@pytest.mark.parametrize(("experts", "top_k"), [(5, 2), (2, 1), (1, 1), (3, 3)])
@pytest.mark.parametrize("shape", [(7,), (1,), (2, 3)])
def test_any_count_of_experts_and_tokens(experts, top_k, shape):
    array = tokens(*shape)
    y, _ = check(expert_parallel(experts, top_k), place(array, line(), [S0], requires_grad=True), array)
    assert y.placements == [S0]


@pytest.mark.parametrize("placement", [R, P, S1, Shard(2), None])
def test_any_layout_of_tokens(placement):
    array = tokens(2, 5)
    x = sw.tensor(array, requires_grad=True) if placement is None else place(array, line(), [placement], True)
    check(expert_parallel(4, 2), x, array)


def test_one_token_with_no_batch_dimension():
    check(expert_parallel(4, 2), sw.tensor(tokens(), requires_grad=True), tokens())


def test_no_mesh():
    check(nn.MoE(WIDTH, HIDDEN, 4), sw.tensor(tokens(6), requires_grad=True), tokens(6))


@pytest.mark.parametrize(
    ("experts", "batch"),
    [
        ({"experts.*": [R, S0]}, [S0, S0]),
        ({"experts.*": [S0, R]}, [S0, S0]),
        ({"experts.*": [S0, R]}, [R, S1]),
        ({"experts.*": [S0, S0]}, [S1, R]),
        ({"*": [R, R]}, [S0, S1]),
        ({"*.up_weight": [S0, Shard(2)], "*.up_bias": [S0, S1], "*.down_weight": [S0, S1], "gate.*": [S1, R]}, [S0, R]),
        ({"*.down_weight": [R, S0], "*.up_weight": [S1, Shard(2)]}, [S0, P]),
    ],
)
def test_two_axes(experts, batch):
    layer, array = sw.shard_layer(nn.MoE(WIDTH, HIDDEN, 3), grid(), experts), tokens(3, 3)
    check(layer, place(array, grid(), batch, requires_grad=True), array)


def test_idle_experts_get_zero_gradients_and_ties_go_to_the_lower_index():
    layer, array = expert_parallel(4, 2), tokens(6)
    layer.gate.weight.assign(0)
    _, stats = check(layer, place(array, line(), [S0], requires_grad=True), array)
    assert stats.tokens_per_expert.tolist() == [6, 6, 0, 0]
    for parameter in layer.experts.parameters():
        assert not parameter.grad.numpy()[2:].any()


def test_an_empty_batch():
    layer = expert_parallel(4, 2)
    y, stats = layer(sw.zeros((0, WIDTH), mesh=line(), placements=[S0]))
    (y.sum() + stats.balance_loss).backward()
    assert (y.shape, stats.balance_loss.item()) == ((0, WIDTH), 0)
    assert not any(parameter.grad.numpy().any() for parameter in layer.parameters())


@pytest.mark.parametrize(("name", "function"), [("gelu", reference.gelu), ("relu", lambda x: np.maximum(x, 0))])
def test_other_activations(name, function):
    layer = sw.shard_layer(nn.MoE(WIDTH, HIDDEN, 3, activation=name), line(), {"experts.*": [S0]})
    parameters = {key: parameter.numpy() for key, parameter in layer.named_parameters()}
    assert_close(layer(tokens(5))[0], reference.moe(tokens(5), parameters, 2, function)[0])


def test_each_rank_holds_only_its_own_experts():
    whole = nn.MoE(WIDTH, HIDDEN, 5).experts.up_weight.numpy()
    sw.manual_seed(0)
    piece = sw.core.piece_of(expert_parallel(5, 2).experts.up_weight).array
    np.testing.assert_array_equal(piece, own_block(whole, line(), [S0]))
    assert piece.base is None


def test_counts_are_exchanged_once_and_reused_by_backward():
    layer, x = expert_parallel(4, 2), place(tokens(12), line(), [S0], requires_grad=True)
    with sw.trace() as forward:
        y, _ = layer(x)
    with sw.trace() as backward:
        y.backward(sw.ones_like(y))
    assert kinds(forward) == if_parallel(["all_gather", "all_to_all", "all_to_all", "all_reduce"])
    assert [c.nbytes for c in forward.collectives[:2]] == if_parallel([4 * 8, 12 // WORLD * 2 * WIDTH * 8])
    assert kinds(backward) == if_parallel(["all_to_all", "all_to_all"])

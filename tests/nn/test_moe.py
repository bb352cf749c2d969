"""nn.MoE against a dense NumPy reference, whose gradients come from complex steps."""

import itertools

import numpy as np
import pytest
from support import reference
from support.helpers import WORLD, assert_close, grid, if_parallel, kinds, line, on_rank_0, own_block, place

import shardwise as sw
from shardwise import Partial, Replicate, Shard, nn
from shardwise.nn import functional as F
from shardwise.plugins.moe import route

pytestmark = pytest.mark.ranks

R, P, S0, S1 = Replicate(), Partial(), Shard(0), Shard(1)
WIDTH, HIDDEN = 3, 4


@pytest.fixture(autouse=True)
def float64(fresh_state):
    sw.set_default_dtype(np.float64)


def check(layer, x, array, mask=None, placed_mask=None, rename=lambda name: name, **options):
    parameters = {rename(name): parameter.numpy() for name, parameter in layer.named_parameters()}
    direction = np.random.default_rng(1).standard_normal(array.shape)
    options |= {"capacity_factor": layer.capacity_factor, "mask": mask}

    def reference_loss(values):
        y, balance, _, _, z_loss = reference.moe(values["x"], values, layer.top_k, **options)
        return (y * direction).sum() + 0.3 * balance + 0.2 * z_loss

    y, stats = layer(x, mask if placed_mask is None else placed_mask)
    ((y * direction).sum() + 0.3 * stats.balance_loss + 0.2 * stats.z_loss).backward()
    expected, balance, served, dropped, z_loss = reference.moe(array, parameters, layer.top_k, **options)
    assert_close(y, expected)
    assert_close(stats.balance_loss, balance)
    assert_close(stats.z_loss, z_loss)
    assert (stats.tokens_per_expert.tolist(), stats.dropped.item()) == (served.tolist(), dropped)
    assert all(placement == R for tensor in stats for placement in tensor.placements or ())
    gradients = on_rank_0(lambda: reference.complex_step_gradients(reference_loss, parameters | {"x": array}))
    for name, tensor in [*((rename(name), p) for name, p in layer.named_parameters()), ("x", x)]:
        assert_close(tensor.grad, np.reshape(gradients[name], tensor.shape))
    return y, stats


def tokens(*shape):
    return np.random.default_rng(0).standard_normal((*shape, WIDTH))


def expert_parallel(experts, top_k, **options):
    return sw.shard_layer(nn.MoE(WIDTH, HIDDEN, experts, top_k, **options), line(), {"*.experts.*": [S0]})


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


@pytest.mark.two_axes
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
@pytest.mark.parametrize("factor", [None, 0.6])
def test_two_axes(experts, batch, factor):
    layer, array = sw.shard_layer(nn.MoE(WIDTH, HIDDEN, 3, capacity_factor=factor), grid(), experts), tokens(3, 3)
    check(layer, place(array, grid(), batch, requires_grad=True), array)


@pytest.mark.two_axes
@pytest.mark.parametrize("factor", [None, 0.6])
def test_large_jobs_count_each_expert_at_its_owner(factor, monkeypatch):
    monkeypatch.setattr(route, "LARGEST_TABLE", 0)
    for experts, batch in itertools.product([[R, S0], [S0, R], [S0, S0]], [[S0, S0], [S0, S1], [S1, R]]):
        test_two_axes({"experts.*": experts}, batch, factor)
    test_capacity_is_first_come_in_the_global_order(2, 1, factor or 0.3, S1)
    test_random_gates_draw_by_global_position_and_only_in_training("gshard", S1, factor)
    test_padding_counts_for_nothing_even_if_it_is_nan(S0, S0, factor)
    test_an_empty_batch()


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


@pytest.mark.parametrize("factor", [None, 0.5])
def test_counts_are_exchanged_once_and_reused_by_backward(factor):
    layer, x = expert_parallel(4, 2, capacity_factor=factor), place(tokens(12), line(), [S0], requires_grad=True)
    with sw.trace() as forward:
        y, stats = layer(x)
    with sw.trace() as backward:
        y.backward(sw.ones_like(y))
    assert kinds(forward) == if_parallel(["all_gather", "all_to_all", "all_to_all", "all_reduce", "all_reduce"])
    assert [c.nbytes for c in forward.collectives[:1]] == if_parallel([4 * 8])
    sent = sw.dtensor_from_local(sw.tensor([sum(c.nbytes for c in forward.collectives[1:2])]), line(), [S0]).sum()
    assert sent.item() == (WORLD > 1) * (24 - stats.dropped.item()) * WIDTH * 8  # dropped choices do not travel
    assert kinds(backward) == if_parallel(["all_to_all", "all_to_all"])


@pytest.mark.parametrize("placement", [R, S0, S1, Shard(2)])
@pytest.mark.parametrize(("experts", "top_k", "factor"), [(5, 2, 0.5), (3, 1, 0.8), (2, 2, 0.01), (4, 3, 1e30)])
def test_capacity_is_first_come_in_the_global_order(experts, top_k, factor, placement):
    array = tokens(2, 5)
    _, stats = check(
        expert_parallel(experts, top_k, capacity_factor=factor), place(array, line(), [placement], True), array
    )
    assert (stats.dropped.item() > 0) == (factor < 2)


def test_capacity_with_ragged_tokens():
    array = tokens(3, 9)
    x = place(array, grid(), [S0, S1])[1:, 4:].requires_grad_()
    layer = sw.shard_layer(nn.MoE(WIDTH, HIDDEN, 3, capacity_factor=0.7), grid(), {"experts.*": [R, S0]})
    check(layer, x, array[1:, 4:])


@pytest.mark.parametrize("factor", [None, 0.7])
@pytest.mark.parametrize(("batch", "of_mask"), [(S0, S0), (S1, R), (R, S1)])
def test_padding_counts_for_nothing_even_if_it_is_nan(batch, of_mask, factor):
    array, mask = tokens(3, 4), np.arange(4) < np.array([[0], [4], [3]])
    x = place(np.where(mask[..., None], array, np.nan), line(), [batch], requires_grad=True)
    placed = place(mask.astype(np.int32), line(), [of_mask])
    y, _ = check(expert_parallel(4, 2, capacity_factor=factor), x, array, mask, placed)
    assert not y.numpy()[~mask].any()


def test_nothing_but_padding():
    y, stats = expert_parallel(4, 2, capacity_factor=1)(place(tokens(5), line(), [S0]), np.zeros(5, bool))
    assert not y.numpy().any() and not any(figure.numpy().any() for figure in stats)


@pytest.mark.parametrize("factor", [None, 0.8])
@pytest.mark.parametrize("batch", [S0, S1])
@pytest.mark.parametrize("gate", ["switch", "gshard"])
def test_random_gates_draw_by_global_position_and_only_in_training(gate, batch, factor):
    layer, array = expert_parallel(3, None, gate=gate, capacity_factor=factor), tokens(3, 5)
    layer.gate.weight.assign(layer.gate.weight * 4)
    sw.manual_seed(5)
    options = {"noise": 0.9 + 0.2 * sw.rand((15, 3)).numpy()} if gate == "switch" else {"draws": sw.rand(15).numpy()}
    sw.manual_seed(5)
    trained, _ = check(layer, place(array, line(), [batch], True), array, **options)
    layer.zero_grad()
    evaluated, _ = check(layer.eval(), place(array, line(), [batch], True), array)
    assert not np.allclose(trained.numpy(), evaluated.numpy())


def test_swiglu_with_split_widths():
    placements = {"*.up_*": [S0, Shard(-1)], "experts.gate_*": [S0, Shard(-1)], "*.down_weight": [S0, S1]}
    layer = sw.shard_layer(nn.MoE(WIDTH, HIDDEN, 3, capacity_factor=0.9, activation="swiglu"), grid(), placements)
    check(layer, place(tokens(7), grid(), [S0, R], True), tokens(7))


class OwnExpert(nn.Module):
    def __init__(self, dropout=0):
        self.up, self.down, self.dropout = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH), nn.Dropout(dropout)

    def forward(self, rows):
        return self.down(self.dropout(F.gelu(self.up(rows), "tanh")))


def with_own_modules(count, **options):
    experts = [OwnExpert() for _ in range(count)]
    return nn.MoE(WIDTH, HIDDEN, count, gate=nn.Linear(WIDTH, count, bias=False), experts=experts, **options), experts


@pytest.mark.parametrize("count", [2, 5])
@pytest.mark.two_axes
@pytest.mark.parametrize(
    ("experts", "batch"), [(None, None), ([R, S0], [S0, S1]), ([S0, R], [R, R]), ([S0, Shard(-1)], [S1, R])]
)
def test_the_users_own_gate_and_experts(count, experts, batch):
    (layer, modules), array = with_own_modules(count, capacity_factor=0.8), tokens(2, 3)
    x = sw.tensor(array, requires_grad=True) if batch is None else place(array, grid(), batch, True)
    if experts:
        sw.shard_layer(layer, grid(), {"experts.*": experts})
    assert_close(layer.experts.up.weight, [module.up.weight.numpy() for module in modules])
    check(layer, x, array, rename=lambda name: name.replace("up.", "up_").replace("down.", "down_"))


class Indirect(nn.Module):
    def __init__(self, captures):
        self.layer = nn.Linear(WIDTH, WIDTH)
        weight = self.layer.weight
        self.steps = [(lambda x: x @ weight) if captures else self.layer.forward]

    def forward(self, rows):
        return self.steps[0](rows)


def test_own_experts_train_however_they_reach_their_layers_or_else_raise():
    layer = nn.MoE(WIDTH, HIDDEN, 2, experts=[Indirect(False), Indirect(False)])
    layer(tokens(4))[0].sum().backward()
    assert layer.experts.layer.weight.grad.numpy().all()
    with pytest.raises(ValueError, match="never be trained"):
        nn.MoE(WIDTH, HIDDEN, 2, experts=[Indirect(True), Indirect(True)])(tokens(4))


def test_draws_within_own_experts_leave_the_ranks_in_step():
    layer = nn.MoE(WIDTH, HIDDEN, 2, experts=[OwnExpert(0.5), OwnExpert(0.5)])
    sw.shard_layer(layer, line(), {"experts.*": [S0]})
    x = place(tokens(6), line(), [S0])
    assert not np.allclose(layer(x)[0].numpy(), layer(x)[0].numpy())
    draws = sw.dtensor_from_local(sw.rand(1), line(), [S0]).numpy()
    assert (draws == draws[0]).all()
    assert_close(layer.eval()(x)[0], layer(x)[0], 0)


class FixedGate(nn.Module):
    def __init__(self, choices):
        self.choices = np.array(choices)

    def forward(self, x):
        return sw.ones(self.choices.shape) / 2, self.choices


def test_a_gate_that_makes_its_own_choices():
    layer, array = expert_parallel(3, 2, gate=FixedGate([[2, 0], [-1, -1], [1, -1]])), tokens(3)
    y, stats = layer(place(array, line(), [S0]))
    w = {name: parameter.numpy() for name, parameter in layer.experts.named_parameters()}
    each = (
        reference.gelu_tanh(array @ w["up_weight"] + w["up_bias"][:, None]) @ w["down_weight"] + w["down_bias"][:, None]
    )
    assert_close(y, np.array([each[2, 0] + each[0, 0], np.zeros(WIDTH), each[1, 2]]) / 2)
    assert stats.tokens_per_expert.tolist() == [1, 1, 1]
    layer.gate.choices[0, 0] = 3
    with pytest.raises(IndexError, match=r"MoE\(x=.*out of range"):  # on every rank
        layer(place(array, line(), [S0]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gate": "switch", "top_k": 2}, "makes 1 choice"),
        ({"gate": "hash"}, "gate must be one of"),
        ({"capacity_factor": 0}, "positive number"),
        ({"capacity_factor": float("nan")}, "positive number"),
        ({"experts": [nn.ReLU()] * 2}, "must have parameters"),
        ({"experts": [nn.Linear(3, 3), nn.Linear(3, 4)]}, "same names, shapes"),
        ({"experts": [nn.Sequential(part) for part in [nn.Linear(3, 3)] * 2]}, "share a parameter"),
        ({"experts": nn.Linear(3, 3)}, "list of num_experts"),
    ],
)
def test_unusable_arguments(options, message):
    with pytest.raises(ValueError, match=f"MoE.*{message}"):
        nn.MoE(WIDTH, HIDDEN, 2, **options)

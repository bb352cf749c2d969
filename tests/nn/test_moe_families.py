"""The routers, shared experts and adapters of pretrained mixtures of experts, and what they cost."""

import numpy as np
import pytest
from support import reference
from support.helpers import WORLD, assert_close, grid, if_parallel, kinds, line, place

import shardwise as sw
from shardwise import Replicate, Shard, nn, optim
from shardwise.core.autograd.saved_tensors import saved_tensors_hook
from shardwise.dist.runtime.context import setting

pytestmark = pytest.mark.ranks

R, S0, S1, S2 = Replicate(), Shard(0), Shard(1), Shard(2)
WIDTH, HIDDEN, EXPERTS = 3, 4, 8
BY_EXPERT = {"experts.*": [S0]}
BY_WIDTH = {"experts.down_weight": [S1], "experts.*_weight": [S2]}
TOKENS = np.random.default_rng(0).standard_normal((2, 4, WIDTH))
BIAS = np.linspace(-0.9, -0.6, EXPERTS, dtype=np.float32)[[3, 0, 7, 1, 5, 2, 6, 4]]  # so no ranked score is positive


@pytest.fixture(autouse=True)
def float64(fresh_state):
    sw.set_default_dtype(np.float64)


def gated(top_k=2, **options):
    return nn.MoE(WIDTH, HIDDEN, EXPERTS, top_k, **{"activation": "swiglu", "bias": False} | options)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def expected(values, top_k, score="softmax", normalize=None, scale=1, groups=1, top_groups=1, **_):
    """A token at a time, from the formulas. Returns the output, the balance loss and each expert's load."""
    rows, load, mean = [], np.zeros(EXPERTS, int), 0

    def product(name, expert, row):
        matrix = values[f"experts.{name}_weight"][expert]
        if f"experts.adapter.{name}_b" in values:
            a = values["experts.adapter.down_a" if name == "down" else "experts.adapter.a"]
            matrix = matrix + a[expert] @ values[f"experts.adapter.{name}_b"][expert]
        return row @ matrix

    for x in values["x"].reshape(-1, WIDTH):
        z = x @ values["gate.weight"]
        s = sigmoid(z) if score == "sigmoid" else np.exp(z) / np.exp(z).sum()
        ranked, size = s.real + values.get("balance_bias", 0), EXPERTS // groups
        best = sorted(range(groups), key=lambda g: -np.sort(ranked[g * size : (g + 1) * size])[-2:].sum())[:top_groups]
        chosen = sorted((e for e in range(EXPERTS) if e // size in best), key=lambda e: -ranked[e])[:top_k]
        total = s[chosen].sum() if normalize or (normalize is None and top_k > 1) else 1
        y = 0
        for e in chosen:
            hidden = product("up", e, x)
            if "experts.gate_weight" in values:
                opening = product("gate", e, x)
                hidden = opening * sigmoid(opening) * hidden
            else:
                hidden = reference.gelu_tanh(hidden)
            y = y + scale * s[e] / total * product("down", e, hidden)
        if "shared.weight" in values:
            opening = sigmoid(x @ values["shared_gate.weight"]) if "shared_gate.weight" in values else 1
            y = y + opening * (x @ values["shared.weight"])
        rows.append(y)
        load[chosen] += 1
        mean = mean + s / s.sum()
    return np.reshape(rows, values["x"].shape), EXPERTS * (load / load.sum() * mean / len(rows)).sum(), load


def check(layer, x, options=()):
    """The output, and the slope of a loss along a random direction in each of the input and the parameters."""
    rng, options = np.random.default_rng(1), dict(options, top_k=layer.top_k)
    values = {name: tensor.numpy() for name, tensor in layer.state_dict().items()} | {"x": x.numpy()}
    cotangent = rng.standard_normal(x.shape)
    y, stats = layer(x)
    ((y * cotangent).sum() + stats.balance_loss).backward()
    wanted, balance, load = expected(values, **options)
    assert_close(y, wanted)
    assert_close(stats.balance_loss, balance)
    assert stats.tokens_per_expert.tolist() == load.tolist() and y.placements == x.placements
    for name, tensor in [*layer.named_parameters(), ("x", x)]:
        if not tensor.requires_grad:
            assert tensor.grad is None
            continue
        direction = rng.standard_normal(tensor.shape)
        nudged, balance, _ = expected(values | {name: values[name] + 1e-30j * direction}, **options)
        assert_close((tensor.grad.numpy() * direction).sum(), ((nudged * cotangent).sum() + balance).imag / 1e-30)


DEEPSEEK = {"score": "sigmoid", "scale": 2.5, "groups": 4, "top_groups": 2, "balance_rate": 0.0}


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("options", "experts", "batch"),
    [
        ({"top_k": 3, **DEEPSEEK}, BY_EXPERT, S0),
        slow({"top_k": 1, "normalize": True}, BY_EXPERT, R),
        slow({"top_k": 3, "normalize": False, "shared_gate": True}, BY_WIDTH, R),
        slow({"top_k": 3, **DEEPSEEK, "normalize": False, "groups": 8, "top_groups": 4}, BY_WIDTH, S0),
        slow({"top_k": 3, "balance_rate": 0.0, "groups": 2, "top_groups": 1, "activation": "gelu_tanh"}, BY_EXPERT, S0),
    ],
)
def test_routers(options, experts, batch):
    layer = sw.shard_layer(gated(shared=nn.Linear(WIDTH, WIDTH, bias=False), **options), line(), experts)
    if layer.balance_bias is not None:
        layer.load_state_dict({"balance_bias": BIAS}, strict=False)
    check(layer, place(TOKENS, line(), [batch], True), options)
    assert layer.balance_bias is None or (layer.balance_bias.numpy() == BIAS).all()


@pytest.mark.two_axes
@pytest.mark.parametrize(
    ("top_k", "experts", "batch"),
    [
        (5, {"experts.*": [R, S0]}, [S0, S1]),
        slow(1, {"experts.*": [S0, S0]}, [R, R]),
        slow(5, {"experts.down_weight": [S0, S1], "experts.*": [S0, S2]}, [S1, S0]),
        slow(5, {"experts.down_weight": [R, S2], "experts.up_weight": [S0, S1], "experts.*": [S2, S0]}, [R, R]),
    ],
)
def test_frozen_experts_and_decoding(top_k, experts, batch, monkeypatch):
    monkeypatch.setattr("shardwise.kernels.ops.experts._BUFFER_ELEMENTS", {True: 4 * WIDTH})
    layer, x = sw.shard_layer(gated(top_k), grid(), experts), place(TOKENS, grid(), batch, True)
    trained, stats = layer(x)
    layer.experts.requires_grad_(False)
    check(layer, x)
    with sw.no_grad():
        decoded, figures = layer(x)
    for found, wanted in zip([decoded, *figures], [trained, *stats], strict=True):
        assert_close(found, wanted)
        assert found.placements == wanted.placements


@pytest.mark.slow
def test_second_derivatives_pass_through_frozen_experts():
    def curvature():
        (slope,) = sw.grad(layer(x, stats=False)[0].square().sum(), x, create_graph=True)
        return sw.grad(slope.square().sum(), x)[0]

    layer, x = sw.shard_layer(gated(5), line(), BY_EXPERT), place(TOKENS, line(), [S0], True)
    trained = curvature()
    layer.requires_grad_(False)
    assert_close(curvature(), trained)


class FixedGate(nn.Module):
    choices = np.array([[7, 0, 1, 2, 3], [-1] * 5, [4, -1, 4, 5, 6]])

    def forward(self, x):
        return sw.ones(self.choices.shape) / 2, self.choices


@pytest.mark.slow
def test_choices_that_are_missing_repeated_or_out_of_range():
    layer, x = sw.shard_layer(gated(gate=FixedGate()), line(), BY_EXPERT), place(TOKENS[0, :3], line(), [R])
    trained, _ = layer(x)
    assert not trained.numpy()[1].any()
    assert_close(layer.requires_grad_(False)(x)[0], trained)
    with sw.no_grad():
        assert_close(layer(x)[0], trained)
        layer.gate.choices = FixedGate.choices + 1
        with pytest.raises(IndexError, match=r"MoE\(x=.*out of range"):  # on every rank
            layer(x)
        with pytest.raises(TypeError, match=r"MoE\(x=.*one float dtype"):
            layer(x.astype("float32"))
    with pytest.raises(ValueError, match="need a gate that returns logits"):
        gated(gate=FixedGate(), score="sigmoid")(x)


class LowRank(nn.Module):
    """Gate and up share their A."""

    def __init__(self):
        shapes = {
            "a": (WIDTH, 2),
            "gate_b": (2, HIDDEN),
            "up_b": (2, HIDDEN),
            "down_a": (HIDDEN, 2),
            "down_b": (2, WIDTH),
        }
        for name, shape in shapes.items():
            setattr(self, name, nn.Parameter(sw.randn((EXPERTS, *shape))))

    def forward(self, name, rows, linear):
        return linear(linear(rows, self.down_a if name == "down" else self.a), getattr(self, f"{name}_b"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("top_k", "experts", "batch"),
    [
        (1, {"experts.*": [R, S0]}, [S0, S1]),
        (5, {"experts.adapter.*": [R, R], "experts.down_weight": [S1, S0], "experts.*": [S2, S0]}, [R, S1]),
    ],
)
def test_an_adapter_on_frozen_experts(top_k, experts, batch):
    layer = gated(top_k).requires_grad_(False)
    layer.experts.adapter = LowRank()
    ragged = place(np.concatenate([TOKENS, TOKENS], axis=1), grid(), batch)[:, 3:]
    check(sw.shard_layer(layer, grid(), experts), ragged.requires_grad_())


@pytest.mark.slow
@pytest.mark.parametrize(("top_k", "batch", "trains"), [(2, S0, True), (5, S1, False), (2, R, True)])
def test_capacity_and_padding_leave_the_one_process_answer(top_k, batch, trains):
    def outcome(placed):
        sw.manual_seed(0)
        layer = gated(top_k, capacity_factor=0.8, shared=nn.Linear(WIDTH, WIDTH), input_jitter=0.2)
        layer.experts.requires_grad_(trains or not placed)
        x = place(padded, line(), [batch], True) if placed else sw.tensor(padded, requires_grad=True)
        y, stats = (sw.shard_layer(layer, line(), BY_EXPERT) if placed else layer)(x, mask)
        assert stats.dropped.item() and not y.numpy()[~mask].any()
        return y, *stats, *sw.grad(y.square().sum() + stats.balance_loss, [x, layer.gate.weight, layer.shared.bias])

    mask = np.arange(4) < np.array([[4], [2]])
    padded = np.where(mask[..., None], TOKENS, np.nan)
    for found, wanted in zip(outcome(True), outcome(False), strict=True):
        assert np.isfinite(wanted.numpy()).all()
        assert_close(found, wanted)


@pytest.mark.slow
def test_input_jitter_reaches_gate_and_experts_and_only_in_training():
    layer, x = sw.shard_layer(gated(input_jitter=0.3), line(), BY_EXPERT), place(TOKENS, line(), [S0])
    values = {name: tensor.numpy() for name, tensor in layer.state_dict().items()}
    sw.manual_seed(5)
    noise = 0.7 + 0.6 * sw.rand(TOKENS.shape).numpy()
    sw.manual_seed(5)
    assert_close(layer(x)[0], expected(values | {"x": TOKENS * noise}, 2)[0])
    assert_close(layer.eval()(x)[0], expected(values | {"x": TOKENS}, 2)[0])


@pytest.mark.parametrize(("batch", "recomputes"), [(S0, True), slow(R, False)])
def test_the_bias_takes_one_step_towards_an_even_load_for_each_training_call(batch, recomputes):
    layer = sw.shard_layer(gated(score="sigmoid", balance_rate=0.125), line(), BY_EXPERT)
    state, x, bias = layer.state_dict(), place(TOKENS, line(), [batch], True), np.zeros(EXPERTS)
    values = {name: tensor.numpy() for name, tensor in state.items()} | {"x": TOKENS}
    for _ in range(3):
        y, _ = sw.recompute(layer, x, stats=False) if recomputes else layer(x, stats=False)
        y.sum().backward()
        wanted, _, load = expected(values | {"balance_bias": bias}, 2, "sigmoid")
        bias = bias + 0.125 * np.sign(load.mean() - load)
        assert_close(y, wanted)
        assert state["balance_bias"].tolist() == bias.tolist() and bias.any()
    with sw.no_grad():
        layer(x)
    layer.eval()(x)
    assert layer.to("bfloat16").balance_bias.dtype == np.float32 and layer.balance_bias.tolist() == bias.tolist()


@pytest.mark.parametrize("experts", [BY_EXPERT, slow(BY_WIDTH)])
def test_replicated_tokens_cost_one_all_reduce(experts):
    shared = nn.Sequential(nn.Linear(WIDTH, 5, bias=False), nn.ReLU(), nn.Linear(5, WIDTH, bias=False))
    placements = experts | {"shared.0.*": [S1], "shared.2.*": [S0]}
    layer = sw.shard_layer(gated(3, shared=shared, **DEEPSEEK), line(), placements)
    x = place(TOKENS[:1, :1], line(), [R])
    for stats in (True, False):
        with sw.no_grad(), sw.trace() as trace:
            y, figures = layer(x, stats=stats)
        assert [(c.kind, c.nbytes) for c in trace.collectives] == if_parallel([("all_reduce", WIDTH * 8)])
        assert y.placements == [R] and (figures is not None) == stats


@pytest.mark.slow
def test_tokens_with_more_choices_than_there_are_ranks_are_gathered():
    layer, x = sw.shard_layer(gated(5), line(), BY_EXPERT), place(TOKENS, line(), [S1], True)
    with sw.trace() as forward:
        y, _ = layer(x, stats=False)
    with sw.trace() as backward:
        y.backward(sw.ones_like(y))
    assert kinds(forward) == if_parallel(["all_gather"] * 3 + ["reduce_scatter"])
    assert kinds(backward) == if_parallel(["all_gather"] + ["reduce_scatter"] * 2)


class Kept(list):
    """The tensors that the tape keeps."""

    scope = object()

    def pack(self, call, saved, inputs):
        self.extend(tensor for tensor, _ in saved[1])


@pytest.mark.parametrize("top_k", [slow(2), 5])
def test_frozen_experts_keep_two_hidden_rows_for_each_choice(top_k):
    layer, kept = sw.shard_layer(gated(top_k).requires_grad_(False), line(), BY_EXPERT), Kept()
    with setting(saved_tensors_hook, kept):
        layer(place(TOKENS, line(), [S0], True), stats=False)
    assert sorted(t.shape[1] for t in set(kept) if t.ndim == 2 and len(t) == 8 * top_k) == [1, HIDDEN, HIDDEN]
    assert not any(t.shape[-1] == WIDTH for t in kept if not isinstance(t, nn.Parameter))


@pytest.mark.slow
def test_zero_splits_frozen_experts():
    layer = sw.shard_layer(gated(3), line())
    layer.experts.requires_grad_(False)
    optimizer = sw.shard_optimizer(optim.AdamW(layer.gate.parameters()), sw.ShardingStage3("x"), model=layer)
    assert len(sw.core.piece_of(layer.experts.up_weight).array) <= -(-EXPERTS // WORLD)
    x, kept = place(TOKENS, line(), [S0], True), Kept()
    check(layer, x)
    optimizer.step()
    with setting(saved_tensors_hook, kept):
        layer(x)
    assert {t for t in kept if t.ndim == 3 and len(t) == EXPERTS} == set(layer.experts.parameters())  # and no copy


@pytest.mark.slow
@pytest.mark.parametrize(("experts", "batch"), [(BY_EXPERT, S0), (BY_WIDTH, R)])
def test_a_16_bit_layer(experts, batch):
    def outcome(dtype):
        x = place(TOKENS, line(), [batch]).astype("bfloat16").astype(dtype).requires_grad_()
        y, _ = layer(x)
        assert y.dtype == dtype
        return [t.astype("float32") for t in (y, *sw.grad(y.square().sum(), x))]

    layer = sw.shard_layer(gated(5, dtype="bfloat16"), line(), experts)
    rounded, mixed = outcome("bfloat16"), outcome("float32")
    layer.requires_grad_(False)
    assert_close(outcome("float32")[1], mixed[1], 1e-6)
    with sw.no_grad():
        assert_close(layer(place(TOKENS, line(), [batch]).astype("bfloat16").astype("float32"))[0], mixed[0], 1e-6)
    layer.to("float32")
    for narrow, found, wanted in zip(rounded, mixed, outcome("float32"), strict=True):
        assert_close(found, wanted, 1e-6)
        assert_close(narrow, wanted, 5e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"score": "tanh"}, "score must be one of"),
        ({"normalize": "no"}, "normalize must be"),
        ({"scale": 0}, "scale must be"),
        ({"groups": 3}, "groups must divide"),
        ({"groups": 2, "top_groups": 3}, "top_groups must be"),
        ({"groups": 8, "top_groups": 1}, "fewer than top_k"),
        ({"shared": 2}, "shared must be a Module"),
        ({"shared_gate": True}, "only with a Module"),
        ({"input_jitter": 1}, "input_jitter must be"),
        ({"balance_rate": -0.1}, "balance_rate must be"),
        ({"shared": nn.Linear(WIDTH, 1, dtype="float64")}, "shaped like x"),
    ],
)
def test_unusable_arguments(options, message):
    with pytest.raises(ValueError, match=f"MoE.*{message}"):
        gated(**options)(TOKENS)

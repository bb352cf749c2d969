"""Whole training steps: their results, their collectives and their local work."""

import numpy as np
import pytest
import train_moe
from support.helpers import WORLD, assert_close, grid, if_parallel, kinds, line

import shardwise as sw
from shardwise import Partial, Replicate, Shard, nn, optim
from shardwise.core import Op
from shardwise.core.dispatch import _dispatch
from shardwise.core.parallel import buckets
from shardwise.core.parallel.reducer import reduce_gradients
from shardwise.nn import functional as F

pytestmark = pytest.mark.ranks

R, P, S0, S1 = Replicate(), Partial(), Shard(0), Shard(1)
SIZE = train_moe.Size(width=16, heads=2, hidden=24, layers=2, context=5, batch=7)
EXPERTS = sw.init_mesh(ep=-1)
BATCHES = np.random.default_rng(0).integers(256, size=(12, SIZE.batch, SIZE.context + 1))


def language_model():
    model = train_moe.build(SIZE, EXPERTS)
    optimizer = optim.AdamW(model.parameters(), lr=0.01)
    return (
        model,
        optimizer,
        lambda batch: train_moe.train_step(model, optimizer, *train_moe.place(batch, EXPERTS))[0],
    )


def test_float64_losses_equal_those_of_one_process():
    sw.set_default_dtype(np.float64)
    plain = train_moe.LanguageModel(SIZE)
    optimizer = optim.AdamW(plain.parameters(), lr=0.01)
    expected = [train_moe.train_step(plain, optimizer, sw.tensor(b[:, :-1]), sw.tensor(b[:, 1:]))[0] for b in BATCHES]
    sw.manual_seed(0)
    *_, step = language_model()
    np.testing.assert_allclose([step(batch) for batch in BATCHES], expected, rtol=0, atol=1e-9)


def test_the_collectives_of_a_step():
    model, _, step = language_model()
    with sw.trace() as trace:
        step(BATCHES[0])
    shared = sum(4 * p.size for name, p in model.named_parameters() if ".experts." not in name)
    layer = [
        ("all_gather", 8 * train_moe.EXPERTS),
        ("all_to_all", None),
        ("all_to_all", None),
        *[("all_reduce", 4)] * 2,
    ]
    loss, backward = [("all_reduce", 4)] * 2, [("all_to_all", None)] * 2 * SIZE.layers
    update = [("all_reduce", shared), ("all_reduce", 8)]  # the one bucket, and the norm of the experts' gradients
    found = [(c.kind, None if c.kind == "all_to_all" else c.nbytes) for c in trace.collectives]
    assert found == if_parallel(layer * SIZE.layers + loss + backward + update)
    routed = SIZE.batch * SIZE.context * 2 * SIZE.width
    assert all(np.prod(c.shape) <= routed for c in trace.collectives if c.kind == "all_to_all")


def test_later_steps_have_no_plan_miss():
    _, optimizer, step = language_model()
    step(BATCHES[0])
    before = _dispatch.plan_misses()
    for batch in BATCHES[1:4]:
        optimizer.lr *= 0.9
        step(batch)
    assert _dispatch.plan_misses() == before


def test_backward_works_on_local_shapes(monkeypatch, request):
    seen = []

    def spying(kernel):
        def spy(*arguments):
            seen.extend(argument.shape for argument in arguments if isinstance(argument, np.ndarray))
            return kernel.function(*arguments)

        return kernel if kernel.returns else kernel._replace(function=spy)

    for op in [getattr(sw.ops, name) for name in dir(sw.ops)]:
        if isinstance(op, Op):
            monkeypatch.setattr(op, "kernels", {key: spying(kernel) for key, kernel in op.kernels.items()})
            op.forget_plans()
            request.addfinalizer(op.forget_plans)
    model, *_ = language_model()
    ids, targets = train_moe.place(BATCHES[0], EXPERTS)
    loss = train_moe.training_loss(*model(ids), targets)
    seen.clear()
    loss.backward()
    of_experts = {shape for shape in seen if sorted(shape[1:]) == [SIZE.width, SIZE.hidden]}
    assert of_experts == {p.to_local().shape for p in model.parameters() if p.ndim == 3}
    batch_lengths = [s[0] for s in seen if s not in of_experts and (len(s) > 2 or s[1:] == (SIZE.context,))]
    assert len(batch_lengths) > 50
    assert set(batch_lengths) == {ids.to_local().shape[0]}


def test_gradients_stay_partial_across_micro_batches_and_are_reduced_once():
    layer = sw.shard_layer(nn.Linear(3, 2), line())
    optimizer, start = optim.SGD(layer.parameters(), lr=1), layer.bias.numpy()
    with sw.trace() as trace:
        for _ in range(3):
            y = layer(sw.ones((5, 3), mesh=line(), placements=[S0]))
            y.backward(sw.ones_like(y))
        assert layer.bias.grad.placements == [P]
        optimizer.step()
    assert [(c.kind, c.nbytes) for c in trace.collectives] == if_parallel([("all_reduce", 4 * 8)])
    assert_close(layer.bias, start - 15, 1e-6)


def test_buckets_are_capped(monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 100)
    leaves = [sw.zeros(length, mesh=line(), requires_grad=True) for length in (10, 10, 10, 40, 1)]
    for value, leaf in enumerate(leaves):
        leaf.grad = sw.full(leaf.shape, float(value), mesh=line(), placements=[P])
    with sw.trace() as trace:
        reduce_gradients(leaves)
    assert [c.nbytes for c in trace.collectives] == if_parallel([80, 40, 160, 4])
    assert [(leaf.grad.placements, leaf.grad.to_local().mean().item()) for leaf in leaves] == [
        ([R], v) for v in range(5)
    ]


def mlp_after_training(hidden, shard, batch_placements=None):
    sw.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, hidden), nn.GELU(), nn.Linear(hidden, 3)).to(np.float64)
    optimizer = optim.AdamW(model.parameters(), lr=0.1)
    for step in range(4):
        if step == 1:  # after the optimizer has state, which must follow
            shard(model)
        placed = {"mesh": grid(), "placements": batch_placements} if batch_placements and step else {}
        model(sw.randn((5, 4), dtype=np.float64, **placed)).square().mean().backward()
        optim.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    return model


def by_function(name, layer, mesh):
    if name == "0":
        layer.weight = sw.shard_tensor(layer.weight, mesh, [S0, S1])


@pytest.mark.parametrize("hidden", [7, 1])
@pytest.mark.parametrize(
    "shard_fn", [None, {"0.weight": {"b": S1}, "0.bias": {"b": S0}, "2.weight": {"b": S0}}, by_function, "none"]
)
def test_an_mlp_trains_alike_however_it_is_placed(hidden, shard_fn):
    expected = mlp_after_training(hidden, lambda model: None)
    model = mlp_after_training(hidden, lambda m: shard_fn == "none" or sw.shard_layer(m, grid(), shard_fn), [S0, R])
    for found, wanted in zip(model.parameters(), expected.parameters(), strict=True):
        assert_close(found, wanted)
    if shard_fn is by_function:
        assert [p.placements for p in model.parameters()] == [[S0, S1], [R, R], [R, R], [R, R]]


def test_a_tensor_parallel_block_costs_one_all_reduce_each_way():
    up, down = (
        sw.randn(shape, mesh=line(), placements=[p], requires_grad=True) for shape, p in [((8, 24), S1), ((24, 8), S0)]
    )
    x = sw.randn((4, 8), mesh=line(), requires_grad=True)
    with sw.trace() as trace:
        h = x
        for _ in range(3):
            h = F.layer_norm(h + F.gelu(h @ up) @ down)
        h.sum().backward()
        reduce_gradients([x, up, down])
    assert kinds(trace) == if_parallel(["all_reduce"] * 6)


def test_clipping_spans_meshes():
    meshes = [sw.ProcessMesh([0]), sw.ProcessMesh([WORLD - 1])]
    leaves = [sw.zeros(1, mesh=mesh, requires_grad=True) for mesh in meshes] + [sw.zeros(1, requires_grad=True)]
    for leaf, slope in zip(leaves, (3, 4, 12), strict=True):
        (leaf * slope).sum().backward()
    assert optim.clip_grad_norm_(leaves, 1.3).item() == 13
    assert_close(sw.concat([sw.reshard(leaf.grad, line(), [R]) for leaf in leaves]), [0.3, 0.4, 1.2], 1e-6)

"""Deep Gradient Compression against the paper's algorithm, run for all ranks in NumPy."""

import numpy as np
import pytest
from support import formulas
from support.helpers import RANK, WORLD, assert_close, grid, if_parallel, line, place

import shardwise as sw
from shardwise import Partial, Replicate, Shard, nn, ops, optim

pytestmark = pytest.mark.ranks

SHAPE = (128, 130)
SIZE = SHAPE[0] * SHAPE[1]


def compress(v, sparsity, step=0, **options):
    u, v = sw.zeros(v.shape), sw.tensor(v, np.float32)
    return ops.dgc_(u, v, sw.zeros(v.shape), current_step=step, nranks=1, sparsity=sparsity, **options)


@pytest.mark.parametrize(
    "values",
    [
        np.random.default_rng(0).standard_normal(1000),
        np.random.default_rng(0).integers(-2, 3, 1000),
        1 + np.random.default_rng(0).permutation(1000) * 2.0**-23,
        np.r_[np.zeros(997), 1e-45, -np.inf, 1e38],
    ],
)
@pytest.mark.parametrize(("sparsity", "k"), [(1, 1), (0.999, 1), (0.75, 250), (1e-9, 1000)])
def test_selection_is_exact_and_ties_go_to_the_lower_index(values, sparsity, k):
    values = values.astype(np.float32)
    result = compress(values, [sparsity])
    _, rest, indices, chosen = formulas.dgc(np.zeros_like(values), values, 0, 0, False, k)
    assert [x.tolist() for x in (*result.encode_grad, result.v_out, result.k)] == [
        indices.tolist(),
        chosen.tolist(),
        rest.tolist(),
        [k],
    ]


def test_the_ramp_and_counting_in_float32():
    ramp = {"sparsity": [0.5, 0.9, 0.999], "rampup_begin_step": 2, "rampup_step": 6}
    assert [compress(np.ones(30), step=step, **ramp).k.item() for step in (2, 3, 4, 5, 6, 99)] == [15, 15, 3, 3, 1, 1]
    assert compress(np.ones(100_000), [0.999]).k.item() == 99
    assert compress(np.array([1, np.nan, np.inf]), [1]).encode_grad[0].tolist() == [1]


def test_regularization_by_sign_while_inactive():
    grad, state = sw.tensor([1.0, 1, 1]), [sw.ones(3), sw.ones(3)]
    options = {"rampup_begin_step": 1, "regular_coeff": 0.5, "regular_type": 1}
    ops.dgc_(*state, grad, sw.tensor([-7.0, 0, 7]), current_step=0, nranks=4, **options)
    assert [x.tolist() for x in (grad, *state)] == [[3.5, 4, 4.5], [1] * 3, [1] * 3]


@pytest.mark.parametrize(("step", "velocity"), [(0, 1.5), (5, 1)])
def test_the_master_is_updated_in_both_phases(step, velocity):
    half, wide = [sw.full(2, x, dtype=np.float16) for x in (1, 2)], [sw.ones(2), sw.ones(2)]
    counters = {"current_step_tensor": step, "nranks_tensor": 2, "rampup_begin_step": 5}
    ops.dgc_momentum_(*half, wide[0], 2.0**-20, wide[1], mu=0.5, multi_precision=True, **counters)
    assert [x.tolist()[0] for x in half + wide] == [1, 1, velocity, 1 - velocity * 2.0**-20]


def terms_of(step, count):
    return np.random.default_rng(step).standard_normal((count, *SHAPE)).astype(np.float32) / 64


def simulated(steps, ranks, use_nesterov=False, weight_decay=0, clip_norm=None):
    param, u, v = np.ones(SHAPE), np.zeros((ranks, *SHAPE)), np.zeros((ranks, *SHAPE))
    for step in range(steps):
        terms = terms_of(step, ranks).astype(float)
        if step < 2:
            g = formulas.clipped(terms.sum(0), clip_norm) + weight_decay * param
            param, u[:] = formulas.momentum_(param, g, u[0], 0.1, 0.9, use_nesterov).values()
            continue
        total = np.zeros(SIZE)
        for rank, term in enumerate(terms):
            g = ranks * formulas.clipped(term, clip_norm and clip_norm / ranks**0.5) + weight_decay * param
            u[rank], v[rank], indices, values = formulas.dgc(
                u[rank], v[rank], g, 0.9, use_nesterov, 4160 if step < 4 else 16
            )
            total[indices] += values
        param = param - 0.1 * total.reshape(SHAPE) / ranks
    return param


def make(mesh, **options):
    param = sw.ones(SHAPE, mesh=mesh, requires_grad=True)
    return param, optim.DGCMomentum([param], 0.1, 0.9, 2, 4, [0.75, 0.999], **options)


def run(param, optimizer, steps):
    """The last mesh axis holds the terms of each gradient."""
    mesh = param.process_mesh
    for step in steps:
        term = terms_of(step, mesh.shape[-1])[mesh.get_rank_by_dim_and_process_id(-1, RANK)]
        param.grad = sw.dtensor_from_local(term, mesh, [Replicate()] * (mesh.ndim - 1) + [Partial()])
        optimizer.step()
        if step >= 2:
            assert_close(param.grad.to_local(), term, 0)


@pytest.mark.parametrize("options", [{}, {"use_nesterov": True, "weight_decay": 0.01, "clip_norm": 0.5}])
@pytest.mark.parametrize("mesh", [line(), grid()])
def test_the_optimizer_follows_the_paper(mesh, options):
    param, optimizer = make(mesh, **options)
    run(param, optimizer, range(7))
    assert_close(param, simulated(7, mesh.shape[-1], **options), 1e-5)


def test_only_the_selected_entries_travel_and_experts_are_left_alone():
    def step_of(make_optimizer):
        sw.manual_seed(0)
        model = nn.ModuleList([nn.Linear(128, 256, bias=False), nn.MoE(256, 64, 2)])
        sw.shard_layer(model, line(), {"*.experts.*": [Shard(0)]})
        model[1](model[0](sw.randn((8, 128), mesh=line(), placements=[Shard(0)])))[0].sum().backward()
        with sw.trace() as trace:
            make_optimizer(model.parameters(), 0.1, 0.9).step()
        return [(c.kind, c.nbytes) for c in trace.collectives], [p.numpy() for p in model[1].parameters()]

    (sparse, others), (dense, expected) = step_of(optim.DGCMomentum), step_of(optim.SGD)
    assert sparse == if_parallel([("all_reduce", 4 * 512), ("all_gather", 8 * 32)])
    assert dense == if_parallel([("all_reduce", 4 * (512 + 128 * 256))])
    for found, wanted in zip(others, expected, strict=True):
        assert_close(found, wanted, 1e-6)


def as_arrays(state):
    if isinstance(state, dict):
        return {key: as_arrays(value) for key, value in state.items()}
    return state.numpy() if isinstance(state, sw.Tensor) else state


@pytest.mark.parametrize("stop", [1, 2, 5])
def test_resuming_is_exact(stop):
    (param, optimizer), (resumed, other) = make(line()), make(line())
    run(param, optimizer, range(stop))
    resumed.assign(param)
    other.load_state_dict(as_arrays(optimizer.state_dict()))
    run(param, optimizer, range(stop, 7))
    run(resumed, other, range(stop, 7))
    assert_close(resumed, param, 0)


def test_another_number_of_ranks_loses_no_gradient():
    param = sw.zeros(SHAPE, mesh=line(), requires_grad=True)
    optimizer = optim.DGCMomentum([param], lr=1, momentum=0)
    run(param, optimizer, range(2, 5))
    alone = sw.tensor(param.numpy(), requires_grad=True)
    flushing = optim.DGCMomentum([alone], lr=1, momentum=0)
    flushing.load_state_dict(as_arrays(optimizer.state_dict()))
    flushing.param_groups[0]["sparsity"], alone.grad = [1e-9], sw.zeros(SHAPE)
    flushing.step()
    assert_close(alone, -sum(terms_of(step, WORLD).sum(0) for step in range(2, 5)), 1e-6)


def test_state_follows_a_parameter_that_is_placed_later():
    layer = nn.Linear(*SHAPE)
    optimizer = optim.DGCMomentum(layer.parameters(), 0.1)
    u = optimizer.state_dict()["state"]["0"]["u"]
    sw.shard_layer(layer, line())
    layer(place(np.ones((5, 128), np.float32), line(), [Shard(0)])).sum().backward()
    optimizer.step()
    assert u.shape == (WORLD, *SHAPE) and u.numpy().any()


@pytest.mark.parametrize(
    "options",
    [
        *({"sparsity": bad} for bad in ([], [0], [1.5], [float("nan")], 0.999)),
        *({"rampup_begin_step": -1}, {"rampup_step": 0}, {"clip_norm": 0}, {"momentum": 1}),
    ],
)
def test_arguments_are_validated(options):
    with pytest.raises(ValueError, match=f"DGCMomentum.*{next(iter(options))} must"):
        optim.DGCMomentum([sw.ones(2, requires_grad=True)], 0.1, **options)


@pytest.mark.parametrize(("dtype", "warns"), [("float32", False), ("float64", True)])
def test_having_nothing_to_compress_is_not_silent(dtype, warns, caplog):
    param = sw.ones(SHAPE, dtype=dtype, mesh=line(), requires_grad=True)
    param.sum().backward()
    optim.DGCMomentum([param], 0.1).step()
    assert ("saves no traffic" in caplog.text) == (warns and RANK == 0)


def test_what_would_undo_the_compression_is_refused():
    param, optimizer = make(line())
    with pytest.raises(ValueError, match="give that a clip_norm"):
        optim.clip_grad_norm_([param], 1)
    with pytest.raises(ValueError, match="ZeRO"):
        sw.shard_optimizer(optimizer, sw.ShardingStage1("x"))
    plain = optim.SGD([param], 0.1)
    assert optim.clip_grad_norm_(plain.param_groups[0]["params"], 1).item() == 0

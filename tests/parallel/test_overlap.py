"""Buckets that are sent during forward and backward, and collectives between machines."""

import numpy as np
import pytest
from support.helpers import WORLD, assert_close, line
from support.launching import THROUGH_MPI, run_python, succeeds

import shardwise as sw
from shardwise import Shard, nn, optim
from shardwise.core.parallel import buckets
from shardwise.dist import Piece, Tiling, all_gather, all_reduce, reduce_scatter
from shardwise.dist.comm.collectives import Pending
from shardwise.dist.runtime.world import current_transport

STAGES = [None, sw.ShardingStage1, sw.ShardingStage2, sw.ShardingStage3]
WIDTH, DEPTH = 7, 6
BUCKET = 2 * (WIDTH + 1) * WIDTH * 8  # two layers


class Tower(nn.Module):
    def __init__(self):
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH, dtype=np.float64) for _ in range(DEPTH))

    def forward(self, x, order=range(DEPTH)):
        for index in order:
            x = self.layers[index](x).tanh()
        return x.square().mean()


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(buckets, "_SMALLEST_BUCKET_BYTES", BUCKET)


def trainer(stage, mesh):
    sw.manual_seed(0)
    model = Tower() if mesh is None else sw.shard_layer(Tower(), mesh)
    optimizer = sw.shard_optimizer(optim.AdamW(model.parameters(), lr=0.05), stage and stage("x"))

    def step(*passes, evaluate=False):
        for order in passes:
            x = sw.randn((5, WIDTH), dtype=np.float64, mesh=mesh, placements=mesh and [Shard(0)])
            model(x, order).backward()
        if evaluate:
            with sw.no_grad():
                model(x)
        norm = optim.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        return norm.item()

    return model, step


@pytest.mark.ranks
@pytest.mark.parametrize("stage", STAGES)
def test_steps_that_defy_the_prediction_give_the_one_process_result(stage):
    def history(stage, mesh):
        (model, step), rng, norms = trainer(stage, mesh), np.random.default_rng(0), []
        for number in range(14):
            if rng.random() < 0.5 or not number:  # or else the step repeats the one before
                passes = [rng.integers(DEPTH, size=rng.integers(1, 9)).tolist() for _ in range(rng.integers(1, 4))]
            norms.append(step(*passes, evaluate=number % 5 == 3))
            if number == 6:
                model.layers[2].weight.assign(0.1)
        return norms, model

    (norms, model), (expected_norms, expected) = history(stage, line()), history(None, None)
    assert_close(sw.tensor(norms, np.float64), expected_norms)
    for found, wanted in zip(model.parameters(), expected.parameters(), strict=True):
        assert_close(found, wanted)


@pytest.mark.ranks
@pytest.mark.skipif(WORLD == 1, reason="nothing is sent")
@pytest.mark.parametrize("stage", STAGES)
def test_a_repeated_step_sends_each_gradient_once_in_buckets(stage):
    (_, step), overlaps = trainer(stage, line()), current_transport.get().overlaps
    passes = [range(DEPTH)] * (1 if stage in STAGES[2:] else 2)
    for _ in range(3):
        with sw.trace() as trace:
            step(*passes)
    sent = [c for c in trace.collectives if c.kind in ("all_reduce", "reduce_scatter") and c.nbytes > 8]
    assert [c.nbytes for c in sent] == ([BUCKET] * 3 if overlaps or stage in STAGES[2:] else [3 * BUCKET])
    assert {c.overlapped for c in sent} == {overlaps}
    if stage is sw.ShardingStage3:  # the first layer's weight is not read again, and the last one's twice in a row
        gathers = [c for c in trace.collectives if c.kind == "all_gather"]
        assert len(gathers) <= 7 and sum(np.prod(c.shape) for c in gathers) == 3 * BUCKET / 8 + 5 * WIDTH**2


@pytest.mark.ranks
@pytest.mark.parametrize("stage", STAGES)
def test_a_backward_pass_that_raises_changes_no_gradient(stage):
    model, step = trainer(stage, line())
    step(range(DEPTH))
    x = sw.ones((5, WIDTH), dtype=np.float64, mesh=line(), placements=[Shard(0)])
    loss = model(x)
    x.assign(0)  # which only the first layer's gradient reads
    with pytest.raises(RuntimeError, match="overwritten"):
        loss.backward()
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.ranks
def test_a_warm_up_by_another_optimizer_leaves_dgc_the_terms():
    model = sw.shard_layer(Tower(), line())
    warm_up, dgc = optim.SGD(model.parameters(), 0.1), optim.DGCMomentum(model.parameters(), 0.1)
    x = sw.ones((5, WIDTH), dtype=np.float64, mesh=line(), placements=[Shard(0)])
    for optimizer in (warm_up, dgc):
        model(x).backward()
        assert model.layers[1].weight.grad.placements == [sw.Partial()]
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.ranks
def test_a_parameter_that_changes_after_it_was_prefetched_is_read_anew():
    model, step = trainer(sw.ShardingStage3, line())
    step(range(DEPTH))
    x = model.layers[0](sw.ones((2, WIDTH), dtype=np.float64, mesh=line()))
    model.layers[1].weight.assign(0)
    assert_close(model.layers[1](x)[0], model.layers[1].bias)


@pytest.mark.ranks
@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("dtype", ["f4", "i8", "bfloat16"])
@pytest.mark.parametrize("length", [0, 1, 6, 3000])  # the last is too long to travel with the headers
def test_collectives_of_a_group_in_any_order(length, dtype, background):
    group, rank, pending = tuple(np.roll(range(WORLD), 1)[::-1].tolist()), sw.get_rank(), Pending()
    terms = np.random.default_rng(0).integers(9, size=(WORLD, length)).astype(getattr(sw, dtype, dtype))
    subject, place = Piece(None, Tiling.of(None, (length,)), terms.dtype), group.index(rank)
    parts, options = np.array_split(terms.sum(0), WORLD), {"pending": pending} if background else {}
    total = all_reduce(terms[rank], group, subject, **options)
    whole = all_gather(terms[rank], [length] * WORLD, group, subject, **options)
    part = reduce_scatter(terms[rank], [len(part) for part in parts], group, subject, **options)
    pending.wait()
    assert np.array_equal(total, terms.sum(0)) and np.array_equal(part, parts[place])
    assert np.array_equal(whole, terms[list(group)].ravel())


@pytest.mark.ranks
@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_a_reshard_repeats_alike_while_one_rank_traces_it(dtype):
    placements = [sw.Partial(), sw.Replicate(), Shard(0), Shard(1)]
    for turn, value in enumerate(np.arange(4 * 10).reshape(4, 5, 2).astype(dtype)):
        with sw.trace() if (turn, sw.get_rank()) == (2, 0) else sw.no_grad():
            for source in placements:
                x = sw.shard_tensor(value, line(), [source])
                for target in placements:
                    assert np.array_equal(sw.reshard(x, line(), [target]).numpy(), value)


def test_between_machines(mpi):
    check = "from shardwise.dist.runtime.world import current_transport as t; assert t.get().overlaps"
    program = f"import pytest, sys; {check}; sys.exit(pytest.main([{__file__!r}, '-x', '-m', 'ranks']))"
    succeeds("-c", program, ranks=3, env=THROUGH_MPI, timeout=300)


@pytest.mark.parametrize("env", [{}, THROUGH_MPI], ids=["shared memory", "mpi"])
def test_a_repeated_reshard_is_still_guarded(env):
    program = """
import shardwise as sw
x = sw.ones(4, mesh=sw.init_mesh(x=-1), placements=[sw.Shard(0)])
for turn in range(4): (x + x if turn == 3 and sw.get_rank() else x).numpy()
"""
    result = run_python("-c", program, ranks=2, timeout=120, env=env, warm=True)
    assert result.returncode == 1 and "all_gather of float32[4]" in result.stderr, result.stderr

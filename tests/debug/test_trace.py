"""What a trace says of each collective, its table and timeline, and strict mode."""

import gc
import json
import sys
import weakref

import numpy as np
import pytest
from support.helpers import RANK, WORLD, grid, line

import shardwise as sw
from shardwise import Partial, Replicate, Shard, nn, optim
from shardwise.nn import functional as F

pytestmark = pytest.mark.ranks

parallel = pytest.mark.skipif(WORLD == 1, reason="one rank communicates nothing")


def here(offset=0):
    return f"{__file__}:{sys._getframe(1).f_lineno + offset}"


def split(shape, dim, **options):
    return sw.randn(shape, mesh=line(), placements=[Shard(dim)], **options)


@parallel
def test_each_collective_has_its_cause():
    x, w = split((48, 12), 0), split((12, 12), 1, requires_grad=True)
    layer = sw.shard_layer(nn.Linear(12, 1, bias=False), line())
    optimizer = optim.SGD(layer.parameters(), 0.1)
    with sw.trace() as trace:
        y, first = x @ w, here()
        loss = layer(y).mean()
        loss.backward()
        optimizer.step()
        sw.reshard(x, line(), [Shard(1)])
        x.numpy()
        sw.barrier()
    found = [(c.op, c.kind, c.before, c.after, c.implicit, c.axes) for c in trace.collectives]
    assert found == [
        ("matmul", "all_gather", [Shard(1)], [Replicate()], True, ("x",)),
        ("mean", "all_reduce", [Partial()], [Replicate()], False, ("x",)),
        ("backward", "reduce_scatter", [Partial()], [Shard(1)], False, ("x",)),
        ("Optimizer.step", "all_reduce", [Partial()], [Replicate()], False, ("x",)),
        ("reshard", "all_to_all", [Shard(0)], [Shard(1)], False, ("x",)),
        ("a read or assign", "all_gather", [Shard(0)], [Replicate()], False, ("x",)),
        ("barrier", "barrier", None, None, False, ()),
    ]
    assert trace.collectives[0].source == first
    assert all(0 < c.waited < c.seconds for c in trace.collectives)


@parallel
def test_the_table_adds_up_a_line():
    x = split((WORLD * 4, 64), 0)
    with sw.trace() as outer, sw.trace() as inner:
        for _ in range(3):
            _, source = sw.reshard(x, line(), [Replicate()]), here()
    heading, row, total = (text.split() for text in str(outer).splitlines())
    assert heading == ["source", "op", "collective", "axes", "from", "to", "calls", "bytes", "ms", "waiting"]
    assert source.endswith(row[0]) and row[1:9] == ["reshard", "all_gather", "x", "[S(0)]", "[R]", "3", "3.0", "KiB"]
    assert total == ["all", *row[6:]] and str(inner) == str(outer)


@pytest.mark.skipif(WORLD != 4, reason="it needs two axes")
def test_each_step_of_a_move_has_its_own_placements():
    x = sw.ones((4, 4), mesh=grid(), placements=[Partial(), Shard(1)])
    with sw.trace() as trace:
        sw.reshard(x, grid(), None)
    assert [(c.axes, c.before, c.after) for c in trace.collectives] == [
        (("a",), [Partial(), Shard(1)], [Replicate(), Shard(1)]),
        (("b",), [Replicate(), Shard(1)], [Replicate(), Replicate()]),
    ]


def test_the_timeline_has_all_ranks_on_one_clock(shared_folder):
    x = split((9, 3), 0)
    with sw.trace() as trace:
        x.sum(), x.numpy()
    trace.save_timeline(shared_folder / "timeline.json")
    events = json.loads((shared_folder / "timeline.json").read_text())["traceEvents"]
    assert [e["args"]["name"] for e in events if e["ph"] == "M"] == [f"rank {rank}" for rank in range(WORLD)]
    assert min(e["ts"] for e in events) == 0 <= min(e["dur"] for e in events)
    for rank in range(WORLD):
        own = [e for e in events if e["pid"] == rank and e["name"].startswith("all_")]
        assert [e["args"]["op"] for e in own] == ["sum", "a read or assign"] * (WORLD > 1)
    assert len(trace.collectives) == 2 * (WORLD > 1)
    with pytest.raises(FileNotFoundError, match="save_timeline"):
        trace.save_timeline(shared_folder / "absent" / "timeline.json")


@parallel
@pytest.mark.parametrize(
    "work",
    [
        lambda x, w: x @ w,
        lambda x, w: x + sw.reshard(x, line(), [Shard(1)]),
        lambda x, w: sw.reshard(x, line(), [Partial()]).exp(),
        lambda x, w: sw.reshard(x, line(), [Partial()]).var(0),
        lambda x, w: F.scaled_dot_product_attention(x, x, x),
        lambda x, w: sw.split(x, 2),
        lambda x, w: sw.roll(x, 1, 0),
    ],
)
def test_strict_refuses_an_implicit_reshard_and_loses_nothing(work):
    x, w = split((48, 12), 0), split((12, 12), 1)
    with pytest.raises(ValueError, match=r"\w+\(\w=float32.*would move a .* strict; reshard"), sw.trace(strict=True):
        work(x, w)
    np.testing.assert_allclose((x @ w).numpy(), x.numpy() @ w.numpy(), atol=1e-4)


def test_strict_lets_a_whole_step_through():
    mesh, x = line(), split((12, 8), 0)
    moe = sw.shard_layer(nn.MoE(8, 8, 4), mesh, {"experts.*": [Shard(0)]})
    head = sw.shard_layer(nn.Linear(8, 24, bias=False), mesh, {"weight": [Shard(1)]})
    parameters = [*moe.parameters(), *head.parameters()]
    with sw.trace(strict=True) as trace:
        y, stats = moe(x)
        logits = F.layer_norm(head(sw.reshard(y, mesh, None)))
        (F.cross_entropy(logits, np.arange(12)) + stats.balance_loss + F.softmax(logits).max()).backward()
        optim.clip_grad_norm_(parameters, 1.0)
        optim.AdamW(parameters).step()
    assert WORLD == 1 or {"mix_experts", "backward of combine", "clip_grad_norm_"} <= {c.op for c in trace.collectives}


def test_only_rank_0_draws(capsys):
    x = split(5, 0)
    with sw.trace() as trace:
        sw.visualize(x)
    assert bool(capsys.readouterr().out) == (RANK == 0) and not trace.collectives


def test_a_trace_keeps_no_tensor_alive():
    def work():
        x = split(6, 0)
        x.sum()
        return weakref.ref(x)

    gc.disable()
    try:
        with sw.trace():
            work()  # a first call also makes plans
            assert work()() is None
    finally:
        gc.enable()

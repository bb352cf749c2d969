"""The MoE primitives on their own, against loops."""

import numpy as np
import pytest
from support.helpers import RANK, WORLD, all_placements, assert_close, grid, kinds, line, place

import shardwise as sw
from shardwise import Shard, ops

pytestmark = pytest.mark.ranks

IDS = np.random.default_rng(0).integers(-1, 5, (3, 5, 2))


@pytest.mark.parametrize("dtype", [np.int8, np.int64])
def test_counting_ordering_and_pruning_on_any_layout(dtype):
    flat, quotas = IDS.ravel().tolist(), np.array([2, 0, 100, 3, 1, 7])
    kept = [e if e >= 0 and flat[:i].count(e) < quotas[e] else -1 for i, e in enumerate(flat)]
    for placements in all_placements(grid(), 3):
        ids = place(IDS.astype(dtype), grid(), placements)
        counts = ops.number_count(ids, 6)
        assert counts.tolist() == [flat.count(e) for e in range(6)]
        assert ops.number_count(ids, 2).tolist() == counts.tolist()[:2]
        positions = ops.assign_pos(ids, counts.cumsum(), counts.sum())
        assert positions.tolist() == [i for e in range(6) for i, chosen in enumerate(flat) if chosen == e]
        pruned = ops.prune_gate_by_capacity(ids, place(quotas, grid(), [Shard(0)] * 2), 3, 2)
        assert (pruned.dtype, pruned.shape, pruned.numpy().ravel().tolist()) == (dtype, IDS.shape, kept)


def test_pruning_moves_only_counts():
    ids = place(np.arange(6000).reshape(2, -1) % 3, line(), [Shard(1)])
    with sw.trace() as trace:
        pruned = ops.prune_gate_by_capacity(ids, np.array([5, 5, 5]), 3, 1)
    assert pruned.to_local().shape == (2, 3000 // WORLD)
    assert sum(collective.nbytes for collective in trace.collectives) <= 2 * 3 * 8


def test_limiting():
    counts, capacity = np.random.default_rng(1).integers(0, 6, (4, 3)), np.array([0, 7, 99])
    expected = np.clip(capacity - (counts.cumsum(0) - counts), 0, counts)
    assert ops.limit_by_capacity(place(counts, line(), [Shard(0)]), capacity, 4).tolist() == expected.tolist()


def test_nothing_to_route():
    none = place(np.zeros((0, 2), int), line(), [Shard(0)])
    assert ops.assign_pos(none, ops.number_count(none, 3).cumsum(), 0).shape == (0,)
    assert ops.prune_gate_by_capacity(none, np.ones(3, int), 3, 1).shape == (0, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ids: ops.assign_pos(ids, [1, 2, 3], 3), "assign_pos.*disagree with x"),
        (lambda ids: ops.assign_pos(ids, [2, 2, 3], 4), "disagree with x"),
        (lambda ids: ops.assign_pos(ids, [2, 2], 2), "expert 2 is out of range"),
        (lambda ids: ops.prune_gate_by_capacity(ids, [1, 1], 2, 1), "prune_gate_by_capacity.*out of range"),
        (lambda ids: ops.prune_gate_by_capacity(ids, [1, -1, 1], 3, 1), "must not be negative"),
        (lambda ids: ops.limit_by_capacity(ids - 1, [1], 3), "must not be negative"),
        (lambda ids: ops.limit_by_capacity(ids, [1, 1], 2), "for each of n_worker"),
        (lambda ids: ops.number_count(ids, 2**40), r"between 0 and 2\*\*28"),
    ],
)
def test_bad_counts_raise_on_every_rank(call, message):
    with pytest.raises((IndexError, ValueError), match=message):
        call(place(np.array([0, 0, 2]), line(), [Shard(0)]))


def exchange_case(mesh, experts=2):
    """Row values that spell (source, destination, expert, number), in the order of either side."""
    size, me = mesh.size, mesh.process_ids.index(RANK)
    counts = np.random.default_rng(size).integers(0, 3, (size, size, experts))
    counts[0], counts[:, -1, -1] = 0, 0

    def rows(blocks):
        return np.array([(*block, n) for block in blocks for n in range(counts[block])], float).reshape(-1, 4)

    tokens = rows([(me, d, e) for d in range(size) for e in range(experts)])
    routed = rows([(s, me, e) for e in range(experts) for s in range(size)])
    return tokens, routed, counts[me].ravel(), counts[:, me].ravel()


@pytest.mark.parametrize("group", [None, grid()["b"]])
def test_scatter_and_gather_are_inverses_and_each_others_gradient(group):
    tokens, routed, *counts = exchange_case(group or line())
    for op, source, target in [(ops.global_scatter, tokens, routed), (ops.global_gather, routed, tokens)]:
        x = sw.tensor(source, requires_grad=True)
        y = op(x, *counts, group=group)
        assert_close(y, target, 0)
        with sw.trace() as trace:
            y.backward(3 * target)
        assert_close(x.grad, 3 * source, 0)
        assert set(kinds(trace)) <= {"all_to_all"}


def moved_one(counts):
    return counts + np.eye(len(counts), dtype=int)[0]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, local, remote: (x, local - 5, remote), "negative"),
        (lambda x, local, remote: (x, local, remote - 5), "negative"),
        (lambda x, local, remote: (x, moved_one(local), remote), "rows, but local_count sums to"),
        (lambda x, local, remote: (x, local, moved_one(remote)), "all-to-all of local_count"),
        (lambda x, local, remote: (x, local[:-1], remote), "of one length"),
        (lambda x, local, remote: (x, local * 1.0, remote), "must be integers"),
        (lambda x, local, remote: (x.ravel(), local, remote), r"must be \[rows, width\]"),
        *[(lambda x, local, remote: (x[:, 1:], local, remote), "differ in the width")] * (WORLD > 1),
        *[(lambda x, local, remote: (x.astype(int), local, remote), "differ in the dtype")] * (WORLD > 1),
    ],
)
def test_one_ranks_fault_raises_on_all(spoil, message):
    tokens, _, *counts = exchange_case(line())
    with pytest.raises(ValueError, match=f"global_scatter.*{message}"):
        ops.global_scatter(*(spoil(tokens, *counts) if RANK == WORLD - 1 else (tokens, *counts)))

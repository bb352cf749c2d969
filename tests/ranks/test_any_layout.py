"""Any placements give the one-process result."""

import numpy as np
import pytest
from helpers import (
    RANK,
    WORLD,
    all_placements,
    assert_close,
    grid,
    if_parallel,
    kinds,
    line,
    place,
    require_one_process_outcome,
)

import shardwise as sw
from shardwise import Partial, Replicate, Shard
from shardwise.nn import functional as F

R, P, S0, S1 = Replicate(), Partial(), Shard(0), Shard(1)


CASES = [
    pytest.param(op, sample, id=f"{op.name}-{index}")
    for op in (getattr(sw.ops, name) for name in dir(sw.ops))
    for index, sample in enumerate(op.samples)
]


@pytest.mark.parametrize(("op", "sample"), CASES)
def test_values_and_gradients_of_every_op(op, sample):
    require_one_process_outcome(op, sample)


def split(array, dim=0, **options):
    return sw.shard_tensor(np.asarray(array, np.float64), line(), [Shard(dim)], **options)


def test_means_use_the_global_count():
    assert split(np.arange(9).reshape(3, 3)).mean().item() == 4
    assert split([[1, 2, 3, 4]]).mean().item() == 2.5
    x = split(np.arange(1, 13).reshape(3, 4), requires_grad=True)
    loss = F.mse_loss(x, np.zeros((3, 4)))
    loss.backward()
    assert_close(loss, 650 / 12)
    assert_close(x.grad[0, 0], 1 / 6)


def test_extremes_with_empty_shards():
    assert split([-3]).max().item() == -3
    assert split([[10, 5, 3, 8], [1, 2, 9, 4]], 1).argmax(1).tolist() == [0, 2]
    x = split([1, 2, np.nan])
    assert bool((x != x).any())
    assert np.isnan(x.max().item())


def test_a_scalar_can_be_read_by_one_rank_alone():
    total = split(np.arange(1, 13).reshape(3, 4)).sum()
    with sw.trace() as trace:
        assert RANK or total.item() == 78
    assert not trace.collectives


def test_pending_sums():
    x = place(np.array([5.0, -3.0]), line(), [P])
    with sw.trace() as trace:
        linear = [x + 5, x + sw.tensor(5.0), x * 1, x * 2, x * -5, x / 2, 1 - x]
    assert not trace.collectives
    for found, expected in zip(
        linear, [[10, 2], [10, 2], [5, -3], [10, -6], [-25, 15], [2.5, -1.5], [-4, 4]], strict=True
    ):
        assert_close(found, expected)
    with sw.trace() as trace:
        others = [F.relu(x), abs(x), x * x, 15 / x]
    assert kinds(trace) == if_parallel(["all_reduce"])  # its consumers share it
    for found, expected in zip(others, [[5, 0], [5, 3], [25, 9], [3, -5]], strict=True):
        assert_close(found, expected)
    assert_close(abs(x.assign([1, -2])), [1, 2])


def test_a_bias_after_a_row_parallel_product_is_added_once():
    y = F.linear(split(np.ones((2, 5)), 1), split(np.ones((5, 3))), np.ones(3))
    assert y.placements == [P]
    assert_close(y, np.full((2, 3), 6))


def test_a_replicated_weight_gets_the_whole_gradient():
    data = split(np.arange(1, 2 * WORLD, 2))
    for use in (lambda w: (w * data).sum(), lambda w: (w.to_local() * data.to_local()).sum()):
        w = sw.ones(1, dtype=np.float64, mesh=line(), requires_grad=True)
        use(w).backward()
        assert w.grad.placements == [P]
        assert_close(w.grad, [WORLD**2])


def test_slices_and_reshapes_of_uneven_shards_move_nothing():
    array = np.arange(42.0).reshape(7, 6)
    x = split(array)
    with sw.trace() as trace:
        found = [x[1:6:2], x.reshape(-1), x.reshape(21, 2).reshape(7, 2, 3), x[2:].T * 2]
    assert not trace.collectives
    for tensor, expected in zip(
        found, [array[1:6:2], array.ravel(), array.reshape(7, 2, 3), array[2:].T * 2], strict=True
    ):
        assert_close(tensor, expected)


def test_operands_whose_cuts_differ_are_brought_together_on_a_cache_hit():
    array = np.arange(12.0) ** 2
    x = split(array)
    for a, b in [(1, 1), (1, 3), (2, 1), (3, 3)]:
        assert_close(x[a : a + 8] - x[b : b + 8], array[a : a + 8] - array[b : b + 8])


def test_meshes_may_differ_in_names_and_keep_the_first():
    x, y = sw.ones(3, mesh=sw.init_mesh(a=-1), placements=[S0]), sw.ones(3, mesh=sw.init_mesh(b=-1))
    assert ((x + y).process_mesh.dim_names, (y + x).process_mesh.dim_names) == (["a"], ["b"])


def test_replicated_operands_give_a_replicated_result():
    x = sw.ones((4, 4), mesh=grid())
    assert (x @ x + x).placements == [R, R]


@pytest.mark.parametrize("draw", [sw.rand, sw.randn, lambda *a, **k: F.dropout(sw.ones(*a, **k), 0.5)])
def test_random_numbers_ignore_the_layout(draw):
    expected = draw((5, 3, 7)).numpy()
    for placements in all_placements(grid(), 3):
        sw.manual_seed(0)
        np.testing.assert_array_equal(draw((5, 3, 7), mesh=grid(), placements=placements).numpy(), expected)


def test_an_id_out_of_range_is_caught_with_the_table_split():
    with pytest.raises(IndexError, match="id 5 is out of range"):
        F.embedding([5], split(np.ones((5, 2))))

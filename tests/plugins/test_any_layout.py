"""Any placements give the one-process result."""

import numpy as np
import pytest
from support.helpers import (
    all_placements,
    assert_close,
    grid,
    layout_cases,
    line,
    require_one_process_outcome,
)

import shardwise as sw
from shardwise import Replicate, Shard
from shardwise.nn import functional as F

pytestmark = pytest.mark.ranks

R, S0 = Replicate(), Shard(0)


@pytest.mark.two_axes
@pytest.mark.parametrize(("op", "sample", "trials"), layout_cases(getattr(sw.ops, name) for name in dir(sw.ops)))
def test_values_and_gradients_of_every_op(op, sample, trials):
    require_one_process_outcome(op, sample, trials)


def split(array, dim=0, **options):
    return sw.shard_tensor(np.asarray(array, np.float64), line(), [Shard(dim)], **options)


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


def test_operands_whose_shard_offsets_differ_are_brought_together_on_a_cache_hit():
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


@pytest.mark.parametrize(
    "draw",
    [
        sw.rand,
        sw.randn,
        lambda *a, **k: sw.rand_like(sw.ones(*a, **k)) + sw.randn_like(sw.ones(*a, **k)),
        lambda *a, **k: F.dropout(sw.ones(*a, **k), 0.5),
    ],
)
def test_random_numbers_ignore_the_layout(draw):
    expected = draw((5, 3, 7)).numpy()
    for placements in all_placements(grid(), 3):
        sw.manual_seed(0)
        np.testing.assert_array_equal(draw((5, 3, 7), mesh=grid(), placements=placements).numpy(), expected)


def test_an_id_out_of_range_is_caught_with_the_table_split():
    with pytest.raises(IndexError, match="id 5 is out of range"):
        F.embedding([5], split(np.ones((5, 2))))

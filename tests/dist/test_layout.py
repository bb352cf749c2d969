"""Meshes, shard offsets and reshard plans, none of which needs a second rank."""

import numpy as np
import pytest

import shardwise as sw
from shardwise import Partial, Replicate, Shard
from shardwise.dist.layout.mesh import group_along
from shardwise.dist.layout.tiling import Tiling, default_offsets
from shardwise.dist.reshard.planner import plan_reshard

R, P, S0, S1 = Replicate(), Partial(), Shard(0), Shard(1)
LINE, GRID = sw.ProcessMesh([0, 1, 2]), sw.ProcessMesh([[0, 1], [2, 3]], ["dp", "tp"])


def tiling(mesh, placements, shape=(10, 7)):
    return Tiling.placed(mesh, shape, placements, np.dtype(np.float32))


@pytest.mark.parametrize(
    ("length", "sizes", "pieces"),
    [
        (10, (4,), [3, 3, 3, 1]),
        (9, (4,), [3, 3, 3, 0]),
        (2, (4,), [1, 1, 0, 0]),
        (10, (2, 2), [3, 2, 3, 2]),
        (0, (2,), [0, 0]),
    ],
)
def test_default_shard_offsets(length, sizes, pieces):
    assert np.diff(default_offsets(length, sizes)).tolist() == pieces


def test_shards_follow_coordinates_and_not_rank_numbers():
    placed = tiling(sw.ProcessMesh([[3, 1], [0, 2]]), [S1, S0])
    assert placed.box_of(0)[:2] == ((0, 4), (5, 3))
    assert placed.box_of(4) is None


def test_mesh():
    mesh = sw.ProcessMesh(np.arange(24).reshape(2, 3, 4))
    assert (mesh.shape, mesh.ndim, mesh.size, mesh.dim_names) == ((2, 3, 4), 3, 24, ["d0", "d1", "d2"])
    assert mesh.get_dim_size("d1") == mesh.get_dim_size(-2) == 3
    assert mesh.contains(23) and not mesh.contains(24)
    assert group_along(mesh, (2, 0), 5) == (4, 16, 5, 17, 6, 18, 7, 19)
    assert len({GRID, sw.ProcessMesh(GRID.mesh, ["dp", "tp"]), sw.ProcessMesh(GRID.mesh)}) == 2


def test_all_spellings_give_one_interned_layout():
    attr = sw.DistAttr(GRID, [None, "tp"])
    assert attr.dims_mapping == [-1, 1]
    assert len({tiling(GRID, spelled).layout for spelled in ([R, S1], {"tp": Shard(-1)}, attr.placements)}) == 1
    assert repr([S0, R, P]) == "[Shard(dim=0), Replicate(), Partial(reduce_type=SUM)]"


@pytest.mark.parametrize(
    ("mesh", "source", "target", "steps"),
    [
        (LINE, [S0], [S0], []),
        (LINE, [R], [S0], ["slice"]),
        (LINE, [S0], [R], ["all_gather"]),
        (LINE, [P], [R], ["all_reduce"]),
        (LINE, [P], [S1], ["reduce_scatter"]),
        (LINE, [S0], [S1], ["all_to_all"]),
        (LINE, [S0], [P], ["to_partial"]),
        (GRID, [P, P], [R, R], ["all_reduce"]),
        (GRID, [P, R], [R, S0], ["slice", "all_reduce"]),
        (GRID, [S0, S0], [R, R], ["all_gather"]),
        (GRID, [S0, P], [S0, S0], ["reduce_scatter"]),
        (GRID, [S0, S1], [S1, S0], ["all_to_all"]),
        (sw.ProcessMesh([[0, 1]]), [P, S0], [S1, S0], []),
    ],
)
def test_plans(mesh, source, target, steps):
    assert [step.kind for step in plan_reshard(tiling(mesh, source), tiling(mesh, target))] == steps


def test_a_step_prints():
    (step,) = plan_reshard(tiling(LINE, [S0]), tiling(LINE, [R]))
    assert str(step) == "all_gather along [0]: [Shard(dim=0)] -> [Replicate()]"


def test_a_rank_is_in_its_mesh():
    assert [rank in sw.ProcessMesh([[0, 2], [3, 5]]) for rank in range(4)] == [True, False, True, True]

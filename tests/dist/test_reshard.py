import itertools

import numpy as np
import pytest
from support.helpers import RANK, WORLD, all_placements, assert_close, grid, if_parallel, kinds, line, own_block, place

import shardwise as sw
from shardwise import Partial, Replicate, Shard
from shardwise.core import from_piece, piece_of, tiling_of
from shardwise.dist.reshard.executor import redistribute
from shardwise.dist.runtime.world import current_transport

pytestmark = pytest.mark.ranks

R, P, S0, S1 = Replicate(), Partial(), Shard(0), Shard(1)


def numbers(*shape):
    return np.arange(np.prod(shape), dtype=np.float64).reshape(shape) - 7


def check_every_pair(mesh, array):
    for source, target in itertools.product(all_placements(mesh, array.ndim), repeat=2):
        x = place(array, mesh, source, requires_grad=True)
        y = sw.reshard(x, mesh, target)
        assert (y.shape, y.placements) == (array.shape, target)
        np.testing.assert_array_equal(y.numpy(), array)
        if P not in target:
            np.testing.assert_array_equal(y.to_local().numpy(), own_block(array, mesh, target))
        np.testing.assert_array_equal(from_piece(redistribute(piece_of(x), tiling_of(y), general=True)).numpy(), array)
        y.backward(place(2 * array, mesh, source))
        np.testing.assert_array_equal(x.grad.numpy(), 2 * array)


@pytest.mark.parametrize("shape", [(5, 7), (12, 4), (1, 2), (0, 3), (2, 3, 5), (5,), ()])
def test_every_pair_on_one_axis(shape):
    check_every_pair(line(), numbers(*shape) if shape else np.array(3.0))


@pytest.mark.two_axes
@pytest.mark.parametrize("shape", [(5, 7), (1, 3)])
def test_every_pair_on_two_axes(shape):
    check_every_pair(grid(), numbers(*shape))


def test_three_axes():
    mesh, array = sw.ProcessMesh(grid().mesh[:, None]), numbers(5, 3)
    x = sw.shard_tensor(array, mesh)
    options = all_placements(mesh, 2)
    for index in np.random.default_rng(0).permutation(len(options)):
        x = sw.reshard(x, mesh, options[index])
        np.testing.assert_array_equal(x.numpy(), array)


def test_messages_past_the_count_limit_are_chunked(monkeypatch):
    monkeypatch.setattr(current_transport.get(), "max_bytes", 24, raising=False)
    check_every_pair(line(), numbers(5, 7))


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint64, np.float32])
def test_other_dtypes(dtype):
    array = (numbers(5, 3) % 3).astype(dtype)
    y = sw.reshard(sw.shard_tensor(array, line(), [S0]), line(), [S1 if dtype is bool else P])
    assert y.numpy().dtype == dtype
    np.testing.assert_array_equal(y.numpy(), array)


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        (R, S0, []),
        (R, P, []),
        (S0, R, ["all_gather"]),
        (P, R, ["all_reduce"]),
        (P, S1, ["reduce_scatter"]),
        (S0, S1, ["all_to_all"]),
    ],
)
def test_the_trace_shows_one_collective(source, target, expected):
    x = sw.shard_tensor(numbers(12, 12), line(), [source])
    with sw.trace() as outer, sw.trace() as inner:
        sw.reshard(x, line(), [target])
    assert kinds(outer) == kinds(inner) == if_parallel(expected)
    for collective in inner.collectives:
        assert collective.nbytes == x.to_local().numpy().nbytes
        file, number = collective.source.rsplit(":", 1)
        with open(file) as source_file:
            assert source_file.readlines()[int(number) - 1].strip() == "sw.reshard(x, line(), [target])"


def test_both_spellings_keep_the_same_shard_without_communicating():
    mesh, array = grid(), numbers(5, 7)
    with sw.trace() as trace:
        x = sw.shard_tensor(array, dist_attr=sw.DistAttr(mesh, ["b", "a"]))
        y = sw.shard_tensor(array, mesh, {"a": S1, "b": Shard(-2)})
        repr(x)
    assert not trace.collectives
    assert x.placements == y.placements == [S1, S0]
    assert_close(x.to_local(), own_block(array, mesh, [S1, S0]))


def test_ragged_shards():
    array = numbers(WORLD * (WORLD - 1) // 2, 2)
    start = RANK * (RANK - 1) // 2
    local = sw.tensor(array[start : start + RANK], requires_grad=True)  # rank r has r rows
    x = sw.dtensor_from_local(local, line(), [S0])
    assert x.shape == array.shape
    for target in (R, S0, S1, P):
        assert_close(sw.reshard(x, line(), [target]), array)
    (x * sw.shard_tensor(array, line(), [S0])).sum().backward()
    assert_close(local.grad, local)


@pytest.mark.parametrize("placement", [R, P, S0])
def test_a_round_trip_through_local_shards_is_the_identity(placement):
    array = numbers(5, 2)
    x = place(array, line(), [placement], requires_grad=True)
    y = sw.dtensor_from_local(x.to_local(), line(), [placement])
    (y * y).sum().backward()
    assert_close(y, array)
    assert_close(x.grad, 2 * array)


@pytest.mark.parametrize(
    ("how", "expected"), [("max", [-1, np.nan]), ("min", [-WORLD, np.nan]), ("avg", [-(WORLD + 1) / 2, np.nan])]
)
def test_other_reduce_types_are_resolved_at_once(how, expected):
    x = sw.dtensor_from_local(np.array([-1.0 - RANK, np.nan if RANK == WORLD - 1 else 1]), line(), [Partial(how)])
    assert x.placements == [R]
    assert_close(x.to_local(), expected)
    assert_close(sw.shard_tensor([-2.0], line(), [Partial(how)]), [-2])


@pytest.mark.skipif(WORLD == 1, reason="needs ranks that can disagree")
def test_shards_that_do_not_fit_are_refused_on_every_rank():
    with pytest.raises(ValueError, match=r"dtensor_from_local.*float32\[2, 1\], float32\[2, 2\]"):
        sw.dtensor_from_local(sw.ones((2, RANK + 1)), line(), [S0])


def test_between_meshes_and_back():
    array = numbers(5, 3)
    first, last = sw.ProcessMesh(list(range((WORLD + 1) // 2))), sw.ProcessMesh(list(range(WORLD))[:0:-1] or [0])
    for source, target in itertools.product([R, P, S0, S1], repeat=2):
        x = sw.shard_tensor(array, first, [source], requires_grad=True)
        y = sw.reshard(sw.reshard(x * 2, last, [target]).square(), grid(), [S1, source])
        y.sum().backward()
        assert_close(y, 4 * array**2)
        assert_close(sw.reshard(x.grad, line(), [R]), 8 * array)


def test_ranks_outside_a_mesh_run_the_same_program_without_data():
    mesh = sw.ProcessMesh([WORLD - 1])
    layer = sw.shard_layer(sw.nn.MoE(3, 4, 2), mesh, {"experts.*": [S0]})
    optimizer = sw.optim.AdamW(layer.parameters())
    y, stats = layer(sw.randn((5, 3), mesh=mesh, placements=[S0]) + sw.ones(3))
    (y.max() + stats.balance_loss).backward()
    sw.optim.clip_grad_norm_(layer.parameters(), 1.0)
    optimizer.step()
    assert (y.shape, y.dtype, layer.gate.weight.grad.shape) == ((5, 3), np.float32, (3, 2))
    if mesh.contains(RANK):
        assert stats.tokens_per_expert.tolist() == [5, 5]
    else:
        with pytest.raises(RuntimeError, match=f"rank {RANK} is outside"):
            y.numpy()


def test_lineage_agrees_between_ranks_and_tells_values_apart():
    a, b = (sw.shard_tensor(np.ones(4), line(), [S0]) for _ in range(2))
    if RANK == 0:
        sw.ones(2) + sw.ones(2, mesh=sw.ProcessMesh([0], ["alone"]))  # other meshes' work must not disturb it
    ids = [tensor._lineage for tensor in (a, b, a + b, b + a, a * b, (a + b).sum(), a + b)]
    assert len(set(ids)) == 6 and ids[2] == ids[-1]
    everyone = sw.dtensor_from_local(np.array([ids], np.uint64), line(), [S0]).numpy()
    assert (everyone == everyone[0]).all()


def test_a_value_with_no_mesh_collects_gradients_from_several():
    w = sw.ones(3, requires_grad=True)
    h = w * 2
    first, second = ((h * sw.ones(3, mesh=mesh, placements=[S0] * mesh.ndim)).sum() for mesh in (line(), grid()))
    (first + sw.reshard(second, line(), [R])).backward()
    assert (w.grad.is_dist(), w.grad.tolist()) == (False, [4, 4, 4])


@pytest.mark.skipif(WORLD == 1, reason="needs another rank")
def test_one_ranks_pickled_shard_is_not_taken_for_anothers():
    rebuild, (*state, rank) = sw.arange(4, mesh=line(), placements=[S0]).__reduce__()
    with pytest.raises(ValueError, match="shard of a distributed tensor"):
        rebuild(*state, (rank + 1) % WORLD)

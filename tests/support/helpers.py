"""Meshes, placements and inputs for tests that run on any number of ranks."""

import itertools
import zlib

import numpy as np
import pytest

import shardwise as sw
from shardwise import Partial, Replicate, Shard
from shardwise.core.opdef.samples import sample_values
from shardwise.dist.comm.collectives import all_gather_json
from shardwise.testing._case import Case, Draw
from shardwise.testing._layouts import outcome

RANK, WORLD = sw.get_rank(), sw.get_world_size()


def slow(*values):
    """Values of a test's parameter that are left to the slow tests."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def line():
    return sw.init_mesh(x=-1)


def grid():
    """Two axes, with the ranks out of order. On a prime number of ranks one axis has size 1."""
    ranks = np.roll(np.arange(WORLD), 1)
    return sw.ProcessMesh(ranks.reshape(2 if WORLD == 4 else 1, -1), ["a", "b"])


def all_placements(mesh, ndim, partial=True):
    options = [Replicate(), *map(Shard, range(ndim)), *[Partial()] * partial]
    return [list(choice) for choice in itertools.product(options, repeat=mesh.ndim)]


def coordinate(mesh):
    return tuple(np.argwhere(mesh.mesh == RANK)[0])


def own_block(array, mesh, placements):
    """This rank's block of `array`, worked out independently of Shardwise's layout code."""
    for size, index, placement in zip(mesh.shape, coordinate(mesh), placements, strict=True):
        if placement.is_shard():
            chunk = -(-array.shape[placement.dim] // size)
            array = array[(slice(None),) * placement.dim + (slice(index * chunk, (index + 1) * chunk),)]
    return array


def place(array, mesh, placements, requires_grad=False):
    """Like shard_tensor, but a Partial value gets terms of mixed sign, where (x, 0, 0) would hide most faults."""
    partial = [axis for axis, placement in enumerate(placements) if placement.is_partial()]
    if not partial:
        return sw.shard_tensor(array, mesh, placements, requires_grad=requires_grad)
    sizes = [mesh.shape[axis] for axis in partial]
    terms = np.random.default_rng(1).integers(-3, 4, (np.prod(sizes), *array.shape)).astype(array.dtype)
    terms[0] = array - terms[1:].sum(0)
    mine = terms.reshape(*sizes, *array.shape)[tuple(coordinate(mesh)[axis] for axis in partial)]
    local = sw.tensor(own_block(np.asarray(mine), mesh, placements))
    return sw.dtensor_from_local(local, mesh, placements).requires_grad_(requires_grad)


def on_rank_0(work):
    """What `work` returns there, on every rank."""
    sw.barrier()
    return all_gather_json(work() if RANK == 0 else None, "in a test")[0]


def kinds(trace):
    return [collective.kind for collective in trace.collectives]


def if_parallel(expected):
    """One rank communicates nothing."""
    return expected if WORLD > 1 else []


def assert_close(actual, expected, tolerance=1e-10):
    actual = actual.numpy() if isinstance(actual, sw.Tensor) else np.asarray(actual)
    expected = expected.numpy() if isinstance(expected, sw.Tensor) else np.asarray(expected)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def same(tensor, expected):
    """The same shape and dtype, and values that differ by rounding at most."""
    expected = np.asarray(expected)
    assert (tensor.shape, tensor.dtype) == (expected.shape, expected.dtype)
    tolerance = {"float32": 2e-6, "float64": 1e-12}.get(expected.dtype.name, 0)
    np.testing.assert_allclose(tensor.numpy(), expected, rtol=tolerance, atol=0)


def finite_differences(function, array, step=1e-6):
    """The gradient of a scalar function of one float64 array."""
    gradient = np.zeros_like(array)
    for index in np.ndindex(array.shape):
        nudge = np.zeros_like(array)
        nudge[index] = step
        gradient[index] = (function(array + nudge) - function(array - nudge)) / (2 * step)
    return gradient


def randomly_placed(array, mesh, rng):
    if rng.random() < 0.1:
        return sw.tensor(array)
    options = all_placements(mesh, array.ndim, partial=array.dtype.kind == "f")
    placements = options[rng.integers(len(options))]
    if array.ndim and rng.random() < 0.3:  # cutting rows off the front leaves ragged shards
        padded = place(np.concatenate([array, array]), mesh, placements)
        return padded[len(array) :]
    return place(array, mesh, placements)


def layout_cases(ops):
    """Arguments for `require_one_process_outcome`: 5 trials of each sample, all slow but each op's very first."""
    cases = []
    for op in ops:
        for index, sample in enumerate(op.samples):
            if index == 0:
                cases.append(pytest.param(op, sample, [0], id=op.name))
            trials = range(0 if index else 1, 5)
            cases.append(pytest.param(op, sample, trials, id=f"{op.name}-{index}", marks=pytest.mark.slow))
    return cases


def require_one_process_outcome(op, sample, trials):
    """On real ranks, what the checker does on simulated ones: values and gradients under random placements.

    Each trial is the seed of one placement on a line and one on a grid. A grid with an axis of size 1 is a line again,
    so that is tried only in trial 0.
    """
    only_float32 = {key.dtype.name for key in getattr(op, "kernels", ())} == {"float32"}
    draw = Draw(np.dtype(np.float32)) if only_float32 else Draw()
    case = Case.drawn(op, sample_values(op.schema, sample), draw)
    expected = outcome(case, case.plain())
    for trial, mesh in itertools.product(trials, (line(), grid())):
        if trial and mesh.ndim == 2 and 1 in mesh.shape:
            continue
        rng = np.random.default_rng([WORLD, trial, mesh.ndim, zlib.crc32(op.name.encode())])
        operands = [randomly_placed(x, mesh, rng) if isinstance(x, np.ndarray) else x for x in case.operands]
        before = [getattr(operand, "placements", None) for operand in operands]
        found = outcome(case, operands)
        assert found.keys() == expected.keys()
        for what, wanted in expected.items():
            assert found[what].dtype == wanted.dtype
            assert_close(found[what], wanted, 1e-5 if only_float32 else 1e-10)
        assert [getattr(operand, "placements", None) for operand in operands] == before
        for result in case.call([x.detach() if isinstance(x, sw.Tensor) else x for x in operands]):
            assert result.ndim or op.schema.updated or Partial() not in (result.placements or ())

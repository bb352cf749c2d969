"""Install the package first. These run in one process or under mpiexec."""

import numpy as np
import pytest

import shardwise as sw
from shardwise.nn import functional as F

rng = np.random.default_rng(0)
X, RESIDUAL, DIRECTION = rng.standard_normal((3, 5, 2, 6))
WEIGHT = rng.standard_normal(6)


@pytest.mark.skipif(sw.get_world_size() > 1, reason="the checker simulates its own ranks")
@pytest.mark.parametrize("name", ["add_rms_norm", "_add_rms_norm_grad"])
def test_checker(name):
    assert sw.testing.check_op(name).strategies


def composed(x, weight, residual=None):
    total = x if residual is None else x + residual
    return F.rms_norm(total, weight), total


def outcome(function, tensors):
    normed, total = function(*tensors)
    return [t.numpy() for t in (normed, total, *sw.grad((normed * DIRECTION + total * total).sum(), tensors))]


@pytest.mark.parametrize("arrays", [(X, WEIGHT, RESIDUAL), (X, WEIGHT)], ids=["residual", "no residual"])
@pytest.mark.parametrize("placement", [sw.Shard(0), sw.Shard(1), sw.Shard(2), sw.Partial()])
def test_equals_the_composed_form_in_one_process(arrays, placement):
    mesh = sw.init_mesh(x=-1)
    placed = [
        sw.shard_tensor(a, mesh, [placement if a.ndim > 1 else sw.Replicate()], requires_grad=True) for a in arrays
    ]
    expected = outcome(composed, [sw.tensor(array, requires_grad=True) for array in arrays])
    for found, wanted in zip(outcome(sw.ops.add_rms_norm, placed), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-10)


def test_split_rows_need_no_communication():
    x = sw.shard_tensor(X, sw.init_mesh(x=-1), [sw.Shard(0)])
    with sw.trace() as trace:
        normed = sw.ops.add_rms_norm(x, WEIGHT, x).normed
    assert (normed.placements, trace.collectives) == ([sw.Shard(0)], [])

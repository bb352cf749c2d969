"""Install the package first. These run in one process or under mpiexec."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import shardwise as sw

X = np.random.default_rng(0).standard_normal((5, 2))


@pytest.mark.skipif(sw.get_world_size() > 1, reason="the checker simulates its own ranks")
@pytest.mark.parametrize("name", ["custom_relu", "custom_relu_grad", "custom_relu_double_grad"])
def test_checker(name):
    assert sw.testing.check_op(name).strategies


@pytest.mark.parametrize("placement", [sw.Replicate(), sw.Shard(0), sw.Shard(1), sw.Partial()])
def test_values_and_two_derivatives(placement):
    x = sw.shard_tensor(X, sw.init_mesh(x=-1), [placement], requires_grad=True)
    y = sw.ops.custom_relu(x)
    (first,) = sw.grad((y**3).sum(), x, create_graph=True)
    (second,) = sw.grad(first.sum(), x)
    active = np.maximum(X, 0)
    np.testing.assert_allclose([y.numpy(), first.numpy(), second.numpy()], [active, 3 * active**2, 6 * active])


@pytest.mark.parametrize("tp", [tp for tp in (1, 2, 3, 4) if sw.get_world_size() % tp == 0])
def test_training_equals_one_process(tp):
    train = runpy.run_path(str(Path(__file__).parents[1] / "train.py"))["train"]
    sw.set_default_dtype(np.float64)
    try:
        expected, found = (list(train(mesh, 40)) for mesh in (None, sw.init_mesh(dp=-1, tp=tp)))
    finally:
        sw.set_default_dtype(np.float32)
    np.testing.assert_allclose(found, expected, rtol=1e-9)
    assert found[-1] < found[0] / 10

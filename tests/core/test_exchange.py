"""Sharing memory with NumPy and PyTorch."""

import gc

import numpy as np
import pytest

import shardwise as sw


def test_numpy_shares_memory_both_ways():
    array = np.arange(6.0).reshape(2, 3)
    x = sw.from_dlpack(array[:, ::2])
    array[1, 2] = 9
    assert x.tolist() == [[0, 2], [3, 9]]
    assert np.shares_memory(np.from_dlpack(x), array)


def test_overwriting_a_tensor_ends_the_sharing():
    array = np.ones(3, np.float32)
    x = sw.from_dlpack(array)
    sw.ops.sgd_(x, 1.0, sw.ones(3))
    exported = np.from_dlpack(x)
    sw.ops.sgd_(x, 1.0, sw.ones(3))
    assert (array.tolist(), exported.tolist(), x.tolist()) == ([1] * 3, [0] * 3, [-1] * 3)


def test_an_export_outlives_its_tensor_and_the_pool():
    exported = np.from_dlpack(sw.ones(10**5) * 2)
    gc.collect()
    assert (sw.ones(10**5) * 3).min().item() == 3 and (exported == 2).all()


def test_bfloat16_round_trip():
    x = sw.from_dlpack(sw.tensor([1.5, -3], "bfloat16"))
    assert (x.dtype.name, x.tolist(), np.asarray(x).dtype.name) == ("bfloat16", [1.5, -3], "bfloat16")


def test_a_write_to_one_exported_gradient_changes_one_element():
    for scale in (lambda x: x, lambda x: 1 * x):
        a, b = (sw.ones(2, requires_grad=True) for _ in range(2))
        scale(a + b).sum().backward()
        np.from_dlpack(a.grad)[0] = 9
        assert (a.grad.tolist(), b.grad.tolist()) == ([9, 1], [1, 1])


def test_refusals():
    with pytest.raises(BufferError, match="detach"):
        np.from_dlpack(sw.ones(1, requires_grad=True))
    with pytest.raises(TypeError, match=r"from_dlpack.*complex128 is not supported"):
        sw.from_dlpack(np.ones(1, complex))
    with pytest.raises(TypeError, match=r"from_dlpack.*use tensor"):
        sw.from_dlpack([1])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bool", "int32", "float16", "bfloat16", "float64"])
def test_pytorch_shares_memory_both_ways(name):
    import torch  # `make test-slow` installs it

    theirs = torch.zeros(2, 3, dtype=getattr(torch, name))
    ours = sw.from_dlpack(theirs.T)
    back = torch.from_dlpack(ours)
    theirs[0, 1] = 1
    assert (ours.dtype.name, back.dtype, back.data_ptr()) == (name, theirs.dtype, theirs.data_ptr())
    assert ours.tolist() == back.tolist() == theirs.T.tolist() == sw.tensor(theirs.T).tolist()

"""The CPU's loops over operands that are not contiguous."""

import numpy as np
import pytest

import shardwise as sw
from shardwise.kernels.cpu import copying, elementwise
from shardwise.kernels.runtime import threads
from shardwise.nn import functional as F

X = np.random.default_rng(0).standard_normal((3, 150, 203)).astype(np.float32)
VIEWS = {
    "rows": lambda x, library: x[:, 5:, 3:-2],
    "short rows": lambda x, library: x[..., :3],
    "every other": lambda x, library: x[..., ::2],
    "backwards": lambda x, library: x[::-1, ::-2],
    "column": lambda x, library: x[..., 7:8],
    "swapped": lambda x, library: x.swapaxes(0, 1),
    "transposed": lambda x, library: x.swapaxes(1, 2),
    "repeated row": lambda x, library: library.broadcast_to(x[:, :1], x.shape),
    "repeated column": lambda x, library: library.broadcast_to(x[..., :1], x.shape),
    "repeated number": lambda x, library: library.broadcast_to(x[0, 0, 0], x.shape),
    "empty": lambda x, library: x[:, :0, 3:],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("count", [1, 3], ids=["alone", "in threads"])
def test_elementwise_ops_read_any_view(view, count, monkeypatch):
    monkeypatch.setattr(elementwise, "_FEWEST_WALKED", 2)
    monkeypatch.setattr(threads, "SMALLEST_SHARE", 1000)
    monkeypatch.setattr(threads, "thread_count", lambda: count)
    x, given = view(sw.tensor(X), sw), view(X, np)
    whole, row = np.ascontiguousarray(given)[::-1].copy(), np.arange(given.shape[-1], dtype=np.float32)
    np.testing.assert_array_equal((-x).numpy(), -given)
    for other in (whole, row, 2):
        np.testing.assert_array_equal((x - other).numpy(), given - other)
        np.testing.assert_array_equal(sw.where(whole > 0, x, other).numpy(), np.where(whole > 0, given, other))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int8])
@pytest.mark.parametrize("order", [(0, 2, 1), (2, 0, 1), (2, 1, 0), (1, 0, 2)])
def test_copies_in_another_order(dtype, order):
    x = (X * 20).astype(dtype)[:, ::-1, 1:].transpose(order)
    np.testing.assert_array_equal(copying.contiguous(x), x)
    margined = np.zeros([length + 2 for length in x.shape[::-1]], dtype).T
    copying.copy(x.copy(), margined[1:-1, 1:-1, 1:-1])
    np.testing.assert_array_equal(margined, np.pad(x, 1))


def test_a_large_softmax_along_a_middle_axis():
    powers = np.exp(X.astype(np.float64))
    np.testing.assert_allclose(F.softmax(X, 1).numpy(), powers / powers.sum(1, keepdims=True), 1e-5)

"""The compiled matrix product and the attention that is built on it, at the edges of their tiles and blocks."""

import itertools
import tracemalloc

import numpy as np
import pytest
from support import reference
from support.launching import succeeds

import shardwise as sw
from shardwise.kernels.cpu import groups, products
from shardwise.nn import functional as F


def forms(matrix):
    """The same values, contiguous, transposed, and as part of something wider."""
    wider = np.full((len(matrix) + 2, matrix.shape[1] + 5), np.nan, matrix.dtype)
    wider[1:-1, 2:-3] = matrix
    return matrix, np.asfortranarray(matrix), wider[1:-1, 2:-3]


def check_products(dtype):
    rng = np.random.default_rng(0)
    for m, k, n in itertools.product((0, 1, 2, 3, 5, 8, 9, 17), (0, 1, 17, 257, 530), (0, 1, 3, 8, 31, 64, 121)):
        a, b, bias = (rng.integers(-4, 5, shape).astype(dtype) for shape in ((m, k), (k, n), (1, n)))
        for x, y in itertools.product(forms(a), forms(b)):
            guarded = np.full((m + 2, n + 2), 7, dtype)
            groups.multiply([0, m], x, y[None], bias, guarded[1:-1, 1:-1])
            np.testing.assert_array_equal(guarded, np.pad(a @ b + bias, 1, constant_values=7))


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.slow)])
def test_gemm_equals_numpy_and_writes_nothing_else(dtype):
    check_products(dtype)


@pytest.mark.slow
@pytest.mark.parametrize("size", [16, 32, 64])
def test_gemm_for_each_size_of_vector(size, tmp_path):
    program = f"""
from shardwise.kernels.cpu import vectors
vectors.VECTOR_BYTES = {size}
import test_cpu_products
test_cpu_products.check_products("float32")
"""
    succeeds("-c", program, env={"NUMBA_CACHE_DIR": str(tmp_path), "PYTHONPATH": "tests:tests/kernels"})


def test_linear_by_gemm(monkeypatch):
    calls, by_gemm = [], groups._by_gemm
    monkeypatch.setattr(products, "PREFERS_OWN_GEMM", True)
    monkeypatch.setattr(products, "thread_count", lambda: 1)
    monkeypatch.setattr(groups, "_by_gemm", lambda *arrays: calls.append(by_gemm(*arrays)))
    rng = np.random.default_rng(0)
    x, w, b, g = (rng.integers(-4, 5, shape).astype(np.float32) for shape in ((70, 90), (90, 50), 50, (70, 50)))
    x[3, 4] = np.nan
    leaves = [sw.tensor(array, requires_grad=True) for array in (x, w, b)]
    y = F.linear(*leaves)
    y.backward(g)
    for found, expected in ((y, x @ w + b), (leaves[0].grad, g @ w.T), (leaves[1].grad, x.T @ g)):
        np.testing.assert_array_equal(found.numpy(), expected)
    assert len(calls) == 3


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("float64", 1e-12)])
@pytest.mark.parametrize(
    ("outer", "queries", "keys", "d", "e"),
    [((), 33, 300, 1, 5), ((2, 3), 97, 70, 20, 9), ((3, 1, 2), 64, 64, 32, 32), ((2,), 1, 1, 3, 1)],
)
def test_attention_across_blocks(outer, queries, keys, d, e, dtype, tolerance, is_causal):
    rng = np.random.default_rng(0)
    q, k, v, g = (rng.standard_normal((*outer, *shape)) for shape in ((queries, d), (keys, d), (keys, e), (queries, e)))
    seen = np.tri(queries, keys, dtype=bool) | (not is_causal)
    weights = reference.softmax(np.where(seen, q @ k.mT / d**0.5, -np.inf))
    scores_grad = weights * (g @ v.mT - (weights * (g @ v.mT)).sum(-1, keepdims=True)) / d**0.5
    leaves = [sw.tensor(x, dtype, requires_grad=True) for x in (q, k.mT, v)]
    out = F.scaled_dot_product_attention(leaves[0], leaves[1].mT, leaves[2], is_causal)
    out.backward(g)
    expected = weights @ v, scores_grad @ k, q.mT @ scores_grad, weights.mT @ g
    for found, exact in zip((out, *(leaf.grad for leaf in leaves)), expected, strict=True):
        np.testing.assert_allclose(found.numpy(), exact, tolerance, tolerance)


@pytest.mark.parametrize("shapes", [((0, 2, 3, 4), (0, 2, 5, 4)), ((2, 0, 4), (2, 5, 4)), ((2, 3, 4), (2, 0, 4))])
def test_attention_of_nothing(shapes):
    q, k = (sw.ones(shape, requires_grad=True) for shape in shapes)
    out = F.scaled_dot_product_attention(q, k, k, is_causal=True)
    out.sum().backward()
    assert out.shape == q.shape
    assert not (out.any() or q.grad.any() or k.grad.any())


def test_attention_keeps_no_square_of_the_context():
    x = sw.randn((1, 2048, 8), requires_grad=True)
    F.scaled_dot_product_attention(x, x, x, is_causal=True).sum().backward()
    tracemalloc.start()
    try:
        F.scaled_dot_product_attention(x, x, x, is_causal=True).sum().backward()
        assert tracemalloc.get_traced_memory()[1] < 2048**2 * 4 / 8
    finally:
        tracemalloc.stop()

"""Products with 16-bit weights give float32's answer, by each of the loops, and never copy the weights."""

import itertools
import tracemalloc
import weakref

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.helpers import all_placements, line, place
from support.launching import succeeds

import shardwise as sw
from shardwise.core import piece_of
from shardwise.kernels.cpu import amx, groups
from shardwise.kernels.cpu.vectors import FEATURES
from shardwise.nn import functional as F

# The rows, or each group's, lie on both sides of each loop's limits.
ROWS = 0, 1, 2, 3, 5, 8, 9, 17, 0, 32, 49


def integers(shape, dtype=np.float32, seed=0):
    """Their products are exact, in whatever order they are added."""
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(dtype)


def forms(stack):
    """The same matrices with contiguous rows, with contiguous columns, and each of those amid NaN."""
    amid = [
        np.pad(x, ((0, 0), (1, 2), (3, 1)), constant_values=np.nan)[:, 1:-2, 3:-1] for x in (stack, stack.mT.copy())
    ]
    return stack, stack.mT.copy().mT, amid[0], amid[1].mT


def by_groups(counts, x, weights, bias=None):
    guarded = np.full((len(x) + 2, weights.shape[2] + 2), 7, np.float32)
    groups.multiply([0, *itertools.accumulate(counts)], x, weights, bias, guarded[1:-1, 1:-1])
    np.testing.assert_array_equal(guarded, np.pad(guarded[1:-1, 1:-1], 1, constant_values=7))
    return guarded[1:-1, 1:-1]


def in_float64(counts, x, weights):
    parts = np.split(x.astype(float), np.cumsum(counts)[:-1])
    with np.errstate(invalid="ignore"):
        return np.concatenate([part @ weight.astype(float) for part, weight in zip(parts, weights, strict=True)])


def check_edges(dtype):
    for k, n in [*itertools.product((0, 1, 17, 64, 1061), (0, 1, 3, 31, 64, 121)), (45, 1100), (600, 250)]:
        x, weights, bias = integers((sum(ROWS), k)), integers((len(ROWS), k, n), dtype), integers((len(ROWS), n), dtype)
        expected = in_float64(ROWS, x, weights) + np.repeat(bias.astype(float), ROWS, 0)
        for form, given in zip(forms(weights), forms(x[None]), strict=True):
            np.testing.assert_array_equal(by_groups(ROWS, given[0], form, bias), expected)


def test_rows_that_are_bfloat16_too():
    for k, n in [(0, 3), (1, 1), (17, 31), (64, 64), (45, 600), (1061, 121)]:
        x, weights = integers((sum(ROWS), k), bfloat16), integers((len(ROWS), k, n), bfloat16)
        for given, form in itertools.product(forms(x[None]), forms(weights)[:2]):
            np.testing.assert_array_equal(by_groups(ROWS, given[0], form), in_float64(ROWS, x, weights))
    x[40, 3], x[41, 5] = np.inf, np.nan
    np.testing.assert_array_equal(by_groups(ROWS, x, weights), in_float64(ROWS, x, weights))


def check_every_number(dtype):
    """Zeros, subnormal numbers, infinities and NaN among them."""
    numbers = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(1, 1, -1)
    for rows in (1, 9):
        found = by_groups([rows], np.ones((rows, 1), np.float32), numbers)
        np.testing.assert_array_equal(found[-1], numbers.ravel().astype(np.float32))


@pytest.mark.parametrize("dtype", [bfloat16, pytest.param(np.float16, marks=pytest.mark.slow)])
def test_groups_equal_numpy_and_write_nothing_else(dtype):
    check_edges(dtype)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [bfloat16, np.float16])
def test_every_number_is_widened_exactly(dtype):
    check_every_number(dtype)


@pytest.mark.slow
@pytest.mark.skipif("avx2" not in FEATURES, reason="the code could not run here")
@pytest.mark.parametrize(
    ("processor", "features", "dtype"),
    [("haswell", "+avx,+avx2,+fma,+f16c", "bfloat16"), ("x86-64", "+sse2", "float16")],
)
def test_older_processors(processor, features, dtype):
    program = f"""
from test_16_bit_products import *
assert not amx.is_usable()
check_edges("{dtype}")
check_every_number("{dtype}")
"""
    env = {"NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": features, "PYTHONPATH": "tests:tests/kernels"}
    succeeds("-c", program, env=env)


@pytest.fixture(params=["amx", pytest.param("vectors", marks=pytest.mark.slow)])
def each_unit(request, monkeypatch):
    if request.param == "vectors":
        monkeypatch.setattr(amx, "is_usable", lambda: False)
    elif not amx.is_usable():
        pytest.skip("this processor has no AMX")


def test_amx_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("SHARDWISE_AMX", "0")
    assert not amx.is_usable.__wrapped__()
    monkeypatch.setenv("SHARDWISE_AMX", "no")
    with pytest.raises(ValueError, match="must be 0 or 1"):
        amx.is_usable.__wrapped__()


def test_no_bit_of_an_activation_is_lost(each_unit):
    rng = np.random.default_rng(0)
    x = (rng.standard_normal((40, 70)) * 10.0 ** rng.integers(-20, 38, (40, 70))).astype(np.float32)
    np.testing.assert_array_equal(by_groups([37, 3], x, np.stack([np.eye(70, dtype=bfloat16)] * 2)), x)


def test_long_sums_have_the_error_of_float32(each_unit):
    rng = np.random.default_rng(0)
    x, weights = rng.standard_normal((40, 4096), np.float32), rng.standard_normal((2, 4096, 50)).astype(bfloat16)
    for form in forms(weights)[:2]:
        error = by_groups([37, 3], x, form) - in_float64([37, 3], x, weights)
        assert np.sqrt(np.mean(error**2)) < 5e-7 * 4096**0.5


@pytest.mark.slow
def test_infinity_and_nan_go_where_they_do_in_float32(each_unit):
    x, weights = integers((40, 70)), integers((2, 70, 50), bfloat16)
    x[3, 4], x[5, 69], x[38, 0], weights[0, 9, 9] = np.inf, np.nan, -np.inf, np.inf
    np.testing.assert_array_equal(by_groups([37, 3], x, weights), in_float64([37, 3], x, weights))


@pytest.mark.parametrize("counts", [[1], [20], [300, 2, 0, 260, 40]])
def test_threads_change_no_bit(counts, each_unit, monkeypatch):
    rng = np.random.default_rng(0)
    x, weights = rng.standard_normal((sum(counts), 90), np.float32), rng.standard_normal((len(counts), 90, 400))
    shares, run = [], groups.run_together
    monkeypatch.setattr(groups, "SMALLEST_SHARE", 1)
    monkeypatch.setattr(groups, "run_together", lambda loop, calls: shares.append(len(calls)) or run(loop, calls))
    for form in forms(weights.astype(bfloat16))[:2]:
        results = []
        for threads in (1, 3, 6):
            monkeypatch.setattr(groups, "thread_count", lambda threads=threads: threads)
            results.append(by_groups(counts, x, form, form[:, 0]).tobytes())
        assert len(set(results)) == 1
    assert set(shares) == {3, 6}


@pytest.mark.parametrize(
    "dtypes", [(np.float32, bfloat16), (bfloat16, np.float32), (bfloat16, bfloat16), (np.int8, bfloat16)]
)
@pytest.mark.parametrize(
    "shapes",
    [
        *(((20, 40), (40, 3)), ((2, 5, 40), (40, 3)), ((40,), (40, 3)), ((20, 40), (40,)), ((40,), (40,))),
        *(((3, 1, 2, 40), (2, 40, 3)), ((40,), (2, 40, 3)), ((2, 9, 40), (3, 1, 40, 3)), ((0, 2, 40), (0, 40, 3))),
    ],
)
def test_matmul_of_any_shapes(shapes, dtypes):
    x, y = integers(shapes[0], dtypes[0]), integers(shapes[1], dtypes[1], seed=1) * dtypes[1](3)
    found = sw.tensor(x) @ sw.tensor(y)
    assert found.dtype == (np.float32 if np.float32 in dtypes else bfloat16)
    np.testing.assert_array_equal(found.numpy(), np.asarray(x.astype(float) @ y.astype(float)).astype(found.dtype))


PRODUCTS = {
    "linear": lambda x, w: F.linear(x, w[0]),
    "matmul": lambda x, w: x @ w[0],
    "batches": lambda x, w: x[None] @ w,
    "grouped": lambda x, w: sw.ops.grouped_linear(np.array([len(x)]), x, w),
}


@pytest.mark.parametrize("rows", [2, 12])
@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
@pytest.mark.parametrize("name", PRODUCTS)
def test_the_weight_is_never_copied(name, dtype, rows):
    weight, x = sw.ones((1, 2048, 2048), dtype=bfloat16), sw.ones((rows, 2048), dtype=dtype, requires_grad=True)
    PRODUCTS[name](x * 1, weight).sum().backward()
    tracemalloc.start()
    try:
        for form in (weight, weight.mT):
            PRODUCTS[name](x * 1, form).sum().backward()
        assert tracemalloc.get_traced_memory()[1] < 2048**2
    finally:
        tracemalloc.stop()
    assert (x.grad == 3 * 2048).all()


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("name", PRODUCTS)
def test_only_a_weight_that_trains_costs_a_gradient_and_its_input(name, trains):
    a, w, g = integers((12, 300)) * 33, integers((1, 300, 5), bfloat16), integers((12, 5), seed=1)
    x, weight = sw.tensor(a, requires_grad=True), sw.tensor(w, requires_grad=trains)
    hidden = x * 1.0
    kept, y = weakref.ref(piece_of(hidden).array), PRODUCTS[name](hidden, weight).reshape(12, 5)
    del hidden
    assert (kept() is not None) == trains
    y.backward(g)
    np.testing.assert_array_equal(x.grad.numpy(), g @ w[0].T.astype(np.float32), strict=True)
    if trains:
        np.testing.assert_array_equal(weight.grad.numpy()[0], a.T @ g, strict=True)
    else:
        assert weight.grad is None


@pytest.mark.ranks
@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_any_layout_gives_the_one_process_result(dtype):
    """The sums need more than 8 bits, so a term of a partial sum that was rounded would show."""
    x, w, b = (
        integers((20, 100), dtype) * dtype(7),
        integers((100, 2), bfloat16, seed=1) * bfloat16(9),
        integers(2, bfloat16),
    )
    expected, mesh = (x.astype(float) @ w.astype(float) + b.astype(float)).astype(dtype), line()
    for of_x, of_w in itertools.product(all_placements(mesh, 2), all_placements(mesh, 2, partial=False)):
        found = F.linear(place(x, mesh, of_x), place(w, mesh, of_w), sw.tensor(b))
        np.testing.assert_array_equal(found.numpy(), expected, strict=True)

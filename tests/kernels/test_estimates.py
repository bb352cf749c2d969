"""The float32 forms of NumPy's ufuncs, against NumPy in float64."""

import ml_dtypes
import numpy as np
import pytest

import shardwise as sw
from shardwise.kernels.cpu import elementwise
from shardwise.kernels.math import estimates

rng = np.random.default_rng(0)
EDGES = np.float32([0, 1e-45, 1e-38, 0.1, 0.5, 1, 2, 3, 10, 2**21, 2**24, 1e10, 3.4e38, np.inf, np.nan])
EDGES = np.concatenate([EDGES, -EDGES])
SWEEP = np.arange(0, 2**32, 20_011, dtype=np.uint32).view(np.float32)
QUARTER_TURNS = np.float32(np.arange(0, 2**21, 37) * (np.pi / 2))
ALL = np.concatenate([EDGES, SWEEP, QUARTER_TURNS, 1 - np.float32(2.0**-24) * np.arange(-99, 99, dtype=np.float32)])
MODERATE = np.float32(rng.standard_normal((2, 50_000)) * [[3], [10]])
PAIRS = np.concatenate(
    [
        np.reshape(np.meshgrid(EDGES, EDGES), (2, -1)),
        [SWEEP, rng.permutation(SWEEP)],
        *(MODERATE, np.round(MODERATE), [MODERATE[0], np.round(MODERATE[1])]),
        [MODERATE[0] * np.float32(rng.integers(2**22, size=50_000)), MODERATE[0]],  # quotients beside an integer
    ],
    axis=1,
)


@pytest.fixture(autouse=True)
def _on_any_processor(monkeypatch):
    monkeypatch.setattr(elementwise, "_ESTIMATES", estimates.DIVISIONS | estimates.SERIES)
    with np.errstate(all="ignore"):
        yield


def assert_same_signs(found, wanted):
    np.testing.assert_array_equal(np.signbit(found) & ~np.isnan(found), np.signbit(wanted) & ~np.isnan(wanted))


@pytest.mark.parametrize("ufunc", estimates.SERIES, ids=lambda ufunc: ufunc.__name__)
def test_a_series_is_within_one_unit_of_the_last_place(ufunc):
    operands = [ALL] if ufunc.nin == 1 else list(PAIRS)
    found, exact = getattr(sw, ufunc.__name__)(*operands).numpy(), ufunc(*np.float64(operands))
    rounded = np.float32(exact)
    assert_same_signs(found, rounded)
    is_numpy_s = (abs(operands[0]) >= 2**21) & (ufunc in (np.sin, np.cos, np.tan))
    np.testing.assert_array_equal(found[is_numpy_s], ufunc(*operands)[is_numpy_s])
    differs = (found != rounded) & ~(np.isnan(found) & np.isnan(rounded)) & ~is_numpy_s
    assert np.all(abs(found - exact)[differs] <= np.spacing(abs(rounded))[differs])


@pytest.mark.parametrize("ufunc", estimates.DIVISIONS, ids=lambda ufunc: ufunc.__name__)
def test_a_division_equals_numpy_s(ufunc):
    found, wanted = getattr(sw, ufunc.__name__)(*PAIRS).numpy(), ufunc(*PAIRS)
    np.testing.assert_array_equal(found, wanted)
    assert_same_signs(found, wanted)


def test_results_that_float32_holds_are_exact():
    counts = np.arange(11, dtype=np.float32)
    np.testing.assert_array_equal(sw.log2(2 ** (counts - 5)).numpy(), counts - 5)
    np.testing.assert_array_equal(sw.log10(np.float32(10 ** np.arange(11))).numpy(), counts)
    np.testing.assert_array_equal(sw.power(counts - 5, 7).numpy(), (np.arange(11) - 5) ** 7)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_numpy_fills_in_for_16_bit_operands_that_broadcast(dtype):
    x, y = np.array([[3], [-6e4], [0]], dtype), np.array([2**-10, 0, np.inf, -2], dtype)
    found, wanted = sw.remainder(x, y).numpy(), np.remainder(np.float32(x), np.float32(y)).astype(dtype)
    np.testing.assert_array_equal(np.float32(found), np.float32(wanted))
    assert sw.remainder(sw.tensor(-1.0, dtype), np.inf).item() == np.inf

"""The CPU's conversions of 16-bit floats, and the loops that make them on the way in and out."""

import ml_dtypes
import numba
import numpy as np
import pytest

import shardwise as sw
from shardwise.kernels.cpu import halves
from shardwise.nn import functional as F

both = pytest.mark.parametrize("dtype", [np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)], ids=str)


def every(dtype):
    return np.arange(2**16, dtype=np.uint16).view(dtype)


def hard_to_round(dtype):
    """Every 16-bit float, every tie between two, the float32 on either side of those, and a sweep of all the rest."""
    with np.errstate(all="ignore"):
        exact = every(dtype).astype(np.float32).astype(np.float64)
        ties = np.concatenate([(exact[1:] + exact[:-1]) / 2, 1.5 * exact[1:] - 0.5 * exact[:-1]])
        bits = np.concatenate([exact, ties]).astype(np.float32).view(np.uint32)
    return np.concatenate([bits - 1, bits, bits + 1, np.arange(0, 2**32, 40_009, dtype=np.uint32)]).view(np.float32)


def assert_converted(found, x, dtype):
    """Bit for bit, apart from the payload of a NaN."""
    with np.errstate(all="ignore"):
        wanted = x.astype(dtype)
        is_nan = np.isnan(wanted)
        assert found.dtype == dtype and np.array_equal(np.isnan(found), is_nan)
        assert np.array_equal(np.signbit(found), np.signbit(wanted))
    assert found[~is_nan].tobytes() == wanted[~is_nan].tobytes()


@both
def test_astype_equals_numpy_s(dtype):
    for target in (np.float32, np.float16, ml_dtypes.bfloat16):
        assert_converted(sw.tensor(every(dtype)).astype(target).numpy(), every(dtype), target)
    x = hard_to_round(dtype)
    assert_converted(sw.tensor(x).astype(dtype).numpy(), x, dtype)


def test_float16_on_a_processor_without_it(monkeypatch):
    monkeypatch.setattr(halves, "_HAS_FLOAT16", False)
    dtype = np.dtype(np.float16)
    read, write = halves.reader(dtype), halves.writer(dtype)

    @numba.njit
    def convert(bits, wide, x, narrow):
        for k in range(bits.size):
            wide[k] = read(bits[k])
        for k in range(x.size):
            narrow[k] = write(x[k])

    x = hard_to_round(dtype)
    wide, narrow = np.empty(2**16, np.float32), np.empty(x.size, dtype)
    convert(every(np.int16), wide, x, narrow.view(np.int16))
    assert "half" not in convert.inspect_llvm(convert.signatures[0]).replace("halves", "")
    assert_converted(wide, every(dtype), np.float32)
    assert_converted(narrow, x, dtype)


@pytest.mark.parametrize("view", [lambda x: x.T, lambda x: x[::-2, 3:], lambda x: x[:, ::2].T])
def test_astype_of_a_view(view):
    x = np.random.default_rng(0).normal(size=(90, 70)).astype(np.float32)
    for given, dtype in ((x, ml_dtypes.bfloat16), (x.astype(ml_dtypes.bfloat16), np.float32)):
        assert_converted(view(sw.tensor(given)).astype(dtype).numpy(), view(given), dtype)


LABELS = np.where(np.arange(150) % 7, np.arange(150) * 5, -100)
CALLS = {
    "broadcast": lambda x, row: x * row,
    "number": lambda x, row: F.leaky_relu(x, 0.3),
    "ufunc": lambda x, row: sw.arctan2(x, row),
    "clip": lambda x, row: x.clip(-0.3, row),
    "round": lambda x, row: sw.round(x * 8),
    "floor": lambda x, row: sw.floor(x),
    "sign bit": lambda x, row: sw.concat([-x, abs(x)]),
    "nan_to_num": lambda x, row: sw.nan_to_num(x / sw.round(row), 3, 4, 5),
    "mean": lambda x, row: x.mean(1),
    "norm of rows": lambda x, row: x.norm(axis=1),
    "norm of columns": lambda x, row: x.norm(axis=0),
    "prod": lambda x, row: x[:, :40].prod(1),
    "mse_loss": lambda x, row: F.mse_loss(x, x[::-1]),
    "full_like": lambda x, row: sw.full_like(x, 0.3),
    "where": lambda x, row: sw.where(x > row, x, 0.3),
    "sum": lambda x, row: x.sum(0),
    "sum in two passes": lambda x, row: x.reshape(10, 15, -1).sum((0, 2)),
    "max": lambda x, row: x.max(1),
    "softmax": lambda x, row: F.softmax(x),
    "layer_norm": lambda x, row: F.layer_norm(x, row, row),
    "cross_entropy": lambda x, row: F.cross_entropy(x, LABELS),
}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, "bfloat16") for name in CALLS), ("broadcast", "float16"), ("max", "float16"), ("floor", "float16")],
)
def test_several_blocks_give_the_float32_result_rounded_once(name, dtype):
    operands = [sw.randn(shape, dtype=dtype) for shape in ((150, 1001), (1001,))]
    wanted = CALLS[name](*(x.astype("float32") for x in operands))
    assert_converted(CALLS[name](*operands).numpy(), wanted.numpy(), dtype)


@pytest.mark.parametrize("name", ["number", "layer_norm", "cross_entropy"])
def test_several_blocks_give_the_float32_gradients_rounded_once(name):
    narrow = [sw.randn(shape, dtype="bfloat16", requires_grad=True) for shape in ((150, 1001), (1001,))]
    wide = [x.detach().astype("float32").requires_grad_() for x in narrow]
    result = CALLS[name](*narrow)
    seed = sw.randn_like(result)
    result.backward(seed)
    CALLS[name](*wide).backward(seed.astype("float32"))
    for found, wanted in zip(narrow, wide, strict=True):
        if wanted.grad is not None:
            np.testing.assert_allclose(found.grad.numpy().astype(np.float32), wanted.grad.numpy(), 2**-8, 1e-9)


@pytest.mark.parametrize(
    "add",
    [
        lambda zeros, x, ids: sw.index_add(zeros, ids[:, 0], x),
        lambda zeros, x, ids: sw.index_add(zeros, ids[0], x, 1),
        lambda zeros, x, ids: sw.scatter_add(zeros, ids, x, 0),
        lambda zeros, x, ids: sw.scatter_add(zeros, ids, x, 1),
        lambda zeros, x, ids: sw.scatter_add(zeros, ids[:, :1], x[:, :1], 1),
    ],
)
def test_sums_by_index_are_rounded_once(add):
    x, ids = sw.randn((150, 1001), dtype="bfloat16"), np.random.default_rng(0).integers(-20, 20, (150, 1001))
    wanted = add(sw.zeros(x.shape), x.astype("float32"), ids)
    assert_converted(add(sw.zeros_like(x), x, ids).numpy(), wanted.numpy(), x.dtype)


def test_a_number_keeps_its_digits_in_the_gradient_of_a_product():
    leaf, seed = sw.ones(40, dtype="bfloat16", requires_grad=True), sw.randn(40, dtype="bfloat16")
    (0.3 * -leaf).backward(seed)
    wanted = (seed.numpy().astype(np.float32) * np.float32(0.3)).astype(ml_dtypes.bfloat16)
    np.testing.assert_array_equal(leaf.grad.numpy(), -wanted.astype(np.float32))


def test_three_operands_of_which_one_is_a_number():
    x, seed = sw.randn(1300, requires_grad=True), sw.randn(1300)
    F.leaky_relu(x, 0.25).backward(seed)
    np.testing.assert_array_equal(x.grad.numpy(), seed.numpy() * np.where(x.detach().numpy() > 0, 1, 0.25))

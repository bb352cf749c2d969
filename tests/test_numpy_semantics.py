"""One-process ops against NumPy: values, shapes and dtypes."""

import operator

import numpy as np
import pytest

import shardwise as sw

rng = np.random.default_rng(0)
SPECIAL = np.array([0.0, -0.0, 1.0, -2.5, np.inf, -np.inf, np.nan, 1e-30, 3e4])
CUBE = rng.standard_normal((3, 4, 5))


def same(tensor, expected):
    expected = np.asarray(expected)
    assert (tensor.shape, tensor.dtype) == (expected.shape, expected.dtype)
    tolerance = {"float32": 2e-6, "float64": 1e-12}.get(expected.dtype.name, 0)
    np.testing.assert_allclose(tensor.numpy(), expected, rtol=tolerance, atol=0)


def quietly(function, *arguments, **options):
    with np.errstate(all="ignore"):
        return function(*arguments, **options)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["negative", "abs", "sign", "square", "sqrt", "exp", "log", "tanh"])
def test_unary_on_special_values(name, dtype):
    x = np.tile(SPECIAL, 9).astype(dtype)  # long enough for the vectorised loop
    same(getattr(sw, name)(x), quietly(getattr(np, name), x))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "name", ["add", "subtract", "multiply", "divide", "power", "maximum", "minimum", "less", "equal", "not_equal"]
)
def test_binary_on_special_values(name, dtype):
    x = SPECIAL.astype(dtype)
    same(getattr(sw.ops, name)(x[:, None], x), quietly(getattr(np, name), x[:, None], x))


def test_broadcasting():
    for _ in range(200):
        shape = rng.choice([0, 1, 2, 3, 3, 5], rng.integers(5))
        x, y = (rng.standard_normal(np.where(rng.random(len(shape)) < 0.3, 1, shape)[rng.integers(2) :]) for _ in "xy")
        same(sw.tensor(x) - sw.tensor(y), x - y)


@pytest.mark.parametrize(
    ("function", "x", "y"),
    [
        (operator.mul, np.float32([1.5]), 2.5),
        (operator.mul, np.float32([1.5]), np.float64([2.5])),
        (operator.add, np.int32([3]), 2),
        (operator.mul, np.int32([3]), 2.5),
        (operator.add, np.uint8([200]), np.uint8([100])),
        (operator.sub, np.uint8([1]), np.int8([100])),
        (operator.truediv, np.int64([3, 0]), np.int64([2, 0])),
        (operator.pow, np.int64([3, -2]), 3),
        (operator.add, np.array([True, True, False]), np.array([True, False, False])),
        (operator.mul, np.array([True, False]), np.float32([2, 3])),
        (operator.ge, np.int64([1, 2]), 1.5),
        (operator.lt, np.uint8([1, 255]), 256),
        (operator.truediv, np.uint8([1, 255]), 256),
        (operator.eq, np.uint8([1, 255]), -1),
        (operator.matmul, np.int32([[1, 2]]), np.float32([3, 4])),
    ],
)
def test_promotion(function, x, y):
    same(function(sw.tensor(x), y), quietly(function, x, y))
    same(function(y, sw.tensor(x.T)), quietly(function, y, x.T)) if function is not operator.pow else None


@pytest.mark.parametrize("name", ["sum", "mean", "max", "min", "var", "std", "any", "all"])
@pytest.mark.parametrize("axis", [None, 0, -1, (0, 2), (2, 1), ()])
@pytest.mark.parametrize("keepdims", [False, True])
def test_reductions(name, axis, keepdims):
    x = np.where(CUBE > -1, CUBE + 2, 0)
    same(getattr(sw.tensor(x), name)(axis, keepdims), getattr(x, name)(axis, keepdims=keepdims))


@pytest.mark.parametrize("name", ["sum", "mean", "max", "min", "argmax", "argmin"])
@pytest.mark.parametrize(
    "x", [np.uint8([[200, 200], [7, 255]]), np.eye(2, dtype=bool), np.array([[1, np.nan], [3, 3]])]
)
def test_reductions_of_other_values(name, x):
    for axis in (None, 0, 1):
        same(getattr(sw, name)(x, axis), getattr(np, name)(x, axis))


def test_reductions_of_nothing():
    same(sw.zeros((0, 3)).sum(0), np.zeros(3, np.float32))
    same(sw.zeros((0, 3)).max(1), np.zeros(0, np.float32))
    assert np.isnan(sw.zeros((0, 3)).mean().item())


def test_a_long_float32_sum_keeps_its_digits():
    x = np.full((300_000, 2), 0.1, np.float32)
    same(sw.sum(x, 0), x.sum(0, dtype=np.float64).astype(np.float32))


def test_basic_indexing():
    def entry(length):
        bound = lambda: rng.choice([None, *range(-length - 2, length + 3)])  # noqa: E731
        return (
            int(rng.integers(-length, length))
            if rng.random() < 0.3
            else slice(bound(), bound(), rng.choice([1, 2, -1, -3]))
        )

    for _ in range(300):
        index = [entry(length) for length in CUBE.shape][: rng.integers(4)]
        index.insert(rng.integers(len(index) + 1), None)
        same(sw.tensor(CUBE)[tuple(index)], CUBE[tuple(index)])
    same(sw.tensor(CUBE)[..., 1], CUBE[..., 1])
    same(sw.stack(list(sw.tensor(CUBE))), CUBE)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("reshape", [(-1, 6)]),
        ("reshape", [60]),
        ("transpose", []),
        ("transpose", [(1, -1, 0)]),
        ("swapaxes", [0, -1]),
        ("expand_dims", [-2]),
        ("broadcast_to", [(2, 3, 5, 4)]),
        ("take_along_axis", [np.array([[[3, -1]]]), 2]),
    ],
)
def test_rearranging_a_strided_tensor(name, arguments):
    same(
        getattr(sw, name)(sw.tensor(CUBE).swapaxes(1, 2), *arguments),
        getattr(np, name)(CUBE.swapaxes(1, 2), *arguments),
    )


def test_joining_and_splitting():
    same(
        sw.concat([CUBE, CUBE[:, :1].astype(np.float32)], 1), np.concatenate([CUBE, CUBE[:, :1].astype(np.float32)], 1)
    )
    same(sw.stack([CUBE, -CUBE], -1), np.stack([CUBE, -CUBE], -1))
    same(sw.where(CUBE > 0, CUBE, 0), np.where(CUBE > 0, CUBE, 0))
    for where in (2, [1, -1, 9]):
        for part, expected in zip(sw.split(CUBE, where, 1), np.split(CUBE, where, 1), strict=True):
            same(part, expected)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((4,), (4,)),
        ((4,), (2, 4, 3)),
        ((2, 3, 4), (4,)),
        ((2, 3, 4), (4, 5)),
        ((2, 1, 3, 4), (5, 4, 2)),
        ((3, 0), (0, 2)),
    ],
)
def test_matmul(left, right):
    x, y = rng.random(left), rng.random(right)
    same(sw.tensor(x) @ y, x @ y)
    same(sw.tensor(x)[::-1] @ sw.broadcast_to(1.5, right).astype(np.float64), x[::-1] @ np.full(right, 1.5))


@pytest.mark.parametrize("k", [0, 1, 2, 7, 20])
def test_topk_is_a_stable_descending_sort(k):
    x = rng.integers(5, size=(20, 6)).astype(np.float64)
    order = np.argsort(-x, axis=0, kind="stable")[:k]
    top = sw.topk(x, k, axis=0)
    same(top.indices, order)
    same(top.values, np.take_along_axis(x, order, 0))


def test_creators():
    same(sw.zeros(3), np.zeros(3, np.float32))
    same(sw.ones((2, 0), dtype=bool), np.ones((2, 0), bool))
    same(sw.full((2,), 2**62 + 1), np.full(2, 2**62 + 1))
    same(sw.full((), 0.1, dtype="float64"), 0.1)
    same(sw.arange(2, 9, 3), np.arange(2, 9, 3))
    same(sw.arange(1.5), np.float32([0, 1]))
    same(sw.ones_like(sw.arange(2)), [1, 1])
    sw.set_default_dtype(np.float64)
    same(sw.tensor([0.1]), [0.1])

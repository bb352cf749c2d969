"""One-process ops against NumPy: values, shapes and dtypes."""

import math
import operator
import warnings

import numpy as np
import pytest
from support.helpers import same

import shardwise as sw

rng = np.random.default_rng(0)
SPECIAL = np.array([0.0, -0.0, 1.0, -2.5, np.inf, -np.inf, np.nan, 1e-30, 3e4])
UNARY = [
    *(
        "negative",
        "abs",
        "sign",
        "square",
        "sqrt",
        "exp",
        "expm1",
        "log",
        "log1p",
        "log2",
        "log10",
        "sin",
        "cos",
        "tan",
    ),
    *("arcsin", "arccos", "arctan", "sinh", "cosh", "tanh", "floor", "ceil", "trunc", "round", "nan_to_num"),
    *("isnan", "isinf", "isfinite", "logical_not", "sort", "cumsum", "median"),
]
BINARY = [
    *("add", "subtract", "multiply", "divide", "floor_divide", "remainder", "power", "maximum", "minimum", "arctan2"),
    *("logaddexp", "less", "less_equal", "greater", "greater_equal", "equal", "not_equal", "isclose"),
    *("logical_and", "logical_or", "logical_xor"),
]
CUBE = rng.standard_normal((3, 4, 5))


def quietly(function, *arguments, **options):
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        return function(*arguments, **options)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", UNARY)
def test_unary_on_special_values(name, dtype):
    x = np.tile(SPECIAL, 9).astype(dtype)  # long enough for the vectorised loop
    same(getattr(sw, name)(x), quietly(getattr(np, name), x))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", BINARY)
def test_binary_on_special_values(name, dtype):
    x = SPECIAL.astype(dtype)
    same(getattr(sw, name)(x[:, None], x), quietly(getattr(np, name), x[:, None], x))


@pytest.mark.parametrize("name", [*UNARY, "invert"])
@pytest.mark.parametrize("x", [np.int64([[0, -1], [2, 3]]), np.int16(1), np.zeros((0, 2), np.int32)], ids=str)
def test_unary_on_integers(name, x):
    if (name, x.ndim) != ("sort", 0):
        same(getattr(sw, name)(x), quietly(getattr(np, name), x))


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
        (operator.gt, np.uint64([2**53 + 1]), np.int64([2**53])),
        (operator.mul, np.float64([1]), [0.1, 1e300]),
        (operator.floordiv, np.int32([7, -7, 1]), np.int8([2, 2, 0])),
        (operator.mod, np.int32([7, -7]), -3),
        (operator.and_, np.uint8([12]), 10),
        (operator.or_, np.array([True, False]), np.array([False])),
        (operator.xor, np.array([True]), np.int16([6])),
        (operator.matmul, np.int32([[1, 2]]), np.float64([3, 4])),
    ],
)
def test_promotion(function, x, y):
    same(function(sw.tensor(x), y), quietly(function, x, y))
    same(function(y, sw.tensor(x.T)), quietly(function, y, x.T)) if function is not operator.pow else None


@pytest.mark.parametrize("name", ["sum", "prod", "mean", "max", "min", "var", "std", "any", "all"])
@pytest.mark.parametrize("axis", [None, 0, -1, (0, 2), (2, 1), ()])
@pytest.mark.parametrize("keepdims", [False, True])
def test_reductions(name, axis, keepdims):
    x = np.where(CUBE > -1, CUBE + 2, 0)
    same(getattr(sw.tensor(x), name)(axis, keepdims), getattr(x, name)(axis, keepdims=keepdims))


@pytest.mark.parametrize("name", ["sum", "prod", "mean", "max", "min", "argmax", "argmin", "cumsum", "count_nonzero"])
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


def test_a_product_overflows_only_where_numpy_s_does():
    x = np.full((2, 640), 1e30, np.float32)
    x[0, 0] = x[1, -1] = 0
    same(sw.prod(x, 1), np.float32([0, np.nan]))


@pytest.mark.parametrize("options", [{"nan": np.inf}, {"posinf": 1}, {"neginf": -np.inf}, {"posinf": 0, "neginf": 0}])
def test_nan_to_num_with_other_numbers(options):
    assert sw.nan_to_num(SPECIAL, **options).numpy().tobytes() == np.nan_to_num(SPECIAL, **options).tobytes()


def test_a_long_float32_sum_keeps_its_digits():
    x = np.full((300_000, 2), 0.1, np.float32)
    same(sw.sum(x, 0), x.sum(0, dtype=np.float64).astype(np.float32))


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
        ("expand_dims", [(0, -2)]),
        ("repeat", [np.array([1, 0, 3]), 0]),
        ("moveaxis", [(0, 1), (-1, 0)]),
        ("flip", []),
        ("flip", [(0, -1)]),
        ("roll", [7]),
        ("roll", [(1, -2), (0, 2)]),
        ("repeat", [2]),
        ("repeat", [[1, 0, 3], 0]),
        ("tile", [(2, 1, 0, 3)]),
        ("tril", [-1]),
        ("triu", [2]),
        ("pad", [2]),
        *[("pad", [((7, 0), (0, 0), (1, 2)), mode]) for mode in ("edge", "reflect", "symmetric", "wrap")],
        ("sort", [1]),
        ("sort", [None]),
        ("argsort", [0]),
        ("median", [-1]),
        ("cumsum", [1]),
        ("round", [2]),
        ("clip", [-0.5, None]),
        ("clip", [CUBE[0, :, 0], 0.2]),
        ("outer", [np.float32([1, 2])]),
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
    same(sw.stack(sw.unbind(CUBE, -1)), np.moveaxis(CUBE, -1, 0))
    same(sw.stack(sw.broadcast_tensors(CUBE[:, :1], CUBE[0])), np.stack(np.broadcast_arrays(CUBE[:, :1], CUBE[0])))
    same(sw.pad(CUBE, (1, 2), constant_values=0.1), np.pad(CUBE, (1, 2), constant_values=0.1))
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


def test_a_descending_sort_is_stable_with_nan_first():
    x = np.array([1, np.nan, 3, 1, 3, -np.inf])
    same(sw.argsort(x, descending=True), [1, 2, 4, 0, 3, 5])
    same(sw.argsort(x), np.argsort(x, kind="stable"))


@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize(
    ("ord", "axis"),
    [
        (None, None),
        *((p, 1) for p in (None, 0, 1, 2, 2.5, -1, np.inf, -np.inf)),
        *((p, (2, 0)) for p in ("fro", -1, np.inf)),
    ],
)
def test_norm(ord, axis, keepdims):
    x = np.where(CUBE > -1, CUBE, 0)
    same(sw.norm(x, ord, axis, keepdims), quietly(np.linalg.norm, x, ord, axis, keepdims))


def test_formulas_that_numpy_lacks():
    x = np.array([[-np.inf, -np.inf], [1000, 1000], [np.inf, 0], [np.nan, 0], [1, 2]])
    same(sw.logsumexp(x, 1), quietly(np.logaddexp.reduce, x, 1))
    same(sw.logsumexp(x[:0], 0), np.full(2, -np.inf))
    same(sw.erf(SPECIAL), [math.erf(value) for value in SPECIAL])
    same(sw.rsqrt(SPECIAL), quietly(lambda: 1 / np.sqrt(SPECIAL)))
    zero = sw.zeros(3, requires_grad=True)
    same(sw.grad(zero.norm(), zero)[0], np.zeros(3, np.float32))


def test_einsum():
    lengths = dict(zip("abcdE", (2, 3, 1, 4, 2), strict=True))
    for _ in range(300):
        terms = ["".join(rng.choice(list(lengths), rng.integers(4))) for _ in range(rng.integers(1, 5))]
        batches = [[(), (3,), (2, 1), (1,)][rng.integers(4)] for _ in terms]
        dtype = rng.choice([bool, np.int32, np.float64])
        arrays = [
            rng.integers(3, size=[*b, *map(lengths.get, t)]).astype(dtype) for b, t in zip(batches, terms, strict=True)
        ]
        labels = sorted({*"".join(terms)})
        output = "->" + "".join(rng.permutation(labels)[: rng.integers(len(labels) + 1)]) + "..."
        subscripts = ",".join(f"...{term}" for term in terms) + output * (rng.random() < 0.7)
        same(sw.einsum(subscripts, *arrays), np.einsum(subscripts, *arrays))


def test_a_0d_integer_is_an_index_and_closeness_is_a_bool():
    same(sw.tensor(CUBE)[: sw.tensor([1, 2]).max()], CUBE[:2])
    assert sw.allclose(CUBE, CUBE + 1e-9) is True and sw.allclose(CUBE, CUBE + 1e-3) is False


def test_randint():
    draws = sw.randint(-3, 4, 7000, dtype=np.int8)
    assert draws.dtype == np.int8 and np.abs(np.bincount(draws.numpy() + 3) - [1000] * 7).max() < 120


def test_creators():
    same(sw.eye(3, 4, -1), np.eye(3, 4, -1, np.float32))
    same(sw.linspace(0, 1, 4, dtype=float), np.linspace(0, 1, 4))
    same(sw.full_like(sw.arange(2), 0.1, dtype=float), [0.1, 0.1])
    same(sw.zeros(3), np.zeros(3, np.float32))
    same(sw.ones((2, 0), dtype=bool), np.ones((2, 0), bool))
    same(sw.full((2,), 2**62 + 1), np.full(2, 2**62 + 1))
    same(sw.full((), 0.1, dtype="float64"), 0.1)
    same(sw.arange(2, 9, 3), np.arange(2, 9, 3))
    same(sw.arange(1.5), np.float32([0, 1]))
    same(sw.ones_like(sw.arange(2)), [1, 1])
    sw.set_default_dtype(np.float64)
    same(sw.tensor([0.1]), [0.1])

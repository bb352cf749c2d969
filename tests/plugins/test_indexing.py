"""Indexing, scattering and counting against NumPy."""

import numpy as np
import pytest
from support.helpers import same

import shardwise as sw

rng = np.random.default_rng(0)
CUBE = rng.standard_normal((3, 4, 5))


def random_index(shape):
    def bound(length):
        return rng.choice([None, *range(-length - 2, length + 3)])

    index, dim = [], 0
    while dim < len(shape) and rng.random() < 0.85:
        length, kind = shape[dim], rng.integers(7)
        width = int(rng.integers(min(3, len(shape) - dim + 1))) if kind == 5 else int(kind != 6)
        index.append(
            [
                int(rng.integers(-length, length)),
                *[slice(bound(length), bound(length), rng.choice([1, 2, -1, -3]))] * 2,
                rng.integers(-length, length, [(), (2,), (3, 1), (1,)][rng.integers(4)]),
                rng.integers(length, size=rng.choice([0, 2])).tolist(),
                np.asarray(rng.random(shape[dim : dim + width]) < 0.5),
                None,
            ][kind]
        )
        dim += width
    if rng.random() < 0.3:
        index.insert(rng.integers(len(index) + 1), ...)
    return tuple(index)


def test_random_indices_their_gradients_and_their_errors():
    valid = 0
    for _ in range(1500):
        index, x = random_index(CUBE.shape), sw.tensor(CUBE, requires_grad=True)
        try:
            expected = CUBE[index]
        except IndexError:
            with pytest.raises(IndexError, match=r"^getitem"):
                x[index]
            continue
        found, slopes, valid = x[index], np.zeros(CUBE.shape), valid + 1
        same(found, expected)
        found.backward(expected)
        np.add.at(slopes, index, expected)
        same(x.grad, slopes)
    assert valid > 1000


def test_tensors_as_indices_and_iteration():
    x = sw.tensor(CUBE)
    same(x[x > 0], CUBE[CUBE > 0])
    same(x[sw.tensor([2, 0], np.uint8), :, sw.tensor(1)], CUBE[[2, 0], :, 1])
    same(sw.stack(list(x)), CUBE)


@pytest.mark.parametrize("dtype", [bool, np.int8, np.float32])
@pytest.mark.parametrize("axis", [None, 0, -1])
def test_take(dtype, axis):
    x = (3 * CUBE).astype(dtype)
    same(sw.take(x, [[2, -1], [0, 0]], axis), np.take(x, [[2, -1], [0, 0]], axis))


@pytest.mark.parametrize("x", [CUBE[0], np.arange(20).reshape(4, 5)])
def test_repeated_indices_add_up(x):
    indices, expected = np.array([[0, 0, -1]] * 4), x.copy()
    np.add.at(expected, (np.arange(4)[:, None], indices), x[:, :3])
    same(sw.scatter_add(x, indices, x[:, :3]), expected)
    expected, step = x.copy(), 0.1 if x.dtype.kind == "f" else 3
    np.add.at(expected, [1, 3, 1], step)
    same(sw.index_add(x, [1, 3, 1], step), expected)


def test_counting():
    labels = np.uint8([3, 0, 3, 1])
    same(sw.bincount(labels), np.bincount(labels))
    same(sw.bincount(labels, np.float32([1, 2, 4, 8]), 6), np.float32(np.bincount(labels, [1, 2, 4, 8], 6)))
    same(sw.bincount(labels[:0], minlength=2), [0, 0])
    same(sw.one_hot(labels, 5), np.eye(5, dtype=np.float32)[labels])
    for x in (CUBE > 0, np.zeros((2, 0))):
        same(sw.stack(sw.nonzero(x)), np.stack(np.nonzero(x)))

"""Tensors are values."""

import copy
import pickle

import numpy as np
import pytest

import shardwise as sw


def test_data_is_copied_in_and_out():
    source = np.ones(3)
    tensors = [sw.tensor(source), sw.shard_tensor(source, sw.init_mesh(x=-1)), sw.reshape(source, 3)]
    source[0] = 5
    for tensor in tensors:
        tensor.numpy()[1] = 5
        assert tensor.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        (1.5, "float32"),
        ([[1, 2.0]], "float32"),
        (3, "int64"),
        ([True], "bool"),
        (np.ones(1), "float64"),
        (np.ones(1, ">f4"), "float32"),
    ],
)
def test_dtype_of_data(data, dtype):
    assert sw.tensor(data).dtype == dtype


@pytest.mark.parametrize(
    "view", [lambda x: x.T, lambda x: x.reshape(-1), lambda x: x[1:], lambda x: x.detach(), copy.deepcopy]
)
def test_writing_never_shows_through_a_view(view):
    x = sw.ones((2, 2))
    before = view(x)
    sw.ops.sgd_(x, 1.0, sw.ones((2, 2)))
    after = view(x)
    sw.ops.sgd_(after, 1.0, sw.ones(after.shape))
    assert [tensor.mean().item() for tensor in (before, x, after)] == [1, 0, -1]


def test_an_unshared_buffer_is_updated_where_it_is():
    x = sw.ones((300, 300))
    address = sw.core.piece_of(x).array.ctypes.data
    assert sw.ops.sgd_(x, 1.0, sw.ones((300, 300))).param_out is x
    assert sw.core.piece_of(x).array.ctypes.data == address


def test_writing_to_a_broadcast_tensor_changes_each_element_once():
    x = sw.broadcast_to(sw.zeros(()), (3,))
    sw.ops.sgd_(x, 1.0, sw.tensor([1.0, 2.0, 3.0]))
    assert x.tolist() == [-1, -2, -3]


def test_augmented_assignment_rebinds():
    x = original = sw.ones(2)
    x += 1
    assert (x.tolist(), original.tolist()) == ([2, 2], [1, 1])


def test_nothing_appears_to_write_and_then_does_not():
    p = sw.ones(2, requires_grad=True)
    with pytest.raises(TypeError, match="assign"):
        p[0] = 3
    with sw.no_grad(), pytest.raises(TypeError, match="assign"):
        p -= 1
    with pytest.raises(TypeError, match="in place"):
        sw.ops.sgd_(np.ones(2, np.float32), 1.0, p)
    assert p.assign(p - 1) is p
    assert (p.tolist(), p.is_leaf, p.dtype) == ([0, 0], True, np.float32)


def test_numpy_defers_to_the_tensor():
    assert isinstance(np.ones(2) + sw.ones(2), sw.Tensor)
    assert isinstance(np.float32(2) * sw.ones(2), sw.Tensor)
    assert np.asarray(sw.ones(2)).tolist() == [1, 1]


def test_python_protocols():
    x = sw.tensor(2.5)
    assert (float(x), int(x), bool(x), f"{x:.2f}", len(sw.ones((4, 1)))) == (2.5, 2, True, "2.50", 4)
    assert x != None  # noqa: E711
    assert {x: 1}[x] == 1
    assert repr(sw.arange(2)) == "Tensor(int64[2], data=[0 1])"
    restored = pickle.loads(pickle.dumps(sw.nn.Parameter([1.0])))
    assert (type(restored), restored.tolist(), restored.requires_grad) == (sw.nn.Parameter, [1], True)


@pytest.mark.parametrize("same", [lambda x: +x, lambda x: x.to_local(), lambda x: sw.nn.functional.dropout(x, 0)])
def test_an_op_that_changes_nothing_still_gives_a_value_of_its_own(same):
    x = sw.ones(2)
    y = same(x)
    x.assign(0)
    assert y.tolist() == [1, 1]


def test_assigning_to_a_slice_that_is_thrown_away_is_refused():
    x = sw.ones(4)
    with pytest.raises(TypeError, match="only a copy"):
        x[:2].assign(0)
    part = x[:2]
    part.assign(0)
    assert (x.tolist(), part.tolist()) == ([1] * 4, [0] * 2)


def test_a_list_cannot_smuggle_tensors_past_the_tape_or_the_mesh():
    for tensor in (sw.ones((), requires_grad=True), sw.ones((), mesh=sw.init_mesh(x=-1))):
        with pytest.raises(TypeError, match="stack"):
            sw.mean([[1.0], [tensor]])
    assert sw.tensor([sw.ones(()), 2.0]).tolist() == [1, 2]


def test_lone_numbers_follow_the_default_dtype():
    for dtype in (np.float32, np.float64):
        sw.set_default_dtype(dtype)
        assert sw.exp(1.0).dtype == sw.where([True], 0, -1e9).dtype == dtype


def test_methods_take_arrays_of_counts():
    x, counts = np.arange(3), np.array([1, 0, 2])
    assert sw.tensor(x).repeat(counts).tolist() == x.repeat(counts).tolist()
    assert [part.tolist() for part in sw.tensor(x).split(np.array([1]))] == [[0], [1, 2]]

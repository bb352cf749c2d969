"""PyTorch's names and calls get an error with our spelling, and integers do not widen floats."""

import inspect
import pickle
import re

import numpy as np
import pytest
from support.helpers import same

import shardwise as sw
from shardwise import nn
from shardwise.core.tensor import spellings
from shardwise.nn import functional as F

ARRAY = np.arange(24, dtype=np.float32).reshape(2, 12)
x, ids = sw.tensor(ARRAY), sw.tensor([[0], [1]])


@pytest.mark.parametrize(
    ("call", "ours"),
    [
        (lambda: x.transpose(0, 1), "swapaxes(0, 1)"),
        (lambda: x.transpose(-2, -1), "swapaxes(-2, -1)"),
        (lambda: x[None].transpose(1, 2), "swapaxes"),
        (lambda: sw.transpose(x, 0, 1), "x.swapaxes(0, 1)"),
        (lambda: x.split([4, 4, 4], -1), "split([4, 8], -1)"),
        (lambda: sw.split(ARRAY, (8, 4), 1), "split([8], 1)"),
        (lambda: x.split(5, 1), "range(size, 12, size)"),
        (lambda: x.flatten(1), "x.reshape(len(x), -1)"),
        (lambda: x.flatten(start_dim=1), "x.reshape(len(x), -1)"),
        (lambda: x.repeat(2, 1, 1), "sw.tile"),
        (lambda: x.var(False), "ddof"),
        (lambda: x.std(1, unbiased=True), "write ddof="),
        (lambda: x.max(1).indices, "argmax"),
        (lambda: sw.max(x, x), "sw.maximum(x, y)"),
        (lambda: x.min(x), "sw.minimum(x, y)"),
        (lambda: sw.zeros(2, 3), "sw.zeros((2, 3))"),
        (lambda: sw.randn(2, 3), "sw.randn((2, 3))"),
        (lambda: sw.randint(5, (3,)), "sw.randint(0, high, shape)"),
        (lambda: sw.where(x > 0), "sw.nonzero"),
        (lambda: sw.scatter_add(x, 1, ids, x), "sw.scatter_add(x, indices, values, axis)"),
        (lambda: F.layer_norm(x, (12,)), "F.layer_norm(x, weight, bias)"),
        (lambda: F.rms_norm(x, [12], x[0]), "F.rms_norm(x, weight)"),
        (lambda: x.sum(dim=1, keepdim=True), "for dim=, write axis=; for keepdim=, write keepdims="),
        (lambda: sw.concat([x, x], dim=1), "write axis="),
        (lambda: sw.triu(x, diagonal=1), "write k="),
        (lambda: F.softmax(x, dim=-1), "write axis="),
        (lambda: sw.ops.mean(x, keepdim=True), "write keepdims="),
        (lambda: x.view(-1), "x.reshape"),
        (lambda: sw.ops.cat, "sw.concat"),
        (lambda: x.unsqueeze(0), "sw.expand_dims"),
        (lambda: x.masked_fill(x > 0, 0), "sw.where(mask, value, x)"),
        (lambda: x.permute(1, 0), "x.transpose"),
        (lambda: x.float(), 'x.astype("float32")'),
        (lambda: x.softmax(-1), "F.softmax"),
        (lambda: nn.Parameter(x).zero_(), "x.assign(0)"),
        (lambda: sw.cat([x, x]), "sw.concat"),
        (lambda: sw.long, '"int64"'),
        (lambda: F.pad(x, (1, 1)), "sw.pad"),
    ],
)
def test_the_error_gives_our_spelling(call, ours):
    with pytest.raises((AttributeError, TypeError, ValueError), match=re.escape(ours)):
        call()


def test_the_spellings_exist():
    advice = " ".join([*spellings.NAMES.values(), *(ours for _, ours in spellings.CALLS.values())])
    for owner, name in re.findall(r"\b(sw|F|x)\.(\w+)", advice):
        assert hasattr({"sw": sw, "F": F, "x": x}[owner], name), name


def test_numpys_forms_keep_their_meaning():
    same(x.transpose(1, 0), ARRAY.T)
    same(x.transpose((0, 1)), ARRAY)
    for offsets in ([4, 8], [4, 4], [2, 4, 6], 4, np.array([4, 4, 4])):
        for part, expected in zip(x.split(offsets, -1), np.split(ARRAY, offsets, -1), strict=True):
            same(part, expected)


def test_the_hints_leave_functions_and_tensors_as_they_were():
    assert not hasattr(x, "cpu") and not hasattr(sw, "cat") and not hasattr(F, "nothing")
    assert all(pickle.loads(pickle.dumps(f)) is f for f in (F.cross_entropy, F.tanh, sw.exp, sw.concatenate))
    assert list(inspect.signature(x.sum).parameters) == list(inspect.signature(sw.sum).parameters)[1:]


def test_data_is_never_ignored():
    weight = nn.Parameter(x)
    with pytest.raises(AttributeError, match="assign"):
        weight.data = sw.zeros_like(x)
    with pytest.raises(AttributeError, match="assign"):
        weight.data -= 1
    with pytest.raises(AttributeError, match="assign"):
        weight.data.copy_(x)
    same(weight, ARRAY)


MIXED = {
    **{name: (getattr(sw, name), getattr(np, name)) for name in ("add", "divide", "power", "remainder", "arctan2")},
    "reversed": (lambda a, n: n / a,) * 2,
    "matmul": (lambda a, n: a @ n.T,) * 2,
    "where": (lambda a, n: sw.where(n > 1, a, n), lambda a, n: np.where(n > 1, a, n)),
    "clip": (lambda a, n: a.clip(None, n),) * 2,
    "concat": (lambda a, n: sw.concat([n, a]), lambda a, n: np.concatenate([n, a])),
    "einsum": (lambda a, n: sw.einsum("ij,ij->i", a, n), lambda a, n: (a * n).sum(1)),
    "bincount": (lambda a, n: sw.bincount(n[0], a[0]), lambda a, n: np.bincount(n[0], a[0])),
    "mse_loss": (F.mse_loss, lambda a, n: np.square(a - n).mean()),
    "a masked mean": (lambda a, n: (a * (n > 1)).sum() / (n > 1).sum(),) * 2,
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("name", MIXED)
def test_floats_with_integers_keep_their_dtype(name, dtype):
    floats, integers, (ours, numpys) = np.array([[0.5, 2.5], [3, 1.25]]), np.array([[1, 2], [3, 2]]), MIXED[name]
    leaf = sw.tensor(floats, dtype, requires_grad=True)
    result = ours(leaf, sw.tensor(integers))
    assert result.dtype == dtype
    tolerance = 1e-6 if dtype == "float32" else 1e-2
    np.testing.assert_allclose(result.numpy().astype(float), numpys(floats, integers), tolerance)
    assert np.isfinite(sw.grad(result.sum(), leaf)[0].numpy().astype(float)).all()


def test_a_count_beyond_float16_still_divides_it():
    same(sw.tensor(2**15, "float16") / sw.tensor(2**17), np.float16(0.25))


def test_a_python_float_beside_integers_has_the_default_dtype():
    mask = sw.tensor([1, 0, 1])
    for default in (np.float32, np.float64):
        sw.set_default_dtype(default)
        same(1.0 - mask, default([0, 1, 0]))
        same(sw.ones(()) / (mask.sum() + 0.5), default(0.4))
        same(sw.where(mask, 0.5, 1), default([0.5, 1, 0.5]))
        same(sw.full_like(mask, 123456789.0), np.full(3, 123456789))

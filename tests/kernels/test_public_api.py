"""What `shardwise.kernels` gives a plugin's own kernels."""

import itertools
import math
import sys
import threading

import numpy as np
import pytest

import shardwise as sw
from shardwise import Factors, Meta, kernels
from shardwise.kernels.runtime import threads


@sw.op(spmd=Factors("..., ..., ... -> ..."))
def lerp(x: Meta, y: Meta, share: Meta) -> Meta:
    return Meta(np.broadcast_shapes(x.shape, y.shape, share.shape), x.dtype)


@lerp.kernel("cpu cuda", dtypes=sw.FLOATS)
@kernels.elementwise
def _(x, y, share):
    return x + share * (y - x)


ADD = kernels.elementwise(lambda x, y: x + y)


def python_calls(function):
    """The names of the Python functions that a second call of `function` runs."""
    names = []
    function()
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        function()
    finally:
        sys.setprofile(None)
    return names[1:]


@pytest.mark.parametrize("shapes", [*itertools.permutations([(4, 1, 3), (5, 1), ()])])
def test_three_operands_broadcast(shapes):
    for own in (shapes, [(4, 5, 3) if shape else () for shape in shapes], [(0, 3)] * 3):
        x, y, share = (np.arange(math.prod(shape), dtype=float).reshape(shape) + i for i, shape in enumerate(own, 2))
        np.testing.assert_array_equal(lerp(x, y, share).numpy(), x + share * (y - x), strict=True)


def test_operands_arrive_in_the_dtype_of_the_output():
    x = sw.tensor([1.0, 2.0], dtype="bfloat16")
    found = lerp(x, sw.tensor([3, 6]), 0.5)
    assert (found.dtype, found.tolist()) == (x.dtype, [2, 4])


def test_a_small_call_runs_no_python():
    x, column = sw.ones((2, 2)), sw.ones((2, 1))
    assert python_calls(lambda: lerp(x, x, x)) == python_calls(lambda: x + x) == []
    assert "kernel" in python_calls(lambda: lerp(x, column, x))


def test_a_large_call_is_shared_among_threads(monkeypatch):
    counts, run = [], threads._run_in_shares
    monkeypatch.setattr(threads, "thread_count", lambda: 3)
    monkeypatch.setattr(threads, "_run_in_shares", lambda *given: counts.append(given[-1]) or run(*given))
    x = np.arange(3 * threads.SMALLEST_SHARE + 1, dtype=float)
    np.testing.assert_array_equal(lerp(x, 3 * x, np.full_like(x, 0.5)).numpy(), 2 * x)
    assert counts == [3]


def test_an_absent_operand_goes_to_every_thread(monkeypatch):
    monkeypatch.setattr(threads, "thread_count", lambda: 2)
    seen = {}

    @kernels.threaded("x", "absent", weight=threads.SMALLEST_SHARE)
    def loop(x, absent):
        seen[threading.get_ident()] = len(x), absent

    loop(np.ones(4), None)
    assert list(seen.values()) == [(2, None)] * 2


def test_kernels_of_one_name_are_kept_apart():
    x, out = np.array([3.0]), np.empty(1)
    for function in (lambda x: x + x, lambda x: x * x):
        kernels.elementwise(function)(x, out)
        assert out == function(x)


@pytest.mark.parametrize("size", [3, 2**17], ids=["by address", "from Python"])
def test_an_elementwise_op_with_an_attribute_is_told_so(size):
    @sw.op()
    def leaky(x: Meta, slope: float) -> Meta:
        return x

    leaky.kernel("cpu")(kernels.elementwise(lambda x, slope: x * slope))
    with pytest.raises(TypeError, match=r"each of \(x, slope\) must be a required Meta"):
        leaky(sw.ones(size), 0.5)


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda: kernels.elementwise(lambda a, b, c, d: a), "one to three numbers"),
        (lambda: kernels.elementwise(kernels.compiled(lambda x: x)), "a plain function"),
        (lambda: kernels.threaded(lambda x: x), "the names of the parameters"),
        (lambda: kernels.threaded("y")(kernels.compiled(lambda x: x)), "has no parameter y; it has x"),
        (lambda: lerp.kernel("cpu", override=True)(kernels.elementwise(lambda a, b: a)), "its parameters"),
    ],
)
def test_misuse(misuse, words):
    with pytest.raises(TypeError, match=words):
        misuse()


@pytest.mark.parametrize("shapes", [[(1,), (1,)], [(6, 1), (1, 6)], [(3, 2), ()]])
def test_an_output_that_the_operands_do_not_broadcast_to(shapes):
    @sw.op(spmd=Factors("..., ... -> ..."))
    def wrong(x: Meta, y: Meta) -> Meta:
        return Meta((6, 1), x.dtype)

    wrong.kernel("cpu")(ADD)
    with pytest.raises(ValueError, match="mend infer-meta"):
        wrong(*map(sw.ones, shapes))

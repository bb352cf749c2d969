"""The plan cache and the buffer pool."""

import sys

import numpy as np
import pytest
from helpers import line

import shardwise as sw
from shardwise import Shard
from shardwise.core import _dispatch, _pool


def misses(work):
    before = _dispatch.plan_misses()
    work()
    return _dispatch.plan_misses() - before


def test_a_hit_runs_no_python_but_the_kernel():
    a, b = (sw.ones((8, 8), mesh=line(), placements=[Shard(0)], requires_grad=True) for _ in range(2))
    a + b
    files = []
    sys.setprofile(lambda frame, event, _: event == "call" and files.append(frame.f_code.co_filename))
    try:
        result = a + b
    finally:
        sys.setprofile(None)
    assert result.requires_grad
    assert files and all(file.endswith("kernels/cpu/elementwise.py") for file in files)


def test_numbers_are_operands_and_attributes_are_keys():
    x = sw.ones((3, 11))
    assert misses(lambda: [x * float(n) for n in range(5)]) == 1
    assert misses(lambda: [x.sum(axis) for axis in (0, 1, 0, 1)]) == 2
    assert [(sw.tensor([True]) * n).dtype for n in (1, 1.0, True)] == [np.int64, np.float64, bool]
    with pytest.raises(TypeError, match="axis must be"):
        x.sum(1.0)


def test_the_cache_is_bounded():
    x = sw.ones(1)
    for length in range(_dispatch.MAX_PLANS_PER_OP + 10):
        sw.broadcast_to(x, length)
    assert len(sw.ops.broadcast_to.plans) == _dispatch.MAX_PLANS_PER_OP


def test_a_buffer_returns_to_the_pool_with_its_last_view():
    x = sw.ones(100_000)
    y = x + 1
    view, idle = y[:10], _pool.idle_bytes()
    del y
    assert _pool.idle_bytes() == idle
    assert (x + 5).max().item() == 6
    assert view.tolist() == [2] * 10
    idle = _pool.idle_bytes()
    del view
    assert 400_000 <= _pool.idle_bytes() - idle <= 500_000


def test_the_pool_is_capped_and_leaves_other_arrays_alone():
    with _pool.pooled():
        blocks = [np.empty(2**27, np.uint8) for _ in range(6)]
        grown = np.arange(5000)
        grown.resize(50_000, refcheck=False)
        assert grown[:5001].tolist() == [*range(5000), 0]
    del blocks
    assert 0 < _pool.idle_bytes() <= 2**29
    assert np._core.multiarray.get_handler_name(np.empty(10**6)) == "default_allocator"

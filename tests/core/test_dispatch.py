"""The plan cache and the buffer pool."""

import os
import sys

import numpy as np
import pytest
from support.helpers import line
from support.launching import succeeds

import shardwise as sw
from shardwise import Shard
from shardwise.core.dispatch import _dispatch
from shardwise.core.tensor import _pool


def misses(work):
    before = _dispatch.plan_misses()
    work()
    return _dispatch.plan_misses() - before


@pytest.mark.parametrize(
    ("shape", "kernel_files"), [((8, 8), set()), ((), set()), ((8,), {"elementwise.py", "halves.py"})]
)
def test_a_hit_runs_no_python_but_the_kernel(shape, kernel_files):
    a = sw.ones((8, 8), mesh=line(), placements=[Shard(0)], requires_grad=True)
    b = sw.ones(shape, mesh=line(), placements=[Shard(0)] if len(shape) == 2 else None, requires_grad=True)
    a + b
    files = set()
    sys.setprofile(lambda frame, event, _: event == "call" and files.add(os.path.basename(frame.f_code.co_filename)))
    try:
        result = a + b
    finally:
        sys.setprofile(None)
    assert result.requires_grad
    assert files == kernel_files


@pytest.mark.parametrize("dtypes", [("float32", "float64"), ("bool", "int8"), ("uint8", "float32"), ("bool", "bool")])
@pytest.mark.parametrize("shapes", [((1,), (1, 1)), ((67,), ()), ((1, 1), (3, 5)), ((3, 1), (3,)), ((0,), ())])
def test_loops_called_by_pointer_equal_numpy(dtypes, shapes):
    rng = np.random.default_rng(0)
    x, y = (rng.integers(3, size=shape).astype(dtype) for shape, dtype in zip(shapes, dtypes, strict=True))
    np.testing.assert_array_equal((sw.tensor(x) + sw.tensor(y)).numpy(), x + y, strict=True)
    np.testing.assert_array_equal((sw.tensor(x).T * sw.tensor(y).T).numpy(), x.T * y.T, strict=True)


def test_numbers_are_operands_and_attributes_are_keys():
    x = sw.ones((3, 11))
    assert misses(lambda: [x * float(n) for n in range(5)]) == 1
    assert misses(lambda: [x.sum(axis) for axis in (0, 1, 0, 1)]) == 2
    assert [(sw.tensor([True]) * n).dtype for n in (1, 1.0, True)] == [np.int64, np.float32, bool]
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


def test_blocks_never_overlap_and_merge_again():
    program = """
import numpy as np
from shardwise.core.tensor import _pool
rng, live = np.random.default_rng(0), {}
with _pool.pooled():
    for turn in range(3000):
        if (old := live.pop(slot := rng.integers(40), None)) is not None:
            assert (old == slot).all() and old.ctypes.data % 64 == 0
        live[slot] = np.full(int(2 ** rng.uniform(12, 19)), slot, np.uint8)
    start = min(array.ctypes.data for array in live.values() if array.size >= _pool.SMALLEST_POOLED)
    live = old = None
    assert _pool.idle_bytes() == 2**26
    whole = np.empty(2**26 - 64 - 4096, np.uint8)  # less the header and the padding
    assert whole.ctypes.data <= start and _pool.idle_bytes() == 0
    try:
        np.empty(2**62, np.uint8)
    except MemoryError:
        print("refused")
"""
    assert succeeds("-c", program).stdout == "refused\n"


def test_a_block_past_the_cap_loses_its_pages_but_not_its_neighbours():
    with _pool.pooled():
        large = np.ones(2**29 + 2**15, np.uint8)
        small = [np.ones(2**15, np.uint8) for _ in range(50)]
        del large
        assert not np.empty(2**29, np.uint8)[2**22 : -(2**22)].any()
    assert all(block.all() for block in small)

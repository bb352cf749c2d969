"""The simulator's scheduler keeps CUDA's rules for barriers, and shows up a kernel that breaks them."""

import numpy as np
import pytest

cuda = None  # the simulator finds `cuda` only among a kernel's globals


@pytest.fixture
def launch(simulator, monkeypatch):
    import numba.cuda

    monkeypatch.setitem(globals(), "cuda", numba.cuda)

    def run(kernel, blocks, threads, shape, *arguments):
        out = simulator.upload(np.zeros(shape, int))
        cuda.jit(kernel)[blocks, threads, 0, 64](out, *arguments)
        return out.tolist()

    return run


def test_each_thread_of_each_block_runs_once(launch):
    def count(out):
        out[cuda.grid(2)] += 1 + cuda.laneid

    assert launch(count, (2, 1), (2, 3), (4, 3)) == [[1, 3, 5], [2, 4, 6]] * 2


@pytest.mark.parametrize("missing", [None, 0, 1, 2])
def test_every_missing_barrier_changes_the_result(launch, missing):
    def rotate_twice(out, missing):
        shared, thread = cuda.shared.array(0, out.dtype), cuda.threadIdx.x
        shared[thread] = 1 + thread
        if missing != 0:
            cuda.syncthreads()
        neighbour = shared[(thread + 1) % 4]
        if missing != 1:
            cuda.syncthreads()
        shared[thread] = neighbour
        if missing != 2:
            cuda.syncthreads()
        out[thread] = shared[(thread + 1) % 4]

    assert (launch(rotate_twice, 1, 4, 4, missing) == [3, 4, 1, 2]) == (missing is None)


def test_barriers_count_the_votes_of_threads_that_have_not_returned(launch):
    def vote(out):
        if (thread := cuda.threadIdx.x) != 1:
            out[thread, 0] = cuda.syncthreads_count(thread > 0)
            out[thread, 1] = cuda.syncthreads_and(thread > 0)
            out[thread, 2] = cuda.syncthreads_or(thread > 2)

    assert launch(vote, 1, 4, (4, 3)) == [[2, 0, 1], [0, 0, 0], [2, 0, 1], [2, 0, 1]]


@pytest.mark.parametrize("barriers", [0, 1])
def test_an_error_names_its_thread_and_leaves_none_waiting(launch, barriers):
    def overrun(out, barriers):
        for _ in range(barriers):
            cuda.syncthreads()
        out[99 * (cuda.threadIdx.x == 2)] = 1
        cuda.syncthreads()

    with pytest.raises(IndexError, match=r"thread \(2, 0, 0\) of block \(0, 0, 0\)"):
        launch(overrun, 1, 4, 1, barriers)

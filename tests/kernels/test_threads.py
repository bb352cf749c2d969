"""Kernels that share their loops among threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.launching import succeeds

import shardwise as sw
from shardwise import optim
from shardwise.dist.runtime.cores import usable_cores
from shardwise.kernels.runtime import jit, threads
from shardwise.nn import functional as F


@pytest.fixture
def use_threads(monkeypatch):
    monkeypatch.setattr(threads, "SMALLEST_SHARE", 10)
    return lambda count: monkeypatch.setattr(threads, "thread_count", lambda: count)


def test_any_number_of_threads_gives_the_same_bits(use_threads):
    def trained(count):
        use_threads(count)
        sw.manual_seed(0)
        x = sw.randn((5, 2, 110, 61), requires_grad=True)
        optimizer = optim.AdamW([x], amsgrad=True)
        y = F.scaled_dot_product_attention(F.gelu(x), F.layer_norm(x), F.softmax(x), is_causal=True)
        F.cross_entropy(F.log_softmax(y * x), np.ones(x.shape[:-1], int)).backward()
        optimizer.step()
        return x.numpy(), x.grad.numpy()

    np.testing.assert_array_equal(trained(3), trained(1))


def test_each_row_is_done_once_and_a_worker_s_error_is_raised(use_threads):
    workers, rows = set(), np.zeros(101)

    def loop(part, step):
        workers.add(threading.get_ident())
        part += step
        if step < 0 and threading.current_thread() is not threading.main_thread():
            raise ValueError("from a worker")

    use_threads(3)
    threads.threaded("part")(loop)(rows, 1)
    assert rows.tolist() == [1] * 101 and len(workers) > 1
    with pytest.raises(ValueError, match="from a worker"):
        threads.threaded("part")(loop)(rows, -1)
    assert not rows.any()


def test_threads_work_after_a_fork_and_during_exit():
    program = """
import atexit, os, shardwise as sw
from shardwise.kernels.runtime import threads
threads.thread_count = lambda: 2
x = sw.ones(2**21)
work = lambda: print((x + x).sum().item(), flush=True)
work()
if os.fork() == 0:
    work()
    os._exit(0)
os.wait()
atexit.register(work)
"""
    assert succeeds("-c", program, timeout=120).stdout.split() == [str(2.0**22)] * 3


@pytest.mark.skipif(len(usable_cores()) < 2, reason="every share of one core is one thread")
@pytest.mark.parametrize("chosen", [None, len(usable_cores())])
def test_a_rank_takes_its_share_of_the_cores_unless_the_user_chooses(chosen):
    program = f"""
import os
for name in [name for name in os.environ if name.endswith("_NUM_THREADS")]:
    del os.environ[name]
os.environ.update({ {"OMP_NUM_THREADS": str(chosen)} if chosen else {} })
import shardwise as sw
from shardwise.kernels.runtime.threads import thread_count
sw.ones(3).exp()
assert thread_count() == {chosen or len(usable_cores()) // 2}, thread_count()
"""
    succeeds("-c", program, ranks=2, timeout=120)


def test_the_first_op_may_run_during_exit():
    program = "import atexit, shardwise as sw; atexit.register(lambda: print((sw.ones(2**21) + 1).max().item()))"
    assert succeeds("-c", program, timeout=120).stdout == "2.0\n"


def test_threads_may_ask_for_a_kernel_at_once():
    def scaled(factor):
        return jit.compiled(lambda x: factor * x)(1.5)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(scaled, [2, 3, 2, 3])) == [3, 4.5, 3, 4.5]

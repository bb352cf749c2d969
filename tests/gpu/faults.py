"""Tests that go wrong on the last rank in each way, for tests/gpu/test_run_on_gpu.py."""

import os
import signal
import threading

import pytest

import shardwise as sw


@pytest.mark.parametrize("fault", ["none", "failure", "crash", "skip", "hang", "none again"])
def test_with(fault):
    if fault == "skip":
        pytest.skip("as asked")
    if sw.get_rank() == sw.get_world_size() - 1:
        assert fault != "failure", "as asked"
        if fault == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "hang":
            threading.Event().wait()
    sw.barrier()
    print("reached the end")

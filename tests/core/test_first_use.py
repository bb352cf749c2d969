"""The first op from several threads, and commands whose reader has left."""

import os
import subprocess
import sys

import pytest
from support.launching import succeeds


def test_several_threads_run_the_first_op():
    program = """
import threading, numpy as np, shardwise as sw
from concurrent.futures import ThreadPoolExecutor
x, names = np.array([0.5, 2], "f4"), ["exp", "exp", "sqrt", "sum"]
together = threading.Barrier(len(names))
def first_op(name):
    together.wait()
    np.testing.assert_allclose(getattr(sw, name)(sw.tensor(x)).numpy(), getattr(np, name)(x), rtol=1e-6)
with ThreadPoolExecutor(len(names)) as pool:
    list(pool.map(first_op, names))
print((sw.ones(2) + 1).tolist())
"""
    assert succeeds("-c", program, timeout=120).stdout == "[2.0, 2.0]\n"


@pytest.mark.parametrize("arguments", ["ops", "ops add", "--help"])
def test_a_command_ends_quietly_when_its_reader_has_left(arguments):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as pipe:
        command, buffered = [sys.executable, "-m", "shardwise", *arguments.split()], {"PYTHONUNBUFFERED": ""}
        result = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, env=os.environ | buffered, timeout=120)
    assert (result.returncode, result.stderr) == (141, b"")

"""benchmarks/gpu.py, in a process for each figure, so that one that fails costs no other. No time is judged."""

import importlib
import sys

import pytest
from support.launching import ROOT, succeeds

from shardwise.kernels.cuda.jit import SIMULATED

sys.path.insert(0, str(ROOT / "benchmarks"))
benchmark = importlib.import_module("gpu")


@pytest.mark.parametrize("name", benchmark.KERNELS)
def test_kernel(name):
    size = ["--rows", 2, "--width", 2] if SIMULATED else []
    print(figures := succeeds("benchmarks/gpu.py", "--kernels", name, "--sizes", *size).stdout, end="")
    assert "GB/s" in figures


@pytest.mark.skipif(SIMULATED, reason="the simulator would take hours")
@pytest.mark.parametrize("size", benchmark.measure.MOE_SIZES)
def test_moe_step(size):
    print(figures := succeeds("benchmarks/gpu.py", "--kernels", "--sizes", size).stdout, end="")
    assert " ms" in figures

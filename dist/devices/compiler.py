"""Readying numba-cuda to compile kernels, which needs no GPU."""

import importlib

import numpy as np
from numba import cuda


def prepare_compiler() -> None:
    importlib.import_module("numba_cuda")  # numba's own CUDA target would wait for the device at each launch
    cuda.config.CUDA_LOW_OCCUPANCY_WARNINGS = 0  # a small tensor rightly gets a small grid
    if not hasattr(np, "row_stack"):
        # NumPy 2.5 removed it, but numba-cuda 0.30 names it as it imports this module for its first compilation.
        vars(np)["row_stack"] = lambda tup: np.vstack(tup)
        try:
            importlib.import_module("numba.cuda.np.arrayobj")
        finally:
            del vars(np)["row_stack"]

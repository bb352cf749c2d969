"""Compile CUDA kernels to PTX, with no GPU and no driver, since the simulator accepts code that cannot compile.

    python tests/compile_cuda.py [SHARE OF]

Each op's kernels are called on its samples in each dtype, with buffers on the host, and every launch compiles its
kernel instead of running it. Meanwhile each call that would go to CuPy is held to CuPy's own signature.
"""

import contextlib
import inspect
import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import cupy
import numba
import numpy as np
from numba import cuda
from numba.cuda import dispatcher

import shardwise as sw
from shardwise.core.opdef.primitive import Op
from shardwise.core.opdef.registry import registry
from shardwise.core.opdef.samples import sample_values
from shardwise.dist import devices
from shardwise.dist.devices import simulated
from shardwise.dist.devices.compiler import prepare_compiler
from shardwise.testing._devices import paired_calls

ARCHITECTURES = [(8, 0), (9, 0)]
found = {"definitions": set(), "compiled": {}, "with_float64": set(), "cupy": set(), "faults": []}


def numba_type(argument):
    if isinstance(argument, simulated.SimulatedArray):
        layout = "C" if argument.flags.c_contiguous else "A"
        return numba.types.Array(numba.from_dtype(argument.dtype), argument.ndim, layout)
    return numba.typeof(argument)


def compile_instead(kernel, *arguments):
    function, signature = kernel.py_func, tuple(map(numba_type, arguments))
    closure = [getattr(cell.cell_contents, "__name__", "") for cell in function.__closure__ or ()]
    name = f"{function.__module__}.{function.__name__}{closure}{signature}"
    if name in found["compiled"]:
        return
    found["compiled"][name] = current_op
    found["definitions"].add(f"{function.__module__}.{function.__name__}")
    for architecture in ARCHITECTURES:
        try:
            ptx, _ = cuda.compile_ptx(function, signature, cc=architecture)
        except Exception as error:
            found["faults"].append(f"{name} does not compile: {error}")
            return
        assert ".target sm_{}{}".format(*architecture) in ptx
        if "float32" in str(signature) and "float64" not in str(signature) and re.search(r"\.f64\b", ptx):
            found["with_float64"].add(current_op)


def held_to_cupy(function, args, kwargs, call=simulated.call):
    name = function.__name__
    twin = getattr(cupy.ndarray if "ndarray" in getattr(function, "__qualname__", "") else cupy, name, None)
    found["cupy"].add(name)
    try:
        with contextlib.suppress(ValueError):  # some have no signature
            inspect.signature(twin).bind(*args, **kwargs)
    except TypeError as error:
        found["faults"].append(f"CuPy's {name} does not take {len(args)} arguments and {list(kwargs)}: {error}")
    return call(function, args, kwargs)


def run_samples(op):
    for sample in op.samples:
        for _, run in paired_calls(op, sample_values(op.schema, sample)):
            with contextlib.suppress(ValueError):  # no kernel has run, so a result that the host reads is wrong
                run.run_once(run.inputs, run.whole_boxes, 0, False)


def run_the_rest():
    """What no sample of a registered op reaches."""
    for dtype in (*sw.FLOATS, *sw.INTEGERS):  # lines long enough to get a block each
        x = sw.zeros(300, dtype=dtype, device="cuda")
        x.sum(), x.prod(), x.max(), x.min(), x.dtype in sw.FLOATS and sw.ops._square_sum(x)
    for dtype in ("float16", "float32", "float64"):
        x = sw.zeros((2, 300, 4), dtype=dtype, device="cuda", requires_grad=True)
        sw.nn.MoE(4, 4, 2, capacity_factor=1).to("cuda", dtype)(x)[0].sum().backward()


prepare_compiler()
dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=ARCHITECTURES[0])
dispatcher.CUDADispatcher.__getitem__ = lambda kernel, grid: lambda *arguments: compile_instead(kernel, *arguments)
dispatcher.CUDADispatcher.forall = dispatcher.CUDADispatcher.__getitem__
sys.modules[f"{devices.__name__}.gpu"] = simulated
simulated.call = held_to_cupy
simulated.empty = lambda shape, dtype: simulated.SimulatedArray(np.zeros(shape, dtype))

for folder in (Path(__file__).parents[1] / "examples" / "plugins").iterdir():
    sys.path.append(str(folder))
    sw.register(__import__(f"shardwise_{folder.name}"))
np.seterr(all="ignore")
share, shares = map(int, sys.argv[1:] or (0, 1))
for current_op in sorted(registry.table)[share::shares]:
    if isinstance(registry.table[current_op], Op):
        run_samples(registry.table[current_op])
if share == 0:
    current_op = "MoE"
    run_the_rest()
print(json.dumps(found, default=sorted))

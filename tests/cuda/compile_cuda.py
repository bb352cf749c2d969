"""Compile CUDA kernels to PTX, with no GPU and no driver, since the simulator accepts code that cannot compile.

    python tests/cuda/compile_cuda.py [SHARE OF]

Each op's kernels are called on its samples in each dtype, with buffers on the host, and every launch is noted instead
of being run. Meanwhile each call that would go to CuPy is checked against CuPy's own signature. Then the given share of
the launches is compiled.
"""

import contextlib
import gc
import inspect
import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import cupy
import numba
import numpy as np
from numba.cuda import dispatcher
from numba.cuda.compiler import _compile_pyfunc_with_fixup

import shardwise as sw
from shardwise.core.opdef.primitive import Op
from shardwise.core.opdef.registry import registry
from shardwise.core.opdef.samples import sample_values
from shardwise.dist import devices
from shardwise.dist.devices import simulated
from shardwise.dist.devices.compiler import prepare_compiler
from shardwise.kernels.ops.attention import Options
from shardwise.testing._devices import paired_calls

ARCHITECTURES = [(8, 0), (9, 0)]
launches = {}  # for each kernel and signature, the first op to launch it
found = {"compiled": 0, "with_float64": set(), "faults": []}


def numba_type(argument):
    if isinstance(argument, simulated.SimulatedArray):
        layout = "C" if argument.flags.c_contiguous else "A"
        return numba.types.Array(numba.from_dtype(argument.dtype), argument.ndim, layout)
    return numba.typeof(argument)


def note_launch(kernel, *arguments):
    launches.setdefault((kernel.py_func, tuple(map(numba_type, arguments))), current_op)


def compile_launch(function, signature, op):
    """As `cuda.compile_ptx` does it, but Python is translated once, and only NVVM runs for each architecture."""
    try:
        library, _ = _compile_pyfunc_with_fixup(function, signature, device=False, abi="numba", cc=ARCHITECTURES[0])
        programs = {architecture: library.get_asm_str(architecture) for architecture in ARCHITECTURES}
    except Exception as error:
        found["faults"].append(f"{function.__name__}{signature}, which {op} launches, does not compile: {error}")
        return
    for architecture, ptx in programs.items():
        assert ".target sm_{}{}".format(*architecture) in ptx and ".entry" in ptx
        if "float32" in str(signature) and "float64" not in str(signature) and re.search(r"\.f64\b", ptx):
            found["with_float64"].add(op)
    found["compiled"] += 1


def call_as_in_cupy(function, args, kwargs, call=simulated.call):
    name = function.__name__
    counterpart = getattr(cupy.ndarray if "ndarray" in getattr(function, "__qualname__", "") else cupy, name, None)
    try:
        with contextlib.suppress(ValueError):  # some have no signature
            inspect.signature(counterpart).bind(*args, **kwargs)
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
        heads, ids, key = x.reshape(1, 2, 300, 4), sw.zeros(300, dtype=int, device="cuda"), np.ones(2, np.uint64)
        sw.ops._attend_by_blocks(heads, heads, heads, Options(True, 1), ids, ids, None, 0.5, key).out.sum().backward()


prepare_compiler()
dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=ARCHITECTURES[0])
dispatcher.CUDADispatcher.__getitem__ = lambda kernel, grid: lambda *arguments: note_launch(kernel, *arguments)
dispatcher.CUDADispatcher.forall = dispatcher.CUDADispatcher.__getitem__
sys.modules[f"{devices.__name__}.gpu"] = simulated
simulated.call = call_as_in_cupy
simulated.empty = lambda shape, dtype: simulated.SimulatedArray(np.zeros(shape, dtype))

for folder in (Path(__file__).parents[2] / "examples" / "plugins").iterdir():
    sys.path.append(str(folder))
    sw.register(__import__(f"shardwise_{folder.name}"))
np.seterr(all="ignore")
for current_op in sorted(registry.table):
    if isinstance(op := registry.table[current_op], Op):
        run_samples(op)
current_op = "MoE"
run_the_rest()
found["definitions"] = {f"{function.__module__}.{function.__name__}" for function, _ in launches}

# The compiler keeps millions of objects, and would spend much of its time searching them for garbage.
gc.freeze()
gc.set_threshold(100_000)
# Kernels with the same types share the functions that they call, so they go into the same share.
ordered = sorted(launches, key=lambda launch: str(launch[1]))
share, shares = map(int, sys.argv[1:] or (0, 1))
for launch in ordered[len(ordered) * share // shares : len(ordered) * (share + 1) // shares]:
    compile_launch(*launch, launches[launch])
print(json.dumps(found, default=sorted))

"""Kernels that apply a function of single numbers to each element."""

import inspect
from typing import Any

import numpy as np

from shardwise.kernels import cpu
from shardwise.kernels.runtime.devices import backend, is_meta
from shardwise.kernels.runtime.jit import Array, Function, inlined

_MOST_OPERANDS = 3


def elementwise(function: Function) -> Function:
    """Make the kernel of an elementwise op, for `"cpu cuda"`, from a function of one to three numbers.

    The function's parameters are named as the op's, which must all be tensors. They broadcast as in NumPy, and arrive
    in the dtype of the output; or if that is bool, in their common dtype. The function must not raise.

    On the CPU the loop is cached on disk, a large array is shared among threads, and for a small one the dispatcher
    calls the machine code with no Python in between. `sw.compile` fuses it with its neighbours.
    """
    names = _operand_names(function)
    function = function if isinstance(function, np.ufunc) else inlined(function)
    misuse = f"{function.__name__} is an elementwise kernel, so each of ({', '.join(names)}) must be a required Meta"

    def kernel(*arrays: Any) -> None:
        loops: Any = cpu
        for array in arrays:
            if type(array) is not np.ndarray:
                if not hasattr(array, "strides"):
                    raise TypeError(misuse)
                if is_meta(array):
                    return
                loops = backend(array)
        loops.elementwise.apply(function, arrays[-1], *arrays[:-1])

    def c_loop(*dtypes: np.dtype[Any]) -> int:
        if len(dtypes) != len(names) + 1:
            raise TypeError(misuse)
        return cpu.elementwise.c_loop(function, *dtypes)

    def run_loops(*arguments: Any) -> None:
        cpu.chains.run(*arguments)

    parameters = [*names, "result" if "out" in names else "out"]
    signature = inspect.Signature([inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in parameters])
    own_loop = None if isinstance(function, np.ufunc) else c_loop
    vars(kernel).update(__signature__=signature, c_loop=own_loop, run_loops=run_loops)
    return kernel


def comparison(function: Function) -> Function:
    """As `elementwise`, for a function that has a ufunc's name. It is exact between signed and unsigned integers."""

    def kernel(x: Array, y: Array, out: Array) -> None:
        backend(out).elementwise.compare(function, out, x, y)

    return kernel


def convert(x: Array, out: Array) -> None:
    """`out[...] = x`, for arrays of one shape. On the CPU it is many times as fast for 16-bit floats."""
    if backend(out) is cpu:
        cpu.halves.convert(x, out)
    else:
        with np.errstate(all="ignore"):
            out[...] = x


def _operand_names(function: Function) -> list[str]:
    if isinstance(function, np.ufunc):
        return ["x", "y"][: function.nin]
    if not inspect.isfunction(function) or not 1 <= len(inspect.signature(function).parameters) <= _MOST_OPERANDS:
        raise TypeError(f"elementwise takes a plain function of one to three numbers, not {function!r}")
    return list(inspect.signature(function).parameters)

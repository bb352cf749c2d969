"""ReLU as three ops, each with a kernel of its own: forward, backward and double backward."""

import numba
from numba import cuda
from numpy import ndarray

import shardwise as sw
from shardwise import Factors, Meta

GATE = Factors("..., ... -> ...")
PAIR = [((5, 3), (5, 3))]
THREADS = 4 if numba.config.ENABLE_CUDASIM else 256  # in a block; numba's simulator is slow with many


def alike(grad: Meta, out: Meta) -> Meta:
    """Kernels check no bounds, so infer-meta must refuse what they cannot handle."""
    if grad != out:
        raise ValueError("the operands must have one shape and dtype")
    return grad


@sw.op(spmd=Factors("... -> ..."), backward="custom_relu_grad", samples=[((5, 3),), ((),)])
def custom_relu(x: Meta) -> Meta:
    """`max(x, 0)`. With one input and one output, infer-meta needs no body."""


# A backward op's parameters say what it reads: `grad` is the incoming gradient, and `out` the forward op's output.
@sw.op(spmd=GATE, constant="out", backward="custom_relu_double_grad", samples=PAIR)
def custom_relu_grad(grad: Meta, out: Meta) -> Meta:
    return alike(grad, out)


# Here `grad` and `out` are taken by parameters, so the op's own output is called `result`.
@sw.op(spmd=GATE, constant="out", samples=PAIR)
def custom_relu_double_grad(grad_result: Meta, out: Meta) -> Meta:
    return alike(grad_result, out)


@custom_relu.kernel("cpu", dtypes=sw.FLOATS)
@numba.njit
def _(x: ndarray, out: ndarray) -> None:
    for i in range(x.size):
        out.flat[i] = 0 if x.flat[i] <= 0 else x.flat[i]


@custom_relu_grad.kernel("cpu", dtypes=sw.FLOATS)
@numba.njit
def pass_where_active(grad: ndarray, out: ndarray, result: ndarray) -> None:
    for i in range(grad.size):
        result.flat[i] = grad.flat[i] if out.flat[i] > 0 else 0


@custom_relu_double_grad.kernel("cpu", dtypes=sw.FLOATS)
def _(grad_result: ndarray, out: ndarray, result: ndarray) -> None:
    pass_where_active(grad_result, out, result)


@custom_relu.kernel("cuda", dtypes=sw.FLOATS)
def _(x: ndarray, out: ndarray) -> None:
    pass_on_gpu(x, x, out, keeps_nan=True)


@custom_relu_grad.kernel("cuda", dtypes=sw.FLOATS)
def _(grad: ndarray, out: ndarray, result: ndarray) -> None:
    pass_on_gpu(grad, out, result)


@custom_relu_double_grad.kernel("cuda", dtypes=sw.FLOATS)
def _(grad_result: ndarray, out: ndarray, result: ndarray) -> None:
    pass_on_gpu(grad_result, out, result)


def pass_on_gpu(values: ndarray, gate: ndarray, result: ndarray, keeps_nan: bool = False) -> None:
    """The arrays are CuPy's. A rank's piece may be empty, and a grid may not."""
    if result.size:
        gated[-(-result.size // THREADS), THREADS](values.ravel(), gate.ravel(), keeps_nan, result.ravel())


@cuda.jit
def gated(values: ndarray, gate: ndarray, keeps_nan: bool, result: ndarray) -> None:
    i = cuda.grid(1)
    if i < result.size:
        zero = result.dtype.type(0)  # a bare 0 would make the comparison one of float64
        result[i] = values[i] if gate[i] > zero or (keeps_nan and gate[i] != gate[i]) else zero


@sw.hookimpl
def register_ops() -> list[object]:
    return [custom_relu, custom_relu_grad, custom_relu_double_grad]

"""ReLU as three ops, each with a kernel of its own: forward, backward and double backward."""

import numba
from numpy import ndarray

import shardwise as sw
from shardwise import Factors, Meta

GATE = Factors("..., ... -> ...")
PAIR = [((5, 3), (5, 3))]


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


@sw.hookimpl
def register_ops() -> list[object]:
    return [custom_relu, custom_relu_grad, custom_relu_double_grad]

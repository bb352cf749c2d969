"""ReLU as three ops, each with a kernel of its own: forward, backward and double backward."""

import shardwise as sw
from shardwise import Factors, Meta, kernels

GATE = Factors("..., ... -> ...")
PAIR = [((5, 3), (5, 3))]


def alike(grad: Meta, out: Meta) -> Meta:
    """Infer-meta must refuse whatever the kernel and the rule were not written for."""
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


# Each kernel is a function of single numbers, from which `elementwise` makes the loops for both devices.
@custom_relu.kernel("cpu cuda", dtypes=sw.FLOATS)
@kernels.elementwise
def relu(x: float) -> float:
    zero = type(x)(0)  # a bare 0 would make the arithmetic float64
    return zero if x <= zero else x  # which keeps NaN


@kernels.inlined
def where_active(value: float, out: float) -> float:
    zero = type(out)(0)
    return value if out > zero else zero


@custom_relu_grad.kernel("cpu cuda", dtypes=sw.FLOATS)
@kernels.elementwise
def relu_grad(grad: float, out: float) -> float:
    return where_active(grad, out)


@custom_relu_double_grad.kernel("cpu cuda", dtypes=sw.FLOATS)
@kernels.elementwise
def relu_double_grad(grad_result: float, out: float) -> float:
    return where_active(grad_result, out)


@sw.hookimpl
def register_ops() -> list[object]:
    return [custom_relu, custom_relu_grad, custom_relu_double_grad]

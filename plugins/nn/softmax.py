"""Softmax and its logarithm."""

from shardwise.core import FLOATS, Meta, Tensor, is_grad_enabled, op, widening
from shardwise.kernels.math import slopes
from shardwise.kernels.ops import softmax as softmax_kernels
from shardwise.plugins.axes import along, one_axis
from shardwise.plugins.basic.fusing import fused_gradient
from shardwise.plugins.halves import widens_on_cpu


@op(spmd=lambda x, axis: along(x, axis), samples=[((5, 3),), ((4, 5, 3), 1)])
def softmax(x: Meta, axis: int = -1) -> Meta:
    """`exp(x)`, scaled to sum to 1 along `axis`."""
    one_axis(axis, x.ndim)
    return x


@op(spmd=lambda upstream, probabilities, axis: along(upstream, axis, 2), samples=[((5, 3), (5, 3), 0)])
def _softmax_grad(upstream: Meta, probabilities: Meta, axis: int) -> Meta:
    return upstream


widens_on_cpu(softmax, dtypes=FLOATS, strided=True)(softmax_kernels.softmax)
widens_on_cpu(_softmax_grad, dtypes=FLOATS, strided=True)(softmax_kernels.softmax_grad)


@softmax.grad
def _(grad: Tensor, axis: int, out: Tensor) -> Tensor:
    return out * (grad - (grad * out).sum(axis, True)) if is_grad_enabled() else _softmax_grad(grad, out, axis)


@softmax.when_split
@widening
def _(x: Tensor, axis: int) -> Tensor:
    powers = (x - x.detach().max(axis, True)).exp()
    return powers / powers.sum(axis, True)


@op(spmd=lambda x, axis: along(x, axis), samples=[((5, 3),), ((4, 5, 3), 0)])
def log_softmax(x: Meta, axis: int = -1) -> Meta:
    """The logarithm of `softmax`, without its underflow."""
    one_axis(axis, x.ndim)
    return x


widens_on_cpu(log_softmax, dtypes=FLOATS, strided=True)(softmax_kernels.log_softmax)
_log_softmax_grad = fused_gradient(
    slopes.log_softmax_grad, lambda grad, out, total: grad - out.exp() * total, is_linear=False
)
log_softmax.grad(lambda grad, axis, out: _log_softmax_grad(grad, out, grad.sum(axis, keepdims=True)))


@log_softmax.when_split
@widening
def _(x: Tensor, axis: int) -> Tensor:
    shifted = x - x.detach().max(axis, True)
    return shifted - shifted.exp().sum(axis, True).log()


softmax.autocast(widens="x")
log_softmax.autocast(widens="x")

OPS = [softmax, log_softmax, _softmax_grad, _log_softmax_grad.op]

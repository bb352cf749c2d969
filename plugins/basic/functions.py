"""Roots, exponentials, logarithms and trigonometry."""

import math
from typing import Any

import numpy as np

from shardwise.core import Op, widening
from shardwise.kernels.math import scalar, slopes, transcendental
from shardwise.kernels.runtime.jit import Function
from shardwise.plugins.basic.fusing import fused_gradient
from shardwise.plugins.basic.pointwise import POSITIVE, binary, unary

_WITHIN_ONE = POSITIVE / 2 - 0.6


def _own(function: Function, sample: Any = (5, 3)) -> Op:
    return unary(np.sqrt, function, name=function.__name__, sample=sample)


def _numpys(like: np.ufunc, sample: Any = (5, 3)) -> Op:
    return unary(like, sample=sample)


sqrt, rsqrt = _own(scalar.sqrt, POSITIVE), _own(scalar.rsqrt, POSITIVE)
exp, log, tanh = _own(transcendental.exp), _own(transcendental.log, POSITIVE), _own(transcendental.tanh)
sigmoid, erf = _own(scalar.sigmoid), _own(transcendental.erf)
expm1, log1p = _numpys(np.expm1), _numpys(np.log1p, POSITIVE)
log2, log10 = _numpys(np.log2, POSITIVE), _numpys(np.log10, POSITIVE)
sin, cos, tan = _numpys(np.sin), _numpys(np.cos), _numpys(np.tan, _WITHIN_ONE)
arcsin, arccos, arctan = _numpys(np.arcsin, _WITHIN_ONE), _numpys(np.arccos, _WITHIN_ONE), _numpys(np.arctan)
sinh, cosh = _numpys(np.sinh), _numpys(np.cosh)
arctan2 = binary(np.arctan2)
logaddexp = binary(np.logaddexp, scalar.logaddexp)

_FUSED = {each: fused_gradient(getattr(slopes, f"{each.name}_grad")) for each in (sqrt, rsqrt, tanh, sigmoid)}
_share = fused_gradient(slopes.logaddexp_grad, lambda grad, x, y: grad * sigmoid(x - y))

for _each, _gradient in _FUSED.items():
    _each.grad(_gradient)
exp.grad(lambda grad, out: grad * out)
log.grad(lambda grad, x: grad / x)
erf.grad(widening(lambda grad, x: grad * (exp(-x * x) * (2 / math.sqrt(math.pi)))))
expm1.grad(widening(lambda grad, x: grad * exp(x)))
log1p.grad(widening(lambda grad, x: grad / (1 + x)))
log2.grad(widening(lambda grad, x: grad / (x * math.log(2))))
log10.grad(widening(lambda grad, x: grad / (x * math.log(10))))
sin.grad(widening(lambda grad, x: grad * cos(x)))
cos.grad(widening(lambda grad, x: grad * -sin(x)))
tan.grad(widening(lambda grad, out: grad * (1 + out * out)))
arcsin.grad(widening(lambda grad, x: grad * rsqrt(1 - x * x)))
arccos.grad(widening(lambda grad, x: grad * -rsqrt(1 - x * x)))
arctan.grad(widening(lambda grad, x: grad / (1 + x * x)))
sinh.grad(widening(lambda grad, x: grad * cosh(x)))
cosh.grad(widening(lambda grad, x: grad * sinh(x)))
arctan2.grad(widening(lambda grad, x, y: grad * (y / (x * x + y * y))), of="x")
arctan2.grad(widening(lambda grad, x, y: grad * (-x / (x * x + y * y))), of="y")
logaddexp.grad(_share, of="x")
logaddexp.grad(lambda grad, x, y: _share(grad, y, x), of="y")

OPS = [
    *(sqrt, rsqrt, exp, expm1, log, log1p, log2, log10, logaddexp, sigmoid, erf),
    *(sin, cos, tan, arcsin, arccos, arctan, arctan2, sinh, cosh, tanh),
    *(gradient.op for gradient in (*_FUSED.values(), _share)),
]

"""Comparisons, logic, and choosing between values."""

import ml_dtypes
import numpy as np

from shardwise.core import Factors, Meta, Tensor, composite, is_float, op, result_type, widening
from shardwise.kernels.math import scalar
from shardwise.kernels.ops.elementwise import comparison
from shardwise.kernels.runtime.devices import backend
from shardwise.plugins.basic.fusing import fused
from shardwise.plugins.basic.pointwise import POSITIVE, binary, broadcast, unary
from shardwise.plugins.halves import widens_on_cpu

_BITS = np.arange(15).reshape(5, 3)
_SPECIAL = np.array([[0.5, np.nan, -2.0], [np.inf, 0.0, -np.inf]])
_ORDERINGS = (scalar.equal, scalar.not_equal, scalar.less, scalar.less_equal, scalar.greater, scalar.greater_equal)


_comparisons = [binary(getattr(np, f.__name__), f, kernel=comparison) for f in _ORDERINGS]
_connectives = [
    binary(like, samples=[(_BITS % 2 == 0, _BITS[0]), (_BITS % 3, _BITS > 4)])
    for like in (np.logical_and, np.logical_or, np.logical_xor, np.bitwise_and, np.bitwise_or, np.bitwise_xor)
]
_negations = [unary(like, sample=_BITS) for like in (np.logical_not, np.invert)]
isnan, isinf, isfinite = (unary(like, sample=_SPECIAL) for like in (np.isnan, np.isinf, np.isfinite))


@op(
    spmd=Factors("..., ..., ... -> ...", linear="x y"),
    constant="condition",
    samples=[(POSITIVE > 1, (5, 3), (3,)), (POSITIVE > 1, 0.5, (4, 1, 1))],
)
def where(condition: Meta, x: Meta, y: Meta) -> Meta:
    """`x` where `condition` holds, and `y` elsewhere."""
    return Meta(broadcast(condition, x, y), result_type(x.dtype, y.dtype))


widens_on_cpu(where, strided=True)(lambda condition, x, y, out: backend(out).elementwise.where(condition, x, y, out))
where.grad(lambda grad, condition: where(condition, grad, 0), of="x")
where.grad(lambda grad, condition: where(condition, 0, grad), of="y")


@op(spmd=Factors("..., ..., ... -> ..."), samples=[((5, 3), -0.5, 0.5), ((5, 3), (3,), (5, 1)), ((5, 3), None, (3,))])
def clip(x: Meta, min: Meta | None = None, max: Meta | None = None) -> Meta:
    """`x`, raised to `min` and then lowered to `max`. The gradient goes to whichever gave the value, `x` first."""
    given = [operand for operand in (x, min, max) if operand]
    return Meta(broadcast(*given), result_type(*(operand.dtype for operand in given)))


widens_on_cpu(clip, strided=True)(lambda x, min, max, out: backend(out).elementwise.clip(x, min, max, out))
clip.grad(lambda grad, x, out: where(out == x, grad, 0), of="x")
clip.grad(lambda grad, x, max, out: where((out != x) & (out == max), grad, 0), of="max")
clip.grad(lambda grad, x, max, out: where((out != x) & (max is None or out != max), grad, 0), of="min")


@composite(samples=[(_SPECIAL, 1.0, 2.0, 3.0), ((5, 3),)])
def nan_to_num(x: Tensor, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None) -> Tensor:
    """`x` with numbers in place of NaN and the infinities; for those, by default the dtype's largest."""
    if not is_float(x.dtype):
        return +x
    largest = float(ml_dtypes.finfo(x.dtype).max)
    result = _made_finite(x, float(nan), largest if posinf is None else float(posinf))
    if posinf is None and neginf is None:
        return result
    return where(x == -np.inf, -largest if neginf is None else float(neginf), result)


_made_finite = fused(scalar.made_finite, constant="nan largest")
_made_finite.grad(lambda grad, x: where(isfinite(x), grad, 0), of="x")


@composite(samples=[((5, 3), (3,), 0.5, 0.5), (_SPECIAL, _SPECIAL, 0.0, 0.0, True)])
@widening
def isclose(x: Tensor, y: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    """Whether `abs(x - y) <= atol + rtol * abs(y)`."""
    y = y if is_float(y.dtype) else y.astype(np.float64)
    close = ((abs(x - y) <= float(atol) + float(rtol) * abs(y)) & isfinite(y)) | (x == y)
    return close | (isnan(x) & isnan(y)) if equal_nan else close


OPS = [*_comparisons, *_connectives, *_negations, isnan, isinf, isfinite, where, clip, nan_to_num, isclose]
OPS += [_made_finite]

"""Functions that work element by element."""

from collections.abc import Callable
from typing import Any

from numpy.typing import DTypeLike

from shardwise._functions.operands import Operand
from shardwise.core.opdef.registry import ops
from shardwise.core.tensor._tensor import Tensor


def _unary(name: str, meaning: str) -> Callable[[Operand], Tensor]:
    def function(x: Operand) -> Tensor:
        return getattr(ops, name)(x)

    return _named(function, name, meaning)


def _binary(name: str, meaning: str) -> Callable[[Operand, Operand], Tensor]:
    def function(x: Operand, y: Operand) -> Tensor:
        return getattr(ops, name)(x, y)

    return _named(function, name, meaning)


def _named(function: Any, name: str, meaning: str) -> Any:
    function.__name__, function.__qualname__, function.__doc__ = name, name, meaning
    return function


negative = _unary("negative", "`-x`.")
abs = _unary("abs", "The absolute value.")
sign = _unary("sign", "-1, 0 or 1.")
square = _unary("square", "`x * x`.")
floor = _unary("floor", "The nearest integer below.")
ceil = _unary("ceil", "The nearest integer above.")
trunc = _unary("trunc", "The nearest integer towards zero.")
sqrt = _unary("sqrt", "The square root.")
rsqrt = _unary("rsqrt", "`1 / sqrt(x)`.")
exp = _unary("exp", "The exponential.")
expm1 = _unary("expm1", "`exp(x) - 1`, exact near 0.")
log = _unary("log", "The natural logarithm.")
log1p = _unary("log1p", "`log(1 + x)`, exact near 0.")
log2 = _unary("log2", "The logarithm to base 2.")
log10 = _unary("log10", "The logarithm to base 10.")
sigmoid = _unary("sigmoid", "`1 / (1 + exp(-x))`.")
erf = _unary("erf", "The error function.")
sin = _unary("sin", "The sine.")
cos = _unary("cos", "The cosine.")
tan = _unary("tan", "The tangent.")
arcsin = _unary("arcsin", "The inverse sine.")
arccos = _unary("arccos", "The inverse cosine.")
arctan = _unary("arctan", "The inverse tangent.")
sinh = _unary("sinh", "The hyperbolic sine.")
cosh = _unary("cosh", "The hyperbolic cosine.")
tanh = _unary("tanh", "The hyperbolic tangent.")
isnan = _unary("isnan", "Whether `x` is NaN.")
isinf = _unary("isinf", "Whether `x` is infinite.")
isfinite = _unary("isfinite", "Whether `x` is neither NaN nor infinite.")
logical_not = _unary("logical_not", "Whether `x` is zero.")
invert = _unary("invert", "`~x`.")

add = _binary("add", "`x + y`.")
subtract = _binary("subtract", "`x - y`.")
multiply = _binary("multiply", "`x * y`.")
divide = _binary("divide", "`x / y`.")
floor_divide = _binary("floor_divide", "`x // y`.")
remainder = _binary("remainder", "`x % y`.")
power = _binary("power", "`x ** y`.")
maximum = _binary("maximum", "The larger of each pair; NaN wins.")
minimum = _binary("minimum", "The smaller of each pair; NaN wins.")
arctan2 = _binary("arctan2", "The angle whose tangent is `x / y`, in the quadrant of their signs.")
logaddexp = _binary("logaddexp", "`log(exp(x) + exp(y))`, without its overflow.")
equal = _binary("equal", "`x == y`.")
not_equal = _binary("not_equal", "`x != y`.")
less = _binary("less", "`x < y`.")
less_equal = _binary("less_equal", "`x <= y`.")
greater = _binary("greater", "`x > y`.")
greater_equal = _binary("greater_equal", "`x >= y`.")
logical_and = _binary("logical_and", "Whether both are non-zero.")
logical_or = _binary("logical_or", "Whether either is non-zero.")
logical_xor = _binary("logical_xor", "Whether exactly one is non-zero.")
bitwise_and = _binary("bitwise_and", "`x & y`.")
bitwise_or = _binary("bitwise_or", "`x | y`.")
bitwise_xor = _binary("bitwise_xor", "`x ^ y`.")


def where(condition: Operand, x: Operand, y: Operand) -> Tensor:
    """`x` where `condition` holds, and `y` elsewhere."""
    return ops.where(condition, x, y)


def clip(x: Operand, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """`x`, raised to `min` and then lowered to `max`."""
    return ops.clip(x, min, max)


def round(x: Operand, decimals: int = 0) -> Tensor:
    """To that many decimal places; halves go to the even neighbour."""
    return ops.round(x, decimals)


def astype(x: Operand, dtype: DTypeLike) -> Tensor:
    """The values, converted to `dtype`."""
    return ops.astype(x, dtype)


def nan_to_num(x: Operand, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None) -> Tensor:
    """`x` with numbers in place of NaN and the infinities; for those, by default the dtype's largest."""
    return ops.nan_to_num(x, nan, posinf, neginf)


def isclose(x: Operand, y: Operand, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    """Whether `abs(x - y) <= atol + rtol * abs(y)`."""
    return ops.isclose(x, y, rtol, atol, equal_nan)


def allclose(x: Operand, y: Operand, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> bool:
    """Whether `isclose` holds everywhere."""
    return bool(isclose(x, y, rtol, atol, equal_nan).all())

"""What each optimizer does to element `i`, for any device's loop to call.

`state` is a tuple of flat arrays. `numbers` is a tuple in their dtype, in which a flag is 0 or 1.
"""

from typing import Any

from shardwise.kernels.math import libm
from shardwise.kernels.math.scalar import maximum, sign
from shardwise.kernels.runtime.jit import Array, inlined


@inlined
def sgd(i: int, param: Array, grad: Array, state: Any, numbers: Any) -> None:
    param[i] -= numbers[0] * grad[i]


@inlined
def momentum(i: int, param: Array, grad: Array, state: Any, numbers: Any) -> None:
    rate, keep, nesterov, gain, decay = numbers
    g = gain * grad[i] + decay * param[i] if decay else gain * grad[i]
    velocity = state[0][i] = keep * state[0][i] + g
    param[i] -= rate * (g + keep * velocity if nesterov else velocity)


@inlined
def adagrad(i: int, param: Array, grad: Array, state: Any, numbers: Any) -> None:
    (rate, floor), g = numbers, grad[i]
    squares = state[0][i] = state[0][i] + g * g
    param[i] -= rate * g / (libm.sqrt(squares) + floor)


@inlined
def adam(i: int, param: Array, grad: Array, state: Any, numbers: Any) -> None:
    _descend(i, param, state, numbers, _second_moment(i, grad, state, numbers))


@inlined
def amsgrad(i: int, param: Array, grad: Array, state: Any, numbers: Any) -> None:
    largest = state[2][i] = maximum(state[2][i], _second_moment(i, grad, state, numbers))
    _descend(i, param, state, numbers, largest)


@inlined
def _second_moment(i: int, grad: Array, state: Any, numbers: Any) -> Any:
    """Once it has updated both."""
    (keep1, new1, keep2, new2), g = numbers[:4], grad[i]
    state[0][i] = keep1 * state[0][i] + new1 * g
    v = state[1][i] = keep2 * state[1][i] + new2 * g * g
    return v


@inlined
def _descend(i: int, param: Array, state: Any, numbers: Any, v: Any) -> None:
    rate, correction, floor, shrink = numbers[4:]
    param[i] = param[i] * shrink - rate * state[0][i] / (libm.sqrt(v) * correction + floor)


@inlined
def adamax(i: int, param: Array, grad: Array, state: Any, numbers: Any) -> None:
    (rate, keep1, new1, keep2, floor), g = numbers, grad[i]
    m = state[0][i] = keep1 * state[0][i] + new1 * g
    norm = state[1][i] = maximum(abs(g), keep2 * state[1][i] + floor)
    param[i] -= rate * m / norm


@inlined
def regularize(i: int, grad: Array, param: Array, state: Any, numbers: Any) -> None:
    gain, pull, by_sign = numbers
    grad[i] = gain * grad[i] + pull * (sign(param[i]) if by_sign else param[i]) if pull else gain * grad[i]


@inlined
def accumulate(i: int, residual: Array, grad: Array, state: Any, numbers: Any) -> None:
    """DGC's momentum correction: the velocity, and not the gradient, is what piles up. It leaves `grad` zero."""
    (keep, nesterov), g = numbers, grad[i]
    velocity = state[0][i] = keep * (state[0][i] + g) if nesterov else keep * state[0][i] + g
    residual[i] = residual[i] + velocity + g if nesterov else residual[i] + velocity
    grad[i] = 0

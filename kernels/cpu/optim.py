"""Optimizer updates on flat arrays, each in one pass over memory. Scalars are worked out in float64 beforehand."""

import math

from shardwise.kernels.jit import Array, compiled


@compiled
def sgd(param: Array, grad: Array, lr: float) -> None:
    rate = param.dtype.type(lr)
    for i in range(param.size):
        param[i] -= rate * grad[i]


@compiled
def momentum(param: Array, grad: Array, velocity: Array, lr: float, mu: float, nesterov: bool) -> None:
    rate, keep = param.dtype.type(lr), param.dtype.type(mu)
    for i in range(param.size):
        g = grad[i]
        v = velocity[i] = keep * velocity[i] + g
        param[i] -= rate * (g + keep * v if nesterov else v)


@compiled
def adamw(
    param: Array,
    grad: Array,
    moment1: Array,
    moment2: Array,
    lr: float,
    betas: tuple[float, float],
    beta_powers: tuple[float, float],
    epsilon: float,
    decay: float,
) -> None:
    real = param.dtype.type
    keep1, keep2, new1, new2 = real(betas[0]), real(betas[1]), real(1 - betas[0]), real(1 - betas[1])
    rate, correction = real(lr / (1 - beta_powers[0])), real(1 / math.sqrt(1 - beta_powers[1]))
    shrink, floor = real(1 - lr * decay), real(epsilon)
    for i in range(param.size):
        g = grad[i]
        m = moment1[i] = keep1 * moment1[i] + new1 * g
        v = moment2[i] = keep2 * moment2[i] + new2 * g * g
        param[i] = param[i] * shrink - rate * m / (math.sqrt(v) * correction + floor)

"""Optimizer updates, in place. What changes between steps is an operand, so that it never needs a new plan."""

from typing import Any

import numpy as np

from shardwise.core import FLOATS, Factors, Meta, arithmetic_dtype, hookimpl, is_float, op
from shardwise.kernels.cpu import optim, reduce
from shardwise.kernels.jit import Array

_SHAPE = (5, 3)


def _check(param: Meta, alike: list[Meta], numbers: list[Meta]) -> None:
    if any(other not in (param, Meta(param.shape, arithmetic_dtype(param.dtype))) for other in alike):
        raise ValueError("the gradient and the state must have the parameter's shape and dtype, or float32 for 16 bits")
    if any(number.size != 1 or not is_float(number.dtype) for number in numbers):
        raise ValueError("the learning rate and any powers of beta must each be one float")


@op(spmd=Factors("..., *, ... ->"), updates="param", samples=[(_SHAPE, 0.1, _SHAPE)])
def sgd_(param: Meta, learning_rate: Meta, grad: Meta) -> None:
    """`param -= learning_rate * grad`."""
    _check(param, [grad], [learning_rate])


@sgd_.kernel("cpu", dtypes=FLOATS)
def _(param: Array, learning_rate: Array, grad: Array) -> None:
    optim.sgd(param.ravel(), grad.ravel(), learning_rate.item())


@op(
    spmd=Factors("..., ..., ..., * ->"),
    updates="param velocity",
    samples=[{"param": _SHAPE, "grad": _SHAPE, "velocity": _SHAPE, "learning_rate": 0.1, "mu": 0.9}],
)
def momentum_(
    param: Meta, grad: Meta, velocity: Meta, learning_rate: Meta, *, mu: float, use_nesterov: bool = False
) -> None:
    """`velocity = mu * velocity + grad`; then a step along it, or with Nesterov along `grad + mu * velocity`."""
    _check(param, [grad, velocity], [learning_rate])


@momentum_.kernel("cpu", dtypes=FLOATS)
def _(param: Array, grad: Array, velocity: Array, learning_rate: Array, mu: float, use_nesterov: bool) -> None:
    optim.momentum(param.ravel(), grad.ravel(), velocity.ravel(), learning_rate.item(), float(mu), bool(use_nesterov))


@op(
    spmd=Factors("..., ..., *, ..., ..., *, * ->"),
    updates="param moment1 moment2 beta1_pow beta2_pow",
    samples=[
        dict.fromkeys(("param", "grad", "moment1"), _SHAPE)
        | {"learning_rate": 0.1, "moment2": np.ones(_SHAPE), "with_decay": True}
        | {"beta1_pow": np.array([0.81]), "beta2_pow": np.array([0.998])}
    ],
)
def adamw_(
    param: Meta,
    grad: Meta,
    learning_rate: Meta,
    moment1: Meta,
    moment2: Meta,
    *,
    beta1_pow: Meta,
    beta2_pow: Meta,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    coeff: float = 0.01,
    with_decay: bool = False,
) -> None:
    """One Adam step, after shrinking `param` by `learning_rate * coeff` if `with_decay`.

    The powers start at the betas themselves, and are advanced afterwards.
    """
    _check(param, [grad, moment1, moment2], [learning_rate, beta1_pow, beta2_pow])


@adamw_.kernel("cpu", dtypes=FLOATS)
def _(
    param: Array,
    grad: Array,
    learning_rate: Array,
    moment1: Array,
    moment2: Array,
    beta1_pow: Array,
    beta2_pow: Array,
    beta1: float,
    beta2: float,
    epsilon: float,
    coeff: float,
    with_decay: bool,
) -> None:
    betas, powers = (float(beta1), float(beta2)), (beta1_pow.item(), beta2_pow.item())
    flat = (param.ravel(), grad.ravel(), moment1.ravel(), moment2.ravel())
    optim.adamw(*flat, learning_rate.item(), betas, powers, float(epsilon), float(coeff * with_decay))
    beta1_pow.fill(powers[0] * betas[0])
    beta2_pow.fill(powers[1] * betas[1])


@op(spmd=Factors("... -> _", summed="..."), constant="x", samples=[(_SHAPE,)])
def _square_sum(x: Meta) -> Meta:
    """The sum of squares in float64. It has a dimension so that it may stay Partial, and many share one all-reduce."""
    return Meta((1,), np.dtype(np.float64))


_square_sum.kernel("cpu", dtypes=FLOATS)(reduce.square_sum)


@hookimpl
def register_ops() -> list[Any]:
    return [sgd_, momentum_, adamw_, _square_sum]

"""Deep Gradient Compression (Lin et al., ICLR 2018), in Paddle's three ops.

Each is *active* once `int(current_step) >= int(rampup_begin_step)`.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from shardwise.core import FLOATS, Factors, Meta, SelectedRows, Tensor, as_tensor, composite, hookimpl, op, ops
from shardwise.kernels import Array
from shardwise.kernels.math import updates
from shardwise.kernels.ops import optim, sparse
from shardwise.kernels.runtime.devices import backend
from shardwise.kernels.runtime.shapes import filled
from shardwise.plugins.optim.descent import Regularization, momentum_kernel
from shardwise.plugins.optim.operands import SHAPE, STORED, check_update

MAX_ELEMENTS = 2**31  # indices are int32

_FLOAT32 = FLOATS[0]


class Encoded(NamedTuple):
    encode_grad: list[Meta]
    k: Meta


_TENSORS = dict.fromkeys(("u", "v", "grad", "param"), SHAPE) | {"current_step": 3, "nranks": 2}


@op(
    spmd=Factors("*, *, *, *, *, * -> *, *"),  # the largest entries are those of the whole tensor
    updates="u v grad",
    on_host="current_step nranks",
    samples=[
        _TENSORS | {"sparsity": (0.5, 0.8), "rampup_step": 10, "regular_coeff": 0.1, "regular_type": 1},
        _TENSORS | {"param": None, "rampup_begin_step": 5},
    ],
)
def dgc_(
    u: Meta,
    v: Meta,
    grad: Meta,
    param: Meta | None = None,
    *,
    current_step: Meta,
    nranks: Meta,
    m: float = 0.9,
    use_nesterov: bool = True,
    sparsity: Sequence[float] = (0.999,),
    rampup_begin_step: float = 0,
    rampup_step: float = 1,
    regular_coeff: float = 0,
    regular_type: Literal[0, 1, 2] = 0,
) -> Encoded:
    """`grad = nranks * grad + regular_coeff * r`, where `r` is 0, `sign(param)` or `param` by `regular_type`.

    If active, that goes on into the velocity `u` and the residual `v`, and the `k` largest magnitudes leave both for
    `encode_grad`: ascending flat int32 indices, and values. `sparsity` is gone through in `rampup_step` steps.
    """
    if u.dtype != _FLOAT32:
        raise TypeError("it compresses only float32; convert with astype()")
    if any(other not in (None, u) for other in (v, grad, param)) or u.size > MAX_ELEMENTS:
        raise ValueError("u, v, grad and param must have one shape and dtype, and at most 2**31 elements")
    if regular_type and param is None:
        raise ValueError("regularization needs param")
    if not sparsity or not all(0 < share <= 1 for share in sparsity) or not rampup_step > 0:
        raise ValueError("sparsity must list shares above 0 and at most 1, and rampup_step must be positive")
    _check_counters(rampup_begin_step, current_step, nranks)
    unknown: Any = (None,)
    return Encoded([Meta(unknown, np.dtype(np.int32)), Meta(unknown, _FLOAT32)], Meta((1,), _FLOAT32))


@dgc_.kernel("cpu cuda", dtypes=[_FLOAT32], returns=True)
def _(
    u: Array,
    v: Array,
    grad: Array,
    param: Array | None,
    current_step: Array,
    nranks: Array,
    m: float,
    use_nesterov: bool,
    sparsity: Sequence[float],
    rampup_begin_step: float,
    rampup_step: float,
    regular_coeff: float,
    regular_type: int,
) -> tuple[list[Array], Array]:
    active, coeff = _is_active(current_step, rampup_begin_step), float(regular_coeff if regular_type else 0)
    optim.update(
        updates.regularize, grad, None, grad if param is None else param, (), _ranks(nranks), coeff, regular_type == 1
    )
    if not active or not grad.size:
        return [np.empty(0, np.int32, like=u), np.empty(0, _FLOAT32, like=u)], np.zeros(1, _FLOAT32, like=u)
    stage = int(max(current_step.item() - rampup_begin_step, 0) * len(sparsity) / rampup_step)
    # In float32, as Paddle counts: 30 elements at 0.9 give 3, where float64 gives 2.
    k = int(np.float32(grad.size) * (1 - np.float32(sparsity[min(stage, len(sparsity) - 1)])))
    k = min(max(k, 1), grad.size)
    optim.update(updates.accumulate, v, None, grad, [u], m, use_nesterov)
    return list(backend(u).dgc.take_largest(u.ravel(), v.ravel(), k)), filled(1, k, _FLOAT32, u)


@composite(constant="current_step", samples=[(SHAPE, np.array([3]), 1.0, 2), (SHAPE, np.array([1]), 1.0, 2)])
def dgc_clip_by_norm(x: Tensor, current_step: Tensor, max_norm: float, rampup_begin_step: float = -1) -> Tensor:
    """`clip_by_norm` if active, and if `rampup_begin_step` is not negative; otherwise `x`."""
    return ops.where(_clips(current_step, rampup_begin_step).to(x.device), ops.clip_by_norm(x, max_norm), x)


@dgc_clip_by_norm.when_sparse("x")
def _(x: SelectedRows, current_step: Any, max_norm: float, rampup_begin_step: float) -> SelectedRows:
    if _clips(as_tensor(current_step), rampup_begin_step):
        return ops.clip_by_norm(x, max_norm)
    return SelectedRows(x.rows, +x.value, x.height)


def _clips(current_step: Tensor, rampup_begin_step: float) -> Tensor:
    _check_counters(rampup_begin_step, current_step)
    begin = int(rampup_begin_step)
    return (current_step.detach().reshape(()).astype(np.int64) >= begin) & (begin >= 0)


_MOMENTUM: dict[str, Any] = dict.fromkeys(("param", "grad", "velocity"), SHAPE)
_MOMENTUM |= {"learning_rate": 0.1, "current_step_tensor": 3, "nranks_tensor": 2, "mu": 0.9}


@op(
    spmd=Factors("..., ..., ..., *, ..., *, * ->"),
    updates="param grad velocity master_param",
    on_host="learning_rate current_step_tensor nranks_tensor",
    samples=[
        _MOMENTUM | {"rampup_begin_step": 5},
        _MOMENTUM | {"rampup_begin_step": 0, "master_param": SHAPE, "multi_precision": True},
    ],
)
def dgc_momentum_(
    param: Meta,
    grad: Meta,
    velocity: Meta,
    learning_rate: Meta,
    master_param: Meta | None = None,
    *,
    current_step_tensor: Meta,
    nranks_tensor: Meta,
    mu: float,
    use_nesterov: bool = False,
    regularization_method: Regularization = "",
    regularization_coeff: float = 0,
    multi_precision: bool = False,
    rescale_grad: float = 1,
    rampup_begin_step: float = -1,
) -> None:
    """Divide `grad` by the ranks; then `sgd_` if active, since `dgc_` has applied the momentum, and else `momentum_`.

    With a negative `rampup_begin_step`, which is Paddle's default, it changes nothing.
    """
    check_update(param, [grad, velocity], [learning_rate], master_param, multi_precision)
    _check_counters(rampup_begin_step, current_step_tensor, nranks_tensor)


@dgc_momentum_.kernel("cpu cuda", dtypes=STORED)
def _(
    param: Array,
    grad: Array,
    velocity: Array,
    learning_rate: Array,
    master_param: Array | None,
    current_step_tensor: Array,
    nranks_tensor: Array,
    mu: float,
    use_nesterov: bool,
    regularization_method: str,
    regularization_coeff: float,
    multi_precision: bool,
    rescale_grad: float,
    rampup_begin_step: float,
) -> None:
    if int(rampup_begin_step) < 0:
        return
    active, mean = _is_active(current_step_tensor, rampup_begin_step), sparse.upcast(grad)
    optim.unscale(mean, _ranks(nranks_tensor), np.zeros(1, bool, like=mean))
    if active:
        optim.update(updates.sgd, param, master_param if multi_precision else None, mean, (), learning_rate.item())
    else:
        options = mu, use_nesterov, regularization_method, regularization_coeff, multi_precision, rescale_grad
        momentum_kernel(param, mean, velocity, learning_rate, master_param, *options)
    if mean is not grad:
        grad[...] = mean


def _check_counters(rampup_begin_step: float, *counters: Meta | Tensor) -> None:
    if not math.isfinite(rampup_begin_step) or any(counter.size != 1 for counter in counters):
        raise ValueError("rampup_begin_step must be finite, and the step and the count of ranks each one number")


def _is_active(current_step: Array, rampup_begin_step: float) -> bool:
    return int(current_step.item()) >= int(rampup_begin_step)


def _ranks(nranks: Array) -> float:
    if not 1 <= (count := nranks.item()) < math.inf:
        raise ValueError(f"the count of ranks must be 1 or more, got {count}")
    return float(int(count))


@hookimpl
def register_ops() -> list[Any]:
    return [dgc_, dgc_clip_by_norm, dgc_momentum_]

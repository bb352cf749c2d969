"""SGD, momentum and Adagrad. With `multi_precision` each updates `master_param`, and rounds that into `param`."""

from typing import Any, Literal

import numpy as np

from shardwise.core import Factors, Meta, SelectedRows, Tensor, op
from shardwise.kernels import Array
from shardwise.kernels.math import updates
from shardwise.kernels.ops import optim
from shardwise.plugins.optim.operands import POSITIVE, SHAPE, check_update, dense_and_sparse

Regularization = Literal["", "l2_decay"]


@op(
    spmd=Factors("..., *, ..., ... ->"),
    updates="param master_param",
    on_host="learning_rate",
    samples=[(SHAPE, 0.1, SHAPE), (SHAPE, 0.1, SHAPE, SHAPE, True)],
)
def sgd_(
    param: Meta, learning_rate: Meta, grad: Meta, master_param: Meta | None = None, multi_precision: bool = False
) -> None:
    """`param -= learning_rate * grad`."""
    check_update(param, [grad], [learning_rate], master_param, multi_precision)


@dense_and_sparse(sgd_)
def _(param: Array, learning_rate: Array, grad: Any, master_param: Array | None, multi_precision: bool) -> None:
    optim.update(
        updates.sgd, param, master_param if multi_precision else None, grad, (), learning_rate.item(), lazy=True
    )


@sgd_.when_sparse("param grad")
def _(
    param: SelectedRows, learning_rate: Any, grad: SelectedRows, master_param: Tensor | None, multi_precision: bool
) -> tuple[SelectedRows, Tensor | None]:
    """A table that stores only some rows. `master_param` is shaped like its `value`."""
    stored, first = np.unique(param.rows.numpy(), return_index=True)
    listed = grad.rows.numpy()
    if param.shape != grad.shape or not np.isin(listed, stored).all():
        raise ValueError("a sparse param must have the shape of grad, and store each of its rows")
    within = SelectedRows(first[np.searchsorted(stored, listed)], grad.value, param.rows.size)
    sgd_(param.value, learning_rate, within, master_param, multi_precision)
    return param, master_param


@op(
    spmd=Factors("..., ..., ..., *, ... ->"),
    updates="param velocity master_param",
    on_host="learning_rate",
    samples=[
        {"param": SHAPE, "grad": SHAPE, "velocity": SHAPE, "learning_rate": 0.1, "mu": 0.9},
        dict.fromkeys(("param", "grad", "velocity", "master_param"), SHAPE)
        | {"learning_rate": 0.1, "mu": 0.9, "use_nesterov": True, "multi_precision": True}
        | {"regularization_method": "l2_decay", "regularization_coeff": 0.1, "rescale_grad": 0.5},
    ],
)
def momentum_(
    param: Meta,
    grad: Meta,
    velocity: Meta,
    learning_rate: Meta,
    master_param: Meta | None = None,
    *,
    mu: float,
    use_nesterov: bool = False,
    regularization_method: Regularization = "",
    regularization_coeff: float = 0,
    multi_precision: bool = False,
    rescale_grad: float = 1,
) -> None:
    """`velocity = mu * velocity + g`; then a step along it, or with Nesterov along `g + mu * velocity`.

    `g` is `rescale_grad * grad`, plus `regularization_coeff * param` if the method is "l2_decay".
    """
    check_update(param, [grad, velocity], [learning_rate], master_param, multi_precision)


@dense_and_sparse(momentum_)
def momentum_kernel(
    param: Array,
    grad: Any,
    velocity: Array,
    learning_rate: Array,
    master_param: Array | None,
    mu: float,
    use_nesterov: bool,
    regularization_method: str,
    regularization_coeff: float,
    multi_precision: bool,
    rescale_grad: float,
) -> None:
    decay = regularization_coeff if regularization_method else 0
    scalars = learning_rate.item(), float(mu), bool(use_nesterov), float(rescale_grad), float(decay)
    optim.update(updates.momentum, param, master_param if multi_precision else None, grad, [velocity], *scalars)


@op(
    spmd=Factors("..., ..., ..., *, ... ->"),
    updates="param moment master_param",
    on_host="learning_rate",
    samples=[(SHAPE, SHAPE, POSITIVE, 0.1), (SHAPE, SHAPE, POSITIVE, 0.1, SHAPE, 0.1, True)],
)
def adagrad_(
    param: Meta,
    grad: Meta,
    moment: Meta,
    learning_rate: Meta,
    master_param: Meta | None = None,
    epsilon: float = 1e-6,
    multi_precision: bool = False,
) -> None:
    """`moment += grad ** 2`, and `param -= learning_rate * grad / (sqrt(moment) + epsilon)`."""
    check_update(param, [grad, moment], [learning_rate], master_param, multi_precision)


@dense_and_sparse(adagrad_)
def _(
    param: Array,
    grad: Any,
    moment: Array,
    learning_rate: Array,
    master_param: Array | None,
    epsilon: float,
    multi_precision: bool,
) -> None:
    master = master_param if multi_precision else None
    optim.update(updates.adagrad, param, master, grad, [moment], learning_rate.item(), float(epsilon), lazy=True)


OPS = [sgd_, momentum_, adagrad_]

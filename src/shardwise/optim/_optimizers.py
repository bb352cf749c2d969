"""The optimizers: thin layers over the in-place update ops, whose arguments their state is named after."""

from collections.abc import Mapping, Sequence
from typing import Any

from shardwise.core.opdef.registry import ops
from shardwise.core.tensor._tensor import Tensor
from shardwise.core.tensor.dtypes import arithmetic_dtype
from shardwise.core.tensor.sparse import densified
from shardwise.optim._base import (
    Gradient,
    Group,
    Optimizer,
    Params,
    State,
    Update,
    arguments,
    require_options,
    require_within,
)

_MOST_MERGED = 32  # parameters in one call, whose plan takes a time that grows with their square


class SGD(Optimizer):
    """`p -= lr * v`, where `v = momentum * v + grad + weight_decay * p`."""

    def __init__(
        self, params: Params, lr: float, momentum: float = 0, *, weight_decay: float = 0, nesterov: bool = False
    ) -> None:
        super().__init__(params, lr=lr, momentum=momentum, weight_decay=weight_decay, nesterov=nesterov)

    def _check_options(self, group: Group) -> None:
        require_options(group, "lr momentum weight_decay", flags="nesterov")

    def _initial_state(self, parameter: Tensor, group: Group) -> dict[str, float | None]:
        return {"velocity": None} if group["momentum"] else {}

    def _update(self, parameter: Tensor, grad: Gradient, state: State, group: Group) -> None:
        grad, common = _decayed(grad, parameter, state, group), arguments(state, group)
        if group["momentum"]:
            ops.momentum_(parameter, grad, **common, mu=group["momentum"], use_nesterov=group["nesterov"])
        else:
            ops.sgd_(parameter, grad=grad, **common)


class Adagrad(Optimizer):
    """`p -= lr * grad / (sqrt(h) + eps)`, where `h` is the sum of all squared gradients so far."""

    def __init__(self, params: Params, lr: float = 1e-2, eps: float = 1e-6, *, weight_decay: float = 0) -> None:
        super().__init__(params, lr=lr, eps=eps, weight_decay=weight_decay)

    def _check_options(self, group: Group) -> None:
        require_options(group, "lr eps weight_decay")

    def _initial_state(self, parameter: Tensor, group: Group) -> dict[str, float | None]:
        return {"moment": None}

    def _update(self, parameter: Tensor, grad: Gradient, state: State, group: Group) -> None:
        grad = _decayed(grad, parameter, state, group)
        ops.adagrad_(parameter, grad, **arguments(state, group), epsilon=group["eps"])


class _WithBetas(Optimizer):
    def _check_options(self, group: Group) -> None:
        require_options(group, "lr eps weight_decay", flags="amsgrad lazy_mode")
        if not isinstance(group["betas"], Sequence) or len(group["betas"]) != 2:
            raise ValueError(f"betas must be two numbers, got {group['betas']!r}")
        for beta in group["betas"]:
            require_within("each of betas", beta, 0, 1)
        if group.get("lazy_mode") and group["weight_decay"]:
            raise ValueError("weight_decay moves every row, which lazy_mode must not; use one or the other")

    def _initial_state(self, parameter: Tensor, group: Group) -> dict[str, float | None]:
        moments = dict.fromkeys(["moment1", "moment2"] + ["moment2_max"] * group["amsgrad"])
        return {**moments, "beta1_pow": group["betas"][0], "beta2_pow": group["betas"][1]}

    def _arguments(self, state: Mapping[str, Any], group: Group) -> dict[str, Any]:
        beta1, beta2 = group["betas"]
        return arguments(state, group) | {"beta1": beta1, "beta2": beta2, "epsilon": group["eps"]}


class Adam(_WithBetas):
    """Adam; `weight_decay * p` joins the gradient. With `lazy_mode`, a sparse gradient moves only its own rows."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        lazy_mode: bool = False,
    ) -> None:
        super().__init__(
            params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad, lazy_mode=lazy_mode
        )

    def _update(self, parameter: Tensor, grad: Gradient, state: State, group: Group) -> None:
        grad, common = _decayed(grad, parameter, state, group), self._arguments(state, group)
        ops.adam_(parameter, grad, **common, amsgrad=group["amsgrad"], lazy_mode=group["lazy_mode"])


class AdamW(_WithBetas):
    """Adam with decoupled weight decay: each step first shrinks a parameter by `lr * weight_decay`."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
    ) -> None:
        super().__init__(params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad)

    def _update(self, parameter: Tensor, grad: Gradient, state: State, group: Group) -> None:
        grad, common = densified(grad, parameter._tiling), self._arguments(state, group)
        ops.adamw_(parameter, grad, **common, amsgrad=group["amsgrad"], coeff=group["weight_decay"], with_decay=True)

    def _update_all(self, updates: list[Update]) -> None:
        """In few calls, since for most parameters a call of its own would take longer than the arithmetic."""
        if ops.adamw_.is_overridden or type(self)._update is not AdamW._update:
            super()._update_all(updates)
            return
        alike: dict[Any, list[Update]] = {}
        for update in updates:
            spec = update.parameter._spec
            if isinstance(update.grad, Tensor):
                alike.setdefault(
                    (id(update.group), spec.layout.mesh, spec.layout.per_rank, spec.dtype, spec.device), []
                ).append(update)
            else:
                self._update(*update)
        for own in alike.values():
            for first in range(0, len(own), _MOST_MERGED):
                parameters, grads, states, (group, *_) = zip(*own[first : first + _MOST_MERGED], strict=True)
                lists = {name: [state[name] for state in states] for name in states[0]}
                common = self._arguments(lists, group) | {"learning_rate": [float(group["lr"])] * len(parameters)}
                ops.merged_adam_(parameters, grads, **common, amsgrad=group["amsgrad"], coeff=group["weight_decay"])


class Adamax(_WithBetas):
    """Adam that divides by a decaying maximum of the gradient's magnitude."""

    def __init__(
        self,
        params: Params,
        lr: float = 2e-3,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
    ) -> None:
        super().__init__(params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)

    def _initial_state(self, parameter: Tensor, group: Group) -> dict[str, float | None]:
        return {"moment": None, "inf_norm": None, "beta1_pow": group["betas"][0]}

    def _update(self, parameter: Tensor, grad: Gradient, state: State, group: Group) -> None:
        grad = _decayed(densified(grad, parameter._tiling), parameter, state, group)
        ops.adamax_(parameter, grad, **self._arguments(state, group))
        state["beta1_pow"].assign(state["beta1_pow"] * group["betas"][0])


def _decayed(grad: Gradient, parameter: Tensor, state: State, group: Group) -> Gradient:
    if not group["weight_decay"]:
        return grad
    weights = state.get("master_param", parameter.detach()).astype(arithmetic_dtype(parameter.dtype))
    return densified(grad, parameter._tiling) + weights * float(group["weight_decay"])

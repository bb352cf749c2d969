"""The optimizers: thin layers over the in-place update ops."""

import math
from collections.abc import Sequence

from shardwise.core._tensor import Tensor
from shardwise.core.registry import ops
from shardwise.optim._base import Group, Optimizer, Params, Slots, require_within


class SGD(Optimizer):
    """`p -= lr * v`, where `v = momentum * v + grad`."""

    def __init__(self, params: Params, lr: float, momentum: float = 0) -> None:
        super().__init__(params, lr=lr, momentum=momentum)

    def _check_options(self, group: Group) -> None:
        require_within("lr", group["lr"], 0, math.inf)
        require_within("momentum", group["momentum"], 0, math.inf)

    def _initial_slots(self, group: Group) -> dict[str, float | None]:
        return {"velocity": None} if group["momentum"] else {}

    def _update(self, parameter: Tensor, grad: Tensor, slots: Slots, group: Group) -> None:
        if slots:
            ops.momentum_(parameter, grad, slots["velocity"], float(group["lr"]), mu=group["momentum"])
        else:
            ops.sgd_(parameter, float(group["lr"]), grad)


class AdamW(Optimizer):
    """Adam with decoupled weight decay: each step first shrinks a parameter by `lr * weight_decay`."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__(params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)

    def _check_options(self, group: Group) -> None:
        for name in ("lr", "eps", "weight_decay"):
            require_within(name, group[name], 0, math.inf)
        if not isinstance(group["betas"], Sequence) or len(group["betas"]) != 2:
            raise ValueError(f"betas must be two numbers, got {group['betas']!r}")
        for beta in group["betas"]:
            require_within("each of betas", beta, 0, 1)

    def _initial_slots(self, group: Group) -> dict[str, float | None]:
        return {"moment1": None, "moment2": None, "beta1_pow": group["betas"][0], "beta2_pow": group["betas"][1]}

    def _update(self, parameter: Tensor, grad: Tensor, slots: Slots, group: Group) -> None:
        ops.adamw_(
            parameter,
            grad,
            float(group["lr"]),
            **slots,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            epsilon=group["eps"],
            coeff=group["weight_decay"],
            with_decay=True,
        )

"""Muon: momentum whose update is made nearly orthogonal by Newton-Schulz iterations."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Literal

from shardwise.core.errors import describe
from shardwise.core.opdef.registry import ops
from shardwise.core.tensor._tensor import Tensor
from shardwise.core.tensor.sparse import densified
from shardwise.optim._base import Gradient, Group, Optimizer, Params, State, arguments, require_options, require_within


class Muon(Optimizer):
    """`torch.optim.Muon`, for the weight matrices of hidden layers. Give the other parameters to `AdamW`.

    A matrix is taken to be [in, out], as in `nn.Linear`. A parameter with three dimensions is a stack of such matrices,
    like the weights of experts, and each of them is updated by itself. The iterations run in float32, or float64 for
    such parameters, where PyTorch rounds them to bfloat16.

    Args:
        params: The parameters, or groups of them.
        lr: The learning rate.
        weight_decay: Each step first shrinks a parameter by `lr * weight_decay`.
        momentum: The decay of the running mean of gradients.
        nesterov: Whether to use Nesterov's momentum.
        ns_coefficients: Those of the quintic polynomial that each iteration applies to the singular values.
        eps: The least norm that an update is divided by.
        ns_steps: The number of iterations.
        adjust_lr_fn: What scales a matrix's step: by default, or if "original", `sqrt(max(1, out / in))`; if
            "match_rms_adamw", `0.2 * sqrt(max(in, out))`, so that AdamW's learning rate suits.
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Sequence[float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: Literal["original", "match_rms_adamw"] | None = None,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            weight_decay=weight_decay,
            momentum=momentum,
            nesterov=nesterov,
            ns_coefficients=ns_coefficients,
            eps=eps,
            ns_steps=ns_steps,
            adjust_lr_fn=adjust_lr_fn,
        )

    def _check_options(self, group: Group) -> None:
        require_options(group, "lr weight_decay eps", flags="nesterov")
        require_within("momentum", group["momentum"], 0, 1)
        steps, terms = group["ns_steps"], group["ns_coefficients"]
        if not isinstance(steps, Integral) or not 0 <= int(steps) < 100:
            raise ValueError(f"ns_steps must be an integer from 0 to 99, got {steps!r}")
        if not isinstance(terms, Sequence) or len(terms) != 3 or not all(isinstance(term, Real) for term in terms):
            raise ValueError(f"ns_coefficients must be three numbers, got {terms!r}")
        if group["adjust_lr_fn"] not in (None, "original", "match_rms_adamw"):
            raise ValueError(f"adjust_lr_fn must be 'original' or 'match_rms_adamw', got {group['adjust_lr_fn']!r}")
        for parameter in group["params"]:
            if parameter.ndim not in (2, 3):
                raise ValueError(
                    f"it updates only matrices and stacks of them, got {describe(parameter)}; give the others to AdamW"
                )

    def _initial_state(self, parameter: Tensor, group: Group) -> dict[str, float | None]:
        return {"momentum_buffer": None}

    def _update(self, parameter: Tensor, grad: Gradient, state: State, group: Group) -> None:
        common = arguments(state, group)
        mean, momentum = common.pop("momentum_buffer"), float(group["momentum"])
        fresh = densified(grad, parameter._tiling) * (1 - momentum)
        mean.assign(mean * momentum + fresh)
        update = _orthogonalized(mean * momentum + fresh if group["nesterov"] else mean, group)
        update = ops.reshard_to(update, mean._tiling) * _adjustment(parameter.shape, group["adjust_lr_fn"])
        if group["weight_decay"]:
            update = update + state.get("master_param", parameter.detach()) * float(group["weight_decay"])
        ops.sgd_(parameter, grad=update, **common)


def _orthogonalized(matrices: Tensor, group: Group) -> Tensor:
    """A split matrix is never gathered: its longer side is split, so that only its small Gram matrix is reduced."""
    is_tall = matrices.shape[-2] > matrices.shape[-1]
    x = matrices.mT if is_tall else matrices
    *_, short, long = x._tiling.layout.splits
    if short:
        x = ops.reshard_to(x, x._tiling.with_dim(x.ndim - 2, ()).with_dim(x.ndim - 1, long + short))
    a, b, c = map(float, group["ns_coefficients"])
    x = x / x.square().sum((-2, -1), True).sqrt().clip(min=float(group["eps"]))
    for _ in range(group["ns_steps"]):
        gram = x @ x.mT
        gram = ops.reshard_to(gram, gram._tiling.with_partial(()))
        x = x * a + (gram * b + gram @ gram * c) @ x
    return x.mT if is_tall else x


def _adjustment(shape: tuple[int, ...], kind: str | None) -> float:
    n_in, n_out = shape[-2:]
    return 0.2 * math.sqrt(max(n_in, n_out)) if kind == "match_rms_adamw" else math.sqrt(max(1, n_out / max(n_in, 1)))

"""Dynamic loss scaling, which keeps float16 gradients from underflowing."""

import math
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np

from shardwise._functions.placing import tensor
from shardwise.core.autograd.grad_mode import no_grad
from shardwise.core.errors import naming
from shardwise.core.opdef.registry import ops
from shardwise.core.tensor._tensor import Tensor, piece_of, piece_on, placeholder
from shardwise.core.tensor.dtypes import arithmetic_dtype
from shardwise.core.tensor.sparse import SelectedRows
from shardwise.core.tensor.state import StateDict
from shardwise.dist.devices import CPU
from shardwise.dist.layout.mesh import ProcessMesh
from shardwise.dist.layout.tiling import Tiling
from shardwise.optim._base import Optimizer, require_within
from shardwise.optim._meshes import homes_of, on, spanning

_SMALLEST_SCALE, _LARGEST_SCALE = 2.0**-24, 2.0**100  # so that the scale and its inverse stay finite in float32


class GradScaler:
    """Use `scaler.scale(loss).backward()`, `scaler.step(optimizer)` and `scaler.update()` for each step.

    A step whose gradients overflow on any rank is skipped on all, and the scale multiplied by `backoff_factor`. After
    `growth_interval` good steps in a row it is multiplied by `growth_factor`. Unless `enabled`, it only steps.
    """

    def __init__(
        self,
        init_scale: float = 65536.0,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        with naming("GradScaler"):
            _require_state(init_scale, growth_interval)
            require_within("growth_factor", growth_factor, 1, math.inf)
            require_within("backoff_factor", backoff_factor, _SMALLEST_SCALE, 1)
        self._growth, self._backoff, self._interval = float(growth_factor), float(backoff_factor), int(growth_interval)
        self._enabled, self._scale, self._good_steps = bool(enabled), float(init_scale), 0
        self._overflowed: dict[Optimizer, bool] = {}  # those unscaled since the last update
        self._stepped: set[Optimizer] = set()

    def get_scale(self) -> float:
        return self._scale if self._enabled else 1.0

    def scale(self, loss: Tensor) -> Tensor:
        """`loss` times the scale, in at least float32."""
        with naming("GradScaler.scale", loss=loss):
            if not isinstance(loss, Tensor):
                raise TypeError("loss must be a tensor")
            return loss.astype(arithmetic_dtype(loss.dtype)) * self._scale if self._enabled else loss

    def unscale_(self, optimizer: Optimizer) -> None:
        """Divide the gradients by the scale, as clipping needs.

        Partial sums are not reduced. Communicates: an all-reduce of one flag.
        """
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"GradScaler: it needs an optimizer, got {type(optimizer).__name__}")
        if optimizer in self._overflowed:
            raise RuntimeError("GradScaler: these gradients have been unscaled already; call update() after each step")
        if self._enabled:
            with no_grad():
                self._overflowed[optimizer] = _unscale(optimizer._parameters, self._scale)

    def step(self, optimizer: Optimizer) -> bool:
        """Unscale, unless that is done, and step if all gradients are finite. Returns whether it stepped."""
        if optimizer in self._stepped or optimizer not in self._overflowed:
            self.unscale_(optimizer)
        if self._enabled:
            self._stepped.add(optimizer)
        if self._overflowed.get(optimizer):
            return False
        optimizer.step()
        return True

    def update(self) -> None:
        """Adjust the scale, once all optimizers have stepped."""
        if self._enabled and not self._overflowed:
            raise RuntimeError("GradScaler.update: no gradient has been checked; call step(optimizer) first")
        if any(self._overflowed.values()):
            self._scale, self._good_steps = max(self._scale * self._backoff, _SMALLEST_SCALE), 0
        elif self._enabled:
            self._good_steps += 1
            if self._good_steps >= self._interval:
                self._scale, self._good_steps = min(self._scale * self._growth, _LARGEST_SCALE), 0
        self._overflowed, self._stepped = {}, set()

    def state_dict(self) -> dict[str, Any]:
        """JSON values."""
        return StateDict(self, scale=self._scale, good_steps=self._good_steps)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        with naming("GradScaler.load_state_dict", state=state):
            if state.keys() != {"scale", "good_steps"} or not isinstance(state["good_steps"], Integral):
                raise ValueError("the state must come from a GradScaler")
            _require_state(state["scale"], self._interval)
        self._scale, self._good_steps = float(state["scale"]), int(state["good_steps"])


def _require_state(scale: Any, interval: Any) -> None:
    require_within("the scale", scale, _SMALLEST_SCALE, 2 * _LARGEST_SCALE)
    if not isinstance(interval, Integral) or int(interval) < 1:
        raise ValueError(f"growth_interval must be a positive integer, got {interval!r}")


def _unscale(parameters: list[Tensor], scale: float) -> bool:
    homes = homes_of(parameters)
    values: dict[ProcessMesh | None, list[Tensor]] = {mesh: [] for mesh in homes}
    for parameter in parameters:
        if parameter.grad is not None:
            grad = parameter.grad = parameter.grad.astype(arithmetic_dtype(parameter.dtype))
            values[grad.process_mesh].append(grad.value if isinstance(grad, SelectedRows) else grad)
    found = False
    for mesh, tensors in values.items():
        flag = placeholder(Tiling.of(mesh, (1,)), np.dtype(bool))
        if tensors:
            flag = ops.check_finite_and_unscale_(tensors, tensor(scale, np.float64)).found_infinite
        found |= bool(piece_on(piece_of(on(spanning(homes), flag)), CPU).array)  # None outside all meshes
    return found

"""Learning rates that follow the step count."""

import math
from collections.abc import Mapping
from numbers import Integral
from typing import Any

from shardwise.core.errors import naming
from shardwise.core.tensor.state import StateDict
from shardwise.optim._base import Optimizer, require_within


class WarmupSchedule:
    """Raises each group's rate in `warmup_steps` equal steps to what it is now, and holds it there.

    Call `step()` after each step of the optimizer. The first of those runs at `1 / warmup_steps` of the rate.
    """

    def __init__(self, optimizer: Optimizer, warmup_steps: int) -> None:
        with naming(type(self).__name__, warmup_steps=warmup_steps):
            if not isinstance(optimizer, Optimizer):
                raise TypeError(f"it needs an optimizer, got {type(optimizer).__name__}")
            _require_count("warmup_steps", warmup_steps)
        self._optimizer, self._warmup_steps, self._step = optimizer, int(warmup_steps), 0
        self._peaks = [float(group["lr"]) for group in optimizer.param_groups]
        self._set_rates()

    def step(self) -> None:
        self._step += 1
        self._set_rates()

    def state_dict(self) -> dict[str, Any]:
        """JSON values. By the names under "params", each peak finds its group again."""
        return StateDict(self, step=self._step, peak_lrs=list(self._peaks), params=self._optimizer._parameter_names())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        with naming(f"{type(self).__name__}.load_state_dict"):
            if {*state, "params"} != {"step", "peak_lrs", "params"}:
                raise ValueError("the state must come from a schedule")
            groups = self._optimizer._saved_groups(state.get("params"), len(state["peak_lrs"]))
            _require_count("step", state["step"])
            for peak in state["peak_lrs"]:
                require_within("each of peak_lrs", peak, 0, math.inf)
        self._step = int(state["step"])
        for number, source in groups.items():
            self._peaks[number] = float(state["peak_lrs"][source])
        self._set_rates()

    def _after_warmup(self, steps: int) -> float:
        return 1.0

    def _set_rates(self) -> None:
        past = self._step - self._warmup_steps
        factor = (self._step + 1) / self._warmup_steps if past < 0 else self._after_warmup(past)
        for group, peak in zip(self._optimizer.param_groups, self._peaks, strict=True):
            group["lr"] = peak * factor


class CosineSchedule(WarmupSchedule):
    """After any warm-up, follows half a cosine down to `final_factor` times the rate at `total_steps`, and stays."""

    def __init__(
        self, optimizer: Optimizer, total_steps: int, *, warmup_steps: int = 0, final_factor: float = 0
    ) -> None:
        with naming("CosineSchedule", total_steps=total_steps, warmup_steps=warmup_steps):
            _require_count("total_steps", total_steps)
            _require_count("warmup_steps", warmup_steps)
            require_within("final_factor", final_factor, 0, math.inf)
            if warmup_steps > total_steps:
                raise ValueError("total_steps includes the warm-up, so it must be at least warmup_steps")
        self._decay_steps, self._final_factor = int(total_steps - warmup_steps), float(final_factor)
        super().__init__(optimizer, warmup_steps)

    def _after_warmup(self, steps: int) -> float:
        progress = steps / self._decay_steps if steps < self._decay_steps else 1
        return self._final_factor + (1 - self._final_factor) * (1 + math.cos(math.pi * progress)) / 2


def _require_count(name: str, value: Any) -> None:
    if not isinstance(value, Integral) or int(value) < 0:
        raise ValueError(f"{name} must be an integer, 0 or more; got {value!r}")

"""Loading values into a set of named tensors, all or nothing."""

from collections.abc import Mapping
from typing import Any

from shardwise.core._tensor import Tensor, as_tensor, piece_of, placeholder


def assign_all(targets: Mapping[str, Tensor], values: Mapping[str, Any]) -> None:
    """Give each target the array or tensor of the same name, keeping its dtype, layout and device."""
    missing, extra = [name for name in targets if name not in values], [name for name in values if name not in targets]
    if missing or extra:
        raise ValueError(f"the keys must match; missing {missing}, unexpected {extra}")
    loaded = []
    for name, target in targets.items():
        value = as_tensor(values[name], target.dtype)
        if value.shape != target.shape:
            raise ValueError(f"{name} has shape {target.shape}, but its new value has shape {value.shape}")
        loaded.append(placeholder(target._tiling, target.dtype, device=target.device).assign(value))
    for target, value in zip(targets.values(), loaded, strict=True):
        target._hold(piece_of(value))

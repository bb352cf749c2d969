"""ZeRO: splitting optimizer state, gradients and parameters over a data-parallel axis."""

from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from shardwise.core.errors import naming
from shardwise.core.parallel.buckets import share_of, size_within_a_pass
from shardwise.core.parallel.gathering import Prefetcher
from shardwise.core.parallel.zero import ZeroSpec
from shardwise.core.tensor.parameter import declared_tiling, hold_copy
from shardwise.optim._base import Optimizer

AnyOptimizer = TypeVar("AnyOptimizer", bound=Optimizer)


@dataclass(frozen=True)
class _ShardingStage:
    axis_name: str | int
    _stage: ClassVar[int]


class ShardingStage1(_ShardingStage):
    """Split the optimizer's state along a mesh axis. Each rank updates its part of a parameter, and all gather it."""

    _stage = 1


class ShardingStage2(_ShardingStage):
    """As stage 1, and gradients are reduce-scattered during backward, so that no rank holds them whole."""

    _stage = 2


class ShardingStage3(_ShardingStage):
    """As stage 2, and parameters stay split. Each is gathered for an op that reads it, and again in backward."""

    _stage = 3


def shard_optimizer(
    optimizer: AnyOptimizer, shard_fn: _ShardingStage | None = None, *, model: Any = None
) -> AnyOptimizer:
    """Apply a sharding stage to the optimizer's parameters, and return it. The results do not change.

    The axis splits each parameter's lowest whole dimension, unless it splits that parameter already. Without a stage
    nothing needs doing, since state is always placed like its parameter. Given the `model`, stage 3 also splits
    its frozen parameters that the optimizer leaves out.
    """
    with naming("shard_optimizer", shard_fn=shard_fn):
        if not isinstance(optimizer, Optimizer) or not isinstance(shard_fn, _ShardingStage | None):
            raise TypeError("pass an optimizer, and a stage such as ShardingStage1('dp')")
        if model is not None and not hasattr(model, "parameters"):
            raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
        if shard_fn is None:
            return optimizer
        if optimizer._needs_terms:
            raise ValueError("DGCMomentum compresses whole gradients, which ZeRO would split; use one or the other")
        frozen = [] if model is None else [p for p in model.parameters() if not p.requires_grad]
        tilings = {p: declared_tiling(p) for p in [*optimizer._parameters, *frozen]}
        prefetcher = Prefetcher(size_within_a_pass(sum(share_of(tiling, p.dtype) for p, tiling in tilings.items())))
        specs = {
            p: ZeroSpec.of(tiling, shard_fn._stage, shard_fn.axis_name, prefetcher) for p, tiling in tilings.items()
        }
    for parameter, zero in specs.items():
        zero.attach(parameter)
        if parameter._tiling != zero.stored:
            hold_copy(parameter, parameter, zero.declared)
    return optimizer

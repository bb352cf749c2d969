"""A candidate plan."""

from typing import Any, NamedTuple

from shardwise._parallel.recompute import recompute
from shardwise._planner.dimensions import Dimension
from shardwise._planner.job import attribute_restorer
from shardwise.core.autograd.undo_log import note_change
from shardwise.dist.layout.mesh import ProcessMesh
from shardwise.dist.layout.placements import Placement, Replicate, Shard
from shardwise.nn import Module
from shardwise.optim._base import Optimizer
from shardwise.optim._zero import ShardingStage1, ShardingStage2, ShardingStage3, shard_optimizer

Splits = tuple[tuple[Dimension, ...], ...]  # for each mesh axis, the dimensions that it splits; no two share a tensor

_STAGES = {1: ShardingStage1, 2: ShardingStage2, 3: ShardingStage3}


class Strategy(NamedTuple):
    mesh: ProcessMesh
    splits: Splits
    zero_stage: int = 0
    zero_axis: int = 0
    recomputed: int = 0  # how many blocks, from the first

    def placements(self) -> dict[str | int, list[Placement]]:
        """Of what is split: parameters by name, and inputs by their place."""
        found: dict[str | int, list[Placement]] = {}
        for axis, dimensions in enumerate(self.splits):
            for key, dim in (member for dimension in dimensions for member in dimension.members.items()):
                found.setdefault(key, [Replicate()] * self.mesh.ndim)[axis] = Shard(dim)
        return found

    def shard_optimizer(self, optimizer: Optimizer, model: Module) -> None:
        if self.zero_stage:
            shard_optimizer(optimizer, _STAGES[self.zero_stage](self.mesh.dim_names[self.zero_axis]), model=model)


def recompute_block(block: Module, /, *args: Any, **kwargs: Any) -> Any:
    """It was not written to run twice, so the second run sees its attributes as the first did, and changes none."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        note_change(lambda: attribute_restorer(block.modules()))
        return block.forward(*args, **kwargs)

    return recompute(forward, *args, **kwargs)


def blocks_of(model: Module) -> dict[str, Module]:
    """What may be recomputed: the outermost numbered modules that have parts, or else the children that do."""
    composite = {name: module for name, module in model.named_modules() if name and any(Module.children(module))}
    blocks: dict[str, Module] = {}
    for name, module in composite.items():
        is_within = any(name.startswith(f"{outer}.") for outer in list(blocks)[-1:])
        if name.rpartition(".")[2].isdecimal() and not is_within and type(module).forward is not Module.forward:
            blocks[name] = module
    return blocks or {
        name: module
        for name, module in composite.items()
        if "." not in name and type(module).forward is not Module.forward
    }

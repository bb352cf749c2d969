"""ZeRO: spreading what is kept for a parameter over a mesh axis that replicates it."""

from typing import NamedTuple

from shardwise.core.parallel.gathering import Prefetcher
from shardwise.core.parallel.reducer import scatter_at_once
from shardwise.core.tensor._tensor import Tensor, remade_for_backward
from shardwise.dist.layout.mesh import axis_number
from shardwise.dist.layout.tiling import Tiling


class ZeroSpec(NamedTuple):
    """Stage 1 splits a parameter's optimizer state, stage 2 its gradient too, and stage 3 the parameter itself."""

    stage: int
    axis_name: str | int
    axis: int
    declared: Tiling  # as the user placed it, and as ops see it
    split: Tiling  # the same as `declared` if the axis is in use, or if no dimension is left whole
    prefetcher: Prefetcher  # shared by the parameters that were sharded together

    @staticmethod
    def of(declared: Tiling, stage: int, axis_name: str | int, prefetcher: Prefetcher) -> "ZeroSpec":
        layout = declared.layout
        if layout.mesh is None:
            raise ValueError("a parameter has no mesh; place the model with shard_layer first")
        axis, split = axis_number(layout.mesh, axis_name), declared
        if axis in layout.replicated_axes and () in layout.splits and not layout.partial:
            split = declared.with_dim(layout.splits.index(()), (axis,))
        return ZeroSpec(stage, axis_name, axis, declared, split, prefetcher)

    @property
    def divides(self) -> bool:
        return self.split is not self.declared

    @property
    def stored(self) -> Tiling:
        """How the parameter lies between its uses."""
        return self.split if self.stage == 3 else self.declared

    def attach(self, parameter: Tensor) -> None:
        """Set the parameter's hooks, which are all that the dispatcher and the tape see of ZeRO."""
        parameter._zero = self
        parameter._grad_tiling = self.split if self.divides and self.stage > 1 else None
        parameter._grad_hook = scatter_at_once if self.divides and self.stage > 1 else None
        parameter._read_hook = self._gathered if self.divides and self.stage == 3 else None

    def _gathered(self, parameter: Tensor) -> Tensor:
        """A whole copy for one op. The tape does not keep it, and backward gathers it again."""
        return remade_for_backward(self.prefetcher.gathered, parameter)

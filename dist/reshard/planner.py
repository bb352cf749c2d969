"""The steps that take a value from one layout to another. Pure: every rank computes the same plan."""

from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Literal, NamedTuple

from shardwise.dist.layout.mesh import Axes, ProcessMesh, same_grid
from shardwise.dist.layout.tiling import Tiling, ways

Kind = Literal["slice", "reduce_scatter", "all_reduce", "all_gather", "all_to_all", "to_partial"]


class Step(NamedTuple):
    kind: Kind
    axes: Axes  # the mesh axes it works along; none for an all_to_all between two meshes
    source: Tiling
    target: Tiling

    @property
    def communicates(self) -> bool:
        return self.kind not in ("slice", "to_partial")

    def __str__(self) -> str:
        return (
            f"{self.kind} along {list(self.axes)}: {self.source.layout.placements} -> {self.target.layout.placements}"
        )


ReshardPlan = tuple[Step, ...]


@lru_cache(maxsize=4096)
def plan_reshard(source: Tiling, target: Tiling, *, general: bool = False) -> ReshardPlan:
    """The steps from `source` to `target`. There are none if every rank already holds the right shard.

    The general route reduces partial sums, exchanges the overlaps of the ranks' blocks, and then makes any new partial
    sums. Unless `general` is set, cheaper steps replace it wherever one mesh serves both ends.
    """
    origin, destination = source.layout.mesh or target.layout.mesh, target.layout.mesh or source.layout.mesh
    if origin is None or destination is None:
        return ()
    one_mesh = same_grid(origin, destination)
    route = _Route(_canonical(source, origin))
    goal = _canonical(target, origin if one_mesh else destination)
    if one_mesh and not general:
        waypoint = _before_new_sums(route.here, goal)
        route.shard_towards(waypoint)
        route.reduce_except(waypoint.layout.partial)
        route.gather_towards(waypoint)
    else:
        waypoint = goal.with_partial(())
        route.reduce_except(())
    moving = [axis for dim in _differing(route.here, waypoint) for axis in route.here.layout.splits[dim]]
    route.go("all_to_all", moving if one_mesh else (), waypoint)
    route.go("to_partial", sorted({*goal.layout.partial} - {*waypoint.layout.partial}), goal)
    return tuple(route.steps)


class _Route:
    """A plan in the making. `here` is the layout that its steps have reached."""

    def __init__(self, start: Tiling) -> None:
        self.here = start
        self.steps: list[Step] = []

    def go(self, kind: Kind, axes: Iterable[int], target: Tiling) -> None:
        if target != self.here:
            self.steps.append(Step(kind, tuple(axes), self.here, target))
            self.here = target

    def shard_towards(self, goal: Tiling) -> None:
        """Split further, an axis at a time. Slices come first, as they shrink what is then sent."""
        while True:
            layout = self.here.layout
            wanted = [
                (goal.layout.splits[dim][len(layout.splits[dim])], dim)
                for dim in _differing(self.here, goal)
                if _nests(goal, self.here, dim)
            ]
            options = [(axis in layout.partial, axis, dim) for axis, dim in wanted if axis not in layout.split_axes]
            if not options:
                return
            is_partial, axis, dim = min(options)
            axes = (*layout.splits[dim], axis)
            dim_offsets = goal.dim_offsets(dim)[:: ways(layout, goal.layout.splits[dim][len(axes) :])]
            sharded = self.here.with_dim(dim, axes, dim_offsets).with_partial({*layout.partial} - {axis})
            self.go("reduce_scatter" if is_partial else "slice", [axis], sharded)

    def reduce_except(self, kept: Collection[int]) -> None:
        self.go("all_reduce", sorted({*self.here.layout.partial} - {*kept}), self.here.with_partial(kept))

    def gather_towards(self, goal: Tiling) -> None:
        """Gather, if nothing else is left to do: a split that moves to another dimension must not pass the whole."""
        dims = _differing(self.here, goal)
        if all(_nests(self.here, goal, dim) for dim in dims):
            for dim in dims:
                kept = goal.layout.splits[dim]
                gathered = self.here.with_dim(dim, kept, goal.dim_offsets(dim))
                self.go("all_gather", self.here.layout.splits[dim][len(kept) :], gathered)


def _canonical(tiling: Tiling, mesh: ProcessMesh) -> Tiling:
    """The same blocks with explicit shard offsets and no axis of size 1, so that equal blocks compare equal."""
    splits = [tuple(axis for axis in axes if mesh.shape[axis] > 1) for axes in tiling.layout.splits]
    partial = [axis for axis in tiling.layout.partial if mesh.shape[axis] > 1]
    return Tiling.of(mesh, tiling.shape, splits, partial, [tiling.dim_offsets(dim) for dim in range(len(splits))])


def _before_new_sums(start: Tiling, goal: Tiling) -> Tiling:
    """`goal` without the sums that it adds. A split that turns into one stays, since padding with zeros is local."""
    new = {*goal.layout.partial} - {*start.layout.partial}
    waypoint = goal.with_partial({*goal.layout.partial} - new)
    for dim, axes in enumerate(start.layout.splits):
        if _nests(start, goal, dim) and new.issuperset(axes[len(goal.layout.splits[dim]) :]):
            waypoint = waypoint.with_dim(dim, axes, start.dim_offsets(dim))
    return waypoint


def _nests(fine: Tiling, coarse: Tiling, dim: int) -> bool:
    """Whether each rank's span of `dim` in `fine` lies within its span in `coarse`."""
    axes, outer = fine.layout.splits[dim], coarse.layout.splits[dim]
    stride = ways(fine.layout, axes[len(outer) :])
    return axes[: len(outer)] == outer and fine.dim_offsets(dim)[::stride] == coarse.dim_offsets(dim)


def _differing(a: Tiling, b: Tiling) -> list[int]:
    """The dimensions that are split differently."""
    dims = range(len(a.shape))
    return [
        dim for dim in dims if (a.layout.splits[dim], a.dim_offsets(dim)) != (b.layout.splits[dim], b.dim_offsets(dim))
    ]

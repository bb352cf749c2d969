"""A closed form of a strategy's time and memory. It only decides which strategies are worth a dry run."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from shardwise._estimate.machine import Link, Machine, Work
from shardwise._planner.dimensions import Dimension, Dims, Profile
from shardwise._planner.strategy import Splits, Strategy
from shardwise.dist.layout.mesh import ProcessMesh, group_along

_FORWARD_SHARE = 1 / 3  # of a step's computing
_HIDDEN_SHARE = 0.6  # of that computing, behind which gradients can travel
_BLOCK_INPUT_SHARE = 0.05  # of a block's activations, which recomputation keeps


class Rough(NamedTuple):
    strategy: Strategy
    seconds: float
    static_bytes: float  # parameters, gradients and the optimizer's state
    activation_bytes: float  # of all results, of which the tape keeps only a part


def variants(mesh: ProcessMesh, splits: Splits, profile: Profile, machine: Machine, blocks: int) -> Iterator[Rough]:
    """These splits under each ZeRO stage, with more or fewer of the blocks recomputed."""
    layout = _Layout(mesh, splits, profile, machine)
    passes = 1 / _FORWARD_SHARE if profile.trains else 1
    work = Work(profile.calls, *map(layout.share, (profile.streamed_bytes, profile.elementwise_bytes, profile.flops)))
    forward, exchanging, activations = (
        machine.seconds(work),
        layout.activation_seconds(),
        layout.share(profile.activations),
    )
    zeros = [(stage, axis) for stage in (1, 2, 3) for axis in layout.data_axes if profile.has_optimizer]
    for stage, axis in [(0, 0), *zeros]:
        updating, reducing, gathering, static = layout.weight_costs(stage, axis)
        if any(layout.links[axis].is_network for axis in layout.data_axes):
            reducing -= min(0.9 * reducing + 0.3 * gathering * (stage == 3), _HIDDEN_SHARE * passes * forward)
        for count in sorted({blocks * eighths // 8 for eighths in range(9 if profile.trains else 1)}):
            share = count / max(blocks, 1)
            seconds = (passes + share) * forward + (1 + share / 2) * exchanging + updating + reducing + gathering
            kept = 1 - share + share * _BLOCK_INPUT_SHARE + (count == blocks > 0) / max(blocks, 1)
            yield Rough(Strategy(mesh, splits, stage, axis, count), seconds, static, activations * kept)


class _Layout:
    def __init__(self, mesh: ProcessMesh, splits: Splits, profile: Profile, machine: Machine) -> None:
        self._mesh, self._profile, self._machine = mesh, profile, machine
        self._links: dict[tuple[int, ...], Link] = {}
        self.data_axes = [axis for axis, own in enumerate(splits) if any(each.is_data for each in own)]
        self.links = [self._link((axis,)) for axis in range(mesh.ndim)]
        self._chosen = splits
        # Where an op has two dimensions of one axis, the weight's split stays. Rows go wherever data or experts are.
        self._splits = [
            (
                *sorted(own, key=lambda each: each.is_data),
                *profile.routed * any(x.is_data or x.is_routed_to for x in own),
            )
            for own in splits
        ]
        self._ways: dict[tuple[Dims, int], float] = {}

    def ways(self, dims: Dims, but: int = -1) -> float:
        """By how much the axes, except one, divide the largest shard of a tensor or an op with these dimensions."""
        if (dims, but) not in self._ways:
            parts: dict[Dimension, int] = {}
            for axis, own in enumerate(self._splits):
                if axis != but and (first := next((each for each in own if each in dims), None)) is not None:
                    parts[first] = parts.get(first, 1) * self._mesh.shape[axis]
            self._ways[dims, but] = math.prod(each.length / -(-each.length // n) for each, n in parts.items())
        return self._ways[dims, but]

    def share(self, amounts: dict[Dims, int], but: int = -1) -> float:
        return sum(amount / self.ways(dims, but) for dims, amount in amounts.items())

    def activation_seconds(self) -> float:
        """Of the collectives on activations and their gradients."""
        seconds, profile = 0.0, self._profile
        for axis, (own, link) in enumerate(zip(self._chosen, self.links, strict=True)):
            for each in own:
                if not each.is_routed_to:  # beside the data's split, a weight's also makes its neighbours change theirs
                    seconds += link.seconds(
                        "all_reduce",
                        self.share(each.crossings, axis) * (2 if axis in self.data_axes and not each.is_data else 1),
                        each.crossing_counts.total(),
                    )
            if any(each.is_routed_to for each in own) and axis in self.data_axes:
                seconds += link.seconds("all_to_all", 2 * self.share(profile.exchanged), 2 * profile.exchanges)
            elif any(each.is_routed_to for each in own):  # no row travels, and the tokens' sums are partial
                seconds += link.seconds("all_reduce", self.share(profile.exchanged, axis) / 2, profile.exchanges)
        return seconds

    def weight_costs(self, stage: int, zero_axis: int) -> tuple[float, float, float, float]:
        """The seconds of the optimizer's kernels, of reducing and of gathering; and the bytes that are held."""
        touched = reducing = gathering = held = 0.0
        for weights, total in self._profile.weights.items():
            count = total / self.ways(weights.dims)
            axes = tuple(axis for axis in self.data_axes if weights.dims.isdisjoint(self._chosen[axis]))
            parts = self._mesh.shape[zero_axis] if stage and zero_axis in axes else 1
            own, grad = count * weights.itemsize, count * max(weights.itemsize, 4) * weights.is_trained
            state = count * weights.state_itemsize / parts
            held += own / (parts if stage == 3 else 1) + grad / (parts if stage > 1 else 1) + state
            touched += (2 * own + grad) / parts * weights.is_trained + 2 * state + 2 * grad * bool(axes)
            if parts > 1:
                link, gathers = self.links[zero_axis], 2 if stage == 3 else weights.is_trained
                reducing += link.seconds("reduce_scatter", grad, 0)
                gathering += link.seconds("all_gather", gathers * own / parts)
                axes = tuple(axis for axis in axes if axis != zero_axis)
            if axes and grad:
                reducing += self._link(axes).seconds("all_reduce", grad / parts, 0)
        return self._machine.seconds(Work(streamed_bytes=touched)), reducing, gathering, held

    def _link(self, axes: tuple[int, ...]) -> Link:
        if axes not in self._links:
            group = group_along(self._mesh, axes, self._mesh._ranks[0])
            self._links[axes] = self._machine.link(group, [self._mesh.dim_names[axis] for axis in axes])
        return self._links[axes]

"""From a job to its best strategies.

Each mesh axis takes one of a few *styles*, which are sets of dimensions that go together. All combinations of those are
screened, the best are refined a dimension at a time, and a dry run of the real engine decides among the finalists.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from shardwise._debug.tables import size
from shardwise._estimate.clock import DryRun
from shardwise._planner.dimensions import Dimension, profile_of
from shardwise._planner.job import Job
from shardwise._planner.screening import Rough, variants
from shardwise._planner.strategy import Splits, Strategy, blocks_of, recompute_block
from shardwise.core.tensor._tensor import Tensor
from shardwise.dist.comm.collectives import all_gather_json
from shardwise.dist.layout.mesh import ProcessMesh

HEADROOM = 1.05  # for uneven loads of experts, and the kernels' scratch space
_REFINED, _MOST_ROUNDS, _MOST_COMBINATIONS = 6, 8, 2000
_DRY_RUN_CALLS, _FEWEST_DRY_RUNS, _MOST_DRY_RUNS = 2000, 5, 14  # the forward calls that all dry runs may add up to
_VARIANTS_TRIED, _LEANEST_TRIED = 3, 3
_WORTH_TRYING = 1.4  # times the screened time of the best so far
_ANOTHER_VARIANT = 1.1  # its handicap, since a dry run of other splits tells more
_KEPT_SHARE = 0.6  # of the activations, until a dry run has shown it

Style = tuple[Dimension, ...]
Base = tuple[ProcessMesh, Splits]


class Trial(NamedTuple):
    strategy: Strategy
    step: DryRun


class Search:
    def __init__(self, job: Job, limit: float) -> None:
        self._job, self._limit, self._profile = job, limit, profile_of(job)
        self.blocks = blocks_of(job.model)
        self._screened: dict[Base, list[Rough]] = {}
        self._kept: dict[bool, float] = {}  # by whether blocks are recomputed
        self._tried: dict[Rough, DryRun | Exception] = {}

    def best(self, mesh: ProcessMesh | None) -> list[Trial]:
        """Those that were tried and fit, fastest first. Without a mesh, it is chosen too."""
        seeds = list(self._on_any_mesh() if mesh is None else self._on(mesh))
        refined = [self._refined(base) for base in sorted(seeds, key=self._rank)[:_REFINED]]
        pool = [rough for base in dict.fromkeys(refined + seeds) for rough in self._variants(base)]
        for _ in range(min(max(_DRY_RUN_CALLS // max(self._profile.calls, 1), _FEWEST_DRY_RUNS), _MOST_DRY_RUNS)):
            if (rough := self._next(pool)) is None:
                break
            self._try(rough)
        if not self._fitting():
            self._try_leanest(seeds)
        return [Trial(rough.strategy, step) for rough, step in self._fitting()]

    def dry_run(self, strategy: Strategy) -> DryRun:
        job = self._job

        def train(batch: list[Tensor]) -> None:
            if not self._profile.trains:
                job.loss(batch)
                return
            for block in list(self.blocks.values())[: strategy.recomputed]:
                block._call_through = recompute_block
            if not (trained := [p for p in job.parameters.values() if p.requires_grad]):
                job.loss(batch).backward()  # to an input, or to a tensor beside the model
                return
            optimizer = job.make_optimizer(trained)
            strategy.shard_optimizer(optimizer, job.model)
            for _ in range(2):
                job.loss(batch).backward()
                optimizer.step()
                optimizer.zero_grad()

        return job.dry_run(train, strategy.mesh, strategy.placements())

    # Candidates

    def _styles(self) -> dict[str, list[Style]]:
        """By the name that such an axis usually has, outermost first."""
        choices = self._profile.choices
        data = sorted((each for each in choices if each.is_data), key=lambda each: self._held(each) > 0)
        pinned = _compatible(each for each in choices if each.is_routed_to and not each.is_data)
        # By the products that a split divides, for each byte that it makes the ranks sum.
        widths = sorted(
            (each for each in choices if not each.is_routed_to and (not each.is_data or self._held(each) > 0.1)),
            key=lambda each: -(each.flops + 1) / (each.crossings.total() + 1),
        )
        styles: dict[str, list[Style]] = {
            "dp": [(each,) for each in data[:1]],
            "sp": [(each,) for each in data[1:2] if each not in widths],
            "ep": [_compatible([each, *pinned]) for each in data[:1] if pinned],
            "tp": [_compatible(widths), _compatible([*pinned, *widths])],
        }
        return {
            name: kept for name, own in styles.items() if (kept := [self._ordered(x) for x in dict.fromkeys(own) if x])
        }

    def _on(self, mesh: ProcessMesh) -> Iterator[Base]:
        styles = [*dict.fromkeys(style for own in self._styles().values() for style in own), ()]
        while len(styles) > 2 and len(styles) ** sum(n > 1 for n in mesh.shape) > _MOST_COMBINATIONS:
            styles.pop()
        for splits in itertools.product(*(styles if length > 1 else [()] for length in mesh.shape)):
            yield mesh, splits

    def _on_any_mesh(self) -> Iterator[Base]:
        """Neighbouring ranks have the fastest link, and either experts or tensor parallelism may need it most."""
        styles, ranks = self._styles() or {"dp": [()]}, self._job.ranks
        for sizes in _factorizations(ranks, len(styles)):
            used = {name: length for name, length in zip(styles, sizes, strict=True) if length > 1}
            if "sp" in used and ranks // used.get("tp", 1) <= styles["dp"][0][0].length:
                continue  # the batch alone can divide the data as far, and at less cost
            orders = [list(used) or [next(iter(styles))]]
            if {"ep", "tp"} <= used.keys() and used["ep"] * used["tp"] > self._job.machine.ranks_per_machine:
                orders.append([*orders[0][:-2], "tp", "ep"])
            for names in orders:
                mesh = ProcessMesh(np.arange(ranks).reshape([used.get(name, 1) for name in names]), names)
                yield from (
                    (mesh, splits) for splits in itertools.product(*(styles[n] if used else [()] for n in names))
                )

    def _refined(self, base: Base) -> Base:
        for _ in range(_MOST_ROUNDS):
            best = min(self._neighbours(base), key=self._rank, default=base)
            (over, seconds), (was_over, before) = self._rank(best), self._rank(base)
            if (over, 1.01 * seconds) >= (was_over, before):
                break
            base = best
        return base

    def _neighbours(self, base: Base) -> Iterator[Base]:
        """With one dimension more or less on one axis."""
        mesh, splits = base
        for axis, own in enumerate(splits):
            for each in self._profile.choices * (mesh.shape[axis] > 1):
                style = [other for other in own if other is not each] if each in own else _compatible([each, *own])
                yield mesh, (*splits[:axis], self._ordered(style), *splits[axis + 1 :])

    def _ordered(self, style: Iterable[Dimension]) -> Style:
        return tuple(sorted(style, key=self._profile.choices.index))

    def _held(self, dimension: Dimension) -> float:
        """The share of the weights that it splits."""
        weights = self._profile.weights
        return sum(count for each, count in weights.items() if dimension in each.dims) / max(weights.total(), 1)

    # Screening

    def _variants(self, base: Base) -> list[Rough]:
        if base not in self._screened:
            self._screened[base] = list(variants(*base, self._profile, self._job.machine, len(self.blocks)))
        return self._screened[base]

    def _rank(self, base: Base) -> tuple[float, float]:
        return min(map(self._order, self._variants(base)))

    def _order(self, rough: Rough) -> tuple[float, float]:
        """The bytes by which it is expected to exceed the limit, and then its time."""
        kept = self._kept.get(rough.strategy.recomputed > 0, self._kept.get(False, _KEPT_SHARE))
        return max(HEADROOM * (rough.static_bytes + kept * rough.activation_bytes) - self._limit, 0), _weighed(
            rough.seconds, rough.strategy
        )

    # Dry runs

    def _next(self, pool: list[Rough]) -> Rough | None:
        fitting = self._fitting()
        counts = Counter(rough.strategy[:2] for rough, _ in fitting)
        failed = {rough.strategy[:2] for rough, outcome in self._tried.items() if isinstance(outcome, Exception)}
        spent = failed | {base for base, count in counts.items() if count >= _VARIANTS_TRIED}
        # Of the variants that differ only in what they recompute, the fastest that is expected to fit stands for all.
        chosen: dict[tuple[object, ...], Rough] = {}
        for rough in pool:
            key, outcome = rough.strategy[:4], self._tried.get(rough)
            is_too_large = isinstance(outcome, DryRun) and not self._fits(outcome)
            if rough.strategy[:2] not in spent and not is_too_large:
                chosen[key] = min(chosen.get(key, rough), rough, key=self._order)
        seen = {_figures(rough) for rough in self._tried}
        open_ones = [rough for rough in chosen.values() if _figures(rough) not in seen]

        def order(rough: Rough) -> tuple[float, float]:
            excess, seconds = self._order(rough)
            own, leader = rough.strategy, fitting[0][0].strategy if fitting else None
            if leader and leader[:2] == own[:2] and own.zero_stage < leader.zero_stage:  # overlap is hard to screen
                return excess, seconds / _ANOTHER_VARIANT
            return excess, seconds * _ANOTHER_VARIANT ** counts[own[:2]]

        best = min(open_ones, key=order, default=None)
        if best is None or not fitting:
            return best
        is_hopeful = not self._order(best)[0] and (
            best.seconds < _WORTH_TRYING * fitting[0][0].seconds or len(counts) < 2
        )
        return best if is_hopeful else None

    def _try(self, rough: Rough) -> None:
        if rough in self._tried:
            return
        outcome: DryRun | Exception
        try:
            outcome = self.dry_run(rough.strategy)
        except (TypeError, ValueError, RuntimeError) as error:  # the model may insist on some layout
            outcome = error
        if isinstance(step := self._tried.setdefault(rough, _agreed(outcome)), DryRun):
            surplus = max(step.peak_bytes - rough.static_bytes, 0)
            self._kept[rough.strategy.recomputed > 0] = surplus / max(rough.activation_bytes, 1)

    def _fitting(self) -> list[tuple[Rough, DryRun]]:
        steps = [(rough, step) for rough, step in self._tried.items() if isinstance(step, DryRun)]
        return sorted(
            (pair for pair in steps if self._fits(pair[1])),
            key=lambda pair: _weighed(pair[1].seconds, pair[0].strategy),
        )

    def _fits(self, step: DryRun) -> bool:
        return HEADROOM * step.peak_bytes <= self._limit

    def _try_leanest(self, seeds: list[Base]) -> None:
        """Which ones these are does not depend on the limit, so the limit that the error names is sure to be met."""

        def nbytes(rough: Rough) -> float:
            return rough.static_bytes + _KEPT_SHARE * rough.activation_bytes

        leanest = sorted((min(self._variants(base), key=nbytes) for base in seeds), key=nbytes)
        peaks: list[int] = []
        for rough in leanest[: 4 * _LEANEST_TRIED]:
            if len(peaks) < _LEANEST_TRIED:
                self._try(rough)
                peaks += [step.peak_bytes] if isinstance(step := self._tried[rough], DryRun) else []
        if not self._fitting():
            if not peaks:
                raise next(error for error in self._tried.values() if isinstance(error, Exception))
            raise MemoryError(
                f"no plan fits in {size(self._limit)} a rank; the least that would do is "
                f"{size(HEADROOM * min(peaks), round_up=True)}. Raise the limit, or use more ranks or a smaller batch"
            )


def _agreed(outcome: DryRun | Exception) -> DryRun | Exception:
    """The worst that any rank has found. Theirs differ if the loss reads a tensor whose shards are uneven."""
    own = [outcome.seconds, outcome.peak_bytes] if isinstance(outcome, DryRun) else str(outcome)
    found = all_gather_json(own, "of a plan's costs")
    if isinstance(outcome, Exception):
        return outcome
    if failures := [each for each in found if isinstance(each, str)]:
        return RuntimeError(failures[0])
    outcome.seconds, outcome.peak_bytes = map(max, zip(*found, strict=True))
    return outcome


def _figures(rough: Rough) -> tuple[str, ...]:
    """Strategies that have the same differ only in how their axes are cut up, ordered or named."""
    return tuple(f"{figure:.6g}" for figure in rough[1:])


def _weighed(seconds: float, strategy: Strategy) -> float:
    """A higher ZeRO stage must gain a little to be chosen, since it costs more if gradients are accumulated."""
    return seconds * (1 + 0.01 * strategy.zero_stage)


def _compatible(dimensions: Iterable[Dimension]) -> Style:
    """Without those that share a tensor with an earlier one, since an axis can split a tensor only once."""
    kept: list[Dimension] = []
    for each in dimensions:
        if all(each.members.keys().isdisjoint(other.members) for other in kept):
            kept.append(each)
    return tuple(kept)


def _factorizations(number: int, count: int) -> Iterator[tuple[int, ...]]:
    if count == 1:
        yield (number,)
        return
    for first in range(number, 0, -1):
        if number % first == 0:
            yield from ((first, *rest) for rest in _factorizations(number // first, count - 1))

"""The best shapes for the mesh of a script that places its tensors itself."""

import contextlib
import io
import math
from collections.abc import Callable, Iterator

from shardwise._debug.tables import table
from shardwise._estimate.clock import DryRun
from shardwise._estimate.dry_run import FakeTransport
from shardwise._estimate.estimate import SUMMARY, summary
from shardwise._estimate.machine import Machine
from shardwise._estimate.stages import dry_runs
from shardwise._planner.search import HEADROOM

_MOST_DRY_RUNS, _SHOWN = 60, 5

Sizes = tuple[tuple[str, int], ...]


def best_shapes(script: Callable[[], object], ranks: int, machine: Machine, limit: float) -> list[tuple[Sizes, DryRun]]:
    """Best first. From the script's own mesh, it moves factors from one axis to another while that helps."""
    asked: list[Sizes] = []

    def run(choose: Callable[[dict[str, int]], dict[str, int]]) -> DryRun:
        transport = FakeTransport(0, ranks, machine)
        transport.choose_mesh = choose
        steps = list(dry_runs(script, transport).values())
        steps[0].seconds, steps[0].peak_bytes = max(s.seconds for s in steps), max(s.peak_bytes for s in steps)
        return steps[0]

    def fitted(sizes: dict[str, int]) -> dict[str, int]:
        """The script's own sizes, unless they are for another number of ranks."""
        fixed = abs(math.prod(sizes.values()))
        if ranks % fixed or (-1 not in sizes.values() and fixed != ranks):
            sizes = dict.fromkeys(sizes, 1) | {next(iter(sizes)): ranks}
        asked.append(tuple((name, ranks // fixed if length == -1 else length) for name, length in sizes.items()))
        return dict(asked[-1])

    def order(sizes: Sizes) -> tuple[float, float]:
        step = tried[sizes]
        return (math.inf, 0) if step is None else (max(HEADROOM * step.peak_bytes - limit, 0), step.seconds)

    first = run(fitted)
    if len({*asked}) != 1:
        raise SystemExit(
            "--search needs a script that calls auto_shard(), or makes one mesh with init_mesh() and no Pipeline"
        )
    tried: dict[Sizes, DryRun | None] = {asked[0]: first}
    while untried := [sizes for sizes in _neighbours(min(tried, key=order)) if sizes not in tried][
        : _MOST_DRY_RUNS - len(tried)
    ]:
        for sizes in untried:
            tried[sizes] = None
            # The script may refuse a shape, as when it does not divide the heads.
            with contextlib.suppress(Exception, SystemExit), contextlib.redirect_stderr(io.StringIO()):
                tried[sizes] = run(lambda given, sizes=sizes: dict(sizes))  # type: ignore[misc]
    return [(sizes, step) for sizes in sorted(tried, key=order) if (step := tried[sizes]) is not None][:_SHOWN]


def shapes_report(found: list[tuple[Sizes, DryRun]], limit: float) -> str:
    rows = [
        (
            *summary(step),
            ",".join(f"{name}={length}" for name, length in sizes if length > 1) or f"{sizes[0][0]}=1",
            "does not fit" * (HEADROOM * step.peak_bytes > limit),
        )
        for sizes, step in found
    ]
    return table([(*SUMMARY, "mesh", ""), *rows], range(3))


def _neighbours(sizes: Sizes) -> Iterator[Sizes]:
    """With the least factor of one axis, or all of it, moved to another."""
    for source, length in sizes:
        for factor in dict.fromkeys([*[n for n in range(2, length + 1) if length % n == 0][:1], length]):
            for target, _ in sizes:
                if target != source and factor > 1:
                    yield tuple(
                        (name, n // factor if name == source else n * factor if name == target else n)
                        for name, n in sizes
                    )

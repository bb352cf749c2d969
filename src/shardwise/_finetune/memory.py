"""Whether a training step fits in memory, found by a dry run before any weight is read."""

import contextlib
import math
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from shardwise import models
from shardwise._debug.tables import size
from shardwise._estimate.dry_run import dry_run
from shardwise._finetune.batches import Rows
from shardwise._finetune.trainer import Recipe, Trainer
from shardwise.dist.comm.collectives import all_gather_json
from shardwise.dist.devices import CUDA, cuda
from shardwise.dist.runtime.world import get_rank, get_world_size
from shardwise.models._lora import adapter_of

# What a dry run does not see: the allocator's gaps, uneven loads of experts, compiled kernels and their scratch space.
_MARGIN, _OVERHEAD = 1.1, 300 * 2**20
# A load holds the weights and both moments twice: 24 bytes for a weight, where the end of a step holds 16.
_RESUMING = 24 / 16
# For cgroups v2 and v1: the mount, the files of the limit and the usage, and the usage's part that can be reclaimed.
_CGROUPS = {
    "": ("", "memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": (
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}

OpenModel = Callable[[], models.CausalLM]


class Need(NamedTuple):
    """The bytes of the machine or GPU that has the least to spare."""

    peak: int
    resting: int  # between steps: the weights and the optimizer's state
    available: float

    def __str__(self) -> str:
        return f"about {size(self.peak)} of the {size(self.available)} available"


def first_that_fits(
    recipes: Sequence[Recipe], open_model: OpenModel, batch: Rows, device: str, limit: float | None
) -> tuple[Recipe, Need]:
    """The same choice on all ranks, or a `MemoryError` with remedies. `limit` stands for the free bytes."""
    place, free = cuda().free_memory() if device == CUDA else ("", free_memory())
    places = all_gather_json([socket.gethostname() + place, free if limit is None else limit], "in the memory check")
    for recipe in recipes:
        peak, resting = _rank_bytes(open_model, recipe, batch)
        totals: dict[str, Need] = {}
        for (name, available), own in zip(places, all_gather_json([peak, resting], "in the memory check"), strict=True):
            others = totals.get(name, Need(0, 0, math.inf))
            totals[name] = Need(others.peak + own[0], others.resting + own[1], min(others.available, available))
        need = max(totals.values(), key=lambda total: total.peak - total.available)
        if need.peak <= need.available:
            return recipe, need
    raise MemoryError(
        f"not enough memory: the run needs {need} on one {'GPU' if device == CUDA else 'machine'}, "
        f"and {size(need.resting)} of that stays between steps. To need less, {', or '.join(_remedies(recipe, need))}. "
        "If you know that there is more, say how much with --memory"
    )


def _rank_bytes(open_model: OpenModel, recipe: Recipe, batch: Rows) -> tuple[int, int]:
    """This rank's peak, be it in a step, in resuming or in writing the result; and what it holds between steps."""
    sizes: list[int] = []
    merged = [0]  # the float32 bytes of each matrix that is merged

    def two_steps() -> None:
        trainer = Trainer(open_model(), recipe)
        sizes.extend(weight.size * weight.dtype.itemsize for weight in trainer.model.parameters())
        if recipe.merge:
            merged.extend(4 * math.prod(part.target.shape) for part in adapter_of(trainer.model).parts)
        for rows in (1, 2 * trainer.rows_at_once):  # the second has the optimizer's state, and gradients to add to
            trainer.step(batch.take(slice(rows)))

    step = dry_run(two_steps, get_world_size(), get_rank())
    resuming = step.resting_bytes * (_RESUMING if recipe.lora is None else 1)
    writing = step.resting_bytes + 2 * max(sizes) * (get_rank() == 0)  # it gathers one tensor at a time, and turns it
    writing = max(writing, step.resting_bytes + 3 * max(merged))  # a matrix, its update and their sum
    return int(_MARGIN * max(step.peak_bytes, resuming, writing)) + _OVERHEAD, step.resting_bytes + _OVERHEAD


def _remedies(recipe: Recipe, need: Need) -> Iterator[str]:
    if need.resting < need.available:
        if recipe.micro_batch > 1:
            yield "lower --micro-batch"
        if not recipe.recompute:
            yield "add --recompute"
        yield "lower --max-length"
    if recipe.lora is None:
        yield "leave out --full"
    if recipe.zero < 3 and get_world_size() > 1:
        yield "add --zero 3, which splits all weights among the ranks"
    yield "use more machines or GPUs"
    yield "choose a smaller model"


def free_memory(root: Path = Path("/")) -> float:
    """What this process could still take, within its container's or its Slurm job's limit."""
    try:
        found = [1024 * _figures(root / "proc/meminfo")["MemAvailable:"]]
    except (OSError, KeyError):  # not Linux
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers in _CGROUPS:
                mount, limit, usage, caches = _CGROUPS[controllers]
                own = Path(path.lstrip("/"))
                for group in (root / "sys/fs/cgroup" / mount / part for part in (own, *own.parents)):
                    with contextlib.suppress(OSError, KeyError, ValueError):  # a group may have no limit, or "max"
                        figures = _figures(group / "memory.stat")
                        used = int((group / usage).read_text()) - sum(figures[name] for name in caches)
                        found.append(int((group / limit).read_text()) - used)
    return max(min(found), 0)


def _figures(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}

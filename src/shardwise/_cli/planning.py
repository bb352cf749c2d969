"""`shardwise plan`: of a script as it is, of the best meshes for it, or of a pretrained model."""

import argparse
import contextlib
import json
import math
import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import numpy as np

from shardwise import models
from shardwise._cli import flags
from shardwise._debug.scripts import run_script
from shardwise._debug.tables import printable, size
from shardwise._estimate.dry_run import FakeTransport
from shardwise._estimate.estimate import estimate, report
from shardwise._estimate.machine import SPEEDS, Machine, recorded_speeds
from shardwise._estimate.resources import total_memory
from shardwise._estimate.stages import dry_runs
from shardwise._planner.job import Job
from shardwise._planner.plan import Plan, intercept, plan_for
from shardwise._planner.search import HEADROOM
from shardwise._planner.shapes import best_shapes, shapes_report
from shardwise.dist.runtime.context import setting
from shardwise.dist.runtime.cores import usable_cores
from shardwise.optim import AdamW

_FLOPS_A_BYTE = 100  # the most that an accelerator computes in the time of reading one
_MODEL_FLAGS = "full", "batch_size", "max_length"


def add_flags(command: ArgumentParser) -> None:
    add = command.add_argument
    add("-n", dest="ranks", type=flags.ranks, metavar="N", help="the number of ranks (required)")
    add("script", metavar="SCRIPT|MODEL", help="a Python file; or a Hugging Face id, a model's folder or a config.json")
    add("options", nargs=argparse.REMAINDER, help="for the script").required = False
    add("--search", action="store_true", help="try other shapes of the script's mesh, and show the best")
    add("--memory-limit", type=flags.nbytes, metavar="SIZE", help='for the tensors of a rank, such as "80 GiB"')
    add("--rank", type=int, default=0, help="the rank to plan for (default: 0, whose shards are largest)")
    add("--json", action="store_true", help="print the figures as JSON")

    add = command.add_argument_group("a pretrained model's training").add_argument
    add("--full", action="store_true", help="of all the weights, and not of a LoRA adapter")
    add("--batch-size", type=flags.count, metavar="ROWS", help="at once, on all ranks (default: one for each rank)")
    add("--max-length", type=flags.count, metavar="TOKENS", help="of a row (default: 1024)")

    add = command.add_argument_group("a rank's speeds, by default from `shardwise doctor --measure`").add_argument
    add("--tflops", type=flags.positive, help="in matrix products")
    add("--memory-speed", type=flags.positive, metavar="GB/S", help="at which products and optimizers read and write")
    add("--elementwise-speed", type=flags.positive, metavar="GB/S", help="likewise, for all other kernels")
    add("--op-overhead", type=flags.amount, metavar="US", help="of each op")
    sending = "at which it sends, along one mesh axis or along all others; may be repeated"
    add("--bandwidth", type=flags.bandwidth, action="append", default=[], metavar="[AXIS=]GB/S", help=sending)
    add("--latency", type=flags.amount, metavar="US", help="of a collective of two ranks")
    add("--local-bandwidth", type=flags.positive, metavar="GB/S", help="within a machine, if that differs")
    add("--local-latency", type=flags.amount, metavar="US", help="likewise")
    add("--ranks-per-machine", type=flags.ranks, metavar="N", help="(default: one for each core of this machine)")


def plan(arguments: Namespace, parser: ArgumentParser) -> int:
    target = arguments.script
    is_script = target.endswith(".py") or (os.path.isfile(target) and not target.lower().endswith(".json"))
    if not is_script:  # which takes no options, so those after its name are this command's
        arguments = parser.parse_args([*arguments.options, "--", target], arguments)
    if target.lower().endswith((".py", ".json")) and not os.path.exists(os.path.expanduser(target)):
        parser.error(f"there is no file {target!r}")
    if is_script and (given := [name for name in _MODEL_FLAGS if getattr(arguments, name)]):
        parser.error(f"--{given[0].replace('_', '-')} is for a pretrained model; a script's options follow its name")
    if arguments.script != target:
        parser.error(f"there is no file {target!r}; if it names a model, leave out {arguments.script!r}")
    if arguments.ranks is None:
        parser.error("-n is required" + ", before the script's name" * is_script)
    if not 0 <= arguments.rank < arguments.ranks:
        parser.error(f"--rank must be from 0 to {arguments.ranks - 1}")
    if is_script and arguments.memory_limit and not arguments.search:
        parser.error("--memory-limit is for --search, or for a pretrained model")
    try:
        machine = _machine(arguments)
    except ValueError as error:
        parser.error(str(error))
    work = _plan_model if not is_script else _search if arguments.search else _estimate
    try:
        with contextlib.redirect_stdout(sys.stderr):  # what a script prints is no part of the plan
            figures, text = work(arguments, machine)
    except (MemoryError, OSError, ValueError) as error:
        if is_script and not isinstance(error, MemoryError):  # whose traceback shows the line
            raise
        print(f"shardwise plan: {printable(str(error))}", file=sys.stderr)
        return 1
    print(json.dumps(figures) if arguments.json else text)
    return 0


def _machine(arguments: Namespace) -> Machine:
    by_axis = dict(arguments.bandwidth)
    given = {name: speed for name in SPEEDS if name != "bandwidth" and (speed := getattr(arguments, name)) is not None}
    given |= {"bandwidth": by_axis.pop("")} if "" in by_axis else {}
    local = {f"local_{name}": given[name] for name in ("bandwidth", "latency") if name in given}
    speeds: dict[str, Any] = recorded_speeds() | local | given
    if "tflops" in given and "memory_speed" not in given:
        speeds["memory_speed"] = max(Machine(**speeds).memory_speed, 1000 * given["tflops"] / _FLOPS_A_BYTE)
    if "elementwise_speed" not in given and given.keys() & {"tflops", "memory_speed"}:
        speeds["elementwise_speed"] = speeds["memory_speed"]
    return Machine(
        **speeds, ranks_per_machine=arguments.ranks_per_machine or len(usable_cores()), axis_bandwidths=by_axis
    )


def _script(arguments: Namespace) -> Callable[[], None]:
    return partial(run_script, arguments.script, arguments.options)


def _estimate(arguments: Namespace, machine: Machine) -> tuple[Any, str]:
    steps = dry_runs(_script(arguments), FakeTransport(arguments.rank, arguments.ranks, machine))
    used = {axis for axes in steps[arguments.rank].traffic for axis in axes.split("+")}
    if unused := machine.axis_bandwidths.keys() - used:
        print(f"shardwise plan: nothing is sent along {sorted(unused)}, which --bandwidth names", file=sys.stderr)
    found = estimate(steps, arguments.rank, machine)
    return found, report(found, arguments.ranks, arguments.rank)


class _Intercepted(BaseException):
    """Ends a script at its call of `auto_shard`, with the job and the limit."""


def _search(arguments: Namespace, machine: Machine) -> tuple[Any, str]:
    def stop(job: Job, limit: float) -> NoReturn:
        raise _Intercepted(job, limit)

    limit = arguments.memory_limit or math.inf
    try:
        with setting(intercept, stop):
            found = best_shapes(_script(arguments), arguments.ranks, machine, limit)
    except _Intercepted as call:
        return _shown(plan_for(call.args[0], None, arguments.memory_limit or call.args[1]))
    figures = [
        {
            "mesh": dict(sizes),
            "step_seconds": step.seconds,
            "peak_bytes": step.peak_bytes,
            "sent_bytes": step.sent,
            "fits": HEADROOM * step.peak_bytes <= limit,
        }
        for sizes, step in found
    ]
    heading = f"The best meshes of {arguments.ranks} ranks for the script's own placements, for each rank"
    return figures, f"{heading}\n{shapes_report(found, limit)}"


def _plan_model(arguments: Namespace, machine: Machine) -> tuple[Any, str]:
    """It is trained as `shardwise finetune` would."""
    model = models.from_config(os.path.expanduser(arguments.script)).eval()
    count = sum(parameter.size for parameter in model.parameters())
    if not arguments.full:
        settings = model._description.settings
        stored = settings.get("dtype") or settings.get("torch_dtype")  # which may be any label, such as "auto"
        models.add_lora(model.to(dtype=stored if stored in ("bfloat16", "float16", "float64") else "float32"))
    length = arguments.max_length or min(1024, model.config.max_position_embeddings)
    ids = np.broadcast_to(np.int64(0), (arguments.batch_size or arguments.ranks, length))
    limit = arguments.memory_limit or total_memory() / min(arguments.ranks, machine.ranks_per_machine)
    job = Job(model, (ids,), lambda ids: model(ids, labels=ids).loss, AdamW, machine, arguments.ranks)
    figures, text = _shown(plan_for(job, None, limit))
    training = "training all" if arguments.full else "a LoRA adapter for"
    heading = (
        f"It fits in {size(limit)} a rank: {training} {count:,} weights, on {len(ids):,} row(s) of {length:,} tokens"
    )
    return figures, f"{heading}\n\n{text}"


def _shown(chosen: Plan) -> tuple[Any, str]:
    figures = [
        {
            "mesh": dict(zip(strategy.mesh.dim_names, strategy.mesh.shape, strict=True)),
            "zero_stage": strategy.zero_stage,
            "recomputed": strategy.recomputed,
            "step_seconds": step.seconds,
            "peak_bytes": step.peak_bytes,
            "sent_bytes": step.sent,
        }
        for strategy, step in chosen._trials
    ]
    return figures, str(chosen)

"""The `shardwise` command."""

import argparse
import os
import select
import signal
import sys
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from pathlib import Path

from shardwise import scripting
from shardwise._cli import catalogue, flags, planning, pretrained, restarting
from shardwise._cli.doctor import doctor
from shardwise._debug.compare import compare
from shardwise._debug.scripts import launcher
from shardwise._training.checkpoint.export import export
from shardwise.core.opdef.registry import PluginWarning, registry
from shardwise.dist.devices import DEVICES, checked_device
from shardwise.dist.runtime.world import get_world_size

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    try:
        try:
            words = sys.argv[1:] if argv is None else argv
            arguments = _parser().parse_args(words, Namespace(argv=words))
            return arguments.run(arguments, arguments.parser)
        finally:
            print(end="", flush=True)  # at exit, it would be too late to catch the error
    except BrokenPipeError:
        if not _discard_unread_output():
            raise
        return 128 + signal.SIGPIPE  # what a shell reports of any other command whose reader has left


def _discard_unread_output() -> bool:
    """Whether the reader of stdout or stderr has left, as `head` does. Python flushes both again at exit."""
    streams = select.poll()
    for descriptor in (1, 2):
        streams.register(descriptor, select.POLLERR)
    unread = streams.poll(0)
    with open(os.devnull, "w") as nowhere:
        for descriptor, _ in unread:
            os.dup2(nowhere.fileno(), descriptor)
    return bool(unread)


def _parser() -> ArgumentParser:
    parser = scripting.ArgumentParser(
        prog="shardwise",
        description="Fine-tune and run pretrained models; run, inspect, check and plan Shardwise jobs.",
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, run: Callable[[Namespace, ArgumentParser], int], purpose: str) -> ArgumentParser:
        command = commands.add_parser(name, help=purpose, description=purpose, formatter_class=argparse.HelpFormatter)
        command.set_defaults(run=run, parser=command)
        return command

    pretrained.add_finetune_flags(add("finetune", pretrained.finetune, "train a pretrained model on your own data"))
    pretrained.add_generate_flags(add("generate", pretrained.generate, "print a pretrained or tuned model's answer"))
    restarting.add_flags(add("run", _run, "run a script on N ranks, and start it again after a rank is killed"))
    doctoring = add("doctor", _doctor, "show what is installed, and test that it works")
    comparing = add("compare", _compare, "name the first op of a script that differs between one rank and N")
    planning.add_flags(add("plan", _plan, "estimate a training step on N ranks, or search for its best layout"))
    listing = add("ops", _inspect, "list ops with their plugin, devices, dtypes and rule")
    checking = add("check", _inspect, "check ops' rules, kernels and gradients on simulated ranks")
    exporting = add("export", _export, "write a checkpoint's tensors, whole, to one plain safetensors file")

    for command in (doctoring, comparing):
        command.add_argument("--launcher", metavar="COMMAND", help="what takes -n and starts a job (default: mpiexec)")
    doctoring.add_argument("--measure", action="store_true", help="also record this machine's speeds, for planning")
    comparing.add_argument("-n", dest="ranks", type=flags.ranks, required=True, metavar="N", help="the number of ranks")
    comparing.add_argument("script", type=flags.script, help="a Python file")
    comparing.add_argument("options", nargs=argparse.REMAINDER, help="for the script").required = False
    comparing.add_argument(
        "--tolerance",
        type=flags.amount,
        help="as a share of a value's largest magnitude (default: 1e-3 in float32, 1e-8 in float64, 0.05 in 16 bits)",
    )
    comparing.add_argument(
        "--most-mib",
        type=flags.positive,
        default=1024,
        metavar="MIB",
        help="stop after this much in values (default: 1024)",
    )
    for command in (listing, checking):
        command.add_argument("names", nargs="*", metavar="OP", help="by default, all")
        command.add_argument("--plugin", help="only the ops of this plugin")
    checking.add_argument("--device", choices=DEVICES, help="only this device's part (default: all that can run)")
    exporting.add_argument("checkpoint", type=Path, help="a folder written by save_state_dict")
    exporting.add_argument("output", type=Path, help="such as model.safetensors")
    exporting.add_argument("--key", default="", help='only what is under this key, such as "model", and without it')
    return parser


def _run(arguments: Namespace, parser: ArgumentParser) -> int:
    _require_alone(parser)
    return restarting.run(arguments, parser)


def _doctor(arguments: Namespace, parser: ArgumentParser) -> int:
    _require_alone(parser)
    return doctor(arguments.launcher, arguments.measure)


def _compare(arguments: Namespace, parser: ArgumentParser) -> int:
    _require_alone(parser)
    try:
        command = launcher(arguments.launcher)
    except ValueError as error:
        parser.error(str(error))
    script, most_bytes = [arguments.script, *arguments.options], int(arguments.most_mib * 2**20)
    return compare(script, arguments.ranks, command, arguments.tolerance, most_bytes)


def _plan(arguments: Namespace, parser: ArgumentParser) -> int:
    _require_alone(parser)
    return planning.plan(arguments, parser)


def _export(arguments: Namespace, parser: ArgumentParser) -> int:
    try:
        written, skipped = export(arguments.checkpoint, arguments.output, arguments.key)
    except (OSError, ValueError) as error:
        print(f"shardwise export: error: {error}", file=sys.stderr)
        return 1
    print(f"wrote {written} tensor(s) to {str(arguments.output)!r}")
    if skipped:
        print(f"left out {len(skipped)} JSON value(s) or per-rank tensor(s), such as {skipped[0]!r}")
    return 0


def _inspect(arguments: Namespace, parser: ArgumentParser) -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PluginWarning)
        registry.load()
    for failure in registry.failures:
        print(failure, file=sys.stderr)
    if unknown := [name for name in arguments.names if name not in registry.table]:
        parser.error(f"no op is named {unknown[0]!r}; `shardwise ops` lists them")
    every = sorted(registry.table, key=lambda name: (name.startswith("_"), name))
    names = [name for name in arguments.names or every if arguments.plugin in (None, registry.owner(name).name)]
    if not names:
        parser.error(f"{arguments.plugin!r} has no such ops; the plugins are {[p.name for p in registry.plugins]}")
    if arguments.command == "ops":
        catalogue.list_ops(names)
        return 0
    try:
        checked_device(arguments.device)
    except RuntimeError as error:
        parser.error(f"{error}. NUMBA_ENABLE_CUDASIM=1 checks in numba's simulator")
    # A plugin that did not load has not been checked, which matters when all of them were asked for.
    has_gaps = bool(registry.failures and not arguments.names and not arguments.plugin)
    return int(catalogue.check_ops(names, arguments.device) > 0 or has_gaps)


def _require_alone(parser: ArgumentParser) -> None:
    if get_world_size() > 1:
        parser.error("run it as one process, without mpiexec")

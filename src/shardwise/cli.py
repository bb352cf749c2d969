"""The `shardwise` command."""

import argparse
import inspect
import sys
import textwrap
import warnings
from collections.abc import Sequence
from pathlib import Path

from shardwise._checkpoint.export import export
from shardwise.core.composition import CollectiveOp
from shardwise.core.declaration import Declaration
from shardwise.core.factors import Factors
from shardwise.core.kernel import summary
from shardwise.core.primitive import Op
from shardwise.core.registry import PluginWarning, registry
from shardwise.dist.devices import DEVICES, checked_device
from shardwise.testing import CheckError, check_op


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="shardwise", description="Inspect and check ops, and export checkpoints.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, purpose in (
        ("ops", "list ops with their plugin, devices, dtypes and rule"),
        ("check", "check ops' rules, kernels and gradients on simulated ranks"),
    ):
        command = commands.add_parser(name, help=purpose, description=purpose)
        command.add_argument("names", nargs="*", metavar="OP", help="by default, all")
        command.add_argument("--plugin", help="only the ops of this plugin")
    command.add_argument("--device", choices=DEVICES, help="only this device's part (default: all that can run)")
    purpose = "write a checkpoint's tensors, whole, to one plain safetensors file"
    command = commands.add_parser("export", help=purpose, description=purpose)
    command.add_argument("checkpoint", type=Path, help="a folder written by save_state_dict")
    command.add_argument("output", type=Path, help="such as model.safetensors")
    command.add_argument("--key", default="", help='only what is under this key, such as "model", and without it')
    arguments = parser.parse_args(argv)
    return _export(arguments) if arguments.command == "export" else _inspect(arguments, parser)


def _export(arguments: argparse.Namespace) -> int:
    try:
        written, skipped = export(arguments.checkpoint, arguments.output, arguments.key)
    except (OSError, ValueError) as error:
        print(f"shardwise export: error: {error}", file=sys.stderr)
        return 1
    print(f"wrote {written} tensor(s) to {str(arguments.output)!r}")
    if skipped:
        print(f"left out {len(skipped)} JSON value(s) or per-rank tensor(s), such as {skipped[0]!r}")
    return 0


def _inspect(arguments: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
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
        _list(names)
        return 0
    # A plugin that did not load has not been checked, which matters when all of them were asked for.
    try:
        checked_device(arguments.device)
    except RuntimeError as error:
        parser.error(f"{error}. NUMBA_ENABLE_CUDASIM=1 checks in numba's simulator")
    return int(
        _check(names, arguments.device) > 0 or bool(registry.failures and not arguments.names and not arguments.plugin)
    )


def _list(names: list[str]) -> None:
    rows = [("op", "plugin", "kernels", "rule")]
    rows += [(name, registry.owner(name).name, *_kernels_and_rule(registry.table[name])) for name in names]
    widths = [max(len(row[column]) for row in rows) for column in range(3)]
    for row in rows:
        print(*(cell.ljust(width) for cell, width in zip(row, widths, strict=False)), row[-1], sep="  ")


def _kernels_and_rule(op: Declaration) -> tuple[str, str]:
    if not isinstance(op, Op):
        return "-", "communicates by itself" if isinstance(op, CollectiveOp) else "that of the ops it is made of"
    if op.spmd is None:
        rule = "none: replicates"
    elif isinstance(op.spmd, Factors):
        rule = repr(op.spmd)
    elif op.samples:
        rule = f"by arguments, such as {op.rule_for(op.describe_sample(op.samples[0]))}"
    else:
        rule = f"by arguments: {inspect.unwrap(op.spmd).__qualname__}"
    return summary(op.kernels) or "none", rule


def _check(names: list[str], device: str | None) -> int:
    failed, width = 0, max(map(len, names))
    for name in names:
        try:
            print(f"ok      {name:<{width}}  {check_op(name, device=device)}", flush=True)
        except CheckError as error:
            failed += 1
            print(f"FAILED  {textwrap.indent(str(error), ' ' * 8).lstrip()}", flush=True)
    print(f"{len(names) - failed} passed, {failed} failed")
    return failed

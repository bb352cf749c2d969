"""A script's command line."""

import argparse
import re
import sys
from collections.abc import Collection
from typing import Any, NoReturn

from shardwise.dist.layout.mesh import ProcessMesh
from shardwise.dist.runtime.world import current_transport, get_rank, init_mesh
from shardwise.scripting._console import fail, fail_on


class ArgumentParser(argparse.ArgumentParser):
    """An `argparse.ArgumentParser` that prints its help and its errors on rank 0 only.

    The help shows each flag's default, and keeps the lines of the description, which can so be the script's docstring.
    """

    def __init__(self, *args: Any, **options: Any) -> None:
        options.setdefault("formatter_class", _HelpFormatter)
        super().__init__(*args, **options)

    def print_help(self, file: Any = None) -> None:
        if get_rank() == 0:
            super().print_help(file)

    def error(self, message: str) -> NoReturn:
        if get_rank() == 0:
            super().error(message)
        sys.exit(2)


class _HelpFormatter(argparse.RawDescriptionHelpFormatter, argparse.ArgumentDefaultsHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str | None:
        is_off_by_default = action.default is None or action.default is False
        return action.help if is_off_by_default else super()._get_help_string(action)


def parse_mesh(text: str, axes: Collection[str]) -> ProcessMesh:
    """The mesh of all ranks that the value of a `--mesh` flag describes.

    Args:
        text: Sizes by axis, such as `"dp=2,tp=-1"`, where -1 takes the ranks that are left.
        axes: The names that the script has placements for. The mesh has only those that `text` names, in its order.
    """
    entries = [re.fullmatch(r"\s*(\w+)\s*=\s*(-?\d{1,9})\s*", entry) for entry in text.split(",")]
    sizes = {entry[1]: int(entry[2]) for entry in entries if entry and entry[1] in axes}
    if len(sizes) < len(entries):
        example = ",".join(f"{axis}=2" for axis in list(axes)[:2])
        fail(f"--mesh {text!r} must give sizes to some of {', '.join(axes)}, each once, as in {example}")
    if (transport := current_transport.get()).choose_mesh is not None and not transport.is_real:
        sizes = dict.fromkeys(axes, 1) | sizes  # `shardwise plan --search` may try all that the script can use
    with fail_on(ValueError, prefix="--mesh: "):
        return init_mesh(**sizes)

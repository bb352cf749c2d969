"""Figures as text."""

import math
from collections.abc import Iterable, Sequence

from shardwise.dist.layout.placements import Placement, Shard

_UNITS = "B", "KiB", "MiB", "GiB", "TiB"


def table(rows: Sequence[Sequence[str]], right: Iterable[int] = ()) -> str:
    """In columns, of which those at the positions `right` are aligned to the right."""
    cells, right = [[printable(cell) for cell in row] for row in rows], {*right}
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = (
        (cell.rjust(widths[i]) if i in right else cell.ljust(widths[i]) for i, cell in enumerate(row)) for row in cells
    )
    return "\n".join("  ".join(line).rstrip() for line in lines)


def printable(text: str) -> str:
    """Names of files and axes are the user's, and must not steer a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def size(nbytes: float, round_up: bool = False) -> str:
    power = next((power for power in range(4) if nbytes < 1024 ** (power + 1)), 4)
    digits, amount = min(power, 1), nbytes / 1024**power
    return f"{math.ceil(amount * 10**digits) / 10**digits if round_up else amount:.{digits}f} {_UNITS[power]}"


def placed(placements: Sequence[Placement] | None) -> str:
    """Such as "[S(0), R, P]"."""
    if placements is None:
        return "-"
    letters = (type(p).__name__[0] + (f"({p.get_dim()})" if isinstance(p, Shard) else "") for p in placements)
    return f"[{', '.join(letters)}]"

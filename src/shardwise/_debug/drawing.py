"""Drawing which rank holds which block of a tensor."""

import html
import itertools
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple, TextIO

from shardwise._debug.tables import printable
from shardwise.core.errors import describe
from shardwise.core.tensor._tensor import Tensor
from shardwise.dist.guard.report import format_ranks
from shardwise.dist.layout.tiling import Tiling
from shardwise.dist.runtime.world import get_rank, ranks_of

_MOST_SHOWN = 8  # rows, columns and grids; of more, the middle is left out
_LONGEST_LABEL = 24
_GAP = "..."

Span = tuple[int, int]


def visualize(x: Tensor, *, file: TextIO | None = None) -> None:
    """Draw which ranks hold which block of `x`: as a table in a notebook, and otherwise as text. It never communicates.

    Only rank 0 draws, unless a `file` is given.
    """
    if not isinstance(x, Tensor):
        raise TypeError(f"visualize({describe(x)}): it takes a Tensor; place data with shard_tensor")
    if file is not None:
        print(Drawing(x), file=file)
    elif get_rank() == 0:
        ipython: Any = sys.modules.get("IPython")
        (ipython.display.display if ipython and ipython.get_ipython() else print)(Drawing(x))


class _Grid(NamedTuple):
    title: str
    rows: list[list[str]]  # the first row and the first column say which indices a block has
    holders: list[list[int | None]]  # the first of each block's ranks


class Drawing:
    """The first two split dimensions go down and across. Any more make several grids."""

    def __init__(self, x: Tensor) -> None:
        tiling, layout = x._tiling, x._spec.layout
        self._holders: dict[tuple[Span, ...], list[int]] = {}
        empty: list[int] = []
        for rank in [get_rank()] if layout.per_rank else ranks_of(layout.mesh):
            box: Any = tiling.box_of(rank)
            spans = tuple((start, start + length) for start, length in zip(box.start, box.shape, strict=True))
            (empty if 0 in box.shape else self._holders.setdefault(spans, [])).append(rank)
        axes = list(zip(layout.mesh.dim_names, layout.mesh.shape, strict=True)) if layout.mesh else []
        self._heading = f"{x._spec} on {', '.join(f'{name}={size}' for name, size in axes) or 'no mesh'}"
        self._grids = list(self._cut(tiling)) if self._holders else []
        partial = " and ".join(axes[axis][0] for axis in layout.partial)
        self._notes = [f"a block is the sum of its ranks' terms along {partial}"] * bool(partial)
        self._notes += [f"empty on {format_ranks(empty)}"] if empty else []

    def __repr__(self) -> str:
        lines = [self._heading]
        for title, (top, *rows), _ in self._grids:
            margin, *widths = (max(map(len, column)) for column in zip(top, *rows, strict=True))
            rule = " " * margin + " +" + "".join("-" * (width + 2) + "+" for width in widths)
            lines += [title] * bool(title)
            for (side, *cells), bar in zip((top, *rows), itertools.chain(" ", itertools.repeat("|")), strict=False):
                centred = (cell.center(width) for cell, width in zip(cells, widths, strict=True))
                lines += [f" {bar} ".join([side.rjust(margin), *centred, ""]).rstrip(), rule]
        return "\n".join(map(printable, lines + self._notes))

    def _repr_html_(self) -> str:
        def cell(text: str, rank: int | None) -> str:
            colour = f"background: hsl({(rank or 0) * 137.5 % 360}, 60%, 85%); color: black; border: 1px solid gray"
            return f'<td style="padding: 0.8em; text-align: center; {colour * (rank is not None)}">{text}</td>'

        parts = [f"<p><code>{html.escape(self._heading)}</code></p>"]
        for title, rows, holders in self._grids:
            lines = (f"<tr>{''.join(map(cell, *row))}</tr>" for row in zip(rows, holders, strict=True))
            parts.append(f"<table><caption>{title}</caption>{''.join(lines)}</table>")
        return "".join(parts + [f"<p>{html.escape(note)}</p>" for note in self._notes])

    def _cut(self, tiling: Tiling) -> Iterator[_Grid]:
        spans = [sorted({block[dim] for block in self._holders}) for dim in range(len(tiling.shape))]
        dims = sorted(range(len(spans)), key=lambda dim: len(spans[dim]) == 1)
        shown, others = sorted(dims[:2]), [dim for dim in dims[2:] if len(spans[dim]) > 1]
        down, across = [None, None, *shown][-2:]

        def along(dim: int | None) -> list[Any]:
            return [{}] if dim is None else _thinned([{dim: span} for span in spans[dim]])

        for fixed in _thinned(list(itertools.product(*(spans[dim] for dim in others)))):
            if fixed is None:
                yield _Grid(_GAP, [[""]], [[None]])
                continue
            chosen = dict(zip(others, fixed, strict=True))
            rows: list[list[str]] = [["", *map(_indices, along(across))]]
            holders: list[list[int | None]] = [[None] * len(rows[0])]
            for row in along(down):
                blocks = [None if None in (row, column) else chosen | row | column for column in along(across)]
                ranks = [block is not None and self._ranks(block, spans) for block in blocks]
                rows.append([_indices(row), *(_label(found) if found else _GAP for found in ranks)])
                holders.append([None, *(found[0] if found else None for found in ranks)])
            yield _Grid(_indices(chosen), rows, holders)

    def _ranks(self, block: dict[int, Span], spans: list[list[Span]]) -> Any:
        return self._holders[tuple(block.get(dim, own[0]) for dim, own in enumerate(spans))]


def _thinned(items: list[Any]) -> list[Any]:
    return items if len(items) <= _MOST_SHOWN else [*items[: _MOST_SHOWN - 2], None, items[-1]]


def _indices(spans: dict[int, Span] | None) -> str:
    return _GAP if spans is None else ", ".join(f"dim {dim} {start}:{stop}" for dim, (start, stop) in spans.items())


def _label(ranks: list[int]) -> str:
    label = format_ranks(ranks)
    return label if len(label) <= _LONGEST_LABEL else f"{len(ranks)} ranks: {ranks[0]}, {ranks[1]}, {_GAP}"

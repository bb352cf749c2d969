"""The one report with which a job stops."""

import itertools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from shardwise.dist.guard.handshake import Header
from shardwise.dist.guard.settings import TIMEOUT_SECONDS


class Status(NamedTuple):
    """What a rank is doing, as it tells the others. All of it is JSON."""

    doing: str
    site: str = ""
    group: tuple[int, ...] = ()  # of the collective that it is in
    header: tuple[int, ...] = ()
    error: str = ""  # the message of its exception
    checksum: int | None = None  # of an operand, under SHARDWISE_CHECK=full


_ALIKE = "Every rank of a mesh must make the same calls, in the same order."
_OWN_BATCHES = (
    "A tensor with no mesh counts as replicated, so it must be the same on every rank. If each rank has a batch of its "
    "own, join them with dtensor_from_local(batch, mesh, [Shard(0)])."
)
_CAUSES = {
    "mismatch": ("the ranks disagree", _ALIKE),
    "cycle": ("the ranks wait for each other", _ALIKE),
    "exit": (
        "a rank has exited while others wait for it",
        f"{_ALIKE} Reading a value that is not replicated, as with numpy(), is such a call.",
    ),
    "timeout": (
        f"a rank has waited for {TIMEOUT_SECONDS:g} s",
        "If the others are only slow, raise SHARDWISE_TIMEOUT, or set it to 0 for no limit.",
    ),
    "values": (
        "an operand that should be equal on these ranks is not",
        "Give every rank the same numbers and data, or join the ranks' own with dtensor_from_local.",
    ),
}
_REMEDIES: dict[str | None, str] = {
    "lineage": "The values are alike in form, but were computed differently, or from different numbers, or their "
    f"collectives come in another order. {_ALIKE} {_OWN_BATCHES} SHARDWISE_CHECK=full names an operand that differs.",
    "replicas": f"The ranks hold different values of a tensor that is placed as Replicate(). {_OWN_BATCHES} Ranks that "
    "repeat a computation must also round alike, so give them one kind of processor and as many threads. "
    "SHARDWISE_CHECK=full names the first operand that differs.",
    "data": "The ranks passed different data, or drew it with different seeds. Each must pass the same whole value; "
    "to join the ranks' own pieces, use dtensor_from_local.",
    "seed": "The ranks have different seeds. Give manual_seed the same on all; a rank's own draws need a Generator.",
    "draws": "The default random stream has drifted, because some ranks drew numbers, or made layers, that others did "
    "not. Make layers on every rank, and give a rank's own draws a Generator.",
}
_SILENT = Status("no answer: busy, or stuck outside Shardwise")


def report(cause: str, reporter: int, statuses: Mapping[int, Status], size: int) -> str:
    """Such as "rank 0: all_gather of float32[9] at train.py:41", between a headline and the remedy."""
    own = statuses[reporter]
    differing = _differing_field(own, statuses.values()) if cause == "mismatch" else None
    lines: dict[str, list[int]] = {}
    for rank in range(size):
        status = statuses.get(rank, _SILENT)
        lines.setdefault(
            _line(status, size, differing, with_error=cause != "failure" or status.error != own.error), []
        ).append(rank)
    if cause == "failure":
        failed = [rank for rank, status in statuses.items() if (status.doing, status.error) == (own.doing, own.error)]
        headline, remedy = f"{format_ranks(failed)} failed", ""
    else:
        headline, remedy = _CAUSES[cause]
    listing = [f"  {format_ranks(ranks)}: {line}" for line, ranks in lines.items()]
    return "\n".join(
        filter(None, [f"shardwise: {headline}, which ends the job", *listing, _REMEDIES.get(differing, remedy)])
    )


def _differing_field(own: Status, statuses: Iterable[Status]) -> str | None:
    """Among the ranks that are in collectives together with the reporter, the most telling difference."""
    headers = [Header(*status.header) for status in statuses if status.header and {*status.group} & {*own.group}]
    for field in ("form", "seed", "draws", "data", "replicas", "lineage"):
        if len({getattr(header, field) for header in headers} - ({0} if field == "lineage" else set())) > 1:
            return field
    return None


def _line(status: Status, size: int, differing: str | None, with_error: bool) -> str:
    words = [status.doing]
    if status.group and len(status.group) < size:
        words.append(f"among {format_ranks(status.group)}")
    if status.site:
        words.append(f"at {status.site}")
    if status.header and differing in ("seed", "draws"):
        words.append("(seed {}, {} draws)".format(*status.header[-2:]))
    elif status.header and differing in ("data", "replicas", "lineage"):
        words.append(f"({differing} {getattr(Header(*status.header), differing) % 2**32:08x})")
    elif status.checksum is not None and " = " not in status.doing:
        words.append(f"(checksum {status.checksum % 2**32:08x})")
    return " ".join(words) + (f": {status.error}" if with_error and status.error else "")


def format_ranks(ranks: Iterable[int]) -> str:
    """Such as "rank 0" or "ranks 1-2, 5"."""
    ordered = sorted(ranks)
    runs = [
        [rank for _, rank in run] for _, run in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])
    ]
    spans = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return f"rank{'s' * (len(ordered) > 1)} {', '.join(spans)}"

"""Checksums of operands that should be equal on several ranks, kept until their next collective.

Comparing at each op would be simpler, but an op on replicated values may be run by one rank alone, as for a log.
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple

from shardwise.dist.layout.mesh import Group

MAX_ENTRIES = 100_000


class Entry(NamedTuple):
    key: str  # the call's lineage, the operand and the block: equal keys should have equal checksums
    checksum: int
    doing: str
    site: str


class ChecksumLog:
    def __init__(self) -> None:
        self._entries: deque[Entry] = deque(maxlen=MAX_ENTRIES)
        self._count = 0
        self._compared: dict[Group, int] = {}

    def add(self, entry: Entry) -> None:
        self._entries.append(entry)
        self._count += 1

    def unseen_by(self, group: Group) -> list[Entry]:
        """The entries that have not been compared within `group` yet. From now on they count as compared."""
        new, self._compared[group] = self._count - self._compared.get(group, 0), self._count
        return list(itertools.islice(reversed(self._entries), new))[::-1]


def first_difference(logs: Sequence[Sequence[Entry]]) -> list[Entry | None] | None:
    """Each rank's entry for the earliest operand on which two of them differ, or None if there is none."""
    by_key: defaultdict[str, list[list[Entry]]] = defaultdict(lambda: [[] for _ in logs])
    for place, entries in enumerate(logs):
        for entry in entries:
            by_key[entry.key][place].append(entry)
    for found in by_key.values():
        longest = max(found, key=len)
        for entries in found:
            # A rank may have run the same op more often than another, but not on other values.
            remaining = iter(entry.checksum for entry in longest)
            for occurrence, entry in enumerate(entries):
                if entry.checksum not in remaining:
                    return [own[min(occurrence, len(own) - 1)] if own else None for own in found]
    return None

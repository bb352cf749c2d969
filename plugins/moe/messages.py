"""The all-to-all between the tokens' side, ordered by (rank, expert), and the experts', by (expert, source rank)."""

import itertools
from typing import NamedTuple

import numpy as np

from shardwise.dist import Array, Group, Piece, all_to_all

Spans = list[tuple[int, slice]]  # (peer's rank, rows), in the order in which messages match


class Messages(NamedTuple):
    """One for each (expert, rank), which lands in its final place, so nothing is sorted twice."""

    group: Group
    sends: Spans
    receives: Spans

    @staticmethod
    def to_experts(group: Group, owners: list[int], sent: Array, arriving: Array) -> "Messages":
        """`owners` and `sent` have an entry for each expert; `arriving` is [source ranks, this rank's experts]."""
        return Messages(group, _spans(owners, sent), _spans(list(group) * arriving.shape[1], arriving.T))

    @staticmethod
    def to_self(rank: int, rows: int) -> "Messages":
        """For a rank that serves its rows itself."""
        spans = [(rank, slice(0, rows))]
        return Messages((rank,), spans, spans)

    def reversed(self) -> "Messages":
        return Messages(self.group, self.receives, self.sends)

    @property
    def rows_sent(self) -> int:
        return self.sends[-1][1].stop if self.sends else 0

    @property
    def rows_received(self) -> int:
        return self.reversed().rows_sent

    def exchange(self, outgoing: Array, subject: Piece, spare: int = 0) -> Array:
        """The rows that arrive, and then `spare` rows of zeros. Communicates."""
        if len(self.group) == 1 and not spare:
            return outgoing[: self.rows_sent]
        incoming = np.empty((self.rows_received + spare, outgoing.shape[1]), outgoing.dtype, like=outgoing)
        incoming[self.rows_received :] = 0
        sends = [(peer, outgoing[span]) for peer, span in self.sends]
        all_to_all(sends, [(peer, incoming[span]) for peer, span in self.receives], self.group, subject)
        return incoming


def _spans(peers: list[int], counts: Array) -> Spans:
    offsets = itertools.accumulate(counts.ravel().tolist(), initial=0)
    return [(peer, slice(*span)) for peer, span in zip(peers, itertools.pairwise(offsets), strict=True)]

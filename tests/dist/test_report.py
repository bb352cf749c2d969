"""The wording of the guard's report. test_guard.py has the real jobs that lead to one."""

import re

import pytest

from shardwise.dist.guard.handshake import Header
from shardwise.dist.guard.report import Status, report

SUM = "all_reduce of float32[] as [Partial(reduce_type=SUM)]"
HASH = 0xFEDCBA9876543210


def mismatch(field, values):
    """The report for ranks that are in one call, with these values in one field of their headers."""
    group, header = tuple(range(len(values))), Header(HASH, HASH, HASH, HASH, 0, 0)
    statuses = [Status(SUM, "train.py:7", group, header._replace(**{field: value})) for value in values]
    return report("mismatch", 0, dict(enumerate(statuses)), len(values))


def test_tensors_that_differ_only_in_their_history():
    expected = """\
shardwise: the ranks disagree, which ends the job
  ranks 0-2: all_reduce of float32[] as [Partial(reduce_type=SUM)] at train.py:7
The calls match, but their tensors were computed differently: one way on rank 0 and another on ranks 1-2.
The likely causes are:
  - The ranks took different branches, or make their calls in another order. Every rank of a mesh must make
    the same calls, in the same order.
  - They computed with different numbers or indices, as in x * rank. Use the same on every rank.
  - A tensor with no mesh differs between ranks, though it counts as replicated. If each rank has a batch of
    its own, join them with dtensor_from_local(batch, mesh, [Shard(0)]).
To find the first operand that differs, run again with SHARDWISE_CHECK=full."""
    assert mismatch("lineage", [HASH, HASH + 1, HASH + 1]) == expected


@pytest.mark.parametrize(
    ("field", "words"),
    [
        ("signature", "differ in shape, dtype or layout"),
        ("data", "passed different data"),
        ("replicas", "placed as Replicate()"),
        ("lineage", "computed differently"),
    ],
)
def test_a_report_names_the_ranks_that_agree_and_shows_no_hash(field, words):
    text = mismatch(field, [HASH, HASH + 1, HASH, HASH + 2])
    assert words in text and "one way on ranks 0, 2, another on rank 1, and a third on rank 3" in text
    assert not re.search(r"lineage|[0-9a-f]{8}", text)


def test_a_report_stays_short_when_every_rank_differs():
    text = mismatch("lineage", range(1, 513))
    assert "ranks 0-511: all_reduce" in text and "another on rank 1, and 510 more ways on the other ranks" in text


def test_a_rank_that_cannot_know_the_history_takes_no_side():
    assert "one way on rank 1 and another on rank 2." in mismatch("lineage", [0, HASH, HASH + 1])


def test_different_calls_are_left_to_the_listing():
    header = Header(1, 1, 0, 0, 0, 0)
    statuses = {
        0: Status(SUM, "a.py:1", (0, 1), header),
        1: Status("barrier", "a.py:2", (0, 1), header._replace(signature=2, lineage=2)),
    }
    assert report("mismatch", 0, statuses, 2).splitlines()[1:] == [
        f"  rank 0: {SUM} at a.py:1",
        "  rank 1: barrier at a.py:2",
        "Every rank of a mesh must make the same calls, in the same order.",
    ]


def test_an_operand_is_compared_only_within_the_reporters_group():
    groups = [(0, 1), (0, 1), (2, 3), (2, 3)]
    statuses = [Status("add with y (float32[9])", "a.py:1", groups[rank], checksum=HASH + rank) for rank in range(4)]
    text = report("values", 0, dict(enumerate(statuses)), 4)
    assert "The operand is one way on rank 0 and another on rank 1.\n" in text

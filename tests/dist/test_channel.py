"""The ring buffers between the ranks of a machine. Threads stand for the ranks here, and real ranks are at the end."""

import mmap
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.launching import THROUGH_MPI, run_python, succeeds

from shardwise.dist.comm._channel import Channel, ring_bytes, segment_bytes

RANKS = (2, 5, 7)
GROUP = (7, 2, 5)
HEADER = bytes(range(48))
# Around the padding, a chunk and the ring, in elements of 4 bytes.
SIZES = [0, 1, 2, 3, 2**13 - 1, 2**13 + 1, ring_bytes(3) // 4 - 3, ring_bytes(3) // 4, 2 * ring_bytes(3) // 4 + 5]


@pytest.fixture
def channels():
    memory = mmap.mmap(-1, segment_bytes(len(RANKS)))
    channels = {rank: Channel(memory, RANKS, rank) for rank in RANKS}
    for channel in channels.values():
        channel.spins = False
    return channels


def finish(channel):
    assert any(channel.progress() for _ in range(3000)), channel.awaited()


def on_each(channels, work):
    """In the order of `GROUP`."""
    with ThreadPoolExecutor(len(GROUP)) as threads:
        return list(threads.map(lambda place: work(channels[GROUP[place]], place), range(len(GROUP))))


def test_messages_of_any_size_arrive_in_order(channels):
    rng = np.random.default_rng(0)
    sizes = [rng.choice(SIZES, (3, 3, 3)) * 4 + rng.integers(4, size=(3, 3, 3)) for _ in range(8)]
    rounds = [[[[rng.integers(256, size=n, dtype="u1") for n in pair] for pair in row] for row in s] for s in sizes]

    def work(channel, own):
        others = [place for place in range(3) if place != own]
        for sent in rounds:
            receives = [(GROUP[place], np.empty_like(part)) for place in others for part in sent[place][own]]
            channel.swap_headers(HEADER, GROUP)
            channel.exchange([(GROUP[place], part) for place in others for part in sent[own][place]], receives)
            finish(channel)
            for (_, found), part in zip(receives, [x for place in others for x in sent[place][own]], strict=True):
                assert np.array_equal(found, part)

    on_each(channels, work)


@pytest.mark.parametrize("dtype", ["f4", "f8", "i4", "u8"])
def test_sums_are_added_in_the_groups_order_on_every_rank(channels, dtype):
    rng = np.random.default_rng(1)
    for size in SIZES:
        terms = rng.normal(size=(3, size)) if "f" in dtype else rng.integers(2**62, size=(3, size)) * 2
        terms, counts = terms.astype(dtype), [size // 3, 0, size - size // 3]

        def work(channel, own, terms=terms, counts=counts):
            total, part, whole = np.empty_like(terms[0]), np.empty(counts[own], dtype), np.empty_like(terms[0])
            for queue, *arguments in (
                (channel.add, terms[own], total, None),
                (channel.add, terms[own], part, counts),
                (channel.gather, part, whole, counts),
            ):
                channel.swap_headers(HEADER, GROUP)
                queue(*arguments, GROUP)
                finish(channel)
            return total, whole

        assert (np.array(on_each(channels, work)) == terms[0] + terms[1] + terms[2]).all()


def test_no_data_is_read_until_every_header_has_come_and_a_different_one_is_shown(channels):
    received, other = np.zeros(3), HEADER[::-1]
    for rank in (2, 5):
        channels[rank].swap_headers(HEADER, GROUP)
    channels[5].exchange([(2, np.ones(3))], [])
    channels[2].exchange([], [(5, received)])
    assert not channels[5].progress() and not channels[2].progress() and channels[2].other_header is None
    assert channels[2].awaited() == (7, 0) and (channels[2].headers_sent(7), channels[7].headers_sent(2)) == (1, 0)
    channels[7].swap_headers(other, GROUP)
    assert not channels[7].progress() and channels[7].other_header == HEADER
    assert not channels[2].progress() and channels[2].other_header == other and not received.any()
    assert channels[2].progress() and received.all()


def test_a_message_of_another_size_is_an_error(channels):
    channels[5].exchange([(2, np.ones(3))], [])
    channels[2].exchange([], [(5, np.zeros(4))])
    assert channels[5].progress()
    with pytest.raises(RuntimeError, match="rank 5 has sent another message than rank 2 expects"):
        channels[2].progress()


def test_buffers_that_do_not_fit_are_refused(channels):
    channel, x = channels[2], np.ones(6)
    for refused in (
        lambda: channel.gather(x[:2], x, [2, 2, 3], GROUP),
        lambda: channel.gather(x[:1], x, [2, 2, 2], GROUP),
        lambda: channel.add(x, x[:3], None, GROUP),
        lambda: channel.exchange([(5, x[::2])], []),
        lambda: channel.exchange([(3, x)], []),
        lambda: channel.exchange([], [(5, np.frombuffer(bytes(8)))]),
    ):
        with pytest.raises(ValueError):
            refused()


LARGE = """
import os, numpy as np, shardwise as sw
from shardwise.dist.runtime.world import current_transport
mesh, transport = sw.init_mesh(x=-1), current_transport.get()
terms = np.random.default_rng(0).integers(99, size=(mesh.size, 301, 403)).astype("f4")
x = sw.dtensor_from_local(sw.tensor(terms[sw.get_rank()]), mesh, [sw.Partial()])
rows = sw.reshard(x, mesh, [sw.Shard(0)])
for y in (x, rows, sw.reshard(rows, mesh, [sw.Shard(1)]), sw.reshard(rows, mesh[::2], [sw.Shard(1)])):
    assert (sw.reshard(y, mesh, [sw.Replicate()]).numpy() == terms.sum(0)).all()
near = [rank for rank in mesh.process_ids if transport.among((rank, transport.rank)) is not transport]
os.write(1, f"<{len(near)}>".encode())
"""
TWO_MACHINES = {"MPIR_CVAR_NUM_CLIQUES": "2"}  # MPICH then takes odd and even ranks to be apart


@pytest.mark.parametrize(
    ("env", "sharing"),
    [({}, "333"), (THROUGH_MPI, "111"), (TWO_MACHINES, "122")],
    ids=["one machine", "turned off", "two machines"],
)
def test_large_reshards_take_shared_memory_where_there_is_any(env, sharing):
    output = succeeds("-c", LARGE, ranks=3, timeout=120, env=env).stdout
    assert "".join(sorted(re.findall(r"<(\d)>", output))) == sharing


def test_if_one_rank_cannot_map_the_memory_all_use_mpi():
    refuse = "import mmap, os\ndef refuse(*_): raise OSError\nif os.environ['PMI_RANK'] == '1': mmap.mmap = refuse"
    assert succeeds("-c", refuse + LARGE, ranks=2, timeout=120).stdout == "<1><1>"


def test_a_deadlock_between_shared_memory_and_mpi_is_reported():
    program = """
import shardwise as sw
mesh = sw.init_mesh(x=-1)
near, everywhere = (sw.ones(4, mesh=ranks, placements=[sw.Shard(0)]) for ranks in (mesh[::2], mesh))
for x in (near, everywhere)[:: 1 if sw.get_rank() else -1]: x.sum()
"""
    result = run_python("-c", program, ranks=3, timeout=120, env=TWO_MACHINES)
    assert result.returncode == 1 and "wait for each other" in result.stderr, result.stderr

import itertools
import json

import numpy as np
import pytest
from support.helpers import RANK, WORLD, grid, line

import shardwise as sw
from shardwise import Replicate, Shard

pytestmark = pytest.mark.ranks


class Samples:
    def __init__(self, count):
        self.count, self.read = count, []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.read.append(index)
        return {"x": (np.arange(5, dtype=np.uint8) + index, index / 2), "label": index}


def labels(loader, count=None):
    return [batch["label"].tolist() for batch in itertools.islice(loader, count)]


def test_each_rank_reads_only_its_own_samples():
    data = Samples(9)
    loader = sw.shard_dataloader(data, line(), batch_size=4)
    batches = list(loader)
    assert labels(batches) == [[0, 1, 2, 3], [4, 5, 6, 7], [8]] and len(loader) == 3
    assert data.read == [index for batch in batches for index in batch["label"].to_local().tolist()]
    row, half = batches[-1]["x"]
    assert (row.tolist(), row.dtype, half.tolist(), half.dtype) == ([[8, 9, 10, 11, 12]], np.uint8, [4], np.float32)


def test_a_split_sequence():
    (batch,) = sw.shard_dataloader(Samples(3), grid(), [Shard(0), Shard(1)], batch_size=5)
    assert batch["x"][0].placements == [Shard(0), Shard(1)] and batch["label"].placements == [Shard(0), Replicate()]
    assert batch["x"][0].tolist() == (np.arange(5) + np.arange(3)[:, None]).tolist()


def test_shuffling_depends_on_the_seed_and_the_epoch_alone():
    loader = sw.shard_dataloader(Samples(7), line(), batch_size=3, shuffle=True, seed=5)
    for epoch in range(2):
        order = np.random.RandomState([5, 0, epoch]).permutation(7).tolist()
        assert labels(loader) == [order[:3], order[3:6], order[6:]]


@pytest.mark.parametrize(("count", "expected"), [(7, [[0, 1, 2], [3, 4, 5]]), (2, []), (0, [])])
def test_drop_last(count, expected):
    loader = sw.shard_dataloader(Samples(count), line(), batch_size=3, drop_last=True)
    assert labels(loader) == labels(loader) == expected and len(loader) == len(expected)


@pytest.mark.parametrize("taken", [0, 1, 3, 4])
def test_resuming_on_another_mesh(taken):
    def endless(loader):
        return itertools.chain.from_iterable(itertools.repeat(loader))

    loader = sw.shard_dataloader(Samples(7), line(), batch_size=3, shuffle=True, seed=5)
    batches = endless(loader)
    labels(batches, taken)
    resumed = sw.shard_dataloader(Samples(7), grid(), {"a": Shard(0)}, batch_size=3, shuffle=True)
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert labels(endless(resumed), 5) == labels(batches, 5)


def test_ranks_outside_the_mesh_get_batches_without_data():
    data = Samples(6)
    batches = list(sw.shard_dataloader(data, sw.ProcessMesh([WORLD - 1]), batch_size=4))
    assert [batch["x"][0].shape for batch in batches] == [(4, 5), (2, 5)]
    assert len(data.read) == (6 if RANK == WORLD - 1 else 1)


def test_bad_input():
    def load(data, mesh=None, placements=None, batch_size=2):
        return list(sw.shard_dataloader(data, mesh or line(), placements, batch_size=batch_size))

    for message, call in {
        "length and indexing": lambda: load(iter([1])),
        "positive integer": lambda: load([1], batch_size=0),
        "which axis splits": lambda: load([1], grid()),
        r"sample 1 is int64\[2\], but the first was int64\[1\]": lambda: load([[1], [1, 2]], None, [Replicate()]),
        "real numbers": lambda: load(["text"], None, [Replicate()]),
    }.items():
        with pytest.raises((TypeError, ValueError), match=f"^shard_dataloader.*{message}"):
            call()
    with pytest.raises(ValueError, match="has 3 samples"):
        sw.shard_dataloader(Samples(3), line(), batch_size=1).load_state_dict(
            sw.shard_dataloader(Samples(4), line(), batch_size=1).state_dict()
        )

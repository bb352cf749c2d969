"""From examples to the rows of each step. Nothing here depends on the number of ranks."""

import bisect
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from shardwise._finetune.examples import Example
from shardwise.models._tokenizer import IGNORED, Labelled

_SHORTEST_ROW, _TEXT_ROW, _LONGEST_ROW = 256, 512, 2048  # of those that are chosen for the user


class Rows(NamedTuple):
    """Arrays [rows, length]. Positions restart at each example, so that the examples in a row do not see each other."""

    ids: NDArray[np.int32]
    labels: NDArray[np.int32]
    positions: NDArray[np.int32]
    filled: NDArray[np.int64]  # [rows]: the tokens before the padding

    @property
    def size(self) -> int:
        return len(self.ids)

    @property
    def targets(self) -> int:
        """How many tokens the loss counts."""
        return int(np.count_nonzero(self.labels != IGNORED))

    def take(self, index: slice | NDArray[np.int64]) -> "Rows":
        return Rows(self.ids[index], self.labels[index], self.positions[index], self.filled[index])

    def chunks(self, size: int) -> list["Rows"]:
        return [self.take(slice(start, start + size)) for start in range(0, self.size, size)]

    def checksum(self) -> str:
        digest = xxhash.xxh32()
        for array in (self.ids, self.labels, self.positions):
            digest.update(array.tobytes())
        return digest.hexdigest()


def row_length(examples: Sequence[Example], limit: int) -> int:
    """Just long enough that no example is cut, since shorter rows make more steps of a small data set."""
    longest = max(
        min(len(ids), _TEXT_ROW) if e.form == "text" else len(ids) for e in examples for ids, _ in e.sequences
    )
    return min(max(64 * math.ceil(longest / 64), _SHORTEST_ROW), _LONGEST_ROW, limit)


def fit(examples: Sequence[Example], length: int) -> tuple[list[Example], list[str]]:
    """Examples of at most `length` tokens, and a notice for each way in which some had to be changed."""
    fitted, split, cut, dropped = (list[Example]() for _ in range(4))
    lost = 0
    for example in examples:
        if all(len(ids) <= length for ids, _ in example.sequences):
            fitted.append(example)
        elif example.form == "text":
            split.append(example)
            fitted += _pieces(example, length)
        else:
            starts = [(ids[:length], labels[:length]) for ids, labels in example.sequences]
            if kept := [(ids, labels) for ids, labels in starts if (labels[1:] != IGNORED).any()]:
                fitted.append(example._replace(sequences=kept))
                lost += _tokens(example.sequences) - _tokens(kept)
            (cut if kept else dropped).append(example)
    notices = [f"{len(split):,} text(s) split into pieces of {length:,} tokens, with nothing lost"] * bool(split)
    if cut:
        notices.append(f"{len(cut):,} example(s) cut at {length:,} tokens, losing {lost:,}; first {cut[0].place}")
    if dropped:
        notices.append(f"{len(dropped):,} example(s) dropped, whose prompt alone fills a row; first {dropped[0].place}")
    if cut or dropped:
        longest = max(len(ids) for example in cut + dropped for ids, _ in example.sequences)
        notices.append(f"the longest has {longest:,} tokens; raise --max-length to keep more")
    return fitted, notices


def _pieces(text: Example, length: int) -> list[Example]:
    """Each starts with the last token of the one before, so that every token is predicted once."""
    ((ids, labels),) = text.sequences
    parts = [slice(start, start + length) for start in range(0, len(ids) - 1, length - 1)]
    keys = [xxhash.xxh3_64_intdigest(ids[part].tobytes()) for part in parts]
    return [text._replace(key=key, sequences=[(ids[p], labels[p])]) for key, p in zip(keys, parts, strict=True)]


def _tokens(sequences: Sequence[Labelled]) -> int:
    return sum(len(ids) for ids, _ in sequences)


def hold_out(examples: Sequence[Example], share: float, seed: int) -> tuple[list[Example], list[Example]]:
    """The training and the validation examples. Duplicates stay together, or the validation loss would flatter."""
    keys = sorted({example.key for example in examples})
    count = min(math.ceil(round(share * len(keys), 6)), len(keys) - 1)
    held = {keys[index] for index in np.random.default_rng(seed).permutation(len(keys))[:count]}
    return [e for e in examples if e.key not in held], [e for e in examples if e.key in held]


def pack(examples: Sequence[Example], length: int, seed: int) -> Rows:
    """Best fit decreasing: the longest go first, each into the fullest row that has room. None is divided."""
    sequences = [sequence for example in examples for sequence in example.sequences]
    shuffled = [sequences[index] for index in np.random.default_rng(seed).permutation(len(sequences))]
    contents: list[list[Labelled]] = []
    spaces: list[tuple[int, int]] = []  # (room, row), ascending
    for sequence in sorted(shuffled, key=lambda sequence: -len(sequence[0])):
        needed = len(sequence[0])
        if (found := bisect.bisect_left(spaces, (needed, 0))) < len(spaces):
            room, row = spaces.pop(found)
        else:
            room, row = length, len(contents)
            contents.append([])
        contents[row].append(sequence)
        bisect.insort(spaces, (room - needed, row))

    shape = (len(contents), length)
    filled = np.array([_tokens(content) for content in contents], np.int64)
    rows = Rows(np.zeros(shape, np.int32), np.full(shape, IGNORED, np.int32), np.zeros(shape, np.int32), filled)
    for row, content in enumerate(contents):
        end = 0
        for ids, labels in content:
            start, end = end, end + len(ids)
            rows.ids[row, start:end], rows.positions[row, start:end] = ids, np.arange(len(ids))
            rows.labels[row, start + 1 : end] = labels[1:]  # the first would be predicted from another example
        rows.positions[row, end:] = np.arange(length - end)
    return rows


class Batches:
    """Each epoch has every row once, in an order of its own. A step's number alone decides its rows."""

    def __init__(self, rows: Rows, size: int, seed: int) -> None:
        self._rows, self._size, self._seed = rows, size, seed
        self.per_epoch = math.ceil(rows.size / size)

    def of_step(self, step: int) -> Rows:
        """Steps count from 1."""
        epoch, number = divmod(step - 1, self.per_epoch)
        order = np.random.default_rng([self._seed, epoch]).permutation(self._rows.size)
        return self._rows.take(order[number * self._size : (number + 1) * self._size])

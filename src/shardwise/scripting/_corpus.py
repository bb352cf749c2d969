"""A text file as the data of a byte-level language model."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from shardwise.scripting._console import fail
from shardwise.scripting._files import StrPath, reading


class Corpus:
    """The bytes of a text, served as windows of `context + 1` bytes: a model's inputs, and the byte that follows them.

    Every rank holds the whole text and draws the same batches, which `shard_tensor` can then split. In a checkpoint,
    it saves its place in the sequence of random batches. For data that one rank cannot hold, use `shard_dataloader`.

    Args:
        path: Any file. None stands for Python's language reference, about 500 kB of English that comes with Python.
        context: How many bytes the model sees at once.
        seed: For the random batches.

    Attributes:
        training: The first 90% of the bytes.
        validation: The last 10%.
        checksum: A CRC-32 of `training`, by which a resumed run can tell that it has the same text.
    """

    def __init__(self, path: StrPath | None, context: int, seed: int = 0) -> None:
        if context < 1:
            raise ValueError(f"Corpus: context must be a positive integer, got {context!r}")
        data, needed = _read(path), 10 * (context + 1)  # so that the last tenth has a whole window
        if len(data) < needed:
            name = "Python's language reference" if path is None else repr(str(path))
            fail(f"{name} is {'too short' if data else 'empty'}: it has {len(data)} bytes, and needs {needed}")
        cut = len(data) * 9 // 10
        self.training, self.validation = np.split(np.frombuffer(data, np.uint8), [cut])
        self.checksum = zlib.crc32(self.training.data)
        self._context, self._rng = context, np.random.default_rng(seed)

    def random_batch(self, size: int) -> NDArray[np.uint8]:
        """`size` windows from anywhere in the training text, as an array [size, context + 1]."""
        windows = sliding_window_view(self.training, self._context + 1)
        return windows[self._rng.integers(len(windows), size=size)]

    def validation_batches(self, size: int) -> list[NDArray[np.uint8]]:
        """Batches of up to `size` windows, in which each validation byte but the first is a target exactly once.

        Each window starts with the last byte of the one before. What is left over is a last batch of one short window.
        """
        windows = sliding_window_view(self.validation, self._context + 1)[:: self._context]
        batches = [windows[start : start + size] for start in range(0, len(windows), size)]
        rest = self.validation[len(windows) * self._context :]
        return [*batches, rest[None]] if len(rest) > 1 else batches

    def state_dict(self) -> dict[str, Any]:
        return dict(self._rng.bit_generator.state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._rng.bit_generator.state = state


def _read(path: StrPath | None) -> bytes:
    if path is None:
        from pydoc_data.topics import topics  # only here, since it is large

        return "\n".join(topics.values()).encode()
    with reading(path) as file:
        return file.read_bytes()

"""Reading global batches, of which each rank loads only its own samples."""

from collections.abc import Callable, Iterator, Mapping
from numbers import Integral
from typing import Any

import numpy as np

from shardwise.core.errors import naming
from shardwise.core.parallel.agreement import agree_on
from shardwise.core.tensor._tensor import Tensor, from_piece, piece_on
from shardwise.core.tensor.dtypes import as_array, as_dtype
from shardwise.core.tensor.state import StateDict
from shardwise.dist.comm.collectives import broadcast
from shardwise.dist.devices import checked_device
from shardwise.dist.guard.fingerprint import fingerprint
from shardwise.dist.guard.lineage import next_leaf
from shardwise.dist.guard.replicas import is_guarded, require_equal_replicas
from shardwise.dist.layout.mesh import ProcessMesh
from shardwise.dist.layout.placements import Placements, Replicate, Shard, per_axis
from shardwise.dist.layout.tiling import Array, Box, Piece, Tiling
from shardwise.dist.runtime.world import get_rank, require_usable

_MOST_HASHED_BYTES = 2**28  # of a data set, which may be a file that is mapped, or windows that overlap


def shard_dataloader(
    dataset: Any,
    mesh: ProcessMesh,
    placements: Placements | None = None,
    *,
    batch_size: int,
    shuffle: bool = False,
    seed: int = 0,
    drop_last: bool = False,
    device: str | None = None,
) -> "ShardedLoader":
    """An iterable over global batches of `dataset`, which has a length and is indexed by integers.

    A sample is an array or a number, or a tuple or dict of those, and a batch the same with tensors that have samples
    along dimension 0. `placements` places them, and on a mesh of one axis is by default `[Shard(0)]`. The batches
    depend on `seed` and the epoch, and never on the mesh.
    """
    with naming("shard_dataloader", mesh=mesh, placements=placements, batch_size=batch_size, seed=seed):
        device = checked_device(device)
        if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__"):
            raise TypeError(f"the data set needs a length and indexing, which a {type(dataset).__name__} lacks")
        if isinstance(dataset, Tensor) and dataset.is_dist():
            raise ValueError("ranks read different samples, so the data set cannot be distributed; pass its numpy()")
        if not isinstance(batch_size, Integral) or batch_size < 1 or not isinstance(seed, Integral):
            raise ValueError("batch_size must be a positive integer, and seed an integer")
        if placements is None and require_usable(mesh).ndim > 1:
            raise ValueError(f"say which axis splits the batch, as in {{{mesh.dim_names[0]!r}: Shard(0)}}")
        chosen = per_axis(require_usable(mesh), [Shard(0)] if placements is None else placements)
        if any(p.is_partial() or (isinstance(p, Shard) and p.dim < 0) for p in chosen):
            raise ValueError("each placement must be Replicate(), or Shard(dim) with dim counted from the front")
        options = [len(dataset), int(batch_size), bool(shuffle), int(seed), bool(drop_last)]
        agree_on("shard_dataloader", mesh, [], [*options, _fingerprint_of(dataset) if is_guarded() else 0])
        return ShardedLoader(dataset, mesh, chosen, int(batch_size), bool(shuffle), int(seed), bool(drop_last), device)


def _is_plain(dataset: Any) -> bool:
    """Any other data set would have to be read, which may be costly, or random on purpose."""
    return isinstance(dataset, np.ndarray) and not dataset.dtype.hasobject


def _fingerprint_of(dataset: Any) -> int:
    return fingerprint(dataset[:: 1 + dataset.nbytes // _MOST_HASHED_BYTES]) if _is_plain(dataset) else 0


class ShardedLoader:
    """Iterating gives the rest of the current epoch: after a `break` or `load_state_dict`, it goes on from there."""

    def __init__(
        self,
        dataset: Any,
        mesh: ProcessMesh,
        placements: list[Any],
        batch_size: int,
        shuffle: bool,
        seed: int,
        drop_last: bool,
        device: str,
    ) -> None:
        self._dataset, self._mesh, self._placements = dataset, mesh, placements
        self._batch_size, self._shuffle, self._seed, self._drop_last = batch_size, shuffle, seed, drop_last
        self._device, self._epoch, self._position = device, 0, 0
        self._form: Any = None
        self._lineage = next_leaf(mesh)
        self._fields: list[Piece] = []  # of the batch that is being made, on the host

    @property
    def epoch(self) -> int:
        """How many epochs have ended."""
        return self._epoch

    def __len__(self) -> int:
        """The number of batches in a whole epoch."""
        whole, rest = divmod(len(self._dataset), self._batch_size)
        return whole + (rest > 0 and not self._drop_last)

    def __iter__(self) -> Iterator[Any]:
        epoch, seed, order = self._epoch, self._seed, self._order()
        least = self._batch_size if self._drop_last else 1
        while (self._epoch, self._seed) == (epoch, seed):
            indices = order[self._position : self._position + self._batch_size]
            batch = self._batch([int(index) for index in indices]) if len(indices) >= least else None
            # The state moves on before the batch is handed out, so that a checkpoint taken with it resumes after it.
            self._position += len(indices)
            if len(order) - self._position < least:
                self._epoch, self._position = epoch + 1, 0
            if batch is not None:
                yield batch

    def state_dict(self) -> dict[str, Any]:
        """JSON values that count samples, and so hold for any mesh and any batch size."""
        order = {"seed": self._seed, "shuffle": self._shuffle, "samples": len(self._dataset)}
        return StateDict(self, epoch=self._epoch, position=self._position, **order)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        with naming("load_state_dict", state=state):
            own = self.state_dict()
            if state.keys() != own.keys() or not all(isinstance(value, Integral) for value in state.values()):
                raise ValueError(f"the state must come from a loader, with integers for {list(own)}")
            if (state["samples"], state["shuffle"]) != (own["samples"], own["shuffle"]):
                raise ValueError(f"this loader has {own['samples']} samples and shuffle={own['shuffle']}; match them")
            if state["epoch"] < 0 or not 0 <= state["position"] <= own["samples"]:
                raise ValueError("the epoch or the position is out of range")
        self._epoch, self._position, self._seed = (int(state[name]) for name in ("epoch", "position", "seed"))

    def _order(self) -> range | Array:
        if not self._shuffle:
            return range(len(self._dataset))
        # Unlike NumPy's newer generators, this one promises the same numbers in every release.
        words = [self._seed % 2**32, self._seed // 2**32 % 2**32, self._epoch % 2**32]
        return np.random.RandomState(words).permutation(len(self._dataset))

    def _tiling(self, shape: tuple[int, ...]) -> Tiling:
        """A field that lacks a dimension, as a label beside a split sequence does, is replicated along that axis."""
        fitting = [p if isinstance(p, Shard) and p.dim < len(shape) else Replicate() for p in self._placements]
        return Tiling.placed(self._mesh, shape, fitting, as_dtype(None))

    def _batch(self, indices: list[int]) -> Any:
        rows = self._tiling((len(indices),)).box_of(get_rank())
        own = [] if rows is None else indices[rows.start[0] : rows.start[0] + rows.shape[0]]
        samples = [self._read(index) for index in own]
        if self._form is None:
            # A rank without samples must know their shapes too. The mesh's first rank always has one.
            first = samples[0] if samples else self._read(indices[0]) if rows is None else None
            group = tuple(self._mesh.process_ids)
            self._form = _form_of(first) if rows is None else broadcast(_form_of(first), group[0], group)
        for index, sample in zip(own, samples, strict=True):
            if _form_of(sample) != self._form:
                raise ValueError(
                    f"shard_dataloader: sample {index} is {_shown(_form_of(sample))}, but the first was "
                    f"{_shown(self._form)}; give all samples the same fields, shapes and dtypes"
                )
        self._fields = []
        batch = _collated(self._form, samples, lambda form, arrays: self._tensor(form, arrays, len(indices)))
        if not _is_plain(self._dataset) or self._dataset.nbytes >= _MOST_HASHED_BYTES:
            require_equal_replicas("a batch of shard_dataloader", self._fields)
        self._fields = []
        return batch

    def _read(self, index: int) -> Any:
        sample = self._dataset[index]
        with naming("shard_dataloader", sample=index):
            return _as_arrays(sample)

    def _tensor(self, form: dict[str, Any], arrays: list[Array], count: int) -> Tensor:
        tiling, dtype = self._tiling((count, *form["shape"])), as_dtype(form["dtype"])
        box, block = tiling.box_of(get_rank()), None
        if box is not None:
            block = np.empty(box.shape, dtype)
            within = box.within(Box.whole(tiling.shape))[1:]
            for row, array in enumerate(arrays):
                block[row] = array[within]
        lineage = hash((self._lineage, self._epoch, self._position, len(self._fields))) % 2**64 | 1
        self._fields.append(Piece(block, tiling, dtype, lineage))
        return from_piece(piece_on(self._fields[-1], self._device))


def _as_arrays(sample: Any) -> Any:
    """A list is an array if it holds numbers, and otherwise a tuple of fields."""
    if isinstance(sample, Mapping):
        if not all(isinstance(name, str) for name in sample):
            raise TypeError("a sample's keys must be strings")
        return {name: _as_arrays(value) for name, value in sample.items()}
    if isinstance(sample, tuple) or (isinstance(sample, list) and _holds_fields(sample)):
        return tuple(map(_as_arrays, sample))
    return as_array(sample)


def _holds_fields(items: list[Any]) -> bool:
    return any(getattr(x, "ndim", 0) for x in items) or len({isinstance(x, list) for x in items}) > 1


def _form_of(sample: Any) -> Any:
    if isinstance(sample, dict):
        return {"fields": {name: _form_of(value) for name, value in sample.items()}}
    if isinstance(sample, tuple):
        return [_form_of(value) for value in sample]
    return None if sample is None else {"dtype": sample.dtype.name, "shape": list(sample.shape)}


def _shown(form: Any) -> str:
    return str(_collated(form, [], lambda leaf, _: f"{leaf['dtype']}{leaf['shape']}")).replace("'", "")


def _collated(form: Any, samples: list[Any], join: Callable[[Any, list[Array]], Any]) -> Any:
    if isinstance(form, list):
        return tuple(_collated(part, [sample[i] for sample in samples], join) for i, part in enumerate(form))
    if "fields" in form:
        return {name: _collated(part, [s[name] for s in samples], join) for name, part in form["fields"].items()}
    return join(form, samples)

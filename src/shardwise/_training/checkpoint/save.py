"""Saving. Each rank writes a file under a name that no earlier save has; then one manifest replaces the other."""

import json
import os
from functools import partial
from pathlib import Path
from typing import Any

from shardwise._training.checkpoint import manifest
from shardwise._training.checkpoint.claim import Claim
from shardwise._training.checkpoint.files import Block, make_folder, safetensors_bytes, write_durably
from shardwise._training.checkpoint.leaves import Leaf, as_json, leaves_of
from shardwise._training.checkpoint.phases import Phases
from shardwise.core.tensor._tensor import Tensor, host_piece, piece_of
from shardwise.core.tensor.state import ParameterNames
from shardwise.dist.devices import CPU, to_device
from shardwise.dist.guard.fingerprint import fingerprint, stable_hash
from shardwise.dist.layout.mesh import Group, group_along
from shardwise.dist.layout.tiling import Piece, ways
from shardwise.dist.runtime.world import current_transport, get_rank, get_world_size


def save_state_dict(state: Any, path: str | os.PathLike[str]) -> None:
    """Write `state` to the folder `path`, which all ranks must share.

    `state` is nested dicts of tensors, JSON values and objects that have a `state_dict`, as in
    `{"model": model, "optimizer": optimizer}`; or one such object. Values that differ by rank are kept by rank.

    Every rank of the job calls it, with the same keys, and writes only its own shards. If it fails, is killed or meets
    another job's save, a checkpoint that was there stays whole; an error is raised on all ranks.
    """
    if not current_transport.get().is_real:
        return
    phases, save = Phases("save_state_dict", path), _Save(state, path)
    surveys = phases.run(save.survey)
    if len({survey["form"] for survey in surveys}) > 1:
        forms = phases.run(save.forms)
        phases.run(lambda: _refuse(forms))
    sums = [survey["sums"] for survey in surveys]
    phases.run(lambda: save.compare_replicas(sums))
    try:
        (number, *_) = phases.run(save.prepare)
        reports = phases.run(lambda: save.write(number, sums))
        phases.run(lambda: save.commit(reports))
    except Exception:
        phases.run(save.release)
        raise
    else:
        phases.run(save.release)
    finally:
        save.release()  # after an interrupt too, or the lock would refuse this job's next save


class _Save:
    def __init__(self, state: Any, path: Any) -> None:
        self._state, self._path = state, path
        self._leaves: dict[str, Leaf] = {}
        self._contents: dict[str, Any] = {}  # a Piece, or a JSON value
        self._claim: Claim | None = None  # on rank 0

    @property
    def _folder(self) -> Path:
        return Path(self._path)

    def survey(self) -> dict[str, Any]:
        """A summary of the keys; and a checksum of each value that other ranks should, or may, hold too."""
        if not os.fspath(self._path):
            raise ValueError("the path is empty; name a folder")
        self._leaves = leaves_of(self._state)
        keys: dict[Tensor, list[str]] = {}
        for key, leaf in self._leaves.items():
            if isinstance(leaf.value, Tensor):
                keys.setdefault(leaf.value, []).append(key)
        self._contents = {key: _content(key, leaf, keys) for key, leaf in self._leaves.items()}
        sums = [_checksum(content) if get_world_size() > 1 else 0 for content in self._contents.values()]
        return {"form": stable_hash(json.dumps(self.forms())), "sums": sums}

    def forms(self) -> dict[str, str]:
        return {"the path": str(self._folder.absolute())} | {repr(key): _form(x) for key, x in self._contents.items()}

    def compare_replicas(self, sums: list[list[int]]) -> None:
        """Only one replica is written, so the others would be lost."""
        for position, (key, content) in enumerate(self._contents.items()):
            first, *others = _replicas(content) or [0]
            if differing := [rank for rank in others if sums[rank][position] != sums[first][position]]:
                raise ValueError(
                    f"{key!r} is replicated, but ranks {first} and {differing[0]} hold different values. Compute it "
                    f"from the same numbers on every rank; join the ranks' own batches with dtensor_from_local"
                )

    def prepare(self) -> int | None:
        """On rank 0, the number of this save."""
        if self._folder.exists() and not self._folder.is_dir():
            raise ValueError("a checkpoint is a folder, but this is a file; `shardwise export` writes single files")
        make_folder(self._folder)  # on every rank, since an NFS client may remember that the folder was missing
        if get_rank():
            return None
        self._claim = Claim(self._folder)
        self._claim.clear()
        return self._claim.number

    def write(self, number: int, sums: list[list[int]]) -> dict[str, Any]:
        """Write this rank's file, and return its part of the manifest."""
        name, entries = f"save-{number:06d}-rank-{get_rank():05d}.safetensors", {}
        blocks: dict[str, Block] = {}
        for (key, content), *own_sums in zip(self._contents.items(), *sums, strict=True):
            layout = content.tiling.layout if isinstance(content, Piece) else None
            by_rank = (layout is None or layout.mesh is None) and (
                len({*own_sums}) > 1 or bool(layout and layout.per_rank)
            )
            if not isinstance(content, Piece):
                entry = {"value": content, "path": self._leaves[key].path} if by_rank or not get_rank() else None
            else:
                entry = _tensor_entry(key, content, name, by_rank)
                if entry["pieces"]:
                    array: Any = content.array
                    blocks[key] = Block(array.shape, array.dtype, partial(to_device, array, CPU))
            entries[key] = {"by_rank": [entry]} if by_rank else entry
        files = {name: write_durably(self._folder / name, safetensors_bytes(blocks))} if blocks else {}
        return {"files": files, "entries": entries}

    def commit(self, reports: list[dict[str, Any]]) -> None:
        if self._claim is None:
            return
        files = {name: about for report in reports for name, about in report["files"].items()}
        if unseen := files.keys() - {*os.listdir(self._folder)}:
            self._claim.require_held()
            raise FileNotFoundError(f"{min(unseen)!r} cannot be seen; all ranks must share the folder's file system")
        entries = reports[0]["entries"]
        for key, entry in entries.items():
            for part in {"by_rank", "pieces"} & entry.keys():
                entry[part] = [item for report in reports for item in report["entries"][key][part]]
        self._claim.commit(manifest.encoded(files, entries))

    def release(self) -> None:
        claim, self._claim = self._claim, None
        if claim is not None:
            claim.release()


def _content(key: str, leaf: Leaf, keys: dict[Any, list[str]]) -> Any:
    if isinstance(leaf.value, Tensor):
        return piece_of(leaf.value, rounded=False)._replace(dtype=leaf.value._spec.stored_dtype)
    if isinstance(names := leaf.value, ParameterNames):  # so that a parameter's state goes wherever its value does
        return [entry | {"keys": keys.get(tensor, [])} for entry, tensor in zip(names, names.tensors, strict=True)]
    try:
        return host_piece(leaf.value) if leaf.is_tensor else as_json(leaf.value, key)
    except TypeError as error:
        raise TypeError(f"{key!r}: {error}" if leaf.is_tensor else error) from None


def _checksum(content: Any) -> int:
    if not isinstance(content, Piece):
        return stable_hash.__wrapped__(json.dumps(content))
    array: Any = content.array
    if content.tiling.layout.mesh is not None:
        return fingerprint(array) if len(_replicas(content)) > 1 else 0
    return stable_hash(f"{array.dtype}{array.shape}{content.tiling.layout.per_rank}") ^ fingerprint(array)


def _replicas(content: Any) -> Group:
    """The ranks that hold the same block of a distributed tensor as this one; none for any other value."""
    if not isinstance(content, Piece) or content.array is None or (layout := content.tiling.layout).mesh is None:
        return ()
    return group_along(layout.mesh, layout.replicated_axes, get_rank())


def _form(content: Any) -> str:
    """What must be equal on all ranks."""
    if not isinstance(content, Piece) or (layout := content.tiling.layout).mesh is None:
        return "a tensor with no mesh" if isinstance(content, Piece) else "a JSON value"
    return f"{content.dtype}{list(content.tiling.shape)} as {layout.placements} on {layout.mesh}"


def _refuse(forms: list[dict[str, str]]) -> None:
    for rank, form in enumerate(forms):
        for key in {**forms[0], **form}:
            if (first := forms[0].get(key, "absent")) != (other := form.get(key, "absent")):
                raise ValueError(f"{key} is {first} on rank 0, but {other} on rank {rank}; pass the same on all")


def _tensor_entry(key: str, piece: Piece, file: str, by_rank: bool) -> dict[str, Any]:
    """With this rank's piece, if it is the one to write it. The key picks the replica, to spread the work."""
    tiling, rank = piece.tiling, get_rank()
    layout, box, pieces = tiling.layout, tiling.box_of(rank), []
    if box is not None and all(box.shape):
        replicas = _replicas(piece) or range(get_world_size())
        if by_rank or replicas[stable_hash(key) % len(replicas)] == rank:
            pieces.append({"file": file, "start": box.start, "shape": box.shape, "term": tiling.term_of(rank)})
    return {"dtype": piece.dtype.name, "shape": tiling.shape, "terms": ways(layout, layout.partial), "pieces": pieces}

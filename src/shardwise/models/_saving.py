"""Writing a model or an adapter into a folder, so that a job that is killed leaves the old one or the new one."""

import json
import math
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from shardwise._functions.placing import reshard
from shardwise._training.checkpoint.files import Block, make_folder, safetensors_bytes, sync_folder, write_durably
from shardwise._training.checkpoint.phases import Phases
from shardwise.core.autograd.grad_mode import no_grad
from shardwise.core.errors import naming
from shardwise.core.tensor._tensor import Tensor
from shardwise.core.tensor.dtypes import DType
from shardwise.core.tensor.parameter import Parameter
from shardwise.dist.layout.mesh import ProcessMesh
from shardwise.dist.layout.placements import Replicate
from shardwise.dist.layout.tiling import Array
from shardwise.dist.runtime.world import get_rank
from shardwise.models._hub import ADAPTER_CONFIG, COMPANIONS, CONFIG, INDEX, WEIGHTS, StrPath
from shardwise.models._names import Stored, listed

if TYPE_CHECKING:
    from shardwise.models._lora import LoRA
    from shardwise.models._model import CausalLM

SHARD_BYTES = 5 * 10**9
MODEL_FILE = re.compile(r"model(-\d{5}-of-\d{5}(-[0-9a-f]{8})?)?\.safetensors(\.index\.json)?")


def save_model(
    model: "CausalLM",
    folder: StrPath,
    max_shard_bytes: int = SHARD_BYTES,
    *,
    merge: bool = False,
    dtype: DType | None = None,
) -> None:
    """It merges the adapter, and rounds to `dtype`, one tensor at a time as it writes. The model does not change."""
    state, loras = model.state_dict(), model._adapter.loras if merge else {}
    if merge:
        state = {name: state[name] for name in model._shapes}
    with naming("save_pretrained", folder=str(folder)):
        if not isinstance(max_shard_bytes, Integral) or max_shard_bytes < 1:
            raise ValueError(f"max_shard_bytes must be a positive integer, got {max_shard_bytes!r}")
        if changed := {name for name, _ in model._shapes.items() ^ {(name, x.shape) for name, x in state.items()}}:
            if all("lora" in name for name in changed):
                raise ValueError("the model has an adapter; call merge_lora first, or save only that with save_lora")
            raise ValueError(f"these tensors no longer fit the config: {listed(changed)}; use sw.save_state_dict")
    blocks = {name: _block(stored, loras, dtype) for name, stored in model._naming.stored(state).items()}
    shards = _in_shards(blocks, max_shard_bytes)
    with Draft("save_pretrained", folder).open() as draft:
        names = draft.on_rank_0(partial(_shard_names, draft.target, len(shards)))
        for name, shard in zip(names, shards, strict=True):
            draft.write_tensors(name, shard)
        if len(shards) > 1:
            files = {tensor: name for name, shard in zip(names, shards, strict=True) for tensor in shard}
            total = sum(map(_bytes, blocks.values()))
            draft.write_json(INDEX, {"metadata": {"total_size": total}, "weight_map": files})
        draft.commit(CONFIG, _settings(model, blocks), model.folder, stale=MODEL_FILE)


def gathered(x: Tensor) -> Array:
    """The value of `x` on rank 0, and an empty array of as many dimensions on the others. Communicates."""
    x = reshard(x, ProcessMesh([0]), [Replicate()]) if x.is_dist() else x
    return x.numpy() if get_rank() == 0 else np.empty((0,) * x.ndim, x.dtype)


class Draft:
    """A hidden folder within the target, which rank 0 fills and then moves into place. All ranks call each method."""

    def __init__(self, call: str, target: StrPath) -> None:
        self.target, self._phases = Path(target).expanduser(), Phases(call, target)
        self._folder = self.target / f".draft-{secrets.token_hex(4)}"

    @contextmanager
    def open(self) -> Iterator["Draft"]:
        try:
            self.on_rank_0(partial(make_folder, self._folder))
            yield self
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)

    def on_rank_0(self, work: Callable[[], Any]) -> Any:
        """What `work` returns there, or its error, on every rank."""
        return self._phases.run(work if get_rank() == 0 else lambda: None)[0]

    def write_tensors(self, name: str, blocks: Mapping[str, Block]) -> None:
        """The blocks' values may communicate, and are needed only on rank 0."""
        parts = safetensors_bytes(blocks, {"format": "pt"})

        def write() -> None:
            try:
                if get_rank() == 0:
                    write_durably(self._folder / name, parts)
            finally:
                for _ in parts:  # also after a failure, or the other ranks would wait for this one
                    pass

        self._phases.run(write)

    def write_json(self, name: str, value: Mapping[str, Any]) -> None:
        text = json.dumps(value, indent=2, sort_keys=True) + "\n"
        self.on_rank_0(lambda: write_durably(self._folder / name, [text.encode()]))

    def commit(
        self, config: str, settings: Mapping[str, Any], source: Path | None, stale: re.Pattern[str] | None = None
    ) -> None:
        """Add the config and the companions in `source`, and replace the target's files, or remove `stale` ones."""
        self.write_json(config, settings)
        self.on_rank_0(partial(self._commit, config, source, stale))

    def _commit(self, config: str, source: Path | None, stale: re.Pattern[str] | None) -> None:
        """New shards have new names, so one rename or removal switches all the weights.

        Readers start from the config. If that changes it is removed first, so that no mixture of two saves can open.
        """
        draft, target = self._folder, self.target
        copied = _copy_companions(source, draft)
        written = [path.relative_to(draft).as_posix() for path in draft.rglob("*") if path.is_file()]
        old = [name for name in os.listdir(target) if stale and stale.fullmatch(name)]
        if (target / config).is_file():
            old += COMPANIONS if "tokenizer.json" in copied else ()  # another model's chat template would win
            if (target / config).read_bytes() != (draft / config).read_bytes():
                (target / config).unlink()
        for name in sorted({*written} - {config}, key=lambda name: name in (WEIGHTS, INDEX)):
            (target / name).parent.mkdir(exist_ok=True)
            (draft / name).replace(target / name)
        for name in sorted({*old} - {*written}, key=lambda name: name not in (WEIGHTS, INDEX)):
            (target / name).unlink(missing_ok=True)
        sync_folder(target)
        (draft / config).replace(target / config)
        sync_folder(target)


def _copy_companions(source: Path | None, folder: Path) -> list[str]:
    if source is None:
        return []
    templates = (path.relative_to(source).as_posix() for path in source.glob("additional_chat_templates/*.jinja"))
    names = [name for name in {*COMPANIONS, *templates} if (source / name).is_file()]
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        write_durably(folder / name, [(source / name).read_bytes()])
    return names


def _block(stored: Stored, loras: Mapping[str, "LoRA"], dtype: DType | None) -> Block:
    name, first = next(iter(stored.parts.items()))
    if dtype is None or not isinstance(first, Parameter):  # a router's balancing bias needs all its bits
        dtype = (loras[name].A if name in loras else first).dtype
    return Block(stored.shape, dtype, partial(_joined, stored, loras, dtype))


@no_grad()
def _joined(stored: Stored, loras: Mapping[str, "LoRA"], dtype: DType) -> Array:
    arrays = []
    for name, part in stored.parts.items():
        if name in loras:
            x = loras[name].added_to(part, stored.expert)
        else:
            x = part.detach() if stored.expert is None else part.detach()[stored.expert : stored.expert + 1]
        arrays.append(gathered(x.mT if stored.transposed else x))
    if len(arrays) == 1:
        return arrays[0].astype(dtype, copy=False)
    return np.concatenate(arrays, -2 if stored.transposed else -1, dtype=dtype, casting="unsafe")


def _bytes(block: Block) -> int:
    return math.prod(block.shape) * block.dtype.itemsize


def _in_shards(blocks: Mapping[str, Block], limit: int) -> list[dict[str, Block]]:
    shards: list[dict[str, Block]] = []
    room = 0
    for name, block in blocks.items():
        if _bytes(block) > room:
            shards.append({})
            room = limit
        shards[-1][name] = block
        room -= _bytes(block)
    return shards


def _shard_names(folder: Path, count: int) -> list[str]:
    if (folder / ADAPTER_CONFIG).exists():
        raise ValueError(f"it has an {ADAPTER_CONFIG}, which transformers would apply to this model; choose another")
    stems = [f"model-{number:05d}-of-{count:05d}" for number in range(1, count + 1)]
    is_taken = any((folder / f"{stem}.safetensors").exists() for stem in stems)
    suffix = f"-{secrets.token_hex(4)}" * is_taken
    return [WEIGHTS] if count == 1 else [f"{stem}{suffix}.safetensors" for stem in stems]


def _settings(model: "CausalLM", blocks: Mapping[str, Block]) -> dict[str, Any]:
    """The source's config, with a dtype that holds every matrix exactly, since transformers converts all to it."""
    settings = model._description.settings
    found = {block.dtype.name for block in blocks.values() if len(block.shape) > 1}
    dtype = found.pop() if len(found) == 1 else "float64" if "float64" in found else "float32"
    keys = settings.keys() & {"dtype", "torch_dtype"} or {"dtype"}
    dtypes = dict.fromkeys(keys, dtype)
    return settings | dtypes | {"architectures": [model._description.family.architecture]}

"""From a checkpoint to one plain safetensors file, in one process and a tensor at a time."""

from functools import partial
from pathlib import Path

from shardwise._training.checkpoint import manifest
from shardwise._training.checkpoint.files import Block, replace_atomically, safetensors_bytes
from shardwise._training.checkpoint.manifest import StoredTensor
from shardwise._training.checkpoint.reader import Reader, until_unreplaced
from shardwise.dist.layout.tiling import Box


def export(checkpoint: Path, output: Path, under: str) -> tuple[int, list[str]]:
    """Returns how many tensors it wrote, and the keys that a plain file cannot hold."""
    is_part = output.name == manifest.NAME or manifest.SHARD_NAME.fullmatch(output.name)
    if is_part or output.is_dir() or (output.exists() and (not output.is_file() or output.samefile(checkpoint))):
        raise ValueError(f"{str(output)!r} is no ordinary file, or is named like part of a checkpoint; choose another")
    if not output.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {str(output.parent)!r} to write to; make it first")
    return until_unreplaced(partial(_export, checkpoint, output, under))


def _export(checkpoint: Path, output: Path, under: str) -> tuple[int, list[str]]:
    prefix = under and f"{under}."
    reader = Reader(checkpoint)
    with reader.unless_replaced():
        chosen = {key: entry for key, entry in reader.entries.items() if key.startswith(prefix)}
        tensors = {key: entry for key, entry in chosen.items() if isinstance(entry, StoredTensor)}
        if not tensors:
            tops = sorted({key.partition(".")[0] for key in reader.entries})[:20]
            raise ValueError(f"{str(checkpoint)!r} has no tensor{under and f' under {under!r}'}; its keys are {tops}")
        reader.verify(tensors)
        blocks = {
            key.removeprefix(prefix): Block(x.shape, x.dtype, partial(reader.block, x, Box.whole(x.shape)))
            for key, x in tensors.items()
        }
        replace_atomically(output, safetensors_bytes(blocks))
    return len(blocks), [key for key in chosen if key not in tensors]

"""Finding the tensors in a pretrained model's files."""

from pathlib import Path

from shardwise._training.checkpoint.tensor_file import File, FileTensor
from shardwise.models._hub import INDEX, WEIGHTS, no_weights, shard_names


def model_tensors(folder: Path) -> dict[str, FileTensor]:
    """The tensors of a model's one file, or else of the files that its index lists."""
    if (folder / WEIGHTS).is_file():
        return File(folder / WEIGHTS).tensors()
    if not (folder / INDEX).is_file():
        raise no_weights(folder)
    found: dict[str, FileTensor] = {}
    for name in shard_names(folder / INDEX):
        tensors = File(folder / name).tensors()
        if twice := tensors.keys() & found.keys():
            raise ValueError(f"{min(twice)} is in both {found[min(twice)].file.path.name} and {name}")
        found |= tensors
    return found

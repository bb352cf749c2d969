"""Making a model. Its parameters stay without values until first used, when each rank makes only its own shards."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from shardwise._functions.creation import filled
from shardwise._functions.random import normal
from shardwise._training.checkpoint.tensor_file import FileTensor
from shardwise.core.errors import naming
from shardwise.core.tensor._tensor import Tensor, from_piece
from shardwise.core.tensor.dtypes import DType, as_dtype, is_float
from shardwise.core.tensor.parameter import Initializer, Parameter, hold_copy
from shardwise.dist.devices import checked_device
from shardwise.dist.layout.mesh import ProcessMesh
from shardwise.dist.layout.placements import Placements
from shardwise.dist.layout.tiling import Piece
from shardwise.dist.runtime.world import current_transport, get_rank
from shardwise.models._description import Description, describe_model
from shardwise.models._files import model_tensors
from shardwise.models._hub import StrPath, fetch, is_local
from shardwise.models._model import CausalLM
from shardwise.models._names import EMBEDDING, HEAD, Stored, listed, naming_in
from shardwise.models._placements import place


def from_pretrained(
    source: StrPath,
    *,
    mesh: ProcessMesh | None = None,
    placements: Mapping[str, Placements] | None = None,
    dtype: DTypeLike | None = None,
    device: str | None = None,
    revision: str | None = None,
) -> CausalLM:
    """Open a model in transformers' format, in evaluation mode. Every rank calls it.

    All names and shapes are checked now. Each rank reads its own slices of a weight when that is first used.

    Args:
        source: An id on the Hugging Face Hub, or a folder.
        mesh: An axis named "tp" splits heads, MLP widths and the vocabulary. Experts are split over "ep", or else over
            the first axis. The rest is replicated.
        placements: Patterns and placements as for `shard_layer`, which override those defaults.
        dtype: That of the weights; by default each keeps the one that it has in the files. Activations are float32
            beside 16-bit weights.
        device: "cpu" or "cuda".
        revision: A branch, tag or commit on the hub.
    """
    folder = fetch(source, revision=revision, weights=False)
    with naming("from_pretrained", source=str(source)):
        dtype, device = _checked_dtype(dtype), checked_device(device)
        description = describe_model(folder)  # before the weights, which may be gigabytes to download in vain
        tensors = model_tensors(fetch(source, revision=revision))
        model = _model_for(description, tensors)
        _read_lazily(model, tensors, dtype)
        model.source = str(folder if is_local(source) else source)
        model.revision = None if is_local(source) else folder.name
        place(model, mesh, placements)
        return model.to(device).eval()


def from_config(
    config: StrPath | Mapping[str, Any],
    *,
    mesh: ProcessMesh | None = None,
    placements: Mapping[str, Placements] | None = None,
    dtype: DTypeLike | None = None,
    device: str | None = None,
    revision: str | None = None,
) -> CausalLM:
    """A new model in training mode, whose matrices are drawn from a normal distribution of `initializer_range`.

    `config` is a dict like a config.json, such a file, a folder or a hub id. The other arguments are as for
    `from_pretrained`, but the weights have the default dtype unless `dtype` is given.
    """
    with naming("from_config"):
        dtype, device = _checked_dtype(dtype), checked_device(device)
        model = CausalLM(describe_model(config, revision))
        for name, parameter in model.named_parameters():
            if parameter.ndim > 1:
                _set_lazily(parameter, parameter.dtype, partial(_scaled, normal(), model.config.initializer_range))
            elif name.endswith(".bias"):
                _set_lazily(parameter, parameter.dtype, filled(0))
        place(model, mesh, placements)
        return model.to(device, dtype)


def _scaled(draw: Initializer, factor: float, template: Tensor) -> Tensor:
    return draw(template) * factor


def _checked_dtype(dtype: DTypeLike | None) -> DType | None:
    if dtype is not None and not is_float(as_dtype(dtype)):
        raise TypeError(f"dtype must be a float dtype, got {as_dtype(dtype)}")
    return None if dtype is None else as_dtype(dtype)


def _model_for(description: Description, tensors: dict[str, FileTensor]) -> CausalLM:
    """A tied model's files may hold a head all the same. If that differs from the embedding, the model is untied."""
    model = CausalLM(description)
    model._naming = found = naming_in(tensors, description.family, model.state_dict())
    head, embedding = tensors.get(HEAD), tensors.get(found.name_of(EMBEDDING))
    if not (description.config.tie_word_embeddings and head and embedding):
        return model
    if head.equals(embedding):
        del tensors[HEAD]
        return model
    config = replace(description.config, tie_word_embeddings=False)
    settings = description.settings | {"tie_word_embeddings": False}
    return _model_for(description._replace(config=config, settings=settings), tensors)


def _read_lazily(model: CausalLM, tensors: Mapping[str, FileTensor], dtype: DType | None) -> None:
    state = model.state_dict()
    expected = model._naming.stored(state)
    _check(expected, tensors, model._description.family.ignored)
    sources: dict[str, _Source] = {}
    for theirs, stored in expected.items():
        column = 0
        for name, part in stored.parts.items():
            sources.setdefault(name, _Source(stored, column, [])).tensors.append(tensors[theirs])
            column += part.shape[-1]
    for name, source in sources.items():
        if isinstance(target := state[name], Parameter):
            dtypes = {tensor.dtype for tensor in source.tensors} if dtype is None else {dtype}
            _set_lazily(target, dtypes.pop() if len(dtypes) == 1 else as_dtype("float32"), source.shard)
        else:
            target.assign(source.shard(target))


def _check(expected: Mapping[str, Stored], tensors: Mapping[str, FileTensor], ignored: tuple[str, ...]) -> None:
    unused = re.compile("|".join(rf"(.*\.)?(?:{pattern})" for pattern in ignored))
    present = {name for name in tensors if name in expected or not unused.fullmatch(name)}
    if odd := [f"{name} ({tensors[name].dtype_name})" for name in present if not tensors[name].is_float]:
        raise ValueError(f"quantized weights are not implemented, and these are no floats of 16 bits: {listed(odd)}")
    differences = {"lack": expected.keys() - present, "have the surplus tensors": present - expected.keys()}
    if problems := [f"{how} {listed(names)}" for how, names in differences.items() if names]:
        raise ValueError(f"for its config, the model's files {'; and they '.join(problems)}")
    for name, stored in expected.items():
        if tensors[name].shape != stored.shape:
            raise ValueError(f"{name} has the shape {tensors[name].shape}, but the config calls for {stored.shape}")


class _Source(NamedTuple):
    """Where in the files one of the decoder's tensors is."""

    stored: Stored
    column: int  # at which it starts among those that it is joined with
    tensors: list[FileTensor]  # one, or one for each expert

    def shard(self, template: Tensor) -> Tensor:
        """This rank's block. Its memory stays in the file's order, so that reading it is a plain copy."""
        if not current_transport.get().is_real:  # a dry run, which only counts the memory
            return filled(0)(template)
        box, block = template._tiling.box_of(get_rank()), None
        if box is not None:
            start = self.stored.turned((*box.start[:-1], box.start[-1] + self.column))
            block = np.empty(self.stored.turned(box.shape), template.dtype)
            if self.stored.expert is None:
                self.tensors[0].read_into(block, start)
            else:
                for tensor, matrix in zip(self.tensors[start[0] :], block, strict=False):
                    tensor.read_into(matrix, start[1:])
            block = block.mT if self.stored.transposed else block
        return from_piece(Piece(block, template._tiling, template.dtype))


def _set_lazily(parameter: Tensor, dtype: DType, initializer: Initializer) -> None:
    hold_copy(parameter, Parameter._lazy(parameter._tiling, dtype, initializer), parameter._tiling)

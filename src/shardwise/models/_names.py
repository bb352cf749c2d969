"""Which of the decoder's tensors make up each tensor of a family's files. Loading and saving both go by this."""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from shardwise.core.tensor._tensor import Tensor
from shardwise.dist.layout.tiling import Shape
from shardwise.models._family import Family

HEAD, EMBEDDING = "lm_head.weight", "embed_tokens.weight"


class Stored(NamedTuple):
    """One tensor of a file."""

    parts: dict[str, Tensor]  # the decoder's tensors by name, which are joined along their last dimension
    transposed: bool  # whether the last two dimensions are then exchanged
    expert: int | None  # if it is only one expert's slice of them

    @property
    def shape(self) -> Shape:
        shapes = [part.shape[self.expert is not None :] for part in self.parts.values()]
        return self.turned((*shapes[0][:-1], sum(shape[-1] for shape in shapes)))

    def turned(self, lengths: Shape) -> Shape:
        """A shape or an index, from the decoder's order of dimensions to the file's or back."""
        return (*lengths[:-2], lengths[-1], lengths[-2]) if self.transposed else lengths


class Naming(NamedTuple):
    """One of the ways in which a family's files name their tensors."""

    names: Mapping[str, str]
    prefix: str
    transposed: bool

    @staticmethod
    def of(family: Family, fused: bool = False, bare: bool = False) -> "Naming":
        names = {**family.names, **family.fused_names} if fused else family.names
        return Naming(names, "" if bare else family.prefix, family.transposed)

    def stored(self, state: Mapping[str, Tensor]) -> dict[str, Stored]:
        groups: dict[str, list[tuple[int, str]]] = {}
        for name in state:
            theirs, order = self._translated(name)
            groups.setdefault(theirs, []).append((order, name))
        found = {}
        for theirs, members in groups.items():
            parts = {name: state[name] for _, name in sorted(members)}
            name, first = next(iter(parts.items()))
            transposed = first.ndim > 1 and (name == HEAD or (self.transposed and name.startswith("layers.")))
            for expert in range(len(first)) if "{expert}" in theirs else [None]:
                found[theirs.format(expert=expert)] = Stored(parts, transposed, expert)
        return found

    def name_of(self, name: str) -> str:
        """The files' name for a tensor or a module of the decoder."""
        return self._translated(name)[0]

    def _translated(self, name: str) -> tuple[str, int]:
        """Also the place in the table of the entry that applies."""
        above = "" if name == HEAD else self.prefix
        if layer := re.fullmatch(r"layers\.(\d+)\.(.*)", name):
            above, name = f"{above}{self.names.get('layers', 'layers')}.{layer[1]}.", layer[2]
        key = max((key for key in self.names if f"{name}.".startswith(f"{key}.")), key=len, default=None)
        if key is None:
            return above + name, 0
        return above + self.names[key] + name.removeprefix(key), list(self.names).index(key)


def naming_in(found: Collection[str], family: Family, state: Mapping[str, Tensor]) -> Naming:
    """The naming that accounts for most of the names `found` in a model's files."""
    namings = [Naming.of(family, fused, bare) for bare in (False, True) for fused in (False, True)]
    return max(namings, key=lambda naming: sum(naming.name_of(name).format(expert=0) in found for name in state))


def listed(names: Collection[str]) -> str:
    """A few of them, for a message."""
    return ", ".join(sorted(names)[:5]) + f" and {len(names) - 5} more" * (len(names) > 5)

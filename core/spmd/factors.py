"""SPMD rules as data: named factors relate the dimensions of an op's tensors, with no mention of a mesh."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from shardwise.core.opdef.schema import Names, Schema, split_names
from shardwise.dist.layout.tiling import DimOffsets, Shape


class Scaled(NamedTuple):
    """A dimension with `scale` consecutive entries for each entry of a factor, as when reshape merges dimensions."""

    factor: str
    scale: int = 1

    def __str__(self) -> str:
        return f"{self.scale}*{self.factor}"

    def dim_offsets(self, factor_offsets: DimOffsets, length: int) -> DimOffsets:
        return factor_offsets if self.scale == 1 else tuple(edge * self.scale for edge in factor_offsets)


class Window(NamedTuple):
    """A dimension that holds the entries `start::step` of a factor, for as long as it lasts."""

    factor: str
    start: int
    step: int

    def __str__(self) -> str:
        return f"{self.factor}[{self.start}::{self.step}]"

    def dim_offsets(self, factor_offsets: DimOffsets, length: int) -> DimOffsets:
        # [1::2] of ten entries with shard offsets 0 4 8 10 has the offsets 0 2 4 5.
        return tuple(min(max(-((self.start - edge) // self.step), 0), length) for edge in factor_offsets)


Dim = Scaled | Window | None
Term = Sequence[str | Scaled | Window]


class Factors:
    """How an op may be split, such as `Factors("... m k, k n -> ... m n", summed="k", linear="x | y")`.

    The equation has a term for each tensor parameter and each output, naming the factor of each dimension. A term
    serves every entry of a list. `...` is any leading dimensions, matched from the right; a dimension of length 1
    broadcasts; `_` is a dimension that is never split, and `*` a whole term of them. A pair (inputs, outputs) of
    lists of terms may stand for the string. Factors are free to be split unless an argument names them.

    Args:
        whole: Factors that are never split.
        summed: Factors that, when split, leave the outputs that lack them Partial.
        pinned: Factors that stay split exactly as in the first operand that has them. Several may share a mesh axis.
        each: Factors that are separate for each position in the lists, whose entries may then differ in shape and
            keep their layouts.
        linear: Groups of parameters, separated by "|", in which the op is jointly linear, so that a partial sum may
            pass through.
        added: Parameters that are added to the result, like a bias, and so are counted on one rank only whenever the
            result is Partial.
        termwise: Parameters that are updated a term at a time, so that each keeps any partial sum. The outputs
            combine over those axes.
        combine: With "max", "min" or "prod", a split `summed` factor is all-reduced that way instead.
    """

    def __init__(
        self,
        equation: str | tuple[Sequence[Term], Sequence[Term]],
        *,
        whole: Names = (),
        summed: Names = (),
        pinned: Names = (),
        each: Names = (),
        linear: str = "",
        added: Names = (),
        termwise: Names = (),
        combine: str = "sum",
    ) -> None:
        if isinstance(equation, str):
            sides: Sequence[Any] = [[term.split() for term in side.split(",")] for side in equation.split("->")]
        else:
            sides = equation
        self._sides = [[tuple(term) for term in side] for side in sides]
        self.inputs, self.outputs = self._sides[0], self._sides[-1]
        self.whole, self.summed, self.pinned = split_names(whole), split_names(summed), split_names(pinned)
        self.each, self.added, self.combine = split_names(each), split_names(added), combine
        self.termwise = split_names(termwise)
        self.linear = tuple(tuple(group.split()) for group in linear.split("|") if group.strip())
        self._terms: dict[Schema, dict[str, Term]] = {}

    def __repr__(self) -> str:
        sides = (", ".join(" ".join(map(str, term)) for term in side) for side in self._sides)
        listed = ("whole", "summed", "pinned", "each", "added", "termwise")
        options = {name: " ".join(getattr(self, name)) for name in listed}
        options["linear"] = " | ".join(map(" ".join, self.linear))
        options["combine"] = "" if self.combine == "sum" else self.combine
        shown = "".join(f", {name}={value!r}" for name, value in options.items() if value)
        return f"Factors({' -> '.join(sides)!r}{shown})"

    def _terms_for(self, schema: Schema) -> dict[str, Term]:
        """The term of each tensor parameter and output, by name. A rule is checked here, where its op is known."""
        if (terms := self._terms.get(schema)) is None:
            terms = self._terms[schema] = self._checked_terms(schema)
        return terms

    def _checked_terms(self, schema: Schema) -> dict[str, Term]:
        outputs = [] if not schema.outputs and self.outputs == [()] else self.outputs
        if problem := self._problem(schema, outputs):
            raise schema.error("rule", f"in {self}, {problem}")
        schema.positions([*self.added, *self.termwise, *(name for group in self.linear for name in group)], "rule")
        return dict(zip(schema.tensors + schema.outputs, self.inputs + outputs, strict=True))

    def _problem(self, schema: Schema, outputs: list[Any]) -> str | None:
        if len(self._sides) != 2:
            return "write the inputs' terms, then '->', then the outputs'"
        if (len(self.inputs), len(outputs)) != (len(schema.tensors), len(schema.outputs)):
            return f"there must be a term for each of {', '.join(schema.tensors)} -> {', '.join(schema.outputs)}"
        terms = [[_factor_name(dim) for dim in term] for term in self.inputs + outputs]
        for term in terms:
            names = [name for name in term if name != "_"]
            if not all(name in ("...", "*") or name.isidentifier() for name in names):
                return "factors must be names, with spaces between them"
            if len(set(names)) < len(names) or ("*" in names and len(term) > 1):
                return "a term may use each factor, and '...', once, and '*' only alone"
        declared = (*self.whole, *self.summed, *self.pinned)
        if unknown := {*declared, *self.each}.difference(*terms):
            return f"no term has the factor {min(unknown)!r}"
        if len(set(declared)) < len(declared):
            return "a factor can be only one of whole, summed and pinned"
        read = set().union(*terms[: len(self.inputs)]) - {"_", "*"}
        for name, term in zip(schema.outputs, terms[len(self.inputs) :], strict=True):
            if lost := read.difference(declared, term):
                return f"{name} lacks the factor {min(lost)!r}; declare it summed or whole"
            if name not in schema.lists and (set(self.each) - set(self.whole)) and self.combine == "sum":
                return (
                    f"{name} would add up entries that are split differently; make it a list, or combine by max or min"
                )
        if self.termwise and (not self.each or self.linear or self.added):
            return "`termwise` is for lists whose factors are `each`, without `linear` and `added`"
        if self.combine not in ("sum", "max", "min", "prod") or (self.combine != "sum" and (self.linear or self.added)):
            return "combine must be 'sum', or without `linear` and `added`, 'max', 'min' or 'prod'"
        return None


def dims_of(term: Term, shape: Shape) -> list[Dim]:
    """One entry per dimension. `...` becomes the factors "...0", "...1" and so on, counted from its right end."""
    if tuple(term) == ("*",):
        return [None] * len(shape)
    spare = len(shape) - len(term) + 1
    if spare < 0 if "..." in term else spare != 1:
        raise ValueError(f"its rule has the term {' '.join(map(str, term))!r} for a tensor of shape {shape}")
    dims: list[Dim] = []
    for entry in term:
        if entry == "...":
            dims += [Scaled(f"...{index}") for index in reversed(range(spare))]
        else:
            dims.append(None if entry == "_" else Scaled(entry) if isinstance(entry, str) else entry)
    return dims


def declared_name(factor: str) -> str:
    """The name by which a rule refers to a factor such as "...1", or "n#2" of a list's third entry."""
    return "..." if factor.startswith("...") else factor.partition("#")[0]


def _factor_name(dim: str | Scaled | Window) -> str:
    return dim if isinstance(dim, str) else dim.factor

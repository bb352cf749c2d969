"""SPMD rules as data: named factors relate the dimensions of an op's tensors, with no mention of a mesh."""

from collections.abc import Sequence
from typing import NamedTuple

from shardwise.core.schema import Names, Schema, split_names
from shardwise.dist.layout import Edges, Shape


class Scaled(NamedTuple):
    """A dimension with `scale` consecutive entries for each entry of a factor, as when reshape merges dimensions."""

    factor: str
    scale: int = 1

    def edges(self, factor_edges: Edges, length: int) -> Edges:
        return factor_edges if self.scale == 1 else tuple(edge * self.scale for edge in factor_edges)


class Window(NamedTuple):
    """A dimension that holds the entries `start::step` of a factor, for as long as it lasts."""

    factor: str
    start: int
    step: int

    def edges(self, factor_edges: Edges, length: int) -> Edges:
        # [1::2] of ten entries cut at 0 4 8 10 is cut at 0 2 4 5.
        return tuple(min(max(-((self.start - edge) // self.step), 0), length) for edge in factor_edges)


Dim = Scaled | Window | None
Term = Sequence[str | Scaled | Window]


class Factors:
    """How an op may be split, such as `Factors("... m k, k n -> ... m n", summed="k", linear="x | y")`.

    The equation has a term for each tensor parameter and each output, naming the factor of each dimension. A term
    serves every entry of a list. `...` is any leading dimensions, matched from the right; a dimension of length 1
    broadcasts; `_` is a dimension that is never split, and `*` a whole term of them. A pair (inputs, outputs) of
    lists of terms may stand for the string. Factors are free to be split unless they are named here:

    whole:   never split.
    summed:  splitting one leaves the outputs that lack it Partial; or with `combine` "max" or "min", all-reduced.
    pinned:  stays split exactly as in the first operand that has it. Several may share a mesh axis.

    These name parameters:

    linear:  groups, separated by "|", in which the op is jointly linear, so that a pending sum may pass through.
    added:   added to the result, like a bias, so counted on one rank only whenever the result is Partial.
    """

    def __init__(
        self,
        equation: str | tuple[Sequence[Term], Sequence[Term]],
        *,
        whole: Names = (),
        summed: Names = (),
        pinned: Names = (),
        linear: str = "",
        added: Names = (),
        combine: str = "sum",
    ) -> None:
        if isinstance(equation, str):
            if equation.count("->") != 1:
                raise ValueError(f"Factors({equation!r}): write the inputs' terms, then '->', then the outputs'")
            left, right = ([term.split() for term in side.split(",")] for side in equation.split("->"))
            equation = (left, right)
        self.inputs, self.outputs = ([tuple(term) for term in side] for side in equation)
        self.whole, self.summed, self.pinned = split_names(whole), split_names(summed), split_names(pinned)
        self.added, self.combine = split_names(added), combine
        self.linear = tuple(tuple(group.split()) for group in linear.split("|") if group.strip())
        self._check_factors()

    def __repr__(self) -> str:
        sides = (", ".join(" ".join(map(str, term)) for term in side) for side in (self.inputs, self.outputs))
        options = {name: " ".join(getattr(self, name)) for name in ("whole", "summed", "pinned", "added")}
        options["linear"] = " | ".join(map(" ".join, self.linear))
        options["combine"] = "" if self.combine == "sum" else self.combine
        shown = "".join(f", {name}={value!r}" for name, value in options.items() if value)
        return f"Factors({' -> '.join(sides)!r}{shown})"

    def terms_for(self, schema: Schema) -> dict[str, Term]:
        """The term of each tensor parameter and output, by name."""
        outputs = [] if not schema.outputs and self.outputs == [()] else self.outputs
        if (len(self.inputs), len(outputs)) != (len(schema.tensors), len(schema.outputs)):
            raise TypeError(f"op {schema.name}: {self} needs a term for each of {schema.tensors} -> {schema.outputs}")
        schema.positions([name for group in self.linear for name in group], "the rule's linear")
        schema.positions(self.added, "the rule's added")
        return dict(zip(schema.tensors + schema.outputs, self.inputs + outputs, strict=True))

    def _check_factors(self) -> None:
        for term in self.inputs + self.outputs:
            names = [name for name in map(_factor_name, term) if name != "_"]
            if len(set(names)) < len(names) or ("*" in names and len(term) > 1):
                raise ValueError(f"{self}: a term may use each factor, and '...', once, and '*' only alone")
        read = {_factor_name(dim) for term in self.inputs for dim in term} - {"_", "*"}
        declared = {*self.whole, *self.summed, *self.pinned}
        if unknown := declared - read - {_factor_name(dim) for term in self.outputs for dim in term}:
            raise ValueError(f"{self}: no term has the factor {min(unknown)!r}")
        for term in self.outputs if self.outputs != [()] or declared else ():
            if lost := read - declared - set(map(_factor_name, term)):
                raise ValueError(f"{self}: an output lacks the factor {min(lost)!r}; declare it summed or whole")
        if self.combine not in ("sum", "max", "min") or (self.combine != "sum" and self.linear):
            raise ValueError(f"{self}: combine is 'sum', or without `linear`, 'max' or 'min'")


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
    """The name by which a rule refers to a factor that `dims_of` returned."""
    return "..." if factor.startswith("...") else factor


def _factor_name(dim: str | Scaled | Window) -> str:
    return dim if isinstance(dim, str) else dim.factor

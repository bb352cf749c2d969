"""An op's signature, read from the annotations of the function that declares it."""

import collections
import collections.abc
import enum
import inspect
import types
import typing
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from shardwise.dist.layout import Piece

REQUIRED = inspect.Parameter.empty
MAX_VALUES = 64  # parameters and outputs together: the dispatcher keeps one bit for each

Names = str | Iterable[str]

_NUMBERS: dict[type, Any] = {
    int: (int, np.integer),
    float: (int, float, np.integer, np.floating),
    bool: (bool, np.bool_),
}


class Kind(enum.Enum):
    ATTRIBUTE = enum.auto()
    TENSOR = enum.auto()
    LIST = enum.auto()


class Parameter(NamedTuple):
    name: str
    kind: Kind
    annotation: Any
    default: Any
    accepts: Callable[[Any], bool]


class Schema:
    """Parameters annotated `operand_type`, or a list of it, are tensors; the rest are attributes.

    The function returns one value, a list, a NamedTuple of those, or None if the op only updates its arguments.
    """

    def __init__(self, function: Callable[..., Any], operand_type: type, updates: Names = ()) -> None:
        self.name = function.__name__
        self.signature = inspect.signature(function, eval_str=True)
        declared = self.signature.parameters.values()
        if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) or p.annotation is REQUIRED for p in declared):
            raise TypeError(f"op {self.name}: annotate every parameter, and use no *args or **kwargs")
        self.parameters = tuple(
            Parameter(p.name, _kind(p.annotation, operand_type), p.annotation, p.default, _acceptor(p.annotation))
            for p in declared
        )
        self.names = tuple(self.signature.parameters)
        self.tensors = tuple(p.name for p in self.parameters if p.kind is not Kind.ATTRIBUTE)
        self.positional = sum(p.kind is not p.KEYWORD_ONLY for p in declared)
        self.updated = self.positions(updates, "updates")
        returns = self.signature.return_annotation
        several = hasattr(returns, "_fields") and returns is not Piece
        self.outputs: tuple[str, ...] = returns._fields if several else () if returns is None else ("out",)
        results = [f"{self.names[position]}_out" for position in self.updated] + list(self.outputs)
        if not results or len(self.names + self.outputs) > MAX_VALUES or {*self.names} & {*self.outputs}:
            raise TypeError(
                f"op {self.name}: it needs a result, and at most {MAX_VALUES} distinctly named parameters and outputs"
            )
        named_tuple: Any = collections.namedtuple
        self.result_type = named_tuple(f"{self.name}_result", results) if len(results) > 1 else None

    def positions(self, names: Names, field: str) -> tuple[int, ...]:
        """Where the tensor parameters that a declaration's `field` names stand."""
        for name in split_names(names):
            if name not in self.tensors:
                raise TypeError(f"op {self.name}: {field} names {name!r}, which is not among {self.tensors}")
        return tuple(self.names.index(name) for name in split_names(names))

    def check_types(self, values: Sequence[Any]) -> None:
        for parameter, value in zip(self.parameters, values, strict=True):
            if parameter.kind is Kind.ATTRIBUTE:
                if not parameter.accepts(value):
                    raise TypeError(f"{parameter.name} must be {inspect.formatannotation(parameter.annotation)}")
            elif value is None and not parameter.accepts(None):
                raise TypeError(f"{parameter.name} must be a tensor, not None")

    def reject_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> NoReturn:
        try:
            self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.name}({', '.join(self.names)}): {error}") from None
        raise AssertionError("the dispatcher rejected a call that fits the signature")

    def operands(self, values: Sequence[Any]) -> Iterator[tuple[str, Any]]:
        """Each tensor argument with its parameter's name: lists are spread out, and absent ones left out."""
        for parameter, value in zip(self.parameters, values, strict=True):
            if parameter.kind is not Kind.ATTRIBUTE and value is not None:
                for item in value if parameter.kind is Kind.LIST else [value]:
                    yield parameter.name, item

    def replace_operands(self, values: Sequence[Any], replacements: Iterable[Any]) -> list[Any]:
        """`values`, with one of `replacements` in place of each operand."""
        supply, replaced = iter(replacements), list(values)
        for position, (parameter, value) in enumerate(zip(self.parameters, values, strict=True)):
            if parameter.kind is not Kind.ATTRIBUTE and value is not None:
                replaced[position] = [next(supply) for _ in value] if parameter.kind is Kind.LIST else next(supply)
        return replaced

    def call(self, function: Callable[..., Any], values: Sequence[Any]) -> Any:
        """Call a function that has this signature."""
        if self.positional == len(values):
            return function(*values)
        by_name = zip(self.names[self.positional :], values[self.positional :], strict=True)
        return function(*values[: self.positional], **dict(by_name))

    def spread(self, returned: Any) -> tuple[list[tuple[str, Any]], tuple[int | None, ...] | None]:
        """Each returned item with its output's name; and the outputs' lengths, if any of them is a list."""
        if len(self.outputs) == 1 and not isinstance(returned, list):
            return [(self.outputs[0], returned)], None
        groups = list(returned) if len(self.outputs) > 1 else [returned][: len(self.outputs)]
        lengths = tuple(len(group) if isinstance(group, list) else None for group in groups)
        items = [
            (name, item)
            for name, group in zip(self.outputs, groups, strict=True)
            for item in (group if isinstance(group, list) else [group])
        ]
        return items, (None if set(lengths) <= {None} else lengths)


def mask_of(positions: Iterable[int]) -> int:
    return sum(1 << position for position in set(positions))


def split_names(names: Names) -> tuple[str, ...]:
    return tuple(names.split() if isinstance(names, str) else names)


def _alternatives(annotation: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation) if is_union else (annotation,)


def _kind(annotation: Any, operand_type: type) -> Kind:
    options = _alternatives(annotation)
    if operand_type in options:
        return Kind.TENSOR
    return Kind.LIST if any(typing.get_args(option) == (operand_type,) for option in options) else Kind.ATTRIBUTE


def _acceptor(annotation: Any) -> Callable[[Any], bool]:
    """A test of whether a value fits an annotation, as far as that is made of classes, literals and sequences."""
    if len(options := _alternatives(annotation)) > 1:
        tests = [_acceptor(option) for option in options]
        return lambda value: any([test(value) for test in tests])  # noqa: C419  (a list is faster)
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Literal:
        return arguments.__contains__
    if origin in (tuple, list, collections.abc.Sequence):
        test = _acceptor(arguments[0])
        return lambda value: isinstance(value, (tuple, list)) and all(map(test, value))
    accepted = object if annotation is Any or origin else _NUMBERS.get(annotation, annotation)
    return lambda value: isinstance(value, accepted)

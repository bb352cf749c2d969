"""An op's signature, read from the annotations of the function that declares it."""

import collections
import collections.abc
import enum
import functools
import inspect
import types
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from shardwise.core.tensor.spellings import keyword_hint
from shardwise.dist.layout.tiling import Piece

REQUIRED = inspect.Parameter.empty
MAX_VALUES = 64  # parameters and outputs together: the dispatcher keeps one bit for each

Names = str | Iterable[str]
# For each output: its length if it is a list, ABSENT, or else None. None as a whole stands for all None.
Lengths = tuple[int | None, ...] | None
ABSENT = -1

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


class DeclarationError(TypeError):
    """A fault in how an op is declared."""


class Schema:
    """Parameters annotated `operand_type`, or a list of it, are tensors, and optional with `| None`.

    The rest are attributes. The function returns one value, a list, a NamedTuple of those, or None if the op only
    updates its arguments. A lone output is named `out`, or `result` if a parameter has that name.
    """

    def __init__(self, function: Callable[..., Any], operand_type: type, updates: Names = ()) -> None:
        self.name, self.module = function.__name__, function.__module__
        self.signature = inspect.signature(function, eval_str=True)
        self.parameters = tuple(self._parameter(p, operand_type) for p in self.signature.parameters.values())
        self.names = tuple(self.signature.parameters)
        self.tensors = tuple(p.name for p in self.parameters if p.kind is not Kind.ATTRIBUTE)
        self.positional = sum(p.kind is not p.KEYWORD_ONLY for p in self.signature.parameters.values())
        self.updated = tuple(sorted(set(self.positions(updates, "updates"))))

        returns = self.signature.return_annotation
        if hasattr(returns, "_fields") and returns is not Piece:
            outputs = {name: typing.get_type_hints(returns).get(name) for name in returns._fields}
        elif returns is None or (returns is REQUIRED and self.updated):
            outputs = {}
        else:
            outputs = {"result" if "out" in self.names else "out": returns}
        self.outputs = tuple(outputs)
        renamed = updates if isinstance(updates, Mapping) else {}
        self.results = (*(renamed.get(self.names[p], f"{self.names[p]}_out") for p in self.updated), *self.outputs)
        self.lists = {p.name for p in self.parameters if p.kind is Kind.LIST}
        self.lists |= {name for name, annotation in outputs.items() if _kind(annotation, operand_type) is Kind.LIST}
        everything = (*self.names, *self.results, "boxes")
        if not self.results or len(everything) > MAX_VALUES or len(set(everything)) < len(everything):
            raise self.error(
                "signature",
                f"it needs a result, and under {MAX_VALUES} distinct names other than `boxes`: {everything}",
            )
        named_tuple: Any = collections.namedtuple
        self.result_type = named_tuple(f"{self.name}_result", self.results) if len(self.results) > 1 else None

    def error(self, field: str, problem: str) -> DeclarationError:
        return DeclarationError(f"op {self.name} of {self.module}: {field}: {problem}")

    def positions(self, names: Names, field: str) -> tuple[int, ...]:
        """Where the tensor parameters that a declaration's `field` names stand."""
        for name in split_names(names):
            if name not in self.tensors:
                raise self.error(field, f"{name!r} is not one of the tensor parameters, {self.tensors}")
        return tuple(self.names.index(name) for name in split_names(names))

    def require_parameters(self, field: str, function: Any, *accepted: tuple[str, ...]) -> tuple[str, ...]:
        """The names of the parameters of a function that belongs to this op, once they are known to be right."""
        if not callable(function):
            raise self.error(field, f"{function!r} is not a function")
        # numba's dispatchers, and its CUDA simulator's, keep the function that they compile.
        found = tuple(inspect.signature(getattr(function, "py_func", getattr(function, "fn", function))).parameters)
        if found not in accepted:
            raise self.error(field, f"its parameters must be ({', '.join(accepted[0])}), not ({', '.join(found)})")
        return found

    def _parameter(self, declared: inspect.Parameter, operand_type: type) -> Parameter:
        name, annotation, default = declared.name, declared.annotation, declared.default
        if declared.kind in (declared.VAR_POSITIONAL, declared.VAR_KEYWORD) or annotation is REQUIRED:
            raise self.error("signature", f"{name} needs a type annotation, and may not be *args or **kwargs")
        parameter = Parameter(name, _kind(annotation, operand_type), annotation, default, _acceptor(annotation))
        checkable = default is None or (default is not REQUIRED and parameter.kind is Kind.ATTRIBUTE)
        if checkable and not parameter.accepts(default):
            raise self.error("signature", f"the default of {name} is not a {inspect.formatannotation(annotation)}")
        return parameter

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
            hint = keyword_hint(kwargs, self.names)
            raise TypeError(f"{self.name}({', '.join(self.names)}): {error}{hint}") from None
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

    def spread(self, returned: Any) -> tuple[list[tuple[str, Any]], Lengths]:
        """Each returned item with its output's name, and how to group them again."""
        if len(self.outputs) == 1 and getattr(returned, "_fields", None) == self.outputs:
            (returned,) = returned
        if len(self.outputs) == 1 and returned is not None and not isinstance(returned, list):
            return [(self.outputs[0], returned)], None
        groups = returned if len(self.outputs) > 1 else [returned][: len(self.outputs)]
        if not isinstance(groups, tuple | list) or len(groups) != len(self.outputs):
            raise TypeError(f"it must return a tuple of {self.outputs}, and returned {returned!r}")
        items = [
            (name, item)
            for name, group in zip(self.outputs, groups, strict=True)
            for item in (group if isinstance(group, list) else [] if group is None else [group])
        ]
        lengths = tuple(map(length_of, groups))
        return items, (None if set(lengths) <= {None} else lengths)


def length_of(group: Any) -> int | None:
    return ABSENT if group is None else len(group) if isinstance(group, list) else None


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
        return functools.reduce(lambda first, second: lambda value: first(value) or second(value), tests)
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Literal:
        return arguments.__contains__
    if origin in (tuple, list, collections.abc.Sequence):
        test = _acceptor(arguments[0])
        return lambda value: isinstance(value, (tuple, list)) and all(map(test, value))
    accepted = object if annotation is Any or origin else _NUMBERS.get(annotation, annotation)
    return lambda value: isinstance(value, accepted)

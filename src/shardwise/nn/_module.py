"""Modules: objects whose Parameter and Module attributes form a tree."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self, TypeVar

from numpy.typing import DTypeLike

from shardwise.core._tensor import Tensor
from shardwise.core.dtypes import as_dtype, is_float
from shardwise.core.errors import naming
from shardwise.core.parameter import Parameter, convert
from shardwise.core.state import assign_all
from shardwise.dist.devices import checked_device
from shardwise.dist.mesh import ProcessMesh

Member = TypeVar("Member")


class Module:
    """The base of models and layers. Assign Parameters and other Modules as attributes, and define `forward`."""

    training = True
    _placed_on: ProcessMesh | None = None  # by `shard_layer`; a pipeline runs the module there

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        old = vars(self).get(name)
        if isinstance(old, Parameter) and isinstance(value, Tensor):
            if not isinstance(value, Parameter):
                raise TypeError(
                    f"{type(self).__name__}.{name} is a Parameter, and a plain tensor in its place would not be "
                    f"trained; change its value with assign(), or its layout with shard_layer()"
                )
            old._superseded = value._placed_from is not None and value._placed_from() is old
            value._superseded = False
        super().__setattr__(name, value)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define forward()")

    def named_modules(self) -> Iterator[tuple[str, "Module"]]:
        """This module, named "", and all below it. One that is shared appears once, under its first name."""
        return _distinct([("", self), *self._members(Module)])

    def modules(self) -> Iterator["Module"]:
        return (module for _, module in self.named_modules())

    def named_parameters(self) -> Iterator[tuple[str, Parameter]]:
        """Each parameter with its dotted name. One that is shared appears once, under its first name."""
        return _distinct(self._members(Parameter))

    def parameters(self) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters())

    def state_dict(self) -> dict[str, Tensor]:
        """The live parameters, not copies, under all their names."""
        return dict(self._members(Parameter))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Overwrite each parameter with an array or tensor, keeping its layout. On an error nothing has changed."""
        with naming(f"{type(self).__name__}.load_state_dict"):
            assign_all(self.state_dict(), state)

    def zero_grad(self) -> None:
        for parameter in self.parameters():
            parameter.grad = None

    def train(self, mode: bool = True) -> Self:
        for module in self.modules():
            module.training = mode
        return self

    def eval(self) -> Self:
        return self.train(False)

    def to(self, device: str | DTypeLike | None = None, dtype: DTypeLike | None = None) -> Self:
        """Move to a device, or convert the float parameters to a dtype, which may also be given first."""
        with naming(f"{type(self).__name__}.to", device=device, dtype=dtype):
            if device is not None and not (isinstance(device, str) and "float" not in device):
                device, dtype = None, device
            if dtype is not None and not is_float(as_dtype(dtype)):
                raise TypeError("parameters can be converted only to a float dtype")
            target = None if device is None else checked_device(device)
            for parameter in self.parameters():
                converts = dtype is not None and is_float(parameter.dtype)
                if converts or target not in (None, parameter.device):
                    convert(parameter, as_dtype(dtype) if converts else parameter.dtype, target or parameter.device)
        return self

    def __repr__(self) -> str:
        shown = [
            f"{name}: {value._spec if isinstance(value, Parameter) else value}".replace("\n", "\n  ")
            for name, value in vars(self).items()
            if isinstance(value, Parameter | Module)
        ]
        return f"{type(self).__name__}(" + "".join(f"\n  {line}" for line in shown) + "\n" * bool(shown) + ")"

    def _members(self, kind: type[Member], prefix: str = "", above: tuple[int, ...] = ()) -> list[tuple[str, Member]]:
        """Everything of one kind in the tree, under each of its names. A reference back up the tree is skipped."""
        found, above = [], (*above, id(self))
        for name, value in vars(self).items():
            if id(value) not in above:
                if isinstance(value, kind):
                    found.append((prefix + name, value))
                if isinstance(value, Module):
                    found += value._members(kind, f"{prefix}{name}.", above)
        return found


class ModuleList(Module):
    """Modules in a list, named by position. A plain Python list would hide their parameters."""

    def __init__(self, modules: Iterable[Module] = ()) -> None:
        self._length = 0
        self.extend(modules)

    def append(self, module: Module) -> Self:
        self._put(self._length, module)
        self._length += 1
        return self

    def extend(self, modules: Iterable[Module]) -> Self:
        for module in modules:
            self.append(module)
        return self

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Module]:
        return (getattr(self, str(position)) for position in range(self._length))

    def __getitem__(self, index: int | slice) -> Any:
        chosen = list(self)[index]
        return self._holding(chosen) if isinstance(chosen, list) else chosen

    def __setitem__(self, index: int, module: Module) -> None:
        self._put(range(self._length)[index], module)

    def _put(self, position: int, module: Module) -> None:
        if not isinstance(module, Module):
            raise TypeError(f"{type(self).__name__} holds only Modules, got {type(module).__name__}")
        setattr(self, str(position), module)

    def _holding(self, modules: list[Module]) -> "ModuleList":
        return ModuleList(modules)


class Sequential(ModuleList):
    """Modules applied one after another."""

    def __init__(self, *modules: Module) -> None:
        super().__init__(modules)

    def forward(self, x: Any) -> Any:
        for module in self:
            x = module(x)
        return x

    def _holding(self, modules: list[Module]) -> "Sequential":
        return Sequential(*modules)


def _distinct(named: Iterable[tuple[str, Member]]) -> Iterator[tuple[str, Member]]:
    first: dict[int, tuple[str, Member]] = {}
    for name, member in named:
        first.setdefault(id(member), (name, member))
    return iter(first.values())

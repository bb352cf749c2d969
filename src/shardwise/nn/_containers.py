"""Modules that hold other modules."""

from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, Self

from shardwise.core.errors import naming
from shardwise.nn._module import Module

NamedModules = Mapping[str, Module] | Iterable[tuple[str, Module]]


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
        _require_module(self, module)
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


class ModuleDict(Module):
    """Modules by name, in the order of their insertion. A plain Python dict would hide their parameters."""

    def __init__(self, modules: NamedModules | None = None) -> None:
        self.update(modules or {})

    def update(self, modules: NamedModules) -> None:
        for name, module in dict(modules).items():
            self[name] = module

    def keys(self) -> KeysView[str]:
        return self._entries().keys()

    def values(self) -> ValuesView[Module]:
        return self._entries().values()

    def items(self) -> ItemsView[str, Module]:
        return self._entries().items()

    def pop(self, name: str) -> Module:
        module = self[name]
        delattr(self, name)
        return module

    def clear(self) -> None:
        for name in self:
            delattr(self, name)

    def __len__(self) -> int:
        return len(self._entries())

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries())

    def __contains__(self, name: object) -> bool:
        return name in self._entries()

    def __getitem__(self, name: str) -> Any:
        return self._entries()[name]

    def __setitem__(self, name: str, module: Module) -> None:
        _require_module(self, module)
        with naming(type(self).__name__, name=name):
            self._require_free(name, replaces=name in self)
        setattr(self, name, module)

    def __delitem__(self, name: str) -> None:
        self.pop(name)

    def _entries(self) -> dict[str, Module]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Module)}


def _require_module(container: Module, module: Module) -> None:
    if not isinstance(module, Module):
        raise TypeError(f"{type(container).__name__} holds only Modules, got {type(module).__name__}")

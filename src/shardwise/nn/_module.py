"""Modules: objects whose Parameter and Module attributes form a tree."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from shardwise.core.autograd.undo_log import note_change
from shardwise.core.errors import describe, naming
from shardwise.core.tensor._tensor import Tensor
from shardwise.core.tensor.dtypes import as_dtype, is_float
from shardwise.core.tensor.parameter import Parameter, convert, live_modules
from shardwise.core.tensor.state import assign_all
from shardwise.dist.devices import checked_device
from shardwise.dist.layout.mesh import ProcessMesh
from shardwise.nn._pytorch_names import with_hints

Member = TypeVar("Member")


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


@with_hints
class Module:
    """The base of models and layers. Assign Parameters and other Modules as attributes, and define `forward`."""

    training = True
    _placed_on: ProcessMesh | None = None  # by `shard_layer`; a pipeline runs the module there
    _buffer_names: Mapping[str, bool] = {}  # whether each is persistent. Never changed in place, since copies share it
    _fixed_dtypes: tuple[str, ...] = ()  # the buffers that `to` does not convert
    _call_through: Callable[..., Any] | None = None  # what calls `forward`, if a plan recomputes this module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._call_through is not None:
            return self._call_through(self, *args, **kwargs)
        return self.forward(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        old: Any = vars(self).get(name)
        if isinstance(old, Parameter) and isinstance(value, Tensor | np.ndarray):
            if not isinstance(value, Parameter):
                raise TypeError(
                    f"{type(self).__name__}.{name} is a Parameter, and a plain tensor in its place would not be "
                    f"trained; change its value with assign(), or its layout with shard_layer()"
                )
            old._superseded = value._placed_from is not None and value._placed_from() is old
            value._superseded = False
        if isinstance(value, Parameter | Module):
            live_modules[id(self)] = self
            self._unregister_buffer(name)
        elif name in self._buffer_names and not isinstance(value, Tensor | None):
            raise TypeError(
                f"{type(self).__name__}.{name} is a buffer, so it takes a tensor or None, not {describe(value)}; "
                f"convert that with tensor(), or use assign()"
            )
        elif name in self._buffer_names and _is_update(value, old):
            value = value._resharded(
                old._tiling
            )  # a pipeline's other ranks still have the old layout, and save with it
        if name in self._buffer_names and name in vars(self):
            note_change(lambda: partial(vars(self).__setitem__, name, vars(self).get(name)))
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        self._unregister_buffer(name)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        """Copying and unpickling do not go through `__setattr__`."""
        vars(self).update(attributes)
        live_modules[id(self)] = self

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define forward()")

    def named_modules(self) -> Iterator[tuple[str, "Module"]]:
        """This module, named "", and all below it. One that is shared appears once, under its first name."""
        return _distinct([("", self), *self._members(Module)])

    def modules(self) -> Iterator["Module"]:
        return (module for _, module in self.named_modules())

    def named_children(self) -> Iterator[tuple[str, "Module"]]:
        """The modules that are this one's own attributes, each once."""
        return _distinct((name, value) for name, value in vars(self).items() if isinstance(value, Module))

    def children(self) -> Iterator["Module"]:
        return (module for _, module in self.named_children())

    def get_submodule(self, target: str) -> "Module":
        """The module with a dotted name, such as "blocks.0.attention"."""
        module = self
        for name in target.split(".") if target else ():
            if not isinstance(child := getattr(module, name, None), Module):
                raise AttributeError(
                    f"{type(self).__name__}.get_submodule({target!r}): {type(module).__name__} has no module "
                    f"{name!r}; it has {list(dict(module.named_children()))}"
                )
            module = child
        return module

    def apply(self, fn: Callable[["Module"], object]) -> Self:
        """Call `fn` once on each module of the tree, children before their parent."""
        seen = set()

        def visit(module: Module) -> None:
            seen.add(id(module))
            for child in Module.children(module):
                if id(child) not in seen:
                    visit(child)
            fn(module)

        visit(self)
        return self

    def named_parameters(self) -> Iterator[tuple[str, Parameter]]:
        """Each parameter with its dotted name. One that is shared appears once, under its first name."""
        return _distinct(self._members(Parameter))

    def parameters(self) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters())

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Make an attribute that is placed, converted and, if `persistent`, saved with the module, but not trained.

        A tensor that is later assigned to the attribute is the buffer from then on. If it has a partial sum, that is
        resolved, which communicates.
        """
        with naming(f"{type(self).__name__}.register_buffer", name=name, tensor=tensor):
            self._require_free(name, replaces=name in self._buffer_names)
            if isinstance(tensor, Parameter) or not isinstance(tensor, Tensor | None):
                raise TypeError("a buffer is a plain tensor or None; make one with tensor(), or detach() a Parameter")
        self._buffer_names = {**self._buffer_names, name: bool(persistent)}
        setattr(self, name, tensor)

    def named_buffers(self) -> Iterator[tuple[str, Tensor]]:
        """Each buffer with its dotted name. One that is shared appears once, under its first name."""
        return _distinct(self._all_buffers())

    def buffers(self) -> Iterator[Tensor]:
        return (buffer for _, buffer in _distinct(self._all_buffers()))

    def state_dict(self) -> dict[str, Tensor]:
        """The parameters and present persistent buffers themselves, not copies, under all their names."""
        self._detach_buffers(lambda buffer: not buffer.is_leaf)  # only a leaf can be loaded into
        return dict([*self._members(Parameter), *self._all_buffers(only_persistent=True)])

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> IncompatibleKeys:
        """Overwrite each parameter and buffer with an array or tensor, keeping its layout. An error changes nothing.

        A tied weight needs only one of its names. Unless `strict`, keys may be missing or unexpected, and the result
        lists them as `missing_keys` and `unexpected_keys`.
        """
        with naming(f"{type(self).__name__}.load_state_dict"):
            if not isinstance(state, Mapping):
                raise TypeError(f"state must be a dict, got {describe(state)}; to read a file, use sw.load_state_dict")
            own = self.state_dict()
            targets = {name: tensor for name, tensor in own.items() if name in state}
            given = set(targets.values())
            missing = [name for name, tensor in own.items() if tensor not in given]
            unexpected = [name for name in state if name not in own]
            if strict and (missing or unexpected):
                raise ValueError(
                    f"the keys must match, unless strict=False; missing {missing}, unexpected {unexpected}"
                )
            for prefix, module in self._prefixed():
                module._check_state(state, prefix)
            assign_all(targets, {name: state[name] for name in targets})
        return IncompatibleKeys(missing, unexpected)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Unfreeze all float parameters, or with False freeze them."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad and is_float(parameter.dtype)
        return self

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
        """Move to a device, or convert float parameters and buffers to a dtype, which may also be given first."""
        with naming(f"{type(self).__name__}.to", device=device, dtype=dtype):
            if device is not None and not (isinstance(device, str) and "float" not in device):
                device, dtype = None, device
            if dtype is not None and not is_float(as_dtype(dtype)):
                raise TypeError("parameters can be converted only to a float dtype")
            target = None if device is None else checked_device(device)
            self._detach_buffers()
            fixed = {getattr(module, name) for module in self.modules() for name in module._fixed_dtypes}
            for tensor in [*self.parameters(), *Module.buffers(self)]:
                converts = dtype is not None and is_float(tensor.dtype) and tensor not in fixed
                if converts or target not in (None, tensor.device):
                    convert(tensor, as_dtype(dtype) if converts else tensor.dtype, target or tensor.device)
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

    def _prefixed(self) -> list[tuple[str, "Module"]]:
        """Each module of the tree, with each prefix that the names of its attributes get."""
        return [("", self), *((f"{name}.", module) for name, module in self._members(Module))]

    def _all_buffers(self, only_persistent: bool = False) -> list[tuple[str, Tensor]]:
        return [
            (prefix + name, buffer)
            for prefix, module in self._prefixed()
            for name, persistent in module._buffer_names.items()
            if (buffer := getattr(module, name)) is not None and (persistent or not only_persistent)
        ]

    def _detach_buffers(self, chosen: Callable[[Tensor], bool] = lambda buffer: True) -> None:
        """Swap buffers for aliases, which can change in place without touching the tensors that the user passed."""
        aliases = {buffer: buffer.detach() for buffer in Module.buffers(self) if chosen(buffer)}
        for module in self.modules():
            for name in module._buffer_names:
                if (buffer := getattr(module, name)) in aliases:
                    setattr(module, name, aliases[buffer])

    def _unregister_buffer(self, name: str) -> None:
        if name in self._buffer_names:
            self._buffer_names = {other: kept for other, kept in self._buffer_names.items() if other != name}

    def _require_free(self, name: str, replaces: bool) -> None:
        if not isinstance(name, str) or not name or "." in name:
            raise ValueError("the name must be a string, not empty and without dots")
        if not replaces and hasattr(self, name):
            raise ValueError(f"it has an attribute {name!r} already; choose another name")

    def _check_state(self, state: Mapping[str, Any], prefix: str) -> None:
        """A layer's chance to refuse the values that are about to be loaded into it."""


def _is_update(new: Tensor | None, old: Tensor | None) -> bool:
    """Whether `new` is a buffer's next value with a partial sum, as a mean over a split batch is."""
    if new is None or old is None or not new._spec.layout.partial:
        return False
    return (new.process_mesh, new.shape) == (old.process_mesh, old.shape) and new._tiling != old._tiling


def _distinct(named: Iterable[tuple[str, Member]]) -> Iterator[tuple[str, Member]]:
    first: dict[int, tuple[str, Member]] = {}
    for name, member in named:
        first.setdefault(id(member), (name, member))
    return iter(first.values())

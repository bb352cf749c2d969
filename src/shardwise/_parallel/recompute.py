"""Trading time for memory: run a function again during backward, instead of keeping what it saved.

The first run's tape stays, without its tensors, so gradients reach whatever the function read, arguments or not. The
second run's nodes are its twins, in the same order, and hand over theirs.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import numpy as np

from shardwise._functions.random import Generator, key_source
from shardwise.core.autograd.grad_mode import Snapshot, changes, in_backward, recording, region
from shardwise.core.tensor._tensor import Tensor
from shardwise.core.tensor.sparse import SparseOperand
from shardwise.dist.devices import CPU
from shardwise.dist.layout.tiling import Array
from shardwise.dist.runtime.context import setting
from shardwise.dist.runtime.world import current_transport

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Kept = tuple[list[Any], list[tuple[Tensor, int]]]  # a node's saved values, and their versions


def recompute(fn: Callable[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
    """`fn(*args, **kwargs)`, whose intermediate values are dropped, and computed again when backward needs them.

    The second run repeats the first's random draws and collectives. It must run the same ops on the same values.
    """
    if not recording.get():
        return fn(*args, **kwargs)
    given, named = [*map(_snapshot, args)], {name: _snapshot(value) for name, value in kwargs.items()}
    return _Region(functools.partial(fn, *given, **named)).run([*args, *kwargs.values()])


def _snapshot(argument: Any) -> Any:
    return argument.copy() if isinstance(argument, np.ndarray) else argument


def _fingerprints(result: Any) -> list[int]:
    """Of this rank's pieces of the tensors in `result`. Not on a GPU, which would have to be waited for."""
    if isinstance(result, dict | list | tuple):
        return [n for item in (result.values() if isinstance(result, dict) else result) for n in _fingerprints(item)]
    is_dense = isinstance(result, Tensor) and not isinstance(result, SparseOperand)
    return [result._fingerprint()] if is_dense and result.device == CPU and current_transport.get().is_real else []


def _describe(call: Any, kept: Kept) -> Any:
    """What the two runs must have in common at a node. A constant can change a gradient without changing a result."""
    return call, _fingerprints([tensor for tensor, _ in kept[1] if not tensor.requires_grad])


class _Region:
    def __init__(self, function: Callable[[], Any]) -> None:
        self.token = object()  # names this run, without keeping it alive
        self._function = function
        self._calls: list[Any] = []
        self._keys: list[Array] = []
        self._results: list[int] = []
        self._read: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._versions: dict[int, int] | None = None  # of what was read, once the first run has ended
        self._changes: list[tuple[Snapshot, Callable[[], None]]] = []  # of state, each with how to undo it
        self._twins: dict[int, Kept] | None = None

    def run(self, arguments: list[Any]) -> Any:
        draw = key_source.get()

        def draw_and_note(generator: Generator) -> Array:
            self._keys.append(draw(generator))
            return self._keys[-1]

        self._read.update({id(value): value for value in arguments if isinstance(value, Tensor)})
        with setting(region, self), setting(key_source, draw_and_note), setting(changes, self._changes):
            result = self._function()
        if (outer := changes.get()) is not None:
            outer += self._changes
        self._versions = {key: tensor._version for key, tensor in self._read.items()}
        self._results = _fingerprints(result)
        return result

    def take(self, call: Any, kept: Kept, leaves: list[Tensor]) -> Callable[[], Kept]:
        """The tape calls this for each node, and keeps the result in place of the node's tensors."""
        self._read.update({id(tensor): tensor for tensor in [*leaves, *(tensor for tensor, _ in kept[1])]})
        self._calls.append(_describe(call, kept))
        return functools.partial(self._restore, len(self._calls) - 1)

    def _restore(self, position: int) -> Kept:
        if self._twins is None:
            self._twins = dict(enumerate(self._replay()))
        return self._twins.pop(position)

    def _replay(self) -> list[Kept]:
        if self._versions is None:
            raise RuntimeError("recompute: its function may not take gradients of its own ops; do that outside it")
        for key, tensor in self._read.items():
            if tensor._version != self._versions[key]:
                raise RuntimeError(
                    f"recompute: its function read a {tensor._spec} that has since been overwritten; "
                    f"call backward() before assign() or an optimizer's step()"
                )
        second, keys = _SecondRun(), iter(self._keys)

        def draw_again(generator: Generator) -> Array:
            if (key := next(keys, None)) is None:
                raise _diverged()
            return key

        with (
            self._rewound(),
            setting(changes, None),
            setting(region, second),
            setting(key_source, draw_again),
            setting(recording, True),
            setting(in_backward, False),
        ):
            results = _fingerprints(self._function())
        if second.calls != self._calls or results != self._results:
            raise _diverged()
        self._function = _diverged  # lets go of the arguments
        return second.kept

    @contextlib.contextmanager
    def _rewound(self) -> Iterator[None]:
        """Within this block, what the first run changed, such as a running mean, is as it was before."""
        present = [snapshot() for snapshot, _ in self._changes]
        for _, undo in reversed(self._changes):
            undo()
        try:
            yield
        finally:
            for restore in present:
                restore()


class _SecondRun:
    def __init__(self) -> None:
        self.token = object()
        self.calls: list[Any] = []
        self.kept: list[Kept] = []

    def take(self, call: Any, kept: Kept, leaves: list[Tensor]) -> None:
        self.calls.append(_describe(call, kept))
        self.kept.append(kept)


def _diverged() -> RuntimeError:
    return RuntimeError(
        "recompute: its function ran other ops in backward than in forward, or on other values; until backward(), "
        "change nothing that it reads, such as train() and eval(), or a loop variable that a lambda refers to"
    )

"""Trading time for memory: run a function again during backward, instead of keeping what it saved.

The first run's tape stays, without its tensors, so gradients reach whatever the function read, arguments or not. The
second run makes the same nodes in the same order, and each hands over its tensors.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import numpy as np

from shardwise._functions.random import Generator, key_source
from shardwise.core.autograd.grad_mode import in_backward, recording
from shardwise.core.autograd.saved_tensors import Saved, saved_tensors_hook
from shardwise.core.autograd.undo_log import UndoLog, undo_log
from shardwise.core.dispatch.mode_stack import current_modes, planning_as
from shardwise.core.tensor._tensor import Tensor
from shardwise.core.tree import leaves
from shardwise.dist.devices import CPU
from shardwise.dist.layout.tiling import Array
from shardwise.dist.runtime.context import setting
from shardwise.dist.runtime.world import current_transport

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def recompute(fn: Callable[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
    """`fn(*args, **kwargs)`, whose intermediate values are dropped, and computed again when backward needs them.

    The second run repeats the first's random draws and collectives. It must run the same ops on the same values.
    """
    if not recording.get():
        return fn(*args, **kwargs)
    given, named = [*map(_snapshot, args)], {name: _snapshot(value) for name, value in kwargs.items()}
    return _FirstRun(functools.partial(fn, *given, **named)).run([*args, *kwargs.values()])


def _snapshot(argument: Any) -> Any:
    return argument.copy() if isinstance(argument, np.ndarray) else argument


def _fingerprints(result: Any) -> list[int]:
    """Of this rank's shards of the tensors in `result`. Not on a GPU, which would have to be waited for."""
    on_cpu = [leaf for leaf in leaves(result) if isinstance(leaf, Tensor) and leaf.device == CPU]
    return [tensor._fingerprint() for tensor in on_cpu] if current_transport.get().is_real else []


def _describe(call: Any, saved: Saved) -> Any:
    """What the two runs must have in common at a node. A constant can change a gradient without changing a result."""
    return call, _fingerprints([tensor for tensor, _ in saved[1] if not tensor.requires_grad])


class _FirstRun:
    """A `SavedTensorsHook` that drops what each node saves, and gets it back from a second run."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self.scope = object()
        self._function, self._modes = function, current_modes()
        self._calls: list[Any] = []
        self._keys: list[Array] = []
        self._results: list[int] = []
        self._read: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._versions: dict[int, int] | None = None  # of what was read, once the first run has ended
        self._changes: UndoLog = []
        self._recomputed: dict[int, Saved] | None = None

    def run(self, arguments: list[Any]) -> Any:
        draw = key_source.get()

        def draw_and_note(generator: Generator) -> Array:
            self._keys.append(draw(generator))
            return self._keys[-1]

        self._read.update({id(value): value for value in arguments if isinstance(value, Tensor)})
        with setting(saved_tensors_hook, self), setting(key_source, draw_and_note), setting(undo_log, self._changes):
            result = self._function()
        if (outer := undo_log.get()) is not None:
            outer += self._changes
        self._versions = {key: tensor._version for key, tensor in self._read.items()}
        self._results = _fingerprints(result)
        return result

    def pack(self, call: Any, saved: Saved, inputs: list[Tensor]) -> Callable[[], Saved]:
        self._read.update({id(tensor): tensor for tensor in [*inputs, *(tensor for tensor, _ in saved[1])]})
        self._calls.append(_describe(call, saved))
        return functools.partial(self._unpack, len(self._calls) - 1)

    def _unpack(self, position: int) -> Saved:
        if self._recomputed is None:
            self._recomputed = dict(enumerate(self._replay()))
        return self._recomputed.pop(position)

    def _replay(self) -> list[Saved]:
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
            planning_as(self._modes),
            setting(undo_log, None),
            setting(saved_tensors_hook, second),
            setting(key_source, draw_again),
            setting(recording, True),
            setting(in_backward, False),
        ):
            results = _fingerprints(self._function())
        if second.calls != self._calls or results != self._results:
            raise _diverged()
        self._function, self._changes = _diverged, []  # lets go of the arguments, and of the earlier state
        return second.saved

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
    """A `SavedTensorsHook` that collects what each node saves."""

    def __init__(self) -> None:
        self.scope = object()
        self.calls: list[Any] = []
        self.saved: list[Saved] = []

    def pack(self, call: Any, saved: Saved, inputs: list[Tensor]) -> None:
        self.calls.append(_describe(call, saved))
        self.saved.append(saved)


def _diverged() -> RuntimeError:
    return RuntimeError(
        "recompute: its function ran other ops in backward than in forward, or on other values; until backward(), "
        "change nothing that it reads, such as train() and eval(), or a loop variable that a lambda refers to"
    )

"""Random draws within the user's experts, the same on any layout.

The layout decides which of an expert's rows a rank gets, and in what order. So a draw with a dimension of rows is keyed
by the rows' numbers in the global batch, and any other, such as noise on a weight, by the expert alone.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from shardwise._functions.random import Generator, default_generator, key_source, next_key
from shardwise.core.autograd.grad_mode import no_grad
from shardwise.core.dispatch.mode import Mode
from shardwise.core.dispatch.mode_stack import using
from shardwise.core.opdef.registry import ops
from shardwise.core.tensor._tensor import Tensor
from shardwise.dist.layout.tiling import Array, Shape
from shardwise.dist.runtime.context import setting


class Streams:
    """The keys of one call of a layer. It advances each generator once, however many experts a rank runs."""

    def __init__(self) -> None:
        self._outer, self._roots = key_source.get(), {default_generator: next_key(None)}

    def run(self, expert: int, module: Callable[[Tensor], Any], rows: Tensor, numbers: Tensor) -> Any:
        """`module(rows)`, where `numbers` has each row's number."""
        draws = itertools.count()
        # A length that equals the count of rows may do so by chance, so see which ones change with that count.
        trials = functools.cache(lambda: [self._shapes(expert, module, rows, count) for count in (2, 3)])

        def source(generator: Generator) -> Array:
            key = self._key(generator, expert, draw := next(draws))
            lengths = zip(*(shapes.get(draw, ()) for shapes in trials()), strict=False) if len(rows) else ()
            dims = [dim for dim, (few, more) in enumerate(lengths) if few != more]
            return np.concatenate([key, dims[:1], numbers.numpy()], dtype=np.uint64, casting="unsafe") if dims else key

        with setting(key_source, source):
            return module(rows)

    def _key(self, generator: Generator, expert: int, draw: int) -> Array:
        if generator not in self._roots:
            self._roots[generator] = self._outer(generator)
        return np.random.SeedSequence(self._roots[generator].tolist(), spawn_key=(expert, draw)).generate_state(
            2, np.uint64
        )

    def _shapes(self, expert: int, module: Callable[[Tensor], Any], rows: Tensor, count: int) -> dict[int, Shape]:
        """For each draw that `module` makes on `count` rows, the shape of the first operand of the op that makes it."""
        keys: list[Array] = []
        shapes: dict[int, Shape] = {}

        def source(generator: Generator) -> Array:
            keys.append(self._key(generator, expert, len(keys)))
            return keys[-1]

        class NoteShapes(Mode):
            def call(self, op: Any, values: list[Any]) -> Any:
                shapes.update({draw: values[0].shape for draw, key in enumerate(keys) if any(key is x for x in values)})
                return super().call(op, values)

        with no_grad(), setting(key_source, source), using(NoteShapes()):
            module(ops.broadcast_to(rows[:1], (count, rows.shape[1])))
        return shapes

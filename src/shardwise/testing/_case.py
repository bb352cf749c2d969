"""One sample of an op, with values drawn for it; and how a fault in it is shown."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from shardwise.core import FLOATS, SelectedRows, Tensor, as_tensor, is_float, tree
from shardwise.core.errors import describe
from shardwise.core.opdef.declaration import Declaration
from shardwise.core.tensor.dtypes import DType
from shardwise.core.tensor.sparse import LocalRows
from shardwise.dist import Array
from shardwise.dist.devices import CPU

TOLERANCES = {np.dtype(np.float32): 1e-4, np.dtype(np.float64): 1e-8}


class CheckError(AssertionError):
    """An op failed its check. The message has the smallest counterexample that was found."""


class Fault(Exception):
    def __init__(self, kind: str, *details: str) -> None:
        super().__init__(kind, *details)
        self.kind, self.details = kind, list(details)


@contextmanager
def under(circumstance: str) -> Iterator[None]:
    """Add where it happened to a fault; any other exception becomes one."""
    try:
        yield
    except Fault as fault:
        fault.details.insert(0, circumstance)
        raise
    except Exception as error:
        raise Fault(f"it raises {type(error).__name__}", circumstance, str(error)) from error


class Draw(NamedTuple):
    """How to fill a sample in. Whatever the float dtype, the values are the same up to rounding."""

    dtype: DType = FLOATS[1]
    sparse: tuple[str, ...] = ()
    listed: float = 1  # the share of a sparse operand's rows that it lists
    sign: int = 0  # of all random values, unless it is 0
    device: str = CPU

    @property
    def is_plain(self) -> bool:
        """Whether all such draws of a sample must give one result. Even a lazy kernel does, with all rows listed."""
        return self.dtype in FLOATS and self.listed == 1 and not self.sign


class Case(NamedTuple):
    op: Declaration
    values: list[Any]  # the sample: one value for each parameter
    operands: list[Any]  # arrays, LocalRows and Python numbers
    draw: Draw

    @staticmethod
    def drawn(op: Declaration, values: list[Any], draw: Draw) -> "Case":
        operands, floating = [], is_float(draw.dtype)
        for position, (name, operand) in enumerate(op.schema.operands(values)):
            rng = np.random.default_rng(position)
            if isinstance(operand, tuple):
                operand = rng.standard_normal(operand) if floating else rng.integers(0, 4, operand)
                operand = np.asarray(draw.sign * abs(operand) if draw.sign else operand).astype(draw.dtype)
            elif isinstance(operand, np.ndarray) and operand.dtype.kind == "f":
                operand = np.asarray(operand if floating else np.ceil(operand)).astype(draw.dtype)
            operands.append(_as_rows(np.asarray(operand), draw.listed, rng) if name in draw.sparse else operand)
        return Case(op, values, operands, draw)

    @property
    def names(self) -> list[str]:
        return [name for name, _ in self.op.schema.operands(self.values)]

    def on(self, device: str) -> "Case":
        return self._replace(draw=self.draw._replace(device=device))

    def plain(self) -> list[Any]:
        """The operands as a user would pass them in one process."""
        return [as_argument(operand, self.draw.device) for operand in self.operands]

    def call(self, operands: Sequence[Any]) -> list[Tensor]:
        """The op's results, as a flat list."""
        schema = self.op.schema
        results = schema.call(self.op, schema.replace_operands(self.values, operands))
        return [result for result in tree.leaves(results) if result is not None]

    def __str__(self) -> str:
        schema = self.op.schema
        arguments = zip(schema.names, schema.replace_operands(self.values, self.plain()), strict=True)
        lines = [f"{self.op.name}({', '.join(f'{name}={describe(value)}' for name, value in arguments)})"]
        shown = [(n, x) for n, x in zip(self.names, self.operands, strict=True) if not isinstance(x, int | float)]
        return "\n".join(lines + [f"  {name} = {show(operand)}" for name, operand in shown])


def as_argument(operand: Any, device: str) -> Any:
    if isinstance(operand, LocalRows):
        return SelectedRows(*operand).to(device)
    return as_tensor(operand, device=device) if isinstance(operand, np.ndarray) else operand


def show(value: Any) -> str:
    if isinstance(value, LocalRows):
        return f"rows {show(value.rows)} of {value.height}: {show(value.value)}"
    return " ".join(np.array2string(np.asarray(value), precision=5, threshold=40, separator=", ").split())


def require_close(
    kind: str, what: str, found: Array, expected: Array, tolerance: float | None = None, noise: Any = 0
) -> None:
    """`tolerance` is relative, and by default suits the dtype. `noise` is a known error in `expected`."""
    tolerance = TOLERANCES.get(found.dtype, 0) if tolerance is None else tolerance
    if found.shape != expected.shape:
        raise Fault(kind, f"{what} has shape {found.shape}, but should have {expected.shape}")
    close = found == expected
    if tolerance and not close.all():
        # An entry near zero may be a difference of typical ones; but a few huge ones, as of a mask, are not typical.
        sizes = np.sort(np.abs(expected[np.isfinite(expected)]), axis=None)
        typical = max(np.clip(sizes[-1], 1e-2, 10), sizes[sizes.size // 8]) if sizes.size else 0
        close = np.isclose(found, expected, rtol=tolerance, atol=tolerance * typical + noise, equal_nan=True)
    if not close.all():
        index = tuple(np.argwhere(~close)[0].tolist())
        first = f"first at {list(index)}: {found[index].item():.9g} for {expected[index].item():.9g}"
        raise Fault(kind, f"{what} is {show(found)}", f"but should be {show(expected)}", first)


def require_defined(case: Case, results: Sequence[Array]) -> None:
    """NaN equals NaN under any rule and any gradient, so it would prove nothing."""
    given = [x for x in case.operands if isinstance(x, np.ndarray | float)]
    if any((result != result).any() for result in results) and not any(np.any(x != x) for x in given):
        raise Fault("its sample gives NaN", "if random values are outside its domain, put an array in the sample")


def _as_rows(dense: Array, listed: float, rng: np.random.Generator) -> LocalRows:
    """Some or all rows of `dense`, shuffled, and with half of them in two parts."""
    once = rng.permutation(len(dense))[: int(listed * len(dense))]
    twice = once[::2]
    part = rng.integers(0, 3, dense[twice].shape).astype(dense.dtype)
    rest = dense[once]
    rest[::2] -= part
    order = rng.permutation(len(once) + len(twice))
    return LocalRows(np.concatenate([once, twice])[order], np.concatenate([rest, part])[order], len(dense))

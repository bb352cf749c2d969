"""An op's kernels, and the choice among them."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from numpy.typing import DTypeLike

from shardwise.core.dtypes import ALL_DTYPES, DType, as_dtype
from shardwise.core.schema import Names, Schema

DEVICES = ("cpu", "cuda")


class KernelKey(NamedTuple):
    device: str
    dtype: DType
    sparse: tuple[str, ...] = ()  # the parameters that are SelectedRows, in the op's order

    def __str__(self) -> str:
        return summary([self])


class Kernel(NamedTuple):
    function: Callable[..., Any]
    returns: bool  # it returns its outputs instead of filling them
    strided: bool  # it takes inputs as they are, where others get them C-contiguous
    wants_boxes: bool

    @staticmethod
    def checked(schema: Schema, function: Callable[..., Any], *, returns: bool, strided: bool) -> "Kernel":
        expected = schema.names + (() if returns else schema.outputs)
        found = schema.require_parameters("kernel", function, expected, (*expected, "boxes"))
        return Kernel(function, returns, strided, wants_boxes=found != expected)


def kernel_keys(schema: Schema, device: str, dtypes: Iterable[DTypeLike], sparse: Names) -> list[KernelKey]:
    if device not in DEVICES:
        raise schema.error("kernel", f"the device must be one of {DEVICES}, got {device!r}")
    positions = sorted(schema.positions(sparse, "sparse"))
    if {*positions} & {*schema.updated}:
        raise schema.error("sparse", "a parameter that is updated in place must be dense")
    try:
        return [KernelKey(device, as_dtype(dtype), tuple(schema.names[p] for p in positions)) for dtype in dtypes]
    except TypeError as error:
        raise schema.error("dtypes", f"give a list of dtypes: {error}") from None


def select(kernels: Mapping[KernelKey, Kernel], key: KernelKey) -> Kernel:
    if key not in kernels:
        raise TypeError(f"it has no kernel for {key}; convert the operands to fit one of: {summary(kernels) or 'none'}")
    return kernels[key]


def summary(keys: Iterable[KernelKey]) -> str:
    """Such as "cpu float32 float64; cpu float32 with sparse grad"."""
    dtypes: dict[tuple[str, tuple[str, ...]], list[DType]] = {}
    for key in keys:
        dtypes.setdefault((key.device, key.sparse), []).append(key.dtype)
    return "; ".join(
        f"{device} {'any dtype' if {*found} == {*ALL_DTYPES} else ' '.join(map(str, found))}"
        + (f" with sparse {' '.join(sparse)}" if sparse else "")
        for (device, sparse), found in dtypes.items()
    )

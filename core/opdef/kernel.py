"""An op's kernels, and the choice among them."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from numpy.typing import DTypeLike

from shardwise.core.opdef.schema import Names, Schema
from shardwise.core.tensor.dtypes import ALL_DTYPES, HALVES, DType, arithmetic_dtype, as_dtype
from shardwise.dist.devices import DEVICES, is_array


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
    takes_16_bits: bool  # it gets 16-bit floats as they are, where others get float32 copies
    widens: bool = False  # it gets every buffer as it is stored, and converts any 16-bit floats by itself

    @staticmethod
    def checked(
        schema: Schema, function: Callable[..., Any], keys: list[KernelKey], *, returns: bool, strided: bool
    ) -> "Kernel":
        expected = schema.names + (() if returns else schema.outputs)
        found = schema.require_parameters("kernel", function, expected, (*expected, "boxes"))
        function = _launching(function) if hasattr(function, "forall") else function
        return Kernel(function, returns, strided, found != expected, any(key.dtype in HALVES for key in keys))


def _launching(kernel: Any) -> Callable[..., None]:
    """A bare `cuda.jit` function gets a thread for each element of its largest array."""

    def launch(*arguments: Any) -> None:
        if size := max([x.size for x in arguments if is_array(x)], default=0):
            kernel.forall(size)(*arguments)

    return launch


def kernel_keys(schema: Schema, device: str, dtypes: Iterable[DTypeLike], sparse: Names) -> list[KernelKey]:
    if not isinstance(device, str) or not device.split() or not {*device.split()} <= {*DEVICES}:
        raise schema.error("kernel", f"the device must be one of {DEVICES}, got {device!r}")
    positions = sorted(schema.positions(sparse, "sparse"))
    if {*positions} & {*schema.updated}:
        raise schema.error("sparse", "a parameter that is updated in place must be dense")
    try:
        sparse, given = tuple(schema.names[p] for p in positions), [*map(as_dtype, dtypes)]
        return [KernelKey(name, dtype, sparse) for name in device.split() for dtype in given]
    except TypeError as error:
        raise schema.error("dtypes", f"give a list of dtypes: {error}") from None


def select(kernels: Mapping[KernelKey, Kernel], key: KernelKey) -> Kernel:
    kernel = kernels.get(key) or kernels.get(key._replace(dtype=arithmetic_dtype(key.dtype)))
    if kernel is None:
        elsewhere = key.device not in {other.device for other in kernels}
        how = (
            ", as with to('cpu')," if elsewhere and key.device != "cpu" else ", as with to_dense()," * bool(key.sparse)
        )
        raise TypeError(
            f"it has no kernel for {key}; convert the operands{how} to fit one of: {summary(kernels) or 'none'}"
        )
    return kernel


def summary(keys: Iterable[KernelKey]) -> str:
    """Such as "cpu cuda float32 float64; cpu float32 with sparse grad"."""
    dtypes: dict[tuple[str, tuple[str, ...]], list[DType]] = {}
    for key in keys:
        dtypes.setdefault((key.device, key.sparse), []).append(key.dtype)
    devices: dict[str, list[str]] = {}
    for (device, sparse), found in dtypes.items():
        listed = "any dtype" if {*found} >= {*ALL_DTYPES} else " ".join(map(str, found))
        devices.setdefault(listed + (f" with sparse {' '.join(sparse)}" if sparse else ""), []).append(device)
    return "; ".join(f"{' '.join(names)} {listed}" for listed, names in devices.items())

"""What matrix products need beside cuBLAS."""

from shardwise.kernels import scalar
from shardwise.kernels.cuda.elementwise import apply
from shardwise.kernels.jit import Array


def for_blas(operand: Array, out: Array) -> Array:
    """CuPy copies whatever cuBLAS cannot stride over."""
    return operand.astype(out.dtype, copy=False)


def add_to_rows(out: Array, bias: Array) -> None:
    apply(scalar.add, out, out, bias)

"""What the experts of a layer accept."""

from collections.abc import Sequence

import numpy as np

from shardwise.core import HALVES, Meta, Tensor, arithmetic_dtype, is_float

Operand = Tensor | Meta


def check_operands(
    x: Operand,
    choices: Operand,
    weights: Operand,
    parameters: Sequence[Operand],
    biases: Sequence[Operand] | None,
    experts: object,
) -> None:
    """`experts` is a string for the built-in ones."""
    if x.ndim < 2 or choices.shape[:-1] != x.shape[:-1] or weights.shape != choices.shape or choices.dtype.kind != "i":
        raise ValueError("x must be [tokens..., width], and weights and the integer choices [tokens..., k]")
    dtypes = {x.dtype}
    if isinstance(experts, str):
        count, _, hidden = (*parameters[0].shape, 0, 0, 0)[:3]
        up, down = (count, x.shape[-1], hidden), (count, hidden, x.shape[-1])
        shapes = [up, down, up] if experts == "swiglu" else [up, down]
        if [p.shape for p in parameters] != shapes or (
            biases and [b.shape for b in biases] != [s[::2] for s in shapes]
        ):
            raise ValueError(
                "the experts' parameters must be [E, width, hidden], [E, hidden], [E, hidden, width], [E, width]"
            )
        dtypes = {p.dtype for p in [*parameters, *(biases or ())]}
    alike = weights.dtype == arithmetic_dtype(x.dtype) or weights.dtype == x.dtype
    if not is_float(x.dtype) or not alike or dtypes.difference([x.dtype], HALVES if x.dtype == np.float32 else ()):
        raise TypeError(
            "the input and the parameters must have one float dtype, or be float32 and 16-bit; "
            "convert with astype() or to()"
        )

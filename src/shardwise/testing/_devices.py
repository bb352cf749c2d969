"""Comparing an op on CUDA with the same op on the CPU, on a GPU or in numba's simulator."""

import contextlib
from typing import Any

from shardwise.core import FLOATS, Op, arithmetic_dtype
from shardwise.core.errors import INPUT_ERRORS
from shardwise.core.opdef.declaration import Declaration
from shardwise.dist.devices import CUDA, checked_device
from shardwise.testing._case import Case, Draw, Fault, require_close, under
from shardwise.testing._kernels import KernelCall
from shardwise.testing._layouts import check_layouts, outcome
from shardwise.testing._strategies import check_strategies

_DIFFERS, _HALF_TOLERANCE = "it differs from its CPU reference", 1e-2


def has_cuda() -> bool:
    try:
        return bool(checked_device(CUDA))
    except RuntimeError:
        return False


def paired_calls(op: Op, values: list[Any]) -> list[tuple[KernelCall, KernelCall]]:
    """The sample on the CPU and on CUDA, in every dtype that has a CUDA kernel and that infer-meta takes."""
    pairs = []
    for key in sorted((key for key in op.kernels if key.device == CUDA), key=lambda key: key.dtype not in FLOATS):
        case = Case.drawn(op, values, Draw(key.dtype, key.sparse, 0.5 if key.sparse else 1))
        with contextlib.suppress(*INPUT_ERRORS):
            if (given := KernelCall(op, case).key.dtype) != key.dtype:  # an array in the sample chooses the kernel
                operands = [x.astype(key.dtype) if getattr(x, "dtype", None) is given else x for x in case.operands]
                case = case._replace(operands=operands)
            reference, run = KernelCall(op, case), KernelCall(op, case.on(CUDA))
            if run.key == key:
                pairs.append((reference, run))
    return pairs


def check_kernels(op: Op, values: list[Any], reached: set[Any]) -> int:
    """Returns how many forms of its kernels were run. The first is also run on local shards, some of them empty."""
    count = 0
    for reference, run in paired_calls(op, values):
        try:
            expected = reference.whole()
        except Fault:
            continue  # in this dtype the sample is no longer valid, as when -1 has become unsigned
        with under(f"with its kernel for {run.key}"):
            for index, found, wanted in zip(run.results, run.whole(), expected, strict=True):
                wide = arithmetic_dtype(found.dtype)
                tolerance = None if wide == found.dtype else _HALF_TOLERANCE
                require_close(_DIFFERS, run.names[index], found.astype(wide), wanted.astype(wide), tolerance)
            if run.rule is not None and not count:
                check_strategies(run, run.rule, expected, [(6,)])
        reached.add(run.kernel)
        count += 1
    return count


def check_whole_op(op: Declaration, values: list[Any]) -> int:
    """Forward and backward through the dispatcher, alone and on simulated ranks. Returns how many layouts it tried."""
    dtypes = {key.dtype for key in op.kernels if key.device == CUDA} if isinstance(op, Op) else {*FLOATS}
    case = Case.drawn(op, values, Draw(FLOATS[0] if FLOATS[1] not in dtypes else FLOATS[1]))
    expected = outcome(case, case.plain())
    case = case.on(CUDA)
    with under("on CUDA"):
        for what, found in outcome(case, case.plain()).items():
            require_close(_DIFFERS, what, found, expected[what])
        return check_layouts(case, expected, {(3,): 1})

"""Softmax and its relatives, along rows."""

from typing import Any

import numpy as np

from shardwise.kernels.cpu.lines import line_dot, line_max, line_sum
from shardwise.kernels.math.transcendental import flushed_exp, log
from shardwise.kernels.runtime.jit import Array, compiled, inlined, outlined
from shardwise.kernels.runtime.threads import threaded

_BLOCK = 4096  # elements that pass through all stages together, while they are in the first-level cache


@outlined
def softmax_lines(x: Array, out: Array) -> None:
    """`out` may be `x`. The exp runs over many rows at once, since one row may be too short to vectorise."""
    count, width = x.shape
    step = max(1, _BLOCK // max(width, 1))
    flat, in_place = out.reshape(-1), x.ctypes.data == out.ctypes.data
    for first in range(0, count, step):
        last = min(first + step, count)
        for i in range(first, last):
            shift = line_max(x[i])
            if in_place:  # spelt out, or LLVM's check for overlap would choose its scalar loop
                for k in range(width):
                    out[i, k] -= shift
            else:
                for k in range(width):
                    out[i, k] = x[i, k] - shift
        block = flat[first * width : last * width]
        for k in range(block.size):
            block[k] = flushed_exp(block[k])
        for i in range(first, last):
            scale = out.dtype.type(1) / line_sum(out[i])
            for k in range(width):
                out[i, k] *= scale


@outlined
def softmax_grad_lines(grad: Array, probabilities: Array, scale: Any, out: Array) -> None:
    for i in range(grad.shape[0]):
        expected = line_dot(grad[i], probabilities[i])
        for k in range(grad.shape[1]):
            out[i, k] = scale * probabilities[i, k] * (grad[i, k] - expected)


softmax_rows = threaded("x", "out", weight=4)(compiled(softmax_lines))
softmax_grad_rows = threaded("grad", "probabilities", "out")(compiled(softmax_grad_lines))


@inlined
def _shift_and_log_sum(line: Array, scratch: Array) -> tuple[Any, Any]:
    shift = line_max(line)
    for k in range(line.size):
        scratch[k] = flushed_exp(line[k] - shift)
    return shift, log(line_sum(scratch))


@threaded("x", "out", weight=4)
@compiled
def log_softmax_rows(x: Array, out: Array) -> None:
    for i in range(x.shape[0]):
        shift, log_sum = _shift_and_log_sum(x[i], out[i])
        for k in range(x.shape[1]):
            out[i, k] = x[i, k] - shift - log_sum


@threaded("logits", "labels", "losses", weight=4)
@compiled
def token_losses(logits: Array, labels: Array, weight: Array, ignored: int, losses: Array) -> None:
    scratch = np.empty(logits.shape[1], logits.dtype)
    for i in range(labels.size):
        losses[i] = 0
        if labels[i] != ignored:
            shift, log_sum = _shift_and_log_sum(logits[i], scratch)
            losses[i] = weight[labels[i]] * (log_sum - (logits[i, labels[i]] - shift))


@compiled
def subtract_labels(grad: Array, labels: Array, weight: Array, ignored: int, probabilities: Array) -> None:
    for i in range(labels.size):
        line = probabilities[i]
        if labels[i] == ignored:
            for k in range(line.size):
                line[k] = 0
        else:
            scale = grad[i] * weight[labels[i]]
            line[labels[i]] -= 1
            for k in range(line.size):
                line[k] *= scale


@threaded("logits", "largest", "totals", "sums", weight=4)
@compiled
def exponentiate(logits: Array, largest: Array, totals: Array, sums: Array) -> None:
    """One block of a running softmax: `logits` become `exp(logits - largest)`, and are added to each row's total.

    Where `largest` must grow for that, the row's total and its `sums` so far shrink to match.
    """
    for i in range(logits.shape[0]):
        line = logits[i]
        shift = max(largest[i], line_max(line))
        for k in range(line.size):
            line[k] = flushed_exp(line[k] - shift)
        shrink = flushed_exp(largest[i] - shift)
        largest[i], totals[i] = shift, totals[i] * shrink + line_sum(line)
        if shrink != 1:
            for k in range(sums.shape[1]):
                sums[i, k] *= shrink

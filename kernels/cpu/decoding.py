"""SwiGLU experts for the few tokens of one step of generation, with no route and little Python."""

from typing import Any

import numpy as np

from shardwise.kernels.cpu import gemv
from shardwise.kernels.cpu.vectors import BITS
from shardwise.kernels.math import scalar
from shardwise.kernels.runtime.jit import Array, call_at, compiled, strided
from shardwise.kernels.runtime.threads import SMALLEST_SHARE, run_together, thread_count


def decode_swiglu(
    x: Array, choices: Array, weights: Array, up: Array, down: Array, gate: Array, out: Array, boxes: Any
) -> None:
    """Each token's weighted sum over those of its experts that this rank holds."""
    if not choices.size:
        out.fill(0)
        return
    if not up.dtype == down.dtype == gate.dtype:
        up, down, gate = (matrices.astype(x.dtype, copy=False) for matrices in (up, down, gate))
    dtype, width, count = BITS.get(up.dtype, up.dtype), x.shape[-1], boxes.up.global_shape[0]
    matrices = [(m if m.itemsize in m.strides[1:] else m.copy()).view(dtype) for m in (up, down, gate)]
    ids, results = choices.astype(np.int64, copy=False).ravel(), np.empty((choices.size, width), x.dtype)
    given = *matrices, x.reshape(-1, width), ids, results, gemv.address(x.dtype, dtype), boxes.up.start[0]
    shares = min(len(ids), len(ids) * width * up.shape[2] // SMALLEST_SHARE)
    if shares > 1 and (shares := min(shares, thread_count())) > 1:
        run_together(_apply, [(*given, share, shares) for share in range(shares)])
    elif up.size:
        _apply(*given, 0, 1)
    scales = weights.astype(x.dtype, copy=False).ravel()
    if not _mix(results, scales, ids, out.reshape(-1, width), boxes.up.start[0], len(up) if up.size else 0, count):
        raise IndexError(f"an expert's id is out of range; each must be below {count}, and -1 or more")


def _apply_experts(
    up: Array,
    down: Array,
    gate: Array,
    x: Array,
    ids: Array,
    out: Array,
    product: int,
    first: int,
    share: int,
    shares: int,
) -> None:
    """`out[c]` is what choice c's expert makes of its token. Of the chosen experts, each thread takes its turn."""
    most, (width, hidden), top_k = gemv.MOST_ROWS, up.shape[1:], len(ids) // len(x)
    tokens, zeros = np.empty((most, width), x.dtype), np.zeros((1, max(width, hidden)), x.dtype)
    ups, gates, places = np.empty((most, hidden), x.dtype), np.empty((most, hidden), x.dtype), np.empty(most, np.int64)
    turn = 0
    for expert in range(len(up)):
        choice = 0
        while choice < len(ids):
            count = 0
            while choice < len(ids) and count < most:
                places[count] = choice
                count += ids[choice] == first + expert
                choice += 1
            turn += count > 0
            if not count or turn % shares != share:
                continue
            for row in range(count):
                for k in range(width):
                    tokens[row, k] = x[places[row] // top_k, k]
            taken, activated = tokens[:count], ups[:count]
            call_at(product, (taken, up[expert], zeros, activated))
            call_at(product, (taken, gate[expert], zeros, gates[:count]))
            for row in range(count):
                for k in range(hidden):
                    ups[row, k] = scalar.swiglu(gates[row, k], ups[row, k])
            call_at(product, (activated, down[expert], zeros, taken))
            for row in range(count):
                for k in range(width):
                    out[places[row], k] = tokens[row, k]


@compiled
def _mix(results: Array, weights: Array, ids: Array, out: Array, first: int, held: int, count: int) -> bool:
    """Add up each token's results in the order of its choices. Returns whether all the ids are valid."""
    top_k = len(ids) // len(out)
    for token in range(len(out)):
        for k in range(out.shape[1]):
            out[token, k] = 0
        for choice in range(token * top_k, (token + 1) * top_k):
            if not -1 <= ids[choice] < count:
                return False
            if first <= ids[choice] < first + held:
                for k in range(out.shape[1]):
                    out[token, k] += weights[choice] * results[choice, k]
    return True


_apply = strided(_apply_experts, reads=5)

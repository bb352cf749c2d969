"""Experts' products that read the tokens, or add to them, without a [tokens * k, width] array in between.

`tokens` has each routed row's index among this rank's tokens. The rows are copied for a few experts at a time, into a
buffer that stays in the cache.
"""

import numpy as np

from shardwise.kernels import cpu
from shardwise.kernels.ops.products import group_offsets
from shardwise.kernels.runtime.devices import backend
from shardwise.kernels.runtime.jit import Array
from shardwise.kernels.runtime.shapes import bits, contiguous, rows

_BUFFER_ELEMENTS = {True: 2**17, False: 2**26}  # on the CPU, and on a GPU, where each launch costs more than a copy

Batch = tuple[slice, slice, list[int]]  # some experts, their rows, and the offsets of those rows counted from 0


def take_linear(counts: Array, tokens: Array, x: Array, matrices: list[Array], outs: list[Array]) -> None:
    """`out[r] = x[tokens[r]] @ matrix[expert of r]` for each matrix. Rows after the last expert's are zero."""
    loops, table = backend(x), bits(rows(contiguous(x)))[None]
    offsets = group_offsets(counts, len(matrices[0]), len(tokens))
    batches, buffer = _batches(offsets, x)
    for experts, span, own in batches:
        taken = buffer[: own[-1]]
        loops.gather.take_rows(table, tokens[span], bits(taken)[None])
        for matrix, out in zip(matrices, outs, strict=True):
            loops.products.grouped_linear(own, taken, matrix[experts], None, out[span])
    for out in outs:
        out[offsets[-1] :] = 0


def linear_add(counts: Array, tokens: Array, inputs: list[Array], matrices: list[Array], out: Array) -> None:
    """`out[t]` is the sum of `input[r] @ matrix[expert of r]`, over the pairs and over the rows r of token t."""
    loops, table = backend(out), rows(out)[None]
    batches, buffer = _batches(group_offsets(counts, len(matrices[0]), len(tokens)), out)
    out.fill(0)
    for experts, span, own in batches:
        product = buffer[: own[-1]]
        for given, matrix in zip(inputs, matrices, strict=True):
            loops.products.grouped_linear(own, given[span], matrix[experts], None, product)
            loops.gather.add_rows(product[None], tokens[span], table)


def _batches(offsets: list[int], x: Array) -> tuple[list[Batch], Array]:
    """Runs of experts whose rows fit the buffer, and one with rows like those of `x` that holds any of the runs."""
    limit, first = _BUFFER_ELEMENTS[backend(x) is cpu] // max(x.shape[-1], 1), 0
    batches: list[Batch] = []
    for last in range(1, len(offsets)):
        start = offsets[first]
        if offsets[last] > start and (last + 1 == len(offsets) or offsets[last + 1] - start > limit):
            own = [offset - start for offset in offsets[first : last + 1]]
            batches.append((slice(first, last), slice(start, offsets[last]), own))
            first = last
    height = max([own[-1] for _, _, own in batches], default=0)
    return batches, np.empty((height, x.shape[-1]), x.dtype, like=x)

"""Matrix products: plain, as einsum, and by groups of rows."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from shardwise.kernels.ops import reduce
from shardwise.kernels.runtime.devices import on
from shardwise.kernels.runtime.jit import Array
from shardwise.kernels.runtime.shapes import rows


def matmul(x: Array, y: Array, out: Array) -> None:
    if x.ndim > 2 and y.ndim == 2:
        x, out = rows(x), rows(out)  # one large product is faster than many small ones
    on(out).products.multiply(x, y, None, out)


def linear(x: Array, weight: Array, bias: Array | None, out: Array) -> None:
    on(out).products.multiply(rows(x), weight, bias, rows(out))


def outer_sum(x: Array, y: Array, out: Array) -> None:
    """The sum, over all leading dimensions, of the outer products of matching rows."""
    matmul(rows(x).T, rows(y), out)


def contract(x: Array, y: Array, x_labels: str, y_labels: str, labels: str, out: Array) -> None:
    """Two-operand einsum as one batched product. Each label is in at least two of the three arrays."""
    lengths = dict(zip(x_labels + y_labels, x.shape + y.shape, strict=True))
    batch = [label for label in labels if label in x_labels and label in y_labels]
    left, right = ([label for label in labels if label not in other] for other in (y_labels, x_labels))
    inner, order = [label for label in x_labels if label not in labels], batch + left + right

    def matrices(array: Array, own: str | list[str], *groups: list[str]) -> Array:
        arranged = array.transpose([own.index(label) for group in groups for label in group])
        return arranged.reshape([math.prod(lengths[label] for label in group) for group in groups])

    in_order = order == list(labels)
    result = out if in_order else np.empty([lengths[label] for label in order], out.dtype, like=out)
    operands = matrices(x, x_labels, batch, left, inner), matrices(y, y_labels, batch, inner, right)
    matmul(*operands, matrices(result, order, batch, left, right))
    if not in_order:
        out[...] = result.transpose([order.index(label) for label in labels])


def grouped_linear(counts: Array, x: Array, weight: Array, bias: Array | None, out: Array) -> None:
    """Group g is the next `counts[g]` rows, and is multiplied by `weight[g]`. Rows after the last are zero."""
    out[int(counts.sum()) :] = 0
    for group, span in _groups(counts, len(x)):
        on(out).products.multiply(x[span], weight[group], None if bias is None else bias[group], out[span])


def grouped_outer_sum(counts: Array, x: Array, y: Array, out: Array) -> None:
    for group, span in _groups(counts, len(x)):
        on(out).products.multiply(x[span].T, y[span], None, out[group])


def grouped_sum(counts: Array, x: Array, out: Array) -> None:
    for group, span in _groups(counts, len(x)):
        reduce.total(x[span], (0,), out[group])


def _groups(counts: Array, height: int) -> Iterator[tuple[int, slice]]:
    edges = list(itertools.accumulate(counts.ravel().tolist(), initial=0))
    if edges[-1] > height or edges != sorted(edges):
        raise ValueError(f"the counts {counts.ravel().tolist()} do not divide this rank's {height} rows into groups")
    return enumerate(itertools.starmap(slice, itertools.pairwise(edges)))

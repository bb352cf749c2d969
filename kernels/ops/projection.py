"""Cross-entropy straight from the input of an output projection, with one block of logits at a time.

Forward passes over the classes as attention does over keys: each token keeps its largest logit so far, and sums that
are relative to it. One of them weights each class's column by its probability. That is all that the input's gradient
needs, so only the gradients of the weight and the bias compute the logits again.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from shardwise.kernels.runtime.devices import backend
from shardwise.kernels.runtime.jit import Array
from shardwise.kernels.runtime.shapes import filled, rows

BLOCK_TOKENS, BLOCK_CLASSES = 1024, 2048


def summarize(
    x: Array,
    weight: Array,
    bias: Array | None,
    labels: Array,
    parts: Array | None,
    ignore_index: int,
    for_x: bool,
    for_weight: bool,
    log_total: Array,
    picked: Array,
    mean_column: Array | None,
    picked_column: Array | None,
    boxes: Any,
) -> None:
    """Ignored tokens get zeros."""
    loops, (width, count) = backend(x), weight.shape
    for out in (log_total, picked, mean_column, picked_column):
        if out is not None:
            out.fill(0)
    for tokens in _counted(labels, ignore_index):
        own = labels.ravel()[tokens] - boxes.weight.start[1]
        largest = filled(len(tokens), np.finfo(x.dtype).min, x.dtype, x)
        totals, chosen = np.zeros_like(largest), np.zeros_like(largest)
        sums = filled((len(tokens), width if for_x else 0), 0, x.dtype, x)
        term = np.empty_like(sums)
        for classes, logits in _logits(rows(x)[tokens], weight, bias):
            places, present = _places(own, classes)
            chosen += np.where(present, logits.ravel()[places], 0)
            loops.softmax.exponentiate(logits, largest, totals, sums)
            if for_x:
                loops.products.linear(logits, weight[:, classes].T, None, term)
                sums += term
        with np.errstate(all="ignore"):
            log_total.ravel()[tokens], picked.ravel()[tokens] = largest + np.log(totals), chosen
            if mean_column is not None and picked_column is not None and count:
                sums /= np.maximum(totals, 1)[:, None]  # a total is below 1 only if no class is possible
                rows(mean_column)[tokens] = sums
                columns = weight.T[own.clip(0, count - 1)].astype(x.dtype, copy=False)
                rows(picked_column)[tokens] = np.where(((own >= 0) & (own < count))[:, None], columns, 0)


def summarize_grad(
    weight: Array,
    bias: Array | None,
    x: Array,
    labels: Array,
    parts: Array | None,
    log_total: Array,
    grad_log_total: Array,
    grad_picked: Array,
    ignore_index: int,
    for_weight: bool,
    weight_grad: Array | None,
    bias_grad: Array | None,
    boxes: Any,
) -> None:
    loops = backend(x)
    for out in (weight_grad, bias_grad):
        if out is not None:
            out.fill(0)
    for tokens in _counted(labels, ignore_index):
        given, own = rows(x)[tokens], labels.ravel()[tokens] - boxes.weight.start[1]
        shift = np.maximum(log_total.ravel()[tokens], np.finfo(x.dtype).min)
        unused = np.zeros_like(shift), np.empty((len(tokens), 0), x.dtype, like=x)
        for classes, slopes in _logits(given, weight, bias):
            loops.softmax.exponentiate(slopes, shift, *unused)
            with np.errstate(all="ignore"):
                slopes *= grad_log_total.ravel()[tokens][:, None]
                places, present = _places(own, classes)
                slopes.ravel()[places] += np.where(present, grad_picked.ravel()[tokens], 0)
                if bias_grad is not None:
                    bias_grad[classes] += slopes.sum(axis=0)
                if weight_grad is not None:
                    term = np.empty((len(weight), slopes.shape[1]), x.dtype, like=x)
                    loops.products.matmul(given.T, slopes, term)
                    weight_grad[:, classes] += term


def _counted(labels: Array, ignore_index: int) -> Iterator[Array]:
    """The positions of the tokens that are not ignored, in blocks of equal size."""
    tokens = np.flatnonzero(labels != ignore_index)
    blocks = -(-len(tokens) // BLOCK_TOKENS)
    for block in range(blocks):
        yield tokens[len(tokens) * block // blocks : len(tokens) * (block + 1) // blocks]


def _logits(x: Array, weight: Array, bias: Array | None) -> Iterator[tuple[slice, Array]]:
    """Each block of classes with its logits, which the next block's overwrite."""
    count = weight.shape[1]
    space = np.empty(len(x) * min(count, BLOCK_CLASSES), x.dtype, like=x)
    for first in range(0, count, BLOCK_CLASSES):
        classes = slice(first, min(first + BLOCK_CLASSES, count))
        logits = space[: len(x) * (classes.stop - first)].reshape(len(x), -1)
        backend(x).products.linear(x, weight[:, classes], None if bias is None else bias[classes], logits)
        yield classes, logits


def _places(labels: Array, classes: slice) -> tuple[Array, Array]:
    """Where each label's logit is in the flattened block, and whether it is in this block at all."""
    width, within = classes.stop - classes.start, labels - classes.start
    starts = np.arange(len(labels), like=labels) * width
    return starts + within.clip(0, width - 1), (within >= 0) & (within < width)

"""Softmax and what is built on it: log-softmax and cross-entropy."""

from shardwise.kernels.cpu.halves import by_blocks, computed_in
from shardwise.kernels.ops.lines import rows_along, writing_rows_along
from shardwise.kernels.runtime.devices import backend
from shardwise.kernels.runtime.jit import Array
from shardwise.kernels.runtime.shapes import filled, rows


def softmax(x: Array, axis: int, out: Array) -> None:
    if axis == -1 and x.flags.c_contiguous:
        by_blocks(backend(x).softmax.softmax_rows, rows(out), rows(x))
        return
    with writing_rows_along(out, axis) as result:
        by_blocks(backend(x).softmax.softmax_rows, result, rows_along(x, axis))


def softmax_grad(upstream: Array, probabilities: Array, axis: int, out: Array) -> None:
    loop, one = backend(out).softmax.softmax_grad_rows, computed_in(out.dtype).type(1)
    with writing_rows_along(out, axis) as result:
        given = rows_along(upstream, axis), rows_along(probabilities, axis)
        by_blocks(lambda upstream, probabilities, out: loop(upstream, probabilities, one, out), result, *given)


def log_softmax(x: Array, axis: int, out: Array) -> None:
    with writing_rows_along(out, axis) as result:
        by_blocks(backend(x).softmax.log_softmax_rows, result, rows_along(x, axis))


def token_losses(logits: Array, targets: Array, weight: Array | None, ignore_index: int, out: Array) -> None:
    """Each token's weighted negative log-likelihood, which is 0 for an ignored token."""
    labels, weight = _labels_and_weights(logits, targets, weight, ignore_index)
    loop = backend(logits).softmax.token_losses
    by_blocks(lambda x, labels, out: loop(x, labels, weight, ignore_index, out), out.ravel(), rows(logits), labels)


def token_losses_grad(
    upstream: Array, logits: Array, targets: Array, weight: Array | None, ignore_index: int, out: Array
) -> None:
    labels, weight = _labels_and_weights(logits, targets, weight, ignore_index)

    def work(logits: Array, upstream: Array, labels: Array, out: Array) -> None:
        backend(out).softmax.softmax_rows(logits, out)
        backend(out).softmax.subtract_labels(upstream, labels, weight, ignore_index, out)

    by_blocks(work, rows(out), rows(logits), upstream.ravel(), labels)


def _labels_and_weights(logits: Array, targets: Array, weight: Array | None, ignore_index: int) -> tuple[Array, Array]:
    classes, dtype = logits.shape[-1], computed_in(logits.dtype)
    labels = backend(targets).indices.checked(targets, 0, classes, "label", ignore_index)
    return labels, filled(classes, 1, dtype, logits) if weight is None else weight.astype(dtype, copy=False)

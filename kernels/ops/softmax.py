"""Softmax and what is built on it: log-softmax and cross-entropy."""

from shardwise.kernels.runtime.devices import backend
from shardwise.kernels.runtime.jit import Array
from shardwise.kernels.runtime.shapes import filled, rows, rows_along, writing_rows_along


def softmax(x: Array, axis: int, out: Array) -> None:
    if axis == -1 and x.flags.c_contiguous:
        backend(x).softmax.softmax_rows(rows(x), rows(out))
        return
    with writing_rows_along(out, axis) as result:
        backend(x).softmax.softmax_rows(rows_along(x, axis), result)


def softmax_grad(upstream: Array, probabilities: Array, axis: int, out: Array) -> None:
    with writing_rows_along(out, axis) as result:
        given = rows_along(upstream, axis), rows_along(probabilities, axis)
        backend(out).softmax.softmax_grad_rows(*given, out.dtype.type(1), result)


def log_softmax(x: Array, axis: int, out: Array) -> None:
    with writing_rows_along(out, axis) as result:
        backend(x).softmax.log_softmax_rows(rows_along(x, axis), result)


def token_losses(logits: Array, targets: Array, weight: Array | None, ignore_index: int, out: Array) -> None:
    """Each token's weighted negative log-likelihood, which is 0 for an ignored token."""
    labels, weight = _labels_and_weights(logits, targets, weight, ignore_index)
    backend(logits).softmax.token_losses(rows(logits), labels, weight, ignore_index, out.ravel())


def token_losses_grad(
    upstream: Array, logits: Array, targets: Array, weight: Array | None, ignore_index: int, out: Array
) -> None:
    labels, weight = _labels_and_weights(logits, targets, weight, ignore_index)
    backend(out).softmax.softmax_rows(rows(logits), rows(out))
    backend(out).softmax.subtract_labels(upstream.ravel(), labels, weight, ignore_index, rows(out))


def _labels_and_weights(logits: Array, targets: Array, weight: Array | None, ignore_index: int) -> tuple[Array, Array]:
    classes, dtype = logits.shape[-1], logits.dtype
    labels = backend(targets).indices.checked(targets, 0, classes, "label", ignore_index)
    return labels, filled(classes, 1, dtype, logits) if weight is None else weight.astype(dtype, copy=False)

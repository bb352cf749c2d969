"""`einsum`, as products of two operands at a time. Its labels are the factors of their rule."""

import math
import string
from collections.abc import Iterable

import numpy as np

from shardwise.core import Factors, Meta, Tensor, as_tensor, composite, op, result_type, widening
from shardwise.kernels.ops import products as kernels
from shardwise.plugins.basic.gathering import looked_up

Labelled = tuple[Tensor, str]


def _contract_rule(x: Meta, y: Meta, x_labels: str, y_labels: str, labels: str) -> Factors:
    summed = [label for label in x_labels if label not in labels]
    return Factors(([list(x_labels), list(y_labels)], [list(labels)]), summed=summed, linear="x | y")


@op(spmd=_contract_rule, samples=[((2, 5, 4), (4, 2, 3), "bik", "kbj", "jbi"), ((5,), (3,), "i", "j", "ij")])
def _contract(x: Meta, y: Meta, x_labels: str, y_labels: str, labels: str) -> Meta:
    """Each label is in at least two of the three, and has one length."""
    lengths = dict(zip(x_labels + y_labels, x.shape + y.shape, strict=True))
    return Meta(tuple(lengths[label] for label in labels), result_type(x.dtype, y.dtype))


_contract.kernel("cpu cuda", strided=True)(kernels.contract)
_contract.grad(lambda grad, y, x_labels, y_labels, labels: _contract(grad, y, labels, y_labels, x_labels), of="x")
_contract.grad(lambda grad, x, x_labels, y_labels, labels: _contract(x, grad, x_labels, labels, y_labels), of="y")


@_contract.cost
def _(x: Meta, y: Meta, x_labels: str, y_labels: str, labels: str, out: Meta) -> int:
    return 2 * math.prod(dict(zip(x_labels + y_labels, x.shape + y.shape, strict=True)).values())


@composite(
    samples=[
        *(("bik,bkj->bij", [(2, 5, 4), (2, 4, 3)]), ("...i,ij,j", [(2, 5, 4), (4, 3), (3,)])),
        *(("iij->ji", [(3, 3, 5)]), ("ij,ij->", [(5, 3), (1, 3)])),
    ]
)
@widening
def einsum(subscripts: str, operands: list[Tensor]) -> Tensor:
    """Sums of products in Einstein's notation, as in NumPy, such as "bik,bkj->bij"."""
    inputs, output = _parsed(subscripts, [x.ndim for x in operands])
    lengths = _lengths(operands, inputs)
    dtype = result_type(*(x.dtype for x in operands))
    working = np.dtype(np.int64) if dtype.kind == "b" else dtype
    terms = [_plain(x.astype(working), labels, lengths) for x, labels in zip(operands, inputs, strict=True)]
    for chosen in _order([(x.shape, labels) for x, labels in terms], output):
        joining = [terms.pop(place) for place in sorted(chosen, reverse=True)]
        while len(joining) > 1:
            first, second = joining.pop(), joining.pop()
            joining.append(_product(first, second, output + "".join(labels for _, labels in terms + joining)))
        terms += joining
    result, labels = _summed(terms[0], output)
    return result.transpose([labels.index(label) for label in output]).astype(dtype)


def _parsed(subscripts: str, ndims: list[int]) -> tuple[list[str], str]:
    """The labels of each operand and of the result, with unused letters in place of '...'."""
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    terms = left.split(",")
    if not all({*term.replace("...", "", 1)} <= {*string.ascii_letters} for term in [*terms, right]):
        raise ValueError("subscripts must be terms of letters and at most one '...', such as 'ij,...jk->...ik'")
    spare = [ndim - len(term.replace("...", "")) for term, ndim in zip(terms, ndims, strict=False)]
    if len(terms) != len(ndims) or any(n < 0 or (n and "..." not in t) for t, n in zip(terms, spare, strict=True)):
        raise ValueError("there must be a term for each operand, with a letter for each of its dimensions")
    batch = "".join(letter for letter in string.ascii_letters if letter not in subscripts)[: max(spare)]
    if len(batch) < max(spare):
        raise ValueError("there may be at most 52 distinct dimensions")
    if not arrow:
        right = "..." + "".join(sorted(label for label in left if label.isalpha() and left.count(label) == 1))
    inputs = [term.replace("...", batch[len(batch) - count :]) for term, count in zip(terms, spare, strict=True)]
    output = right.replace("...", batch)
    if len({*output}) < len(output) or not {*batch} <= {*output} <= {*"".join(inputs)}:
        raise ValueError("the result may use each of the operands' letters once, and must keep their '...'")
    return inputs, output


def _lengths(operands: list[Tensor], inputs: list[str]) -> dict[str, int]:
    lengths: dict[str, int] = {}
    for x, labels in zip(operands, inputs, strict=True):
        for label, length in zip(labels, x.shape, strict=True):
            known = lengths.get(label, 1)
            if length != x.shape[labels.index(label)] or (known != length and 1 not in (known, length)):
                raise ValueError(f"the dimensions labelled {label!r} have the lengths {known} and {length}")
            lengths[label] = length if known == 1 else known
    return lengths


def _plain(x: Tensor, labels: str, lengths: dict[str, int]) -> Labelled:
    """An operand without repeated labels, which take the diagonal, and without dimensions that only broadcast."""
    for label in dict.fromkeys(labels):
        if (count := labels.count(label)) > 1:
            order = sorted(range(x.ndim), key=lambda dim: labels[dim] != label)
            x = looked_up(x.transpose(order), [as_tensor(np.arange(x.shape[order[0]]), device=x.device)] * count, 0)
            labels = label + labels.replace(label, "")
    idle = [dim for dim, label in enumerate(labels) if x.shape[dim] != lengths[label]]
    return (x.squeeze(idle), _without(labels, idle)) if idle else (x, labels)


def _without(labels: str, dims: Iterable[int]) -> str:
    return "".join(label for dim, label in enumerate(labels) if dim not in dims)


def _summed(term: Labelled, needed: str) -> Labelled:
    x, labels = term
    dims = [dim for dim, label in enumerate(labels) if label not in needed]
    return (x.sum(dims).astype(x.dtype), _without(labels, dims)) if dims else term


def _product(first: Labelled, second: Labelled, needed: str) -> Labelled:
    (x, x_labels), (y, y_labels) = _summed(first, needed + second[1]), _summed(second, needed + first[1])
    kept = [label for label in dict.fromkeys(x_labels + y_labels) if label in needed]
    labels = "".join(sorted(kept, key=lambda label: label not in x_labels or label not in y_labels))  # batch first
    return _contract(x, y, x_labels, y_labels, labels), labels


def _order(terms: list[tuple[tuple[int, ...], str]], output: str) -> list[tuple[int, ...]]:
    """Which operands to join at each step, from global shapes alone."""
    if len(terms) < 3:
        return [tuple(range(len(terms)))]
    equation = f"{','.join(labels for _, labels in terms)}->{output}"
    return np.einsum_path(equation, *(np.broadcast_to(0.0, shape) for shape, _ in terms), optimize="greedy")[0][1:]


@composite(samples=[((5,), (3,)), ((2, 2), (3,))])
def outer(x: Tensor, y: Tensor) -> Tensor:
    """Each element of `x` times each element of `y`, as a matrix."""
    return x.reshape(x.size, 1) * y.flatten()


einsum.autocast(rounds="operands")

OPS = [einsum, outer, _contract]

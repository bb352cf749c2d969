"""First and second derivatives against finite differences."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shardwise.core import Tensor, as_tensor, ops
from shardwise.core.autograd._tape import grad
from shardwise.dist import Array
from shardwise.testing._case import Case, require_close, under

# (step, tolerance). Float32 is for ops that have no float64 kernel.
_DIFFERENCES = {np.dtype(np.float64): (1e-6, 1e-6), np.dtype(np.float32): (2e-3, 2e-2)}
_MAX_ELEMENTS = 200  # of each operand that are nudged one by one


def variables_of(case: Case) -> list[int]:
    """The operands for which the op claims a gradient."""
    op = case.op
    claimed = [position for position in op.variables if getattr(op, "covered", -1) >> position & 1]
    return [
        index
        for index, (name, operand) in enumerate(zip(case.names, case.operands, strict=True))
        if isinstance(operand, np.ndarray) and operand.dtype.kind == "f" and op.schema.names.index(name) in claimed
    ]


def recorded_call(case: Case, operands: Sequence[Any]) -> list[Tensor]:
    """The op's results for leaves that require gradients. Those that it would overwrite are copied first."""
    updated = [case.op.schema.names[position] for position in case.op.schema.updated]
    return case.call([x * 1 if name in updated else x for name, x in zip(case.names, operands, strict=True)])


def projection(results: Sequence[Tensor], dtype: Any) -> dict[int, Array]:
    """Random weights for each differentiable result, under which their sum depends on every element."""
    rng = np.random.default_rng(100)
    return {i: np.asarray(rng.standard_normal(x.shape), dtype) for i, x in enumerate(results) if x.requires_grad}


def weighted(results: Sequence[Tensor], weights: dict[int, Any]) -> Any:
    return _total(_terms(results, weights))


def _terms(results: Sequence[Tensor], weights: dict[int, Any]) -> list[Tensor]:
    """Infinite entries, as of a mask, have no slope and are left out."""
    return [ops.where(abs(results[i].detach()) < np.inf, results[i], 0) * weight for i, weight in weights.items()]


def _total(terms: Sequence[Tensor]) -> Any:
    return sum(term.sum() for term in terms)


def check_gradients(case: Case) -> int:
    """Returns the highest order of derivative that the op has, up to 2."""
    variables = variables_of(case)
    if not variables:
        return 0
    arrays = [case.operands[index] for index in variables]
    dtype = arrays[0].dtype

    def results(leaves: Sequence[Tensor]) -> list[Tensor]:
        operands = case.plain()
        for index, leaf in zip(variables, leaves, strict=False):
            operands[index] = leaf
        return recorded_call(case, operands)

    with under("in backward"):
        weights = projection(results(_leaves(arrays)), dtype)
        if not weights:
            return 0
        names = [case.names[index] for index in variables]
        _compare("its gradient is wrong", lambda leaves: _terms(results(leaves), weights), arrays, names)

    # The weights are what backward receives, and a second derivative is taken with respect to them too.
    directions = [np.asarray(np.random.default_rng(200).standard_normal(x.shape), dtype) for x in arrays]

    def slope(leaves: Sequence[Tensor]) -> list[Tensor]:
        value = weighted(results(leaves), dict(zip(weights, leaves[len(arrays) :], strict=True)))
        first = grad(value, leaves[: len(arrays)], create_graph=True)
        return [*_terms(first, dict(enumerate(directions))), *_terms(leaves, {0: 0})]  # recorded, even if constant

    with under("in the backward of its backward"):
        try:
            incoming = [f"the incoming gradient of result {index}" for index in weights]
            _compare("its second derivative is wrong", slope, arrays + list(weights.values()), names + incoming, 8)
        except NotImplementedError:
            return 1
    return 2


def _compare(
    kind: str,
    function: Callable[[Sequence[Tensor]], list[Tensor]],
    arrays: list[Array],
    names: list[str],
    limit: int = _MAX_ELEMENTS,
) -> None:
    """`function` returns the terms of a sum. They are differenced one by one, so those that do not change cancel."""
    leaves = _leaves(arrays)
    for position, gradient in enumerate(grad(_total(function(leaves)), leaves)):
        array, found = arrays[position], gradient.numpy()
        step, tolerance = _DIFFERENCES[array.dtype]
        expected, noise = found.copy(), np.full(found.shape, tolerance)
        for element in np.random.default_rng(position).permutation(array.size)[:limit]:
            sides = []
            for sign in (1, -1):
                nudged = array.copy()
                nudged.flat[element] += sign * step
                terms = function([*leaves[:position], *_leaves([nudged]), *leaves[position + 1 :]])
                sides.append(np.concatenate([term.numpy() for term in terms], axis=None, dtype=np.float64))
            expected.flat[element] = (sides[0] - sides[1]).sum() / (2 * step)
            noise.flat[element] += np.finfo(array.dtype).eps * np.abs(sides[0][sides[0] != sides[1]]).sum() / step
        require_close(kind, f"for {names[position]} it", found, expected, tolerance, noise)


def _leaves(arrays: Sequence[Array]) -> list[Tensor]:
    return [as_tensor(array).requires_grad_() for array in arrays]

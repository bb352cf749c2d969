"""Every public op beside PyTorch's, on one thread: `python benchmarks/ops.py [name ...] [--dtype bfloat16]`.

Each case is timed forward, and then forward with backward, once both libraries have given the same results. It prints
our time as a multiple of PyTorch's, worst first.
"""

import argparse
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from op_cases import CASES, NO_PEER, Case
from threadpoolctl import threadpool_limits

import shardwise as sw
from shardwise import Meta

GOAL = 2
ROUNDS, ROUND_SECONDS = 3, 0.004
# Of the error's norm, relative to the result's. PyTorch rounds at each step of a 16-bit formula.
TOLERANCES = {"float32": 1e-4, "bfloat16": 5e-2, "float16": 1e-2}


def require_every_op() -> None:
    covered = {case.name.split()[0] for case in CASES} | {*" ".join(NO_PEER.values()).split()}
    if missing := [name for name in dir(sw.ops) if not name.startswith("_") and name not in covered]:
        sys.exit(f"op_cases.py has neither a case nor a reason in NO_PEER for: {', '.join(missing)}")


def tensors(array: np.ndarray, dtype: str) -> tuple[Any, Any]:
    """Ours and PyTorch's, of equal values."""
    if array.dtype != np.float64:
        return sw.tensor(array), torch.tensor(array)
    single = array.astype(np.float32)
    return sw.tensor(single, dtype=dtype), torch.tensor(single).to(getattr(torch, dtype))


def listed(result: Any) -> list[Any]:
    return list(result) if isinstance(result, list | tuple) else [result]


def values(x: Any) -> np.ndarray:
    return x.detach().double().numpy() if isinstance(x, torch.Tensor) else x.numpy().astype(np.float64)


def our_backward(function: Callable[..., Any], operands: list[Any], seed: Any) -> Callable[[], list[Any]]:
    """Work that returns the gradients of the floats. Backward starts from the last result.

    The operands stand for a network's activations. As leaves, 16-bit ones would get gradients in float32.
    """
    gradients: dict[int, Any] = {}

    @sw.op()
    def activation(x: Meta, again: Meta, position: int) -> Meta:
        """`x`, which with a second operand does not count as a view of a leaf."""
        return x

    leaves = {position: x.detach().requires_grad_() for position, x in enumerate(operands) if "float" in str(x.dtype)}
    activation.kernel("cpu", dtypes={x.dtype for x in leaves.values()}, returns=True)(lambda x, again, position: x)
    activation.grad(lambda grad, position: gradients.update({position: grad}), of="x")

    def work() -> list[Any]:
        gradients.clear()
        given = [activation(leaves[at], x, at) if at in leaves else x for at, x in enumerate(operands)]
        listed(function(*given))[-1].backward(seed)
        return [gradients[position] for position in sorted(gradients)]

    return work


def their_backward(function: Callable[..., Any], operands: list[Any], seed: Any) -> Callable[[], list[Any]]:
    leaves = [x.requires_grad_() for x in operands if x.is_floating_point()]

    def work() -> list[Any]:
        gradients = torch.autograd.grad(listed(function(*operands))[-1], leaves, seed, allow_unused=True)
        return [gradient for gradient in gradients if gradient is not None]

    return work


def require_same(label: str, ours: Any, theirs: Any, tolerance: float, is_random: bool) -> None:
    for found, wanted in zip(map(values, listed(ours)), map(values, listed(theirs)), strict=True):
        if is_random:
            found, wanted, tolerance = np.array([found.mean(), found.std()]), [wanted.mean(), wanted.std()], 0.02
        if found.shape != np.shape(wanted) or not np.linalg.norm(found - wanted) <= tolerance * np.linalg.norm(wanted):
            sys.exit(f"{label}: the results differ\n{found}\n{wanted}")


def best_seconds(*works: Callable[[], Any]) -> list[float]:
    """The contenders take turns, so that a busy moment of the machine falls on both."""
    times: list[list[float]] = [[] for _ in works]
    for _ in range(ROUNDS):
        for work, own in zip(works, times, strict=True):
            deadline = (start := time.perf_counter()) + ROUND_SECONDS
            while start < deadline:
                work()
                end = time.perf_counter()
                own.append(end - start)
                start = end
    return [min(own) for own in times]


def measured(case: Case, dtype: str) -> Iterator[tuple[float, float, str]]:
    """Our seconds, PyTorch's, and a label."""
    pairs = [tensors(array, dtype) for array in case.operands]
    ours, theirs = [pair[0] for pair in pairs], [pair[1] for pair in pairs]

    def timed(direction: str, *works: Callable[[], Any]) -> tuple[float, float, str]:
        label = f"{case.name:46}{dtype if has_floats(case) else '':10}{direction}"
        require_same(label, works[0](), works[1](), TOLERANCES[dtype], case.is_random)
        first, second = best_seconds(*works)
        return first, second, label

    yield timed("forward", lambda: case.ours(*ours), lambda: case.theirs(*theirs))
    if case.backward and has_floats(case):
        last = listed(case.ours(*ours))[-1]
        seeds = tensors(np.random.default_rng(1).normal(0, 32, last.shape), last.dtype.name)
        works = our_backward(case.ours, ours, seeds[0]), their_backward(case.theirs, theirs, seeds[1])
        yield timed("with backward", *works)


def has_floats(case: Case) -> bool:
    return any(array.dtype == np.float64 for array in case.operands)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the ops to time; by default all")
    parser.add_argument("--dtype", action="append", choices=TOLERANCES)
    arguments = parser.parse_args()
    require_every_op()
    if unknown := {*arguments.names} - {case.name.split()[0] for case in CASES}:
        parser.error(f"there is no case for {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)
    rows = []
    with threadpool_limits(1):
        for case in CASES:
            if not arguments.names or case.name.split()[0] in arguments.names:
                for dtype in (arguments.dtype or TOLERANCES) if has_floats(case) else ["float32"]:
                    if case.name != f"astype {dtype}":  # which neither library would copy
                        rows += measured(case, dtype)
    print(f"{'ratio':>6}{'ours, ms':>10}{'PyTorch':>10}")
    for ours, theirs, label in sorted(rows, key=lambda row: -row[0] / row[1]):
        print(f"{ours / theirs:6.2f}{1e3 * ours:10.3f}{1e3 * theirs:10.3f}  {label}")
    print(f"{sum(ours <= GOAL * theirs for ours, theirs, _ in rows)} of {len(rows)} take at most {GOAL} times as long")


if __name__ == "__main__":
    main()

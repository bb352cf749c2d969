"""Private ops that do an elementwise formula in one pass, where its ops would take a pass each."""

import inspect
from collections.abc import Callable
from typing import Any

from shardwise.core import FLOATS, Factors, Meta, Op, Tensor, is_grad_enabled, op, result_type, widening
from shardwise.kernels import elementwise
from shardwise.kernels.runtime.jit import Function
from shardwise.plugins.basic.pointwise import POSITIVE, broadcast
from shardwise.plugins.halves import widens_on_cpu


def fused(function: Function, constant: str = "", positive: str = "") -> Op:
    """An op with the parameters of a function of single numbers, and its name after an underscore.

    `positive` names a parameter that its callers keep above zero.
    """
    sample = [POSITIVE if name == positive else (5, 3) for name in inspect.signature(function).parameters]
    declared = _declared(function, lambda *dtypes: result_type(*dtypes, 1.0), sample, "", constant)
    widens_on_cpu(declared, strided=True)(elementwise(function))
    return declared


def fused_gradient(
    function: Function,
    formula: Function | None = None,
    kernel: Callable[[Function], Function] = elementwise,
    is_linear: bool = True,
) -> Any:
    """A gradient function, from one of single numbers whose first is `grad`. Its `op` is yet to be registered.

    A backward that is itself recorded runs `formula` on tensors instead; by default, `function` is that too.
    """
    linear = "grad" if is_linear else ""
    sample = [POSITIVE for _ in inspect.signature(function).parameters]
    declared = _declared(function, lambda grad, *others: grad, sample, linear, "")
    recorded = widening(formula or function)
    widens_on_cpu(declared, dtypes=FLOATS, strided=True)(kernel(function))

    def gradient(*operands: Tensor) -> Tensor:
        return (recorded if is_grad_enabled() else declared)(*operands)

    vars(gradient).update(__signature__=inspect.signature(function), op=declared)
    return gradient


def _declared(function: Function, dtype_of: Function, sample: list[Any], linear: str, constant: str) -> Op:
    def infer(*operands: Meta) -> Meta:
        return Meta(broadcast(*operands), dtype_of(*(x.dtype for x in operands)))

    parameters = [each.replace(annotation=Meta) for each in inspect.signature(function).parameters.values()]
    infer.__name__ = infer.__qualname__ = f"_{function.__name__}"
    vars(infer).update(__signature__=inspect.Signature(parameters, return_annotation=Meta))
    rule = Factors(", ".join(["..."] * len(parameters)) + " -> ...", linear=linear)
    return op(spmd=rule, constant=constant, samples=[tuple(sample)])(infer)

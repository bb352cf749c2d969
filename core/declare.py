"""The three ways to declare an op: from kernels and a rule, from other ops, or with communication of its own."""

import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from shardwise.core._dispatch import Dispatcher, Plan
from shardwise.core._pool import pooled
from shardwise.core._tensor import Tensor
from shardwise.core.dtypes import ALL_DTYPES, DType, as_dtype
from shardwise.core.errors import INPUT_ERRORS, named
from shardwise.core.factors import Factors
from shardwise.core.grad_mode import no_grad
from shardwise.core.gradient import Gradient
from shardwise.core.kernel import Kernel, KernelTable, select
from shardwise.core.meta import Meta
from shardwise.core.planning import Call, common_mesh, make_plan
from shardwise.core.schema import Names, Schema, mask_of

Function = TypeVar("Function", bound=Callable[..., Any])
Rule = Factors | Callable[..., Factors]
# The arguments of one call, by position or by name. A tuple of ints given for a tensor is the shape of random floats.
Sample = tuple[Any, ...] | dict[str, Any]


class _Declared(Dispatcher):
    def __init__(self, function: Callable[..., Any], schema: Schema, samples: Sequence[Sample]) -> None:
        super().__init__(schema)
        functools.update_wrapper(self, function)
        self.function, self.samples = function, tuple(samples)

    def __repr__(self) -> str:
        return f"<op {self.name}({', '.join(self.schema.names)})>"


class _Differentiable(_Declared):
    def __init__(
        self, function: Callable[..., Any], schema: Schema, samples: Sequence[Sample], constant: Names
    ) -> None:
        super().__init__(function, schema, samples)
        fixed = schema.positions(constant, "constant")
        self._variables = tuple(p for p in schema.positions(schema.tensors, "tensors") if p not in fixed)
        self.tensor_mask = mask_of(schema.positions(schema.tensors, "tensors"))
        self.gradients: list[Gradient] = []
        self._update_masks()

    def grad(self, function: Any = None, *, of: Names | None = None) -> Any:
        """Declare the gradient, written in ordinary ops: `@op.grad`, or `@op.grad(of="x")` for some operands.

        It returns a gradient, or None, for each operand that it covers. The engine undoes broadcasting and casts.
        """
        if function is None:
            return functools.partial(self.grad, of=of)
        covered = self._variables if of is None else self.schema.positions(of, "the gradient's `of`")
        if any({*covered} & {*gradient.of} for gradient in self.gradients):
            raise TypeError(f"op {self.name}: two gradients cover the same operand")
        self.gradients.append(Gradient.checked(self.schema, function, covered))
        self._update_masks()
        return function

    def _update_masks(self) -> None:
        # Bits over the parameters and then the outputs, for the tape.
        # With no gradient at all the call is still recorded, so that backward can say what is missing.
        count = len(self.schema.names)
        outputs = [p for gradient in self.gradients for p in gradient.differentiated_outputs(self.schema)]
        self.differentiable = mask_of([*self._variables, *(outputs or range(count, count + len(self.schema.outputs)))])
        self.covered = mask_of(position for gradient in self.gradients for position in gradient.of)
        self.saved_for = [
            mask_of(p for g in self.gradients if index in g.of for p in g.reads) for index in range(count)
        ]


class Op(_Differentiable):
    """An op with kernels. See `op`."""

    def __init__(
        self, infer: Callable[..., Any], spmd: Rule | None, samples: Sequence[Sample], updates: Names, constant: Names
    ) -> None:
        super().__init__(infer, Schema(infer, Meta, updates), samples, constant)
        if not self.schema.tensors:
            raise TypeError(f"op {self.name}: it needs a parameter annotated Meta")
        if bool(self.schema.updated) != self.name.endswith("_"):
            raise TypeError(f"op {self.name}: a name ends in '_' exactly when the op `updates` an argument")
        if isinstance(spmd, Factors):
            spmd.terms_for(self.schema)
        self.spmd = spmd
        self.kernels: KernelTable = {}
        self._warned = False

    def kernel(
        self, device: str, *, dtypes: Iterable[DType] = ALL_DTYPES, strided: bool = False
    ) -> Callable[[Function], Function]:
        """Declare the kernel for when the first operand has one of `dtypes`.

        It takes the op's arguments, with this rank's arrays for tensors, and then the outputs, which it must fill.
        Inputs are C-contiguous unless `strided`. A last parameter `boxes` gets each array's Box, by name.
        """

        def add(function: Function) -> Function:
            self._add_kernel(device, dtypes, Kernel.checked(self.schema, function, is_view=False, strided=strided))
            return function

        return add

    def view(self, function: Function) -> Function:
        """Declare a kernel that takes no outputs, and returns views of its inputs."""
        self._add_kernel("cpu", ALL_DTYPES, Kernel.checked(self.schema, function, is_view=True, strided=True))
        return function

    def _add_kernel(self, device: str, dtypes: Iterable[DType], kernel: Kernel) -> None:
        self.kernels |= {(device, as_dtype(dtype)): kernel for dtype in dtypes}
        self.plans.clear()

    def _plan(self, values: list[Any]) -> Plan:
        call = Call(self.schema, self.function, values)
        if not call.operands:
            raise ValueError("it needs at least one tensor")
        first = call.operands[0][1]
        return make_plan(call, select(self.kernels, first.device, first.dtype), self._rule(call))

    def _rule(self, call: Call) -> Factors | None:
        if call.mesh is None or isinstance(self.spmd, Factors):
            return self.spmd if isinstance(self.spmd, Factors) else None
        if self.spmd is not None:
            return self.schema.call(self.spmd, call.arguments)
        if not self._warned:
            self._warned = True
            warnings.warn(f"op {self.name} has no SPMD rule, so it replicates its operands", stacklevel=3)
        return None


class CompositeOp(_Declared):
    """An op made of other ops. See `composite`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        values = self._arguments(args, kwargs)
        try:
            self.schema.check_types(values)
            return self._run(*self._with_tensors(values))
        except INPUT_ERRORS as error:
            raise named(error, self.name, zip(self.schema.names, values, strict=True)) from None

    def _run(self, values: list[Any], operands: list[Tensor]) -> Any:
        return self.schema.call(self.function, values)


class CollectiveOp(CompositeOp, _Differentiable):
    """An op that does its own communication. See `collective`."""

    def _run(self, values: list[Any], operands: list[Tensor]) -> Any:
        if len(operands) > 1:
            common_mesh([tensor._spec.layout for tensor in operands])
        with no_grad(), pooled():
            outputs, lengths = self.schema.spread(super()._run(values, operands))
        return self._finish(values, operands, [piece for _, piece in outputs], lengths)


def op(
    *, spmd: Rule | None = None, samples: Sequence[Sample] = (), updates: Names = (), constant: Names = ()
) -> Callable[[Callable[..., Any]], Op]:
    """Declare an op by its infer-meta function, whose parameters annotated `Meta` are the tensors.

    spmd:     the rule, or a function of the same arguments that returns it. Without one, operands are replicated.
    samples:  example arguments, on which the op is checked.
    updates:  the parameters that it overwrites. They come first in the result, as `<name>_out`.
    constant: the operands that the result does not vary with, and that get no gradient.
    """
    return lambda infer: Op(infer, spmd, samples, updates, constant)


def composite(*, samples: Sequence[Sample] = ()) -> Callable[[Callable[..., Any]], CompositeOp]:
    """Declare an op as a function of `Tensor`s. It inherits its sharding and gradient from the ops that it calls."""
    return lambda function: CompositeOp(function, Schema(function, Tensor), samples)


def collective(*, samples: Sequence[Sample] = (), constant: Names = ()) -> Callable[[Callable[..., Any]], CollectiveOp]:
    """Declare an op whose exchange no rule can describe. It takes `Tensor`s on every rank, and returns `Piece`s."""
    return lambda function: CollectiveOp(function, Schema(function, Tensor), samples, constant)

"""Ops that are made of infer-meta, a rule and kernels. Any plugin may supply any of the three."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from numpy.typing import DTypeLike

from shardwise.core.dispatch.decomposition import Decomposition
from shardwise.core.dispatch.mode_stack import current_modes
from shardwise.core.dispatch.op_plan import OpPlan
from shardwise.core.dispatch.planning import Call, make_plan, splits_a_whole_dimension
from shardwise.core.dispatch.upcast import adapted
from shardwise.core.errors import INPUT_ERRORS
from shardwise.core.opdef.declaration import Declaration, Differentiable
from shardwise.core.opdef.inference import default_inference, has_body
from shardwise.core.opdef.kernel import Kernel, KernelKey, kernel_keys, select
from shardwise.core.opdef.registry import registry
from shardwise.core.opdef.samples import Sample, with_placeholders
from shardwise.core.opdef.schema import DeclarationError, Names, Schema
from shardwise.core.spmd.factors import Factors
from shardwise.core.spmd.solver import Problem
from shardwise.core.tensor.dtypes import ALL_DTYPES, FLOATS, HALVES, DType
from shardwise.core.tensor.meta import Meta
from shardwise.dist.layout.mesh import ProcessMesh

Function = TypeVar("Function", bound=Callable[..., Any])
Rule = Factors | Callable[..., Factors]


def op(
    *,
    spmd: Rule | None = None,
    samples: Sequence[Sample] = (),
    updates: Names = (),
    constant: Names = (),
    dtype_of: str | None = None,
    on_host: Names = (),
    backward: str | Declaration | None = None,
    override: bool = False,
) -> Callable[[Callable[..., Any]], "Op"]:
    """Declare an op by its infer-meta function, whose parameters annotated `Meta` are the tensors.

    Args:
        spmd: The rule, or a function of the same arguments that returns it. Without one, operands are replicated.
        samples: Example arguments, on which the op is checked.
        updates: The parameters that it overwrites. They come first in the result, as `<name>_out`; a dict gives
            other names.
        constant: The operands that get no gradient.
        dtype_of: The parameter whose dtype chooses the kernel; by default the first tensor that is present.
        on_host: Small operands that kernels read in Python. They may be on the CPU beside CUDA operands, and stay
            there.
        backward: The op, or the name of the op, that is its gradient. The same as `.grad(that_op)`.
        override: Whether it replaces a registered op of the same name.
    """

    def declare(function: Callable[..., Any]) -> Op:
        declared = Op(function, Schema(function, Meta, updates), samples, constant, override, backward, dtype_of)
        declared.on_host = {declared.schema.names[p] for p in declared.schema.positions(on_host, "on_host")}
        if spmd is not None:
            declared.rule(spmd)
        return declared

    return declare


class Op(Differentiable):
    """An op with kernels. Make one with `op`."""

    def __init__(
        self,
        function: Callable[..., Any],
        schema: Schema,
        samples: Sequence[Sample],
        constant: Names,
        override: bool,
        backward: str | Declaration | None,
        dtype_of: str | None,
    ) -> None:
        super().__init__(function, schema, samples, constant, override, backward, has_kernels=True)
        if not schema.tensors:
            raise schema.error("signature", "annotate at least one parameter as Meta, or as list[Meta]")
        if bool(schema.updated) != self.name.endswith("_"):
            raise schema.error("updates", "a name must end in '_' exactly when the op updates an argument")
        schema.positions([dtype_of] if dtype_of else [], "dtype_of")
        self.dtype_of = dtype_of
        self.on_host: set[str] = set()
        self.infer = function if has_body(function) else default_inference(schema)
        self.spmd: Rule | None = None
        self.kernels: dict[KernelKey, Kernel] = {}
        self.split_decomposition: Callable[..., Any] | None = None
        self.flops: Callable[..., int] | None = None
        self.warned = False

    def kernel(
        self,
        device: str,
        *,
        dtypes: Iterable[DTypeLike] = ALL_DTYPES,
        sparse: Names = (),
        strided: bool = False,
        returns: bool = False,
        widens: bool = False,
        override: bool = False,
    ) -> Callable[[Function], Function]:
        """Declare a kernel. It takes the op's arguments, with this rank's arrays for tensors, and fills the outputs.

        device:  "cpu", "cuda", or "cpu cuda" for a function that takes NumPy's arrays and CuPy's alike.
        sparse:  the parameters that are `SelectedRows`. Each arrives as (rows, value, height) of this rank's block.
        strided: inputs arrive as they are, and not C-contiguous.
        returns: it takes no outputs and returns them, as it must if their shapes depend on the data.
        widens:  16-bit operands and outputs arrive as they are stored, in any mix with float32, and it converts them.

        A last parameter named `boxes` gets the `Box` of each operand and output, by name.
        """
        keys = kernel_keys(self.schema, device, dtypes, sparse)

        def add(function: Function) -> Function:
            if not override and (taken := [key for key in keys if key in self.kernels]):
                raise self.schema.error("kernel", f"there is one for {taken[0]} already; pass override=True")
            kernel = Kernel.checked(self.schema, function, keys, returns=returns, strided=strided)
            self.is_overridden |= any(key in self.kernels for key in keys)
            self.kernels |= dict.fromkeys(keys, kernel._replace(widens=widens))
            self.forget_plans()
            return function

        return add

    def view(self, function: Function) -> Function:
        """Declare a kernel that returns views of its inputs, on either device."""
        return self.kernel("cpu cuda", dtypes=ALL_DTYPES + HALVES, strided=True, returns=True)(function)

    def rule(self, rule: Any = None, *, override: bool = False) -> Any:
        """Declare the SPMD rule: a `Factors`, or a function of the op's arguments that returns one."""
        if rule is None:
            return functools.partial(self.rule, override=override)
        if self.spmd is not None and not override:
            raise self.schema.error("rule", "there is one already; pass override=True")
        if isinstance(rule, Factors):
            rule._terms_for(self.schema)
        else:
            self.schema.require_parameters("rule", rule, self.schema.names)
        self.spmd = rule
        self.forget_plans()
        return rule

    def cost(self, function: Any = None, *, override: bool = False) -> Any:
        """Declare how many floating-point operations one rank's kernel does, which `shardwise plan` adds up.

        The function takes the op's arguments and then its outputs, with the `Meta` of each tensor's local shard.
        """
        if function is None:
            return functools.partial(self.cost, override=override)
        if self.flops is not None and not override:
            raise self.schema.error("cost", "there is one already; pass override=True")
        self.schema.require_parameters("cost", function, self.schema.names + self.schema.outputs)
        self.flops = function
        return function

    def when_split(self, function: Any = None, *, override: bool = False) -> Any:
        """Declare the op again, in other ops, for when its first tensor is split where the rule needs it whole.

        That is how a softmax over a split dimension exchanges two numbers a row, and not the row.
        """
        if function is None:
            return functools.partial(self.when_split, override=override)
        if self.split_decomposition is not None and not override:
            raise self.schema.error("when_split", "there is one already; pass override=True")
        self.schema.require_parameters("when_split", function, self.schema.names)
        self.split_decomposition = function
        self.forget_plans()
        return function

    def infer_meta(self, function: Any = None, *, override: bool = False) -> Any:
        """Declare infer-meta, for an op whose own function has no body."""
        if function is None:
            return functools.partial(self.infer_meta, override=override)
        if self.infer is not None and has_body(self.function) and not override:
            raise self.schema.error("infer-meta", "there is one already; pass override=True")
        self.schema.require_parameters("infer-meta", function, self.schema.names)
        self.infer = self.function = function
        self.forget_plans()
        return function

    def validate(self) -> None:
        """Infer-meta and a rule that is a function can only be tried, and the samples are what to try them on."""
        self._inference()
        for sample in self.samples:
            field = "infer-meta"
            try:
                call = self.describe_sample(sample)
                field = "rule"
                if rule := self.rule_for(call):
                    Problem(rule, self.schema, ProcessMesh([0]), call.operands, call.outputs)
            except DeclarationError:
                raise
            except Exception as error:
                raise self.schema.error(field, f"it fails on the sample {sample}: {error!r}") from error

    def describe_sample(self, sample: Sample) -> Call:
        """In float64, or if infer-meta refuses that, in a dtype that has a kernel."""
        for dtype in dict.fromkeys([FLOATS[1], *(key.dtype for key in self.kernels)]):
            with contextlib.suppress(*INPUT_ERRORS):
                return self.describe(with_placeholders(self.schema, sample, dtype))
        return self.describe(with_placeholders(self.schema, sample, FLOATS[1]))

    def describe(self, values: Sequence[Any]) -> Call:
        return Call(self.schema, self._inference(), values, self.on_host)

    def rule_for(self, call: Call) -> Factors | None:
        if self.spmd is None or isinstance(self.spmd, Factors):
            return self.spmd
        rule = self.schema.call(self.spmd, call.arguments)
        if not isinstance(rule, Factors):
            raise self.schema.error("rule", f"it returned {rule!r}, not a Factors")
        return rule

    def kernel_key(self, call: Call) -> KernelKey:
        deciding = [spec for name, spec in call.operands if self.dtype_of in (None, name)] or [call.operands[0][1]]
        return KernelKey(call.device, deciding[0].dtype, call.sparse)

    def _inference(self) -> Callable[..., Any]:
        if self.infer is None:
            raise self.schema.error("infer-meta", "the outputs do not follow from the inputs; return a Meta for each")
        return self.infer

    def _plan(self, arguments: list[Any]) -> OpPlan:
        registry.load()  # an op that is called directly may still have parts to come from other plugins
        call = self.describe(arguments)
        kernel, rule = select(self.kernels, self.kernel_key(call)), None if call.mesh is None else self.rule_for(call)
        if call.mesh is not None and rule is None and not self.warned:
            self.warned = True
            warnings.warn(f"op {self.name} has no SPMD rule, so it replicates its operands", stacklevel=2)
        if self.split_decomposition and rule and not call.sparse and splits_a_whole_dimension(call, rule):
            return Decomposition(self.split_decomposition)
        multipliers = {self.schema.names[position] for position in self.variables}
        if not any(meta.dtype in HALVES for _, meta in call.outputs):  # whose total may overflow as it is rounded
            multipliers -= call.moderate
        return make_plan(call, rule, multipliers, functools.partial(self._fitted, kernel, call, rule))

    def _fitted(self, kernel: Kernel, call: Call, rule: Factors | None, stored: list[DType]) -> Kernel:
        """`kernel`, for buffers of the dtypes `stored`."""
        widened = [dtype != value.dtype for dtype, (_, value) in zip(stored, call.operands + call.outputs, strict=True)]
        # A 16-bit kernel would round the terms of a partial sum. It may make only exact ones, as a look-up does.
        if kernel.takes_16_bits and (any(widened[: len(call.operands)]) or (any(widened) and rule and rule.summed)):
            wide = self.kernels.get(self.kernel_key(call)._replace(dtype=FLOATS[0]))
            kernel = kernel if wide is None else wide._replace(takes_16_bits=False)
        return current_modes().kernel(self, call, adapted(kernel, call, stored), stored)

"""What all ops have in common: a schema, samples, and for those that go on the tape, gradients."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shardwise.core.autograd.gradient import Gradient
from shardwise.core.dispatch._dispatch import Dispatcher
from shardwise.core.dispatch.decomposition import Decomposition
from shardwise.core.dispatch.op_plan import OpPlan
from shardwise.core.opdef.samples import Sample, sample_values
from shardwise.core.opdef.schema import Names, Schema, mask_of, split_names


class Declaration(Dispatcher):
    # Where an op has no global result of its own to compare, the checker runs this op, which uses it, instead.
    checked_through: "Declaration | None" = None

    def __init__(
        self,
        function: Callable[..., Any],
        schema: Schema,
        samples: Sequence[Sample],
        constant: Names,
        override: bool,
        *,
        has_kernels: bool = False,
        runs_read_hooks: bool = True,
    ) -> None:
        # An op that writes must get the tensors themselves, and not what their read hooks give.
        super().__init__(schema, has_kernels=has_kernels, only_reads=runs_read_hooks and not schema.updated)
        functools.update_wrapper(self, function)
        self.function, self.samples, self.override = function, tuple(samples), override
        self.is_overridden = override  # whether it replaces an op, or a kernel of it has been replaced
        self.sparse_decompositions: dict[tuple[str, ...], OpPlan] = {}  # by the parameters that are SelectedRows
        self.autocast_rounds: tuple[str, ...] = ()
        self.autocast_widens: tuple[str, ...] = ()
        fixed = schema.positions(constant, "constant")
        self.variables = tuple(p for p in schema.positions(schema.tensors, "tensors") if p not in fixed)
        for sample in self.samples:
            sample_values(schema, sample)

    def __repr__(self) -> str:
        return f"<op {self.name}({', '.join(self.schema.names)})>"

    def when_sparse(
        self, names: Names, *, override: bool = False
    ) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        """Declare the op again, in other ops, for when just these parameters are `SelectedRows`.

        Unlike a sparse kernel it gets the arguments as they were given, so it may return or update a `SelectedRows`.
        """
        key = tuple(self.schema.names[position] for position in sorted(self.schema.positions(names, "when_sparse")))

        def add(function: Callable[..., Any]) -> Callable[..., Any]:
            if key in self.sparse_decompositions and not override:
                raise self.schema.error("when_sparse", "there is one already; pass override=True")
            self.schema.require_parameters("when_sparse", function, self.schema.names)
            self.sparse_decompositions[key] = Decomposition(function)
            return function

        return add

    def autocast(self, *, rounds: Names = (), widens: Names = ()) -> None:
        """Declare which operands `sw.autocast` `rounds` to 16 bits, and which 16-bit ones it `widens` to float32.

        Round the operands of a product, and widen those of a long sum. By default an op gets them as they are.
        """
        rounded, widened = ({*self.schema.positions(names, "autocast")} for names in (rounds, widens))
        if rounded & widened or (rounded | widened) & {*self.schema.updated}:
            raise self.schema.error("autocast", "name each operand at most once, and none that the op updates")
        self.autocast_rounds, self.autocast_widens = split_names(rounds), split_names(widens)
        self.forget_plans()

    def link(self, ops: Mapping[str, "Declaration"]) -> None:
        """Resolve the names of other ops. The registry calls it once they are all known."""

    def validate(self) -> None:
        """Raise if the declaration is incomplete. The registry calls it once other plugins have had their say."""

    def snapshot(self) -> Callable[[], None]:
        """A function that undoes whatever is added to this op from now on."""
        state = {name: value.copy() if isinstance(value, list | dict) else value for name, value in vars(self).items()}

        def restore() -> None:
            vars(self).update(state)
            self.forget_plans()

        return restore


class Differentiable(Declaration):
    def __init__(
        self,
        function: Callable[..., Any],
        schema: Schema,
        samples: Sequence[Sample],
        constant: Names,
        override: bool,
        backward: "str | Declaration | None",
        **options: bool,
    ) -> None:
        super().__init__(function, schema, samples, constant, override, **options)
        self.tensor_mask = mask_of(schema.positions(schema.tensors, "tensors"))
        self._set_gradients([])
        self._backward_name = backward if isinstance(backward, str) else None
        if backward is not None and not self._backward_name:
            self.grad(backward)

    def grad(
        self, function: Any = None, *, of: Names | None = None, widens: bool = False, override: bool = False
    ) -> Any:
        """Declare the gradient: `@op.grad`, or `@op.grad(of="x")` for some operands only.

        It is a function written in ordinary ops, or an op with kernels of its own. Its parameters' names say what it
        reads (see `Gradient`), and it returns a gradient, or None, for each operand that it covers. The engine undoes
        broadcasting and casts.

        The gradient of a 16-bit leaf is never rounded, so a function that feeds one gets float32 copies of its
        arguments. One that `widens` gets them as they are, and must return float32 by itself.
        """
        if function is None:
            return functools.partial(self.grad, of=of, widens=widens, override=override)
        covered = self.variables if of is None else self.schema.positions(of, "gradient")
        others = [gradient for gradient in self.gradients if {*covered}.isdisjoint(gradient.of)]
        if others != self.gradients and not override:
            raise self.schema.error("gradient", "one of these operands has a gradient already; pass override=True")
        self._set_gradients([*others, Gradient.checked(self.schema, function, covered)._replace(widens=widens)])
        return function

    def link(self, ops: Mapping[str, Declaration]) -> None:
        if self._backward_name is not None:
            if self._backward_name not in ops:
                raise self.schema.error("backward", f"no op is named {self._backward_name!r}; register it too")
            self.grad(ops[self._backward_name])
            self._backward_name = None

    def _set_gradients(self, gradients: list[Gradient]) -> None:
        """Also works out what the tape needs, as bits over the parameters and then the results."""
        self.gradients, count = gradients, len(self.schema.names)
        results = [p for gradient in gradients for p in gradient.differentiated_results(self.schema)]
        # With no gradient at all the call is still recorded, so that backward can say what is missing.
        differentiable = mask_of([*self.variables, *(results or range(count, count + len(self.schema.results)))])
        self.covered = mask_of(position for gradient in gradients for position in gradient.of)
        saved_for = [mask_of(p for g in gradients if index in g.of for p in g.reads) for index in range(count)]
        self.for_the_tape = differentiable, self.tensor_mask, saved_for

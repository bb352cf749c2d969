"""An op's gradient functions, and what each needs from the forward call."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from shardwise.core.meta import Meta
from shardwise.core.schema import Schema
from shardwise.dist.layout import Tiling

_FORMS: dict[Any, type] = {Meta: Meta, list[Meta]: Meta, Tiling: Tiling, list[Tiling]: Tiling}


class Source(NamedTuple):
    """Where an argument of a gradient function comes from."""

    position: int  # among the op's parameters and then its outputs; -1 for the gradients of all outputs
    is_gradient: bool
    form: type | None  # Meta or Tiling, if that is all it needs of a tensor


class Gradient(NamedTuple):
    """The function's parameter names say what it reads, and only that is kept for it.

    `grad` is the gradient of the result, and `grad_<output>` that of one output. Any other name is a parameter or
    an output of the op; annotated `Meta` or `Tiling`, it arrives as just that.
    """

    function: Callable[..., Any]
    of: tuple[int, ...]  # the parameters whose gradients it returns
    sources: tuple[Source, ...]

    @staticmethod
    def checked(schema: Schema, function: Callable[..., Any], of: tuple[int, ...]) -> "Gradient":
        values = schema.names + schema.outputs
        known = {"grad": (-1, True)} | {name: (position, False) for position, name in enumerate(values)}
        known |= {f"grad_{name}": (values.index(name), True) for name in schema.outputs}
        sources = []
        for name, parameter in inspect.signature(function, eval_str=True).parameters.items():
            if name not in known:
                raise TypeError(f"op {schema.name}: its gradient asks for {name!r}, but may ask only for {[*known]}")
            is_attribute = name in schema.names and name not in schema.tensors
            form = _FORMS.get(parameter.annotation)
            sources.append(Source(*known[name], None if is_attribute else form))
        return Gradient(function, of, tuple(sources))

    @property
    def reads(self) -> list[int]:
        """The positions of the values that the tape must keep."""
        return [source.position for source in self.sources if not source.is_gradient and source.form is None]

    def differentiated_outputs(self, schema: Schema) -> list[int]:
        """The positions of the outputs whose gradients it takes."""
        asked = {source.position for source in self.sources if source.is_gradient}
        outputs = range(len(schema.names), len(schema.names + schema.outputs))
        return [position for position in outputs if asked & {position, -1}]

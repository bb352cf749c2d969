"""An op's gradient functions, what each needs from the forward call, and where their results belong."""

import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from shardwise.core.meta import Meta
from shardwise.core.schema import Schema, mask_of
from shardwise.dist.layout import Layout, Tiling
from shardwise.dist.mesh import same_grid
from shardwise.dist.world import get_world_size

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
    mask: int  # the same, as bits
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
            position, is_gradient = known[name]
            sources.append(Source(position, is_gradient, None if is_attribute else form))
        return Gradient(function, of, mask_of(of), tuple(sources))

    @property
    def reads(self) -> list[int]:
        """The positions of the values that the tape must keep."""
        return [source.position for source in self.sources if not source.is_gradient and source.form is None]

    def differentiated_outputs(self, schema: Schema) -> list[int]:
        """The positions of the outputs whose gradients it takes."""
        asked = {source.position for source in self.sources if source.is_gradient}
        outputs = range(len(schema.names), len(schema.names + schema.outputs))
        return [position for position in outputs if asked & {position, -1}]


@lru_cache(maxsize=4096)
def gradient_tiling(have: Layout, primal: Tiling, is_leaf: bool) -> Tiling:
    """Where the gradient of a value belongs, given the layout in which it arrives.

    It takes the value's splits and cuts, so that backward works on the same local shapes as forward did. Along an
    axis that replicates the value it may stay as it is, and for a leaf a split becomes a pending sum: both put
    communication off, for parameters until the gradient buckets.
    """
    layout = primal.layout
    if have.mesh is None:
        return Tiling.of(None, primal.shape, per_rank=have.per_rank) if layout.mesh is None else primal.with_partial(())
    if layout.mesh is None:
        if is_leaf:  # it has no mesh, so neither has its gradient, provided that every rank can get it
            return Tiling.of(None if have.mesh.size == get_world_size() else have.mesh, primal.shape)
        primal = Tiling.of(have.mesh, primal.shape)
    elif not same_grid(have.mesh, layout.mesh):
        return primal.with_partial(())
    free = set(primal.layout.replicated_axes)
    if is_leaf:
        return primal.with_partial(free & {*have.partial, *have.split_axes})
    for dim, axes in enumerate(have.splits):
        if axes and not layout.splits[dim] and free.issuperset(axes):
            primal = primal.with_dim(dim, axes)
    return primal.with_partial(free & {*have.partial})

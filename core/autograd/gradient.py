"""An op's gradient functions, what each needs from the forward call, and where their results belong."""

import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from shardwise.core.opdef.schema import Schema, mask_of
from shardwise.core.tensor.meta import Meta
from shardwise.dist.layout.mesh import same_grid
from shardwise.dist.layout.tiling import Layout, Tiling
from shardwise.dist.runtime.world import get_world_size

_FORMS: dict[Any, type] = {
    spelling: form
    for form, forms in ((Meta, list[Meta]), (Tiling, list[Tiling]))
    for spelling in (form, forms, form | None, forms | None)
}


class Source(NamedTuple):
    """Where an argument of a gradient function comes from."""

    position: int  # among the op's parameters and then its outputs; -1 for the gradients of all outputs
    is_gradient: bool
    form: type | None  # Meta or Tiling, if that is all it needs of a tensor


class Gradient(NamedTuple):
    """The function's parameter names say what it reads, and only that is kept for it.

    `grad` is the gradient of the result, and `grad_<result>` that of one result; one that no gradient function asks
    for is not differentiable. Any other name is a parameter, as it was before the call, or a result of the op;
    annotated `Meta` or `Tiling`, it arrives as just that.
    """

    function: Callable[..., Any]
    of: tuple[int, ...]  # the parameters whose gradients it returns
    mask: int  # the same, as bits
    sources: tuple[Source, ...]
    widens: bool = False  # whether it makes float32 of 16-bit arguments by itself

    @staticmethod
    def checked(schema: Schema, function: Callable[..., Any], of: tuple[int, ...]) -> "Gradient":
        values = schema.names + schema.results
        known = {"grad": (-1, True)} | {f"grad_{name}": (values.index(name), True) for name in schema.results}
        known |= {name: (position, False) for position, name in enumerate(values)}
        if not callable(function):
            raise schema.error("gradient", f"{function!r} is neither a function nor an op")
        own: Schema | None = getattr(function, "schema", None)
        sources = []
        for name, parameter in inspect.signature(function, eval_str=True).parameters.items():
            if name not in known:
                raise schema.error("gradient", f"it asks for {name!r}, but may ask only for {', '.join(known)}")
            # In an op's own signature, Meta is how a tensor is spelt.
            whole = own or (name in schema.names and name not in schema.tensors)
            position, is_gradient = known[name]
            sources.append(Source(position, is_gradient, None if whole else _FORMS.get(parameter.annotation)))
        if own is None:
            return Gradient(function, of, mask_of(of), tuple(sources))
        if len(own.results) != len(of):
            names = [schema.names[position] for position in of]
            raise schema.error("gradient", f"{own.name} must have one result for each of {names}")
        return Gradient(lambda *values: own.call(function, values), of, mask_of(of), tuple(sources))

    @property
    def reads(self) -> list[int]:
        """The positions of the values that the tape must keep."""
        return [source.position for source in self.sources if not source.is_gradient and source.form is None]

    def differentiated_results(self, schema: Schema) -> list[int]:
        """The positions of the results whose gradients it takes."""
        asked = {source.position for source in self.sources if source.is_gradient}
        outputs = range(len(schema.names), len(schema.names + schema.results))
        return [position for position in outputs if asked & {position, -1}]


@lru_cache(maxsize=4096)
def gradient_tiling(have: Layout, primal: Tiling, is_leaf: bool) -> Tiling:
    """Where the gradient of a value belongs, given the layout in which it arrives.

    It takes the value's splits and shard offsets, so that backward works on the same local shapes as forward did.
    Along an axis that replicates the value it may stay as it is, and for a leaf a split becomes a partial sum: both
    put communication off, for parameters until the gradient buckets.
    """
    layout = primal.layout
    if have.per_rank and layout.mesh is not None:
        raise ValueError(
            "backward: a distributed tensor was made whole and then mixed with per-rank ones, so its gradient differs "
            "between ranks; use reshard() and to_local() in place of unshard_dtensor()"
        )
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

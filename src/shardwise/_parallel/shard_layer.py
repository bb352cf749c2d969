"""Placing a whole model."""

from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import TypeVar

from shardwise.core.errors import naming
from shardwise.core.parallel.agreement import agree_on, fingerprint_of
from shardwise.core.tensor._tensor import Tensor
from shardwise.core.tensor.parameter import Parameter, declared_tiling, hold_copy
from shardwise.dist.layout.mesh import ProcessMesh
from shardwise.dist.layout.placements import Placements
from shardwise.dist.layout.tiling import Tiling
from shardwise.dist.runtime.world import require_usable
from shardwise.nn import Module

Layer = TypeVar("Layer", bound=Module)
ShardFn = Callable[[str, Module, ProcessMesh], object]


def shard_layer(layer: Layer, mesh: ProcessMesh, shard_fn: Mapping[str, Placements] | ShardFn | None = None) -> Layer:
    """Place the parameters and buffers of `layer` on `mesh`, and return it. Each Parameter stays the same object.

    `shard_fn` is a dict from `fnmatch` patterns over dotted parameter names to placements, in which the first match
    wins; or a function `(name, sublayer, mesh)` that assigns `shard_tensor` results to each sublayer's parameters.
    Buffers are matched and assigned alike. What it leaves out is replicated, unless it has a mesh already.
    """
    with naming("shard_layer", mesh=mesh):
        require_usable(mesh)
        if not isinstance(layer, Module):
            raise TypeError(f"layer must be an nn.Module, got {type(layer).__name__}")
        layer._detach_buffers()
        fingerprints = [fingerprint_of(tensor, mesh) for tensor in _tensors(layer)]
        if isinstance(shard_fn, Mapping):
            for parameter, tiling in _matched(layer, mesh, shard_fn):
                hold_copy(parameter, parameter, tiling)
        elif shard_fn is not None and not callable(shard_fn):
            raise TypeError(f"shard_fn must be a dict from patterns to placements, or a function; got {shard_fn!r}")
    if callable(shard_fn):
        _apply(layer, mesh, shard_fn)
    for tensor in _tensors(layer):
        if not tensor.is_dist():
            hold_copy(tensor, tensor, Tiling.of(mesh, tensor.shape))
    agree_on("shard_layer", mesh, _tensors(layer), fingerprints)
    layer._placed_on = mesh
    return layer


def _tensors(layer: Module) -> list[Tensor]:
    return [*layer.parameters(), *Module.buffers(layer)]


def _matched(layer: Module, mesh: ProcessMesh, patterns: Mapping[str, Placements]) -> list[tuple[Tensor, Tiling]]:
    """Every pattern is checked before any parameter changes. A shared parameter answers to each of its names."""
    named = [*layer._members(Parameter), *layer._all_buffers()]
    targets: dict[int, tuple[Tensor, Tiling]] = {}
    for pattern, placements in patterns.items():
        # The leading dot lets "*.experts.*" match at the top level too.
        found = [(name, p) for name, p in named if fnmatchcase(name, pattern) or fnmatchcase(f".{name}", pattern)]
        if not found:
            names = ", ".join(name for name, _ in named[:12]) + ", ..." * (len(named) > 12)
            raise ValueError(f"the pattern {pattern!r} matches no parameter or buffer; the names are {names}")
        for name, parameter in found:
            try:
                if id(parameter) not in targets:
                    targets[id(parameter)] = (
                        parameter,
                        Tiling.placed(mesh, parameter.shape, placements, parameter.dtype),
                    )
            except (TypeError, ValueError) as error:
                raise type(error)(f"for {name}, which matches {pattern!r}: {error}") from None
    return list(targets.values())


def _apply(layer: Module, mesh: ProcessMesh, shard_fn: ShardFn) -> None:
    """Run `shard_fn`, and move what it assigned into the original Parameters, which optimizers may already hold."""
    modules = list(layer.named_modules())
    originals = [(m, name, p) for _, m in modules for name, p in vars(m).items() if isinstance(p, Parameter)]
    try:
        for name, module in modules:
            shard_fn(name, module, mesh)
    finally:
        for module, name, original in originals:
            assigned = getattr(module, name, None)
            if isinstance(assigned, Tensor) and assigned is not original and assigned.shape == original.shape:
                hold_copy(original, assigned, declared_tiling(assigned), assigned.device)
                setattr(module, name, original)

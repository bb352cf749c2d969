"""Parameters that several stages share. Each lives on one mesh, and the other stages use a copy for a step."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from shardwise._parallel.pipeline.transfer import carried_over, transfer
from shardwise.core.autograd._tape import backward
from shardwise.core.tensor._tensor import piece_of
from shardwise.core.tensor.parameter import Parameter, declared_tiling
from shardwise.core.tensor.sparse import densified
from shardwise.dist.layout.mesh import ProcessMesh, same_grid
from shardwise.dist.runtime.world import get_rank, ranks_of
from shardwise.nn import Module


class TiedCopy(NamedTuple):
    original: Parameter
    copy: Parameter
    places: list[tuple[Module, str]]  # the attributes of the other stage that name it


def copy_tied(modules: Sequence[Module], mesh: ProcessMesh | None) -> list[TiedCopy]:
    """Copy to `mesh` those of the modules' parameters that live elsewhere. Communicates."""
    copies: dict[Parameter, TiedCopy] = {}
    for module in (module for root in modules for module in root.modules()):
        for name, value in vars(module).items():
            if isinstance(value, Parameter) and mesh and not same_grid(value.process_mesh or mesh, mesh):
                if value not in copies:
                    copy = Parameter.__new__(Parameter)
                    copy._hold(piece_of(value, carried_over(declared_tiling(value), mesh)))
                    copies[value] = TiedCopy(value, copy.requires_grad_(value.requires_grad), [])
                copies[value].places.append((module, name))
    return list(copies.values())


@contextmanager
def using(copies: Sequence[TiedCopy]) -> Iterator[None]:
    try:
        for tied in copies:
            for module, name in tied.places:
                vars(module)[name] = tied.copy
        yield
    finally:
        for tied in copies:
            for module, name in tied.places:
                vars(module)[name] = tied.original


def send_gradient(tied: TiedCopy) -> None:
    """Add the copy's gradient to the original's. Communicates."""
    away, home = tied.copy.process_mesh, tied.original.process_mesh
    if get_rank() in ranks_of(away, home):
        grad = None if tied.copy.grad is None else densified(tied.copy.grad, tied.copy._tiling)
        (grad,) = transfer([grad] if get_rank() in ranks_of(away) else [], away, home)
        if grad is not None and get_rank() in ranks_of(home):
            backward([tied.original], [grad])

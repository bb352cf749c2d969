"""Parameters that several stages share. Each lives on one mesh, and the other stages borrow a copy for a step."""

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


class Loan(NamedTuple):
    original: Parameter
    copy: Parameter
    places: list[tuple[Module, str]]  # the attributes of the borrowing stage that name it


def borrow(modules: Sequence[Module], mesh: ProcessMesh | None) -> list[Loan]:
    """Copy to `mesh` those of the modules' parameters that live elsewhere. Communicates."""
    loans: dict[Parameter, Loan] = {}
    for module in (module for root in modules for module in root.modules()):
        for name, value in vars(module).items():
            if isinstance(value, Parameter) and mesh and not same_grid(value.process_mesh or mesh, mesh):
                if value not in loans:
                    copy = Parameter.__new__(Parameter)
                    copy._hold(piece_of(value, carried_over(declared_tiling(value), mesh)))
                    loans[value] = Loan(value, copy.requires_grad_(value.requires_grad), [])
                loans[value].places.append((module, name))
    return list(loans.values())


@contextmanager
def using(loans: Sequence[Loan]) -> Iterator[None]:
    try:
        for loan in loans:
            for module, name in loan.places:
                vars(module)[name] = loan.copy
        yield
    finally:
        for loan in loans:
            for module, name in loan.places:
                vars(module)[name] = loan.original


def repay(loan: Loan) -> None:
    """Add the copy's gradient to the original's. Communicates."""
    away, home = loan.copy.process_mesh, loan.original.process_mesh
    if get_rank() in ranks_of(away, home):
        grad = None if loan.copy.grad is None else densified(loan.copy.grad, loan.copy._tiling)
        (grad,) = transfer([grad] if get_rank() in ranks_of(away) else [], away, home)
        if grad is not None and get_rank() in ranks_of(home):
            backward([loan.original], [grad])

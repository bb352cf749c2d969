"""Clipping gradients by their global norm."""

from collections.abc import Iterable
from functools import reduce
from numbers import Real

from shardwise._functions.placing import tensor
from shardwise.core.autograd.grad_mode import no_grad
from shardwise.core.errors import describe
from shardwise.core.opdef.registry import ops
from shardwise.core.parallel.reducer import reduce_gradients
from shardwise.core.tensor._tensor import Tensor, placeholder
from shardwise.core.tensor.dtypes import FLOATS, is_float, result_type
from shardwise.dist.layout.mesh import ProcessMesh
from shardwise.dist.layout.tiling import Tiling
from shardwise.optim._base import optimizers
from shardwise.optim._meshes import homes_of, on, spanning


def clip_grad_norm_(parameters: Tensor | Iterable[Tensor], max_norm: float) -> Tensor:
    """Scale the gradients so that their joint 2-norm is at most `max_norm`, and return the norm that they had.

    The parameters may be on different meshes. Communicates: it reduces the gradients that are still Partial.
    """
    given = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if not isinstance(max_norm, Real) or not max_norm >= 0 or not all(isinstance(p, Tensor) for p in given):
        raise ValueError(f"clip_grad_norm_({describe(given)}, {max_norm!r}): pass tensors, and a norm of 0 or more")
    leaves = list({id(leaf): leaf for leaf in given}.values())
    if any(id(leaf) in optimizers and optimizers[id(leaf)]._needs_terms for leaf in leaves):
        raise ValueError(
            "clip_grad_norm_: it would all-reduce gradients that DGCMomentum is to compress; give that a clip_norm"
        )
    reduce_gradients(leaves)
    grads = {leaf: leaf.grad for leaf in leaves if leaf.grad is not None}
    homes = homes_of(leaves)
    if not homes:
        return tensor(0.0)
    device = leaves[0].device
    with no_grad():
        squares: dict[ProcessMesh | None, list[Tensor]] = {mesh: [] for mesh in homes}
        for grad in grads.values():
            squares[grad.process_mesh].append(ops._square_sum(grad).to(device))
        for mesh, terms in squares.items():
            if not terms:
                terms.append(placeholder(Tiling.of(mesh, (1,)), FLOATS[1], device=device))
        home = spanning(homes)
        norm = reduce(ops.add, [on(home, _total(terms)) for terms in squares.values()]).sqrt()
        scale = ops.where(norm <= float(max_norm), 1.0, float(max_norm) / norm)
        scales = {mesh: on(mesh, scale) for mesh in homes}
        while grads:  # each old gradient dies as its new one is made
            leaf, grad = grads.popitem()
            leaf.grad = ops.scale(grad, scales[grad.process_mesh].to(grad.device))
        return norm.astype(result_type(FLOATS[0], *{leaf.dtype for leaf in leaves if is_float(leaf.dtype)}))


def _total(terms: list[Tensor]) -> Tensor:
    """Terms of one layout are added first. Partial sums then add up where they are, and one all-reduce ends it."""
    alike: dict[object, Tensor] = {}
    for term in terms:
        alike[term._spec] = alike[term._spec] + term if term._spec in alike else term
    return reduce(ops.add, alike.values()).reshape(())

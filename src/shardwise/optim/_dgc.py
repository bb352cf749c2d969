"""Momentum SGD with Deep Gradient Compression (Lin et al., ICLR 2018)."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from shardwise._functions.placing import tensor
from shardwise.core.opdef.registry import ops
from shardwise.core.parallel.rank_rows import RankRows
from shardwise.core.tensor._tensor import Tensor, as_tensor, from_piece, piece_of, placeholder
from shardwise.core.tensor.dtypes import FLOATS
from shardwise.core.tensor.sparse import SelectedRows, densified
from shardwise.core.tensor.state import assign_all
from shardwise.dist.comm.collectives import all_gather
from shardwise.dist.layout.mesh import ProcessMesh
from shardwise.dist.layout.tiling import Piece, Tiling, ways
from shardwise.dist.runtime.world import get_rank, get_world_size
from shardwise.optim._base import (
    Gradient,
    Group,
    Optimizer,
    Params,
    State,
    arguments,
    require_options,
    require_within,
)

SMALLEST_COMPRESSED = 16384


class _Selection(NamedTuple):
    parameter: Tensor
    group: Group
    indices: Tensor
    values: Tensor


class DGCMomentum(Optimizer):
    """Momentum SGD in which, from `rampup_begin_step` on, each rank sends only its largest updates and saves the rest.

    It compresses the gradients of replicated float32 parameters of 16384 elements or more; all others get plain
    momentum. The result depends on the number of ranks.

    Args:
        sparsity: The shares of entries to hold back, gone through in `rampup_step` steps; the last then stays.
        clip_norm: The largest 2-norm of each parameter's gradient. Each of N ranks clips its own term to
            `1 / sqrt(N)` of that while compressing.
    """

    _needs_terms = True

    def __init__(
        self,
        params: Params,
        lr: float,
        momentum: float = 0.9,
        rampup_begin_step: int = 0,
        rampup_step: int = 1,
        sparsity: Sequence[float] = (0.999,),
        use_nesterov: bool = False,
        *,
        weight_decay: float = 0,
        clip_norm: float | None = None,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            momentum=momentum,
            rampup_begin_step=rampup_begin_step,
            rampup_step=rampup_step,
            sparsity=sparsity,
            use_nesterov=use_nesterov,
            weight_decay=weight_decay,
            clip_norm=clip_norm,
        )
        if any(parameter._zero is not None for parameter in self._parameters):
            raise ValueError("DGCMomentum: it compresses whole gradients, which ZeRO splits; use one or the other")
        for parameter in self._parameters:
            parameter._grad_hook = None  # by which an earlier optimizer may have had backward reduce the terms
        self._steps = tensor([0], np.int64)
        self._own: dict[Tensor, State] = {}
        self._carried: dict[Tensor, int] = {}  # the version of each velocity when `u` took it over

    def state_dict(self) -> dict[str, Any]:
        """As for any optimizer, and the "step". "u" and "v" in the state have a row for each rank.

        Loaded on another number of ranks, each rank gets the mean of those rows, so no gradient is lost.
        """
        state = super().state_dict()
        state["step"] = self._steps
        return state

    def _saved_state_of(self, parameter: Tensor, group: Group) -> State:
        return super()._saved_state_of(parameter, group) | self._own_state(parameter)

    def _forget(self, parameter: Tensor) -> None:
        super()._forget(parameter)
        for table in (self._own, self._carried):
            table.pop(parameter, None)

    def _load_tensors(self, targets: State, values: dict[str, Any], state: Mapping[str, Any]) -> None:
        targets, values = targets | {"step": self._steps}, values | {"step": state["step"]}
        for name, target in targets.items():
            if isinstance(target, RankRows) and name in values:
                values[name] = target.refitted(as_tensor(values[name], target.dtype))
        assign_all(targets, values)

    def _check_options(self, group: Group) -> None:
        require_options(group, "lr weight_decay", flags="use_nesterov")
        require_within("momentum", group["momentum"], 0, 1)
        for name, least in (("rampup_begin_step", 0), ("rampup_step", 1)):
            if not isinstance(group[name], Integral) or not least <= int(group[name]) < 2**53:
                raise ValueError(f"{name} must be an integer, {least} or more; got {group[name]!r}")
        shares = group["sparsity"]
        if not isinstance(shares, list | tuple) or not shares or not all(_is_share(share) for share in shares):
            raise ValueError(
                f"sparsity must be a list of shares above 0 and at most 1, such as [0.999]; got {shares!r}"
            )
        if group["clip_norm"] is not None and not (
            isinstance(group["clip_norm"], Real) and float(group["clip_norm"]) > 0
        ):
            raise ValueError(f"clip_norm must be a positive number or None, got {group['clip_norm']!r}")

    def _initial_state(self, parameter: Tensor, group: Group) -> dict[str, float | None]:
        return {"velocity": None}

    def _update(self, parameter: Tensor, grad: Gradient, state: State, group: Group) -> None:
        if group["clip_norm"] is not None:
            grad = ops.clip_by_norm(densified(grad, parameter._tiling), group["clip_norm"])
        ops.momentum_(
            parameter,
            grad,
            **arguments(state, group),
            mu=group["momentum"],
            use_nesterov=group["use_nesterov"],
            regularization_method="l2_decay",
            regularization_coeff=group["weight_decay"],
        )

    def _step(self, stepping: list[tuple[Tensor, Group]]) -> None:
        step, plain = self._steps.item(), []
        selections: dict[ProcessMesh | None, list[_Selection]] = {}
        for parameter, group in stepping:
            if not self._own_state(parameter) or step < group["rampup_begin_step"] or not _has_terms(parameter):
                plain.append((parameter, group))
            elif parameter._tiling.box_of(get_rank()) is not None:
                selections.setdefault(parameter.process_mesh, []).append(self._select(parameter, group))
        if stepping and step == min(group["rampup_begin_step"] for group in self.param_groups) and not get_rank():
            self._warn_if_idle([parameter for parameter, _ in stepping])
        super()._step(plain)
        for mesh, selected in selections.items():
            for (parameter, group, *_), mean in zip(selected, _means(selected, mesh), strict=True):
                ops.sgd_(parameter, float(group["lr"]), mean)
        self._steps.assign(step + 1)

    def _warn_if_idle(self, parameters: list[Tensor]) -> None:
        if not any(self._own_state(p) and _has_terms(p) and (p.is_dist() or get_world_size() == 1) for p in parameters):
            logging.getLogger("shardwise").warning(
                "DGCMomentum saves no traffic here: it needs float32 parameters of %d elements or more, with dense "
                "gradients, that shard_layer has replicated",
                SMALLEST_COMPRESSED,
            )

    def _select(self, parameter: Tensor, group: Group) -> _Selection:
        """Add this rank's term to its residual, and take out what is to be sent."""
        own, velocity = self._own_state(parameter), self._state_of(parameter, group)["velocity"]
        if self._carried.get(parameter) != velocity._version:
            own["u"].assign(own["u"] + velocity)
            velocity._hold(piece_of(placeholder(velocity._tiling, velocity.dtype, velocity._lineage, velocity.device)))
            self._carried[parameter] = velocity._version
        partial = parameter.grad._spec.layout.partial
        term = _local(piece_of(parameter.grad, parameter._tiling.with_partial(partial)))
        terms = ways(parameter._spec.layout, partial)  # ranks along other axes repeat a term
        if group["clip_norm"] is not None:
            term = ops.clip_by_norm(term, group["clip_norm"] / math.sqrt(terms))
        with _own_row(own["u"]) as u, _own_row(own["v"]) as v:
            result = ops.dgc_(
                u,
                v,
                term,
                _local(piece_of(parameter)),
                current_step=self._steps,
                nranks=terms,
                m=group["momentum"],
                regular_coeff=group["weight_decay"],
                regular_type=2,
                **{name: group[name] for name in ("use_nesterov", "sparsity", "rampup_begin_step", "rampup_step")},
            )
        return _Selection(parameter, group, *result.encode_grad)

    def _own_state(self, parameter: Tensor) -> State:
        """This rank's velocity `u` and residual `v`, if the parameter is one to compress."""
        layout, old = parameter._spec.layout, self._own.get(parameter, {})
        if parameter.dtype != FLOATS[0] or parameter.size < SMALLEST_COMPRESSED or layout.split_axes or layout.partial:
            if parameter in self._carried:
                raise ValueError(
                    f"DGCMomentum: its {parameter._spec} has been split or converted since it was compressed, "
                    f"which would lose its residual; do that before the first step, or make a new optimizer"
                )
            return {}
        if not old or (old["u"].process_mesh, old["u"].device) != (layout.mesh, parameter.device):
            form = layout.mesh, parameter.shape, parameter.dtype, parameter.device
            new: Any = {name: RankRows.zeros(*form) for name in "uv"}
            for name, value in old.items():
                value._hold(piece_of(new[name].assign(new[name].refitted(value))))
            self._own[parameter] = old or new
        return self._own[parameter]


def _is_share(value: Any) -> bool:
    return isinstance(value, Real) and 0 < float(value) <= 1


def _has_terms(parameter: Tensor) -> bool:
    """Whether its gradient is dense, and lies where it does."""
    grad, layout = parameter.grad, parameter._spec.layout
    if not isinstance(grad, Tensor):
        return False
    return (grad.process_mesh, grad._spec.layout.per_rank) == (layout.mesh, layout.per_rank)


def _array(piece: Piece) -> Any:
    """On a rank that is known to have one."""
    return piece.array


def _local(piece: Piece) -> Tensor:
    array = _array(piece)
    return from_piece(Piece(array, Tiling.of(None, array.shape, per_rank=True), piece.dtype))


def _plain(array: Any) -> Tensor:
    return from_piece(Piece(array, Tiling.of(None, array.shape), array.dtype))


@contextmanager
def _own_row(rows: Tensor) -> Iterator[Tensor]:
    """This rank's row, to be updated in place. `rows` lets go of it meanwhile, or the write would copy it first."""
    piece = piece_of(rows)
    row, piece = _local(piece._replace(array=_array(piece)[0])), piece._replace(array=None)
    rows._hold(piece)
    try:
        yield row
    finally:
        rows._hold(piece._replace(array=_array(piece_of(row))[None]))


def _means(selections: list[_Selection], mesh: ProcessMesh | None) -> Iterator[Tensor]:
    """Each parameter's mean, over the ranks, of what they selected. Communicates: one all-gather for all of them."""
    group = (get_rank(),) if mesh is None else tuple(mesh.process_ids)
    words = np.concatenate([_array(piece_of(x)).view(np.int32) for s in selections for x in (s.indices, s.values)])
    lineage = hash(tuple(s.parameter.grad._lineage for s in selections)) % 2**64
    subject = Piece(None, Tiling.of(mesh, (len(group), words.size)), words.dtype, lineage)
    everyone, start = all_gather(words, [words.size] * len(group), group, subject).reshape(len(group), -1), 0
    for parameter, _, own, _ in selections:
        indices, values = np.split(everyone[:, start : (start := start + 2 * own.size)], 2, axis=1)
        rows, value = (_plain(part) for part in (indices.ravel(), values.ravel().view(np.float32)))
        total = SelectedRows(rows, value / len(group), parameter.size).to_dense()
        yield from_piece(piece_of(total.reshape(parameter.shape))._replace(tiling=parameter._tiling, lineage=lineage))

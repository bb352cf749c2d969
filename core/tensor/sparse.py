"""Tensors of which only some rows are stored, such as the gradient of an embedding."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from shardwise.core.dispatch.mode_stack import current_modes
from shardwise.core.errors import naming
from shardwise.core.opdef.registry import ops
from shardwise.core.tensor._tensor import Tensor, as_tensor, from_piece, piece_of, placeholder
from shardwise.core.tensor.dtypes import DType
from shardwise.core.tensor.meta import checked_shape
from shardwise.core.tensor.tensor_like import TensorLike
from shardwise.dist.devices import CPU, device_of, to_device
from shardwise.dist.layout.mesh import ProcessMesh, coordinate_of
from shardwise.dist.layout.tiling import Array, Box, Piece, Shape, Tiling, common_mesh
from shardwise.dist.runtime.world import get_rank


class SelectedRows(TensorLike):
    """A tensor of `height` rows that is zero, but for `value[i]` added to row `rows[i]`. Rows may repeat, in any order.

    `rows` and `value` may be distributed. An op takes one where it has a kernel for that.
    """

    def __init__(self, rows: Any, value: Any, height: int) -> None:
        with naming("SelectedRows", rows=rows, value=value, height=height):
            self.value, (self.height,) = as_tensor(value), checked_shape([height])
            self.rows = as_tensor(rows).to(self.value.device)
            if self.rows.dtype.kind not in "iu":
                raise TypeError("rows must be integers")
            if self.rows.ndim != 1 or self.rows.shape != self.value.shape[:1]:
                raise ValueError("rows must be [n], and value [n, ...]")
            common_mesh([self.rows._spec.layout, self.value._spec.layout])

    @property
    def shape(self) -> Shape:
        return (self.height, *self.value.shape[1:])

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def device(self) -> str:
        return self.value.device

    @property
    def process_mesh(self) -> ProcessMesh | None:
        return self.value.process_mesh or self.rows.process_mesh

    def astype(self, dtype: DTypeLike) -> "SelectedRows":
        return SelectedRows(self.rows, self.value.astype(dtype), self.height)

    def to(self, device: str) -> "SelectedRows":
        return SelectedRows(self.rows, self.value.to(device), self.height)

    def to_dense(self) -> Tensor:
        """The tensor that this stands for."""
        with naming("to_dense", x=self):
            return densified(self, Tiling.of(None, self.shape))

    def numpy(self) -> Array:
        """The global value, dense. Every rank of its mesh must call it."""
        return self.to_dense().numpy()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype)

    def __mul__(self, number: Any) -> "SelectedRows":
        return ops.multiply(self, number)

    __rmul__ = __mul__
    __array_ufunc__ = None

    def __truediv__(self, number: Any) -> "SelectedRows":
        return self * (1 / number)

    def merged(self) -> "SelectedRows":
        """The same tensor with each row listed once, ascending. Every rank of its mesh must call it."""
        with naming("merged", x=self):
            rows = self.rows.numpy()
            _require_in_range(rows, self.height)
            distinct, positions = np.unique(rows, return_inverse=True)
            per_rank = self.rows._spec.layout.per_rank
            listed = from_piece(Piece(distinct, Tiling.of(None, distinct.shape, per_rank=per_rank), distinct.dtype))
            return SelectedRows(listed, SelectedRows(positions, self.value, distinct.size).to_dense(), self.height)

    def __repr__(self) -> str:
        return f"SelectedRows({self.rows.shape[0]} of {self.dtype}{list(self.shape)})"

    def _dispatch(self, op: Any, values: list[Any]) -> Any:
        """Run what `when_sparse` has declared for these parameters, or else a sparse kernel."""
        names = tuple(name for name, x in zip(op.schema.names, values, strict=True) if isinstance(x, SelectedRows))
        operands = [operand for _, operand in op.schema.operands(values)]
        if names in op.sparse_decompositions:
            return current_modes().plan(op, values, op.sparse_decompositions[names]).run(op, values, operands)
        if not op.parser.has_kernels:
            raise TypeError("it takes no SelectedRows there; convert it with to_dense()")
        operands = [x._as_operand() if isinstance(x, SelectedRows) else x for x in operands]
        return op.schema.call(op, op.parser.with_operands(values, operands))

    def _as_operand(self) -> "SparseOperand":
        """Communicates: every rank of the mesh gets all the stored rows, and so all of them find a bad one."""
        if self.value.requires_grad:
            raise ValueError("no gradient flows through a SelectedRows; detach its value")
        layouts = [self.rows._spec.layout, self.value._spec.layout]
        mesh, per_rank = common_mesh(layouts), any(layout.per_rank for layout in layouts)
        rows, value = (piece_of(tensor, Tiling.of(mesh, tensor.shape)).array for tensor in (self.rows, self.value))
        local = None
        if rows is not None and value is not None:
            rows = to_device(rows, CPU)
            _require_in_range(rows, self.height)
            local = LocalRows(rows.astype(np.int64), value if value.flags.c_contiguous else value.copy(), self.height)
        return SparseOperand(self, local, Tiling.of(mesh, self.shape, per_rank=per_rank))


def densified(x: Tensor | SelectedRows, like: Tiling) -> Tensor:
    """`x` if it is dense; else its rows added up, of which a rank makes only those that it has under `like`."""
    if isinstance(x, Tensor):
        return x
    return ops._scatter(x.value, [x.rows], placeholder(like.with_partial(()), x.dtype, device=x.device), 0, True)


def sparse_sum(terms: list[SelectedRows]) -> SelectedRows:
    if len(terms) == 1:
        return terms[0]
    rows = ops.concat([term.rows.astype(np.int64) for term in terms])
    return SelectedRows(rows, ops.concat([term.value for term in terms]), terms[0].height)


def _require_in_range(rows: Array, height: int) -> None:
    if (outside := (rows < 0) | (rows >= height)).any():
        raise IndexError(f"row {rows[outside][0]} is out of range for a height of {height}")


class LocalRows(NamedTuple):
    """What a kernel gets for a SelectedRows: the rows within its block, counted from the block's start."""

    rows: Array
    value: Array
    height: int

    @property
    def device(self) -> Any:
        return self.value.device

    def within(self, box: Box, keep: bool) -> "LocalRows":
        """Cut the whole down to `box`; without `keep`, to nothing. The rows must still be on the host."""
        rows = self.rows - box.start[0]
        inside = (rows >= 0) & (rows < box.shape[0]) & keep
        columns = [slice(start, start + length) for start, length in zip(box.start[1:], box.shape[1:], strict=True)]
        value = self.value[:, *columns][to_device(np.flatnonzero(inside), device_of(self.value))]
        return LocalRows(rows[inside], value if value.flags.c_contiguous else value.copy(), box.shape[0])


class SparseOperand(Tensor):
    """Stands for a SelectedRows in the dispatcher, which sees a replicated tensor that can be sliced."""

    def __init__(self, source: SelectedRows, local: Any, tiling: Tiling) -> None:
        self._stands_for, self._local = source, local
        given = local and local._replace(rows=to_device(local.rows, source.device))
        self._hold(Piece(given, tiling, source.dtype, source.value._lineage, source.device))

    def _fingerprint(self) -> int:
        """The rows are not hashed, so that all stand-ins count as equal."""
        return 1

    def _resharded(self, tiling: Tiling) -> Tensor:
        here = coordinate_of(tiling.layout.mesh, get_rank())
        if here is None:
            return SparseOperand(self._stands_for, None, tiling)
        keep = all(here[axis] == 0 for axis in tiling.layout.partial)
        return SparseOperand(self._stands_for, self._local.within(tiling.box(here), keep), tiling)

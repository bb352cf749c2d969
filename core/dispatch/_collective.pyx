"""The plan of a collective op, whose body communicates by itself and returns this rank's local shards as `Piece`s."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport uint64_t

from shardwise.core.autograd._tape cimport any_requires_grad, is_recording, record, regrouped
from shardwise.core.dispatch._arrays cimport is_array_of
from shardwise.core.dispatch._dispatch cimport Dispatcher
from shardwise.core.dispatch._lineage cimport lineage_of, mixed
from shardwise.core.tensor._pool cimport enter_pool, leave_pool
from shardwise.core.tensor._tensor cimport Tensor

from shardwise.core.autograd.grad_mode import recording
from shardwise.core.tensor._tensor import from_piece
from shardwise.dist import devices
from shardwise.dist.guard.fingerprint import stable_hash
from shardwise.dist.guard.lineage import next_leaf
from shardwise.dist.layout.tiling import Piece, common_mesh
from shardwise.dist.reshard.precision import stored_dtype
from shardwise.dist.runtime.world import current_transport

cnp.import_array()


@cython.final
cdef class CollectivePlan:
    cdef object function, schema
    cdef uint64_t lineage

    kind = "collective"

    def __init__(self, function, schema):
        self.function, self.schema, self.lineage = function, schema, stable_hash(schema.name)

    def run(self, Dispatcher op, list values, list operands):
        op.parser.check_types(values)
        cdef list arguments = op.parser.with_operands(values, operands)
        device = common_device(operands)
        pieces, lengths = self.call_body(arguments)
        cdef list outputs = [from_piece(checked_piece(name, piece, device)) for name, piece in pieces]
        self.set_lineages(outputs, operands)
        if any_requires_grad(operands) and is_recording():
            record(op, arguments, outputs, lengths, len(operands) == 1)
        return op.parser.result(regrouped(outputs, lengths))

    cdef tuple call_body(self, list arguments):
        """What it returns, as `Schema.spread` gives it."""
        schema = self.schema
        token, allocator = recording.set(False), enter_pool()
        try:
            is_plain = schema.positional == len(arguments)
            returned = self.function(*arguments) if is_plain else schema.call(self.function, arguments)
        finally:
            leave_pool(allocator)
            recording.reset(token)
        if type(returned) is Piece and len(schema.outputs) == 1:
            return [(schema.outputs[0], returned)], None
        return schema.spread(returned)

    cdef set_lineages(self, list outputs, list operands):
        cdef Tensor tensor
        cdef bint distributed = any([tensor._lineage != 0 for tensor in operands])
        cdef uint64_t lineage = lineage_of(self.lineage, operands) if distributed else 0
        for index, tensor in enumerate(outputs):
            mesh = tensor._spec.layout.mesh
            if mesh is None:
                tensor._lineage = 0
            elif not distributed:
                tensor._lineage = tensor._lineage or self.lineage_of_placed(operands, mesh)
            elif tensor._lineage and mesh != (<Tensor>operands[0])._spec.layout.mesh:
                tensor._lineage = mixed(self.lineage, tensor._lineage)  # as the ranks agreed while it changed meshes
            else:
                tensor._lineage = mixed(lineage, index)

    cdef uint64_t lineage_of_placed(self, list operands, mesh) except? 0:
        """One rank alone may place a plain tensor; but local shards are joined, and so numbered, by all together."""
        if any([(<Tensor>operand)._spec.layout.per_rank for operand in operands]):
            return next_leaf(mesh)
        return mixed(self.lineage, hash(tuple([(<Tensor>operand)._identity() for operand in operands])) % 2**64)


cdef common_device(list operands):
    """Also checks that they share a mesh."""
    cdef list specs = [(<Tensor>operand)._spec for operand in operands]
    if len(specs) < 2:
        return specs[0].device if specs else devices.CPU
    common_mesh([spec.layout for spec in specs])
    return devices.common_device([spec.device for spec in specs])


cdef checked_piece(str name, piece, device):
    """Kernels trust each buffer to fit its tiling, so one that does not must never become a tensor."""
    if not isinstance(piece, Piece):
        raise TypeError(f"it returned {type(piece).__name__} for {name}, not a Piece")
    array, tiling, dtype, _, own_device = piece
    box = tiling.box_of(current_transport.get().rank)
    if box is not None and is_array_of(array, box.shape, dtype):
        return piece
    found = None if array is None else (array.shape, array.dtype)
    if found not in (box and (box.shape, dtype), box and (box.shape, stored_dtype(dtype, tiling.layout))):
        raise ValueError(f"its Piece for {name} holds {found}, where its tiling and dtype give {box}, {dtype}")
    return piece if own_device or found else piece._replace(device=device)

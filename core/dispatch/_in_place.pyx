"""The plan of an op whose kernel overwrites some of its operands, the targets."""

cimport cython
from libc.stdint cimport uint64_t

from shardwise.core.autograd._tape cimport any_requires_grad, is_recording, record, regrouped
from shardwise.core.dispatch._dispatch cimport Dispatcher, KernelPlan, LocalPlan
from shardwise.core.dispatch._lineage cimport mixed
from shardwise.core.tensor._tensor cimport Tensor

from shardwise.core.opdef.schema import length_of
from shardwise.core.tensor._tensor import piece_of


@cython.final
cdef class InPlacePlan(KernelPlan):
    """A target that the kernel needs in another layout is updated as a copy, and then resharded back."""

    cdef execute(self, Dispatcher op, LocalPlan local, list values, list operands, uint64_t lineage):
        cdef Tensor target, copy
        cdef list placed = local.resharded(operands), before = None
        cdef list targets = targets_among(op.schema, values), copies = targets
        if local.reshards is not None or has_repeats(placed):
            if len(set(targets)) < len(targets):
                raise ValueError("one tensor is given twice to be updated; pass each once")
            copies = targets_among(op.schema, op.parser.with_operands(values, placed))
            placed = unaliased(op.schema, values, placed, set(copies))
        if any_requires_grad(operands) and op.gradients and is_recording():
            before = snapshots(placed, targets, copies)
        elif any([target._origin is not None for target in targets]):
            raise ValueError("it would overwrite a tensor that has a history, and not record that; detach it first")

        for copy in copies:
            copy.prepare_write()
        cdef list outputs = self.launch(op, local, values, placed, lineage)
        for index, (target, copy) in enumerate(zip(targets, copies)):
            if copy is not target:
                target._hold(piece_of(copy, target._tiling, rounded=False))
            if target._lineage:
                target._lineage = mixed(target._lineage, lineage + index)

        cdef list results = [values[position] for position in op.schema.updated]
        if before is not None:
            for target in targets:
                target._requires_grad, target._origin, target._index = False, None, 0
            lengths = [length_of(list(value) if type(value) is tuple else value) for value in results]
            lengths += self.lengths or [None] * len(outputs)
            record(op, op.parser.with_operands(values, before), targets + outputs, tuple(lengths), False)
        return op.parser.result(results + regrouped(outputs, self.lengths))


cdef list targets_among(schema, list values):
    cdef list targets = []
    for position in schema.updated:
        if (value := values[position]) is not None:
            targets += value if schema.names[position] in schema.lists else [value]
    for value in targets:
        if not isinstance(value, Tensor):
            raise TypeError(f"only a Tensor can be updated in place, not {type(value).__name__}")
    return targets


cdef list unaliased(schema, list values, list placed, set written):
    """A kernel must see a tensor that it both reads and writes as two, whether or not a reshard made a copy."""
    updated = {schema.names[position] for position in schema.updated}
    return [
        operand._resharded(operand._tiling) if operand in written and name not in updated else operand
        for (name, _), operand in zip(schema.operands(values), placed)
    ]


cdef list snapshots(list placed, list targets, list copies):
    """The operands as they are now, for the tape. Sharing their buffers is what makes the write copy them."""
    cdef Tensor tensor
    if any([tensor._requires_grad and tensor._origin is None for tensor in targets]):
        raise ValueError("it would overwrite a leaf that requires a gradient; call it under no_grad()")
    cdef list before = [tensor if tensor.is_leaf else tensor._resharded(tensor._tiling) for tensor in placed]
    return [tensor.alias() if any([tensor is copy for copy in copies]) else tensor for tensor in before]


cdef bint has_repeats(list items) except -1:
    if len(items) > 16:
        return len({id(item) for item in items}) < len(items)
    for later in range(len(items)):
        for earlier in range(later):
            if items[earlier] is items[later]:
                return True
    return False

from shardwise.core.tensor._tensor cimport Tensor


cdef bint is_recording() except -1
cdef record(op, list arguments, list outputs, tuple lengths, bint is_view)
cdef record_view(op, list arguments, Tensor base, list views, tuple lengths)
cpdef list regrouped(list flat, tuple lengths)


cdef inline bint any_requires_grad(list tensors) noexcept:
    for tensor in tensors:
        if (<Tensor>tensor)._requires_grad:
            return True
    return False

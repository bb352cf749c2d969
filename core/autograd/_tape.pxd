cdef record(op, list arguments, list outputs, tuple lengths, bint is_view)
cpdef list regrouped(list flat, tuple lengths)

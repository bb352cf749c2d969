cdef record(op, list arguments, list outputs, tuple lengths)
cpdef list regrouped(list flat, tuple lengths)

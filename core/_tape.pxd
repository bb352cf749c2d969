cdef record(op, list arguments, list outputs, tuple lengths)
cdef list regrouped(list flat, tuple lengths)

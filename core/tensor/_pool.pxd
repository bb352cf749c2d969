cdef class pooled:
    cdef object previous

cdef object enter_pool()
cdef leave_pool(object previous)

# What the hot path does with local arrays, through NumPy's C interface where it can.

cimport numpy as cnp


cdef inline object empty(tuple shape, cnp.dtype dtype, gpu):
    if gpu is not None:
        return gpu.empty(shape, dtype)
    cdef cnp.npy_intp lengths[64]  # more than Meta allows
    cdef Py_ssize_t dim
    for dim in range(len(shape)):
        lengths[dim] = shape[dim]
    return cnp.PyArray_EMPTY(len(shape), lengths, dtype.type_num, 0)


cdef inline object contiguous(array):
    if cnp.PyArray_IS_C_CONTIGUOUS(array) if cnp.PyArray_Check(array) else array.flags.c_contiguous:
        return array
    return array.copy()


cdef inline bint is_array_of(value, tuple shape, dtype) except -1:
    cdef Py_ssize_t dim
    if not cnp.PyArray_CheckExact(value) or cnp.PyArray_NDIM(value) != len(shape):
        return False
    for dim in range(len(shape)):
        if cnp.PyArray_DIM(value, dim) != <Py_ssize_t>shape[dim]:
            return False
    return <object>cnp.PyArray_DESCR(value) is dtype

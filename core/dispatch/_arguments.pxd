cimport cython

from shardwise.core.tensor._tensor cimport Tensor


@cython.final
cdef class ArgParser:
    cdef object schema, result_type
    cdef tuple names, kinds, defaults, accepts
    cdef Py_ssize_t positional
    cdef readonly bint has_kernels
    cdef bint only_reads

    cdef list bind(self, tuple args, dict kwargs)
    cdef list operands(self, list values)
    cpdef list with_operands(self, list values, list operands)
    cdef tensor_like(self, list operands)
    cdef prepare(self, list operands, list values)
    cdef key(self, list values, list operands)
    cpdef check_types(self, list values)
    cpdef result(self, list results)


cdef Tensor number_as_tensor(number, spec, bint on_gpu)

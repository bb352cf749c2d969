from libc.stdint cimport uint64_t

from shardwise.core.tensor._methods cimport Methods


cdef class Tensor(Methods):
    cdef readonly object _spec
    cdef readonly object _offsets
    cdef object _buffer  # this rank's piece; None outside the mesh, and until `_initializer` has run
    cdef public object _initializer  # makes the values from a placeholder, when they are first read
    cdef public uint64_t _lineage  # 0 without a mesh
    cdef readonly uint64_t _version  # counts mutations
    cdef bint _requires_grad
    cdef bint _from_indexing
    cdef bint _is_moderate  # whether it stands for a Python number that `is_moderate`
    cdef uint64_t _hashed  # the fingerprint of this version of the buffer; 0 until it is asked for
    cdef readonly object _origin  # where gradients go: a tape node, or the leaf that this is a moved copy of
    cdef readonly int _index  # which of the node's outputs this is
    cdef object _grad  # a Tensor or a SelectedRows
    cdef dict _copies  # implicit reshards by tiling, shared by this tensor's consumers
    cdef tuple _resolved  # (the one of those that has no partial sum, the `recompute` run that last asked for it)
    cdef public object _zero  # for a parameter under ZeRO
    cdef object _remat  # if the tape is to make it again, as it does the gathered copy of such a parameter
    cdef dict _lent  # the buffers that __cuda_array_interface__ has pointed to
    cdef object __weakref__

    cdef object local(self)
    cdef bint is_dense(self) except -1
    cdef Tensor alias(self)
    cdef Tensor gathered(self)
    cdef Tensor settled(self)
    cdef Tensor resharded_once(self, tiling)
    cdef prepare_write(self)
    cpdef uint64_t _fingerprint(self) except 0
    cpdef uint64_t _identity(self) except 0
    cpdef Tensor _resharded(self, tiling)
    cpdef _hold(self, piece)


cdef Tensor new_tensor(buffer, spec, offsets, uint64_t lineage)

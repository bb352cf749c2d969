from libc.stdint cimport uint64_t

from shardwise.core.tensor._methods cimport Methods


cdef class Tensor(Methods):
    cdef readonly object _spec
    cdef readonly object _offsets
    cdef object _buffer  # this rank's shard; None outside the mesh, and until `_initializer` has run
    cdef readonly object _deferred  # None, or the Deferred that gives the buffer when it is first read
    cdef public object _initializer  # makes the values from a placeholder, when they are first read
    cdef public uint64_t _lineage  # 0 without a mesh
    cdef readonly uint64_t _version  # counts mutations
    cdef bint _requires_grad
    cdef bint _from_indexing
    cdef bint _is_moderate  # whether it stands for a Python number that `is_moderate`
    cdef uint64_t _hashed  # the fingerprint of this version of the buffer; 0 until it is asked for
    cdef readonly object _origin  # where gradients go: a tape node, or the leaf that this is a resharded copy of
    cdef readonly int _index  # which of the node's outputs this is
    cdef object _grad  # a Tensor or a SelectedRows
    cdef dict _copies  # implicit reshards by tiling, shared by this tensor's consumers
    cdef tuple _reduced  # (the one of those that has no partial sum, the `recompute` run that last asked for it)
    cdef public object _read_hook  # None, or from this tensor to what an op that only reads it gets instead
    cdef public object _grad_tiling  # None, or where backward is to put each term of a leaf's gradient at once
    cdef public object _grad_hook  # None, or what backward gives (this leaf, a term of its gradient, the BackwardPass)
    cdef public object _zero  # the ZeroSpec of a parameter, which sets those three
    cdef public object _stands_for  # None, or the TensorLike that this represents in a call of a kernel
    cdef object _remat  # None, or the Remat that the tape keeps in place of this tensor
    cdef dict _lent  # the buffers that __cuda_array_interface__ has pointed to
    cdef object __weakref__

    cdef object local(self)
    cdef inline bint is_dense(self) noexcept:
        return self._stands_for is None

    cdef Tensor alias(self)
    cdef Tensor reduced_if_known(self)
    cdef Tensor resharded_once(self, tiling)
    cdef prepare_write(self)
    cpdef uint64_t _fingerprint(self) except 0
    cpdef uint64_t _identity(self) except 0
    cpdef Tensor _resharded(self, tiling)
    cpdef Tensor _same_value(self, piece)
    cpdef _hold(self, piece)


cdef Tensor new_tensor(buffer, spec, offsets, uint64_t lineage)

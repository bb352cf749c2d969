# A result's lineage is a hash of how it was computed, which is equal on all ranks that ran the same program. The guard
# compares it before each collective. It is 0 for a tensor with no mesh.

from libc.stdint cimport uint64_t
from libc.string cimport memcpy

from shardwise.core.tensor._tensor cimport Tensor


cdef inline uint64_t mixed(uint64_t state, uint64_t value) noexcept:
    state = (state ^ value) * 0x9E3779B97F4A7C15ULL
    return (state ^ (state >> 32)) | 1


cdef inline uint64_t lineage_of(uint64_t lineage, list operands) except? 0:
    """Of a call, from that of its op. Numbers and tensors with no mesh count by their values."""
    for operand in operands:
        if not isinstance(operand, Tensor):
            lineage = mixed(lineage, bits_of(operand))
        elif (<Tensor>operand)._lineage:
            lineage = mixed(lineage, (<Tensor>operand)._lineage)
        elif (<Tensor>operand)._spec.layout.mesh is None and not (<Tensor>operand)._spec.layout.per_rank:
            lineage = mixed(lineage, (<Tensor>operand)._identity())
    return lineage


cdef inline uint64_t output_lineage(uint64_t call, uint64_t index) noexcept:
    return mixed(call, index) if call else 0


cdef inline uint64_t bits_of(number) except? 0:
    cdef double real
    cdef uint64_t bits = 0
    if type(number) is not float:
        return number & 0xFFFFFFFFFFFFFFFF
    real = number
    memcpy(&bits, &real, sizeof(bits))
    return bits

"""DLPack through NumPy or CuPy. NumPy lacks bfloat16: that crosses as uint16, and its type code is rewritten."""

from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from libc.stdint cimport int32_t, uint8_t, uint16_t, uint32_t, uint64_t

import weakref

import numpy as np
from ml_dtypes import bfloat16

from shardwise.dist import devices

cdef enum:
    CUDA_DEVICE = 2
    UNSIGNED = 1
    BRAIN_FLOAT = 4

# The leading fields of dlpack.h's DLTensor and DLManagedTensorVersioned.
cdef struct Description:
    void *data
    int32_t device_type
    int32_t device_id
    int32_t ndim
    uint8_t code
    uint8_t bits
    uint16_t lanes

cdef struct Versioned:
    uint32_t major
    uint32_t minor
    void *context
    void *deleter
    uint64_t flags
    Description description


# By id, the arrays whose memory another library may write to.
cdef object shared = weakref.WeakValueDictionary()


def share(array):
    owner = owner_of(array)
    shared[id(owner)] = owner


def is_shared(array):
    return bool(shared) and id(owner_of(array)) in shared


cdef owner_of(array):
    while type(array.base) is type(array):
        array = array.base
    return array


def exported(array, options):
    """A capsule that shares the memory of `array`."""
    share(array)
    if array.dtype != bfloat16:
        return array.__dlpack__(**options)
    capsule = array.view(np.uint16).__dlpack__(**options)
    description_in(capsule).code = BRAIN_FLOAT
    return capsule


def imported(source):
    """An array that shares the memory of `source`, on its device."""
    disguise = Disguise(source)
    array = (devices.cuda() if source.__dlpack_device__()[0] == CUDA_DEVICE else np).from_dlpack(disguise)
    share(array)
    return array.view(bfloat16) if disguise.was_bfloat16 else array


class Disguise:
    def __init__(self, source):
        self.source, self.was_bfloat16 = source, False

    def __dlpack_device__(self):
        return self.source.__dlpack_device__()

    def __dlpack__(self, **options):
        capsule = self.source.__dlpack__(**options)
        cdef Description *description = description_in(capsule)
        if description.code == BRAIN_FLOAT and description.bits == 16:
            description.code, self.was_bfloat16 = UNSIGNED, True
        return capsule


cdef Description *description_in(capsule) except NULL:
    if not PyCapsule_IsValid(capsule, "dltensor_versioned"):
        return <Description *>PyCapsule_GetPointer(capsule, "dltensor")
    cdef Versioned *versioned = <Versioned *>PyCapsule_GetPointer(capsule, "dltensor_versioned")
    if versioned.major != 1:
        raise BufferError(f"DLPack version {versioned.major} is not supported")
    return &versioned.description

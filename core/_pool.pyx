"""A pool behind NumPy's allocator, so that large buffers are reused instead of being faulted in afresh.

An array remembers which allocator made it, so its block comes back exactly when the last view or export dies.
"""

cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_New
from libc.stdint cimport SIZE_MAX, uintptr_t
from libc.stdlib cimport free
from libc.string cimport memcpy, memset, strcpy
from posix.mman cimport madvise
from posix.stdlib cimport posix_memalign

cnp.import_array()

cdef extern from "numpy/ndarraytypes.h":
    ctypedef struct PyDataMemAllocator:
        void *ctx
        void *(*malloc)(void *, size_t) noexcept nogil
        void *(*calloc)(void *, size_t, size_t) noexcept nogil
        void *(*realloc)(void *, void *, size_t) noexcept nogil
        void (*free)(void *, void *, size_t) noexcept nogil

    ctypedef struct PyDataMem_Handler:
        char name[127]
        unsigned char version
        PyDataMemAllocator allocator

cdef extern from "numpy/arrayobject.h":
    object PyDataMem_SetHandler(object handler)

cdef extern from *:
    """
    #include <sys/mman.h>
    #ifndef MADV_HUGEPAGE
    #define MADV_HUGEPAGE MADV_NORMAL
    #endif
    """
    int MADV_HUGEPAGE

cdef enum:
    HEADER_BYTES = 64  # also the alignment
    SMALLEST_CLASS = 1 << 14  # malloc does well enough below this
    LARGEST_CLASS = 1 << 28
    CLASSES = 64  # four to an octave, so at most a fifth of a block is wasted
    MAX_IDLE_BYTES = 1 << 29
    PAGE_BYTES = 1 << 12
    SMALLEST_HUGE = 1 << 22

SMALLEST_POOLED = SMALLEST_CLASS

cdef struct Header:
    Header *next_idle
    size_t capacity
    int size_class  # -1 if the block is too small or too large to keep

cdef Header *idle[CLASSES]
cdef size_t idle_total = 0


cdef inline size_t class_capacity(int size_class) noexcept nogil:
    return <size_t>(SMALLEST_CLASS // 4 * (4 + size_class % 4)) << (size_class // 4)


cdef void release_idle() noexcept:
    global idle_total
    cdef Header *block
    for size_class in range(<int>CLASSES):
        while idle[size_class] != NULL:
            block = idle[size_class]
            idle[size_class] = block.next_idle
            free(block)
    idle_total = 0


# NumPy sometimes allocates without the GIL, and the GIL is what guards the idle lists.
cdef void *pool_malloc(void *_context, size_t size) noexcept with gil:
    global idle_total
    cdef Header *block
    cdef int size_class = -1
    if SMALLEST_CLASS <= size <= LARGEST_CLASS:
        size_class = 0
        while class_capacity(size_class) < size:
            size_class += 1
        size = class_capacity(size_class)
        block = idle[size_class]
        if block != NULL:
            idle[size_class] = block.next_idle
            idle_total -= size
            return <char *>block + HEADER_BYTES
    if size > SIZE_MAX - HEADER_BYTES or posix_memalign(<void **>&block, HEADER_BYTES, HEADER_BYTES + size):
        release_idle()
        return NULL
    if size >= SMALLEST_HUGE:  # as NumPy's own allocator does: fewer page faults, and fewer misses in the TLB
        madvise(<void *>((<uintptr_t>block | (PAGE_BYTES - 1)) + 1), size - PAGE_BYTES, MADV_HUGEPAGE)
    block.capacity, block.size_class = size, size_class
    return <char *>block + HEADER_BYTES


cdef void pool_free(void *_context, void *data, size_t _size) noexcept with gil:
    global idle_total
    if data == NULL:
        return
    cdef Header *block = <Header *>(<char *>data - HEADER_BYTES)
    if block.size_class < 0:
        free(block)
        return
    if idle_total + block.capacity > MAX_IDLE_BYTES:
        release_idle()  # all of it, or sizes that are no longer used would fill the pool for good
    block.next_idle = idle[block.size_class]
    idle[block.size_class] = block
    idle_total += block.capacity


cdef void *pool_calloc(void *context, size_t count, size_t item_size) noexcept nogil:
    if item_size and count > SIZE_MAX // item_size:
        return NULL
    cdef void *data = pool_malloc(context, count * item_size)
    return data if data == NULL else memset(data, 0, count * item_size)


cdef void *pool_realloc(void *context, void *data, size_t size) noexcept nogil:
    cdef void *moved = pool_malloc(context, size)
    if moved != NULL and data != NULL:
        memcpy(moved, data, min(size, (<Header *>(<char *>data - HEADER_BYTES)).capacity))
        pool_free(context, data, 0)
    return moved


cdef PyDataMem_Handler handler
strcpy(handler.name, b"shardwise_pool")
handler.version = 1
handler.allocator = PyDataMemAllocator(NULL, pool_malloc, pool_calloc, pool_realloc, pool_free)
cdef object handler_capsule = PyCapsule_New(&handler, "mem_handler", NULL)


cdef object enter_pool():
    return PyDataMem_SetHandler(handler_capsule)


cdef leave_pool(object previous):
    PyDataMem_SetHandler(previous)


cdef class pooled:
    """Within this context, the arrays that this thread makes come from the pool."""

    def __enter__(self):
        self.previous = enter_pool()

    def __exit__(self, *_exception):
        leave_pool(self.previous)


def idle_bytes():
    """The size of the blocks that wait to be reused."""
    return idle_total

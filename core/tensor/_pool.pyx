"""A pool behind NumPy's allocator, so that large buffers are reused instead of being faulted in afresh.

Blocks are cut from *chunks* of huge pages, at the first place that fits, and merge with idle neighbours when they
come back. So sizes that change every step, as an MoE layer's do, share the same memory. An array remembers which
allocator made it, so its block comes back exactly when the last view or export dies.
"""

cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_New
from libc.stdint cimport SIZE_MAX
from libc.stdlib cimport free
from libc.string cimport memcpy, memset, strcpy
from posix.mman cimport MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, PROT_READ, PROT_WRITE, madvise, mmap, munmap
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
    object PyDataMem_GetHandler()
    object PyDataMem_SetHandler(object handler)

cdef extern from *:
    """
    #include <sys/mman.h>
    #ifndef MADV_HUGEPAGE
    #define MADV_HUGEPAGE MADV_NORMAL
    #endif
    """
    int MADV_DONTNEED, MADV_HUGEPAGE

cdef enum:
    HEADER_BYTES = 64  # also the alignment
    SMALLEST_BLOCK = 1 << 14  # malloc does well enough below this
    SMALLEST_CHUNK = 1 << 26
    HUGE_PAGE_BYTES = 1 << 21
    MAX_IDLE_BYTES = 1 << 29  # beyond this, chunks that are wholly idle go back to the system

SMALLEST_POOLED = SMALLEST_BLOCK

cdef struct Block:
    size_t size  # with this header
    size_t chunk  # the number of the chunk that it lies in; 0 if it came from malloc
    size_t chunk_size
    Block *next_idle

# Older chunks come first, so that the end of the newest is never touched. Within one, addresses ascend.
cdef Block *first_idle = NULL
cdef size_t idle_total = 0, chunks_made = 0


cdef inline size_t rounded_up(size_t size, size_t unit) noexcept nogil:
    return (size + unit - 1) & ~(unit - 1)


cdef Block *take(size_t size) noexcept:
    global idle_total
    cdef Block **link = &first_idle
    while link[0] != NULL and link[0].size < size:
        link = &link[0].next_idle
    cdef Block *block = link[0]
    if block == NULL:
        return NULL
    if block.size - size < SMALLEST_BLOCK:
        link[0] = block.next_idle
    else:
        link[0] = <Block *>(<char *>block + size)
        link[0][0] = Block(block.size - size, block.chunk, block.chunk_size, block.next_idle)
        block.size = size
    idle_total -= block.size
    return block


cdef void give_back(Block *block) noexcept:
    global idle_total, first_idle
    cdef Block *before = NULL
    cdef Block *after = first_idle
    while after != NULL and (after < block if after.chunk == block.chunk else after.chunk < block.chunk):
        before, after = after, after.next_idle
    idle_total += block.size
    block.next_idle = after
    merge_with_next(block)
    if before == NULL:
        first_idle = block
    else:
        before.next_idle = block
        merge_with_next(before)


cdef void merge_with_next(Block *block) noexcept:
    cdef Block *after = block.next_idle
    if <char *>after == <char *>block + block.size and after.chunk == block.chunk:
        block.size, block.next_idle = block.size + after.size, after.next_idle


cdef void add_chunk(size_t needed) noexcept:
    global chunks_made
    cdef size_t size = max(rounded_up(needed, HUGE_PAGE_BYTES), <size_t>SMALLEST_CHUNK)
    cdef Block *chunk = <Block *>mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
    if chunk != MAP_FAILED:
        madvise(chunk, size, MADV_HUGEPAGE)  # fewer page faults, and fewer misses in the TLB
        chunks_made += 1
        chunk[0] = Block(size, chunks_made, size, NULL)
        give_back(chunk)


cdef void release_chunks(size_t idle_limit) noexcept:
    global idle_total
    cdef Block **link = &first_idle
    cdef Block *block
    while link[0] != NULL and idle_total > idle_limit:
        block = link[0]
        if block.size == block.chunk_size:
            link[0] = block.next_idle
            idle_total -= block.size
            munmap(block, block.size)
        else:
            link = &block.next_idle


cdef void drop_pages(Block *block) noexcept:
    cdef size_t start = rounded_up(<size_t>block + HEADER_BYTES, HUGE_PAGE_BYTES)
    madvise(<void *>start, (<size_t>block + block.size - start) // HUGE_PAGE_BYTES * HUGE_PAGE_BYTES, MADV_DONTNEED)


# NumPy sometimes allocates without the GIL, and the GIL is what guards the list.
cdef void *pool_malloc(void *_context, size_t wanted) noexcept with gil:
    cdef Block *block
    cdef size_t size = rounded_up(wanted + HEADER_BYTES, HEADER_BYTES)
    if wanted > SIZE_MAX // 2:
        return NULL
    if wanted >= 1 << 17:  # a loop's loads stall on its stores if its arrays lie just over a power of two apart
        size += 4096
    if wanted < SMALLEST_BLOCK:
        if posix_memalign(<void **>&block, HEADER_BYTES, size):
            return NULL
        block.size, block.chunk = size, 0
    elif (block := take(size)) == NULL:
        release_chunks(0)  # they have just proved too small
        add_chunk(size)
        block = take(size)
    return NULL if block == NULL else <char *>block + HEADER_BYTES


cdef void pool_free(void *_context, void *data, size_t _size) noexcept with gil:
    if data == NULL:
        return
    cdef Block *block = <Block *>(<char *>data - HEADER_BYTES)
    if block.chunk == 0:
        free(block)
    else:
        if block.size >= SMALLEST_CHUNK and idle_total + block.size > MAX_IDLE_BYTES:
            drop_pages(block)  # since one small neighbour would keep the whole chunk from being released
        give_back(block)
        release_chunks(MAX_IDLE_BYTES)


cdef void *pool_calloc(void *context, size_t count, size_t item_size) noexcept nogil:
    if item_size and count > SIZE_MAX // item_size:
        return NULL
    cdef void *data = pool_malloc(context, count * item_size)
    return data if data == NULL else memset(data, 0, count * item_size)


cdef void *pool_realloc(void *context, void *data, size_t size) noexcept nogil:
    cdef void *moved = pool_malloc(context, size)
    if moved != NULL and data != NULL:
        memcpy(moved, data, min(size, (<Block *>(<char *>data - HEADER_BYTES)).size - HEADER_BYTES))
        pool_free(context, data, 0)
    return moved


cdef PyDataMem_Handler handler
strcpy(handler.name, b"shardwise_pool")
handler.version = 1
handler.allocator = PyDataMemAllocator(NULL, pool_malloc, pool_calloc, pool_realloc, pool_free)
cdef object handler_capsule = PyCapsule_New(&handler, "mem_handler", NULL)


cdef object enter_pool():
    """Returns what `leave_pool` takes: None, if this thread is in the pool already."""
    return None if PyDataMem_GetHandler() is handler_capsule else PyDataMem_SetHandler(handler_capsule)


cdef leave_pool(object previous):
    if previous is not None:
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

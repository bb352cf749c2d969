"""Messages between the ranks of one machine, through memory that they share.

Each ordered pair of ranks has a ring buffer, which one of them writes and the other reads. A message is its length in
8 bytes and then its data, padded to 8 bytes. It streams through the ring, so the ring stays in the cache however large
the message is. A term of a sum is added straight from the ring.

The methods that take arrays only queue messages, and `progress` moves them. The guard's header is a message too. It
goes ahead of the data, and nothing else is read until every header has arrived.
"""

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from libc.stdint cimport uint32_t, uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcmp, memcpy

cnp.import_array()

cdef extern from *:
    """
    #include <stdint.h>
    #include <time.h>
    #define atomic_read(address) __atomic_load_n(address, __ATOMIC_SEQ_CST)
    #define atomic_write(address, value) __atomic_store_n(address, value, __ATOMIC_SEQ_CST)
    #if defined(__x86_64__)
    #define relax() __builtin_ia32_pause()
    #else
    #define relax()
    #endif
    static double seconds(void) {
        struct timespec now;
        clock_gettime(CLOCK_MONOTONIC, &now);
        return now.tv_sec + 1e-9 * now.tv_nsec;
    }
    #ifdef __linux__
    #include <linux/futex.h>
    #include <sys/syscall.h>
    #include <unistd.h>
    #define sleep_while(address, value) syscall(SYS_futex, address, FUTEX_WAIT, value, &(struct timespec){0, 10000000})
    #define wake(address) syscall(SYS_futex, address, FUTEX_WAKE, 1)
    #else
    #define sleep_while(address, value)
    #define wake(address)
    #endif
    """
    uint64_t atomic_read(...) nogil
    void atomic_write(...) nogil
    void relax() nogil
    double seconds() nogil
    void sleep_while(uint32_t *, uint32_t) nogil  # for at most 10 ms
    void wake(uint32_t *) nogil

cdef enum:
    LINE = 128  # what two ranks write is kept this far apart, since processors fetch cache lines in pairs
    PREFIX = 8
    CHUNK = 1 << 15  # the most that is copied before the other side may see it
    HEADER_BYTES = 48
    WANTS_DATA = 1
    WANTS_ROOM = 2

cdef uint64_t IS_HEADER = 1ULL << 63  # in a prefix
cdef double STALL_SECONDS = 0.01
cdef double DATA_SPIN_SECONDS = 2e-4  # a peer that stalls longer in a collective has lost its core, and may need ours

ctypedef fused Number:
    float
    double
    uint32_t  # unsigned sums wrap around, and have the bits of signed ones
    uint64_t

cdef struct Message:
    char *data
    uint64_t prefix
    size_t size
    size_t done  # with the prefix and the padding
    int next  # the following one for the same peer, or -1

cdef struct Queue:
    uint64_t *written  # the ring's counts of bytes
    uint64_t *read
    char *ring
    int first  # -1 if it is empty
    int last
    uint64_t headers  # how many have gone through

cdef struct Peer:
    Queue outgoing
    Queue incoming
    uint32_t *doorbell  # what it sleeps for, or 0
    bint is_active
    bint is_unchecked  # its header has been queued, and not yet compared
    char header[HEADER_BYTES]

cdef enum Outcome:
    STALLED, MOVED, FINISHED, HEADERS_DIFFER, LENGTHS_DIFFER


def adds_at_once(cnp.ndarray term not None, int ranks):
    """Whether each rank should add up all of a sum, in one round. Otherwise each adds a part, and they gather those."""
    return cnp.PyArray_ITEMSIZE(term) >= 4 and (ranks - 2) * cnp.PyArray_NBYTES(term) <= 2**17


def ring_bytes(int ranks):
    """A power of two. A rank writes about 2 MiB of rings at most."""
    return max(min(2**21 >> (ranks - 1).bit_length(), 2**18), 2**13)


def segment_bytes(int ranks):
    """Of the zeroed memory that the channels of so many ranks share."""
    return ranks * LINE + ranks * ranks * (2 * LINE + ring_bytes(ranks))


@cython.final
cdef class Channel:
    """One rank's end of all the rings. `ranks` are those that share `memory`, in the same order for each.

    A rank that shares nothing has only itself among them, and needs no memory.
    """

    cdef public bint spins  # whether to wait on the processor for a while, before sleeping
    cdef readonly bytes other_header  # that differs from this rank's, if that is why `progress` has returned
    cdef object memory
    cdef readonly tuple ranks
    cdef dict places
    cdef list buffers  # which the queued messages point into
    cdef int own, active_count, message_count, message_room, unchecked, term_count, number_type
    cdef size_t capacity, sum_bytes, summed
    cdef Peer *peers
    cdef int *active
    cdef int *terms  # the places of a sum's ranks, in the order in which they are added
    cdef Message *messages
    cdef char *own_term
    cdef char *total
    cdef char header[HEADER_BYTES]
    cdef Peer *culprit

    def __cinit__(self, unsigned char[::1] memory, tuple ranks, int rank):
        cdef size_t count = len(ranks), place
        cdef char *start = NULL if memory is None else <char *>&memory[0]
        if count > 1 and (memory is None or memory.shape[0] < segment_bytes(count)):
            raise ValueError(f"{count} ranks need {segment_bytes(count)} bytes of memory")
        self.memory, self.ranks, self.buffers, self.spins = memory, ranks, [], True
        self.places, self.own, self.capacity = dict(zip(ranks, range(count))), ranks.index(rank), ring_bytes(count)
        self.peers, self.active = <Peer *>calloc(count, sizeof(Peer)), <int *>calloc(2 * count, sizeof(int))
        if self.peers == NULL or self.active == NULL:
            raise MemoryError
        self.terms = self.active + count
        cdef size_t stride = 2 * LINE + self.capacity
        for place in range(count):
            self.peers[place].doorbell = <uint32_t *>(start + place * LINE)
            self.peers[place].outgoing = queue_at(start + count * LINE + (self.own * count + place) * stride)
            self.peers[place].incoming = queue_at(start + count * LINE + (place * count + self.own) * stride)

    def __dealloc__(self):
        free(self.peers)
        free(self.active)
        PyMem_Free(self.messages)

    def reaches(self, tuple group):
        for rank in group:
            if rank not in self.places:
                return False
        return True

    # Queueing

    def swap_headers(self, bytes header not None, tuple group):
        """Begin a collective. What an earlier one has queued, but failed to start, is dropped."""
        cdef Peer *peer
        self.clear()
        if len(header) != HEADER_BYTES:
            raise ValueError(f"a header has {HEADER_BYTES} bytes, not {len(header)}")
        memcpy(self.header, <char *>header, HEADER_BYTES)
        for rank in group:
            if (peer := self.peer(rank)) != NULL:
                self.append(&peer.outgoing, self.header, HEADER_BYTES, IS_HEADER)
                self.append(&peer.incoming, peer.header, HEADER_BYTES, IS_HEADER)
                peer.is_unchecked = True
                self.unchecked += 1

    def exchange(self, sends, receives):
        """As `Transport.exchange`."""
        for rank, array in sends:
            self.append(&self.other(rank).outgoing, self.data_of(array, False), cnp.PyArray_NBYTES(array), 0)
        for rank, array in receives:
            self.append(&self.other(rank).incoming, self.data_of(array, True), cnp.PyArray_NBYTES(array), 0)

    def gather(self, cnp.ndarray part not None, cnp.ndarray whole not None, counts, tuple group):
        """As `Transport.all_gather`. `part` may be its own place in `whole`."""
        cdef char *source = self.data_of(part, False)
        cdef char *target = self.data_of(whole, True)
        cdef size_t size, own_size = cnp.PyArray_NBYTES(part)
        cdef Peer *peer
        require_parts(whole, part, counts, group, self.ranks[self.own])
        for index in range(len(group)):
            size = <size_t>counts[index] * cnp.PyArray_ITEMSIZE(whole)
            if (peer := self.peer(group[index])) != NULL:
                self.append(&peer.outgoing, source, own_size, 0)
                self.append(&peer.incoming, target, size, 0)
            elif target != source:
                memcpy(target, source, size)
            target += size

    def add(self, cnp.ndarray term not None, cnp.ndarray total not None, counts, tuple group):
        """As `Transport.reduce_scatter` of a sum, or without `counts`, as `all_reduce`. Numbers have 4 or 8 bytes."""
        cdef char *source = self.data_of(term, False)
        cdef size_t size = cnp.PyArray_NBYTES(term), itemsize = cnp.PyArray_ITEMSIZE(term)
        cdef Peer *peer
        if counts is not None:
            require_parts(term, total, counts, group, self.ranks[self.own])
        elif size != <size_t>cnp.PyArray_NBYTES(total):
            raise ValueError("the sum must have the size of its terms")
        if itemsize not in (4, 8) or not 1 < len(group) <= len(self.ranks):
            raise ValueError("a sum takes numbers of 4 or 8 bytes, from two or more of this machine's ranks")
        self.number_type = (0 if cnp.PyArray_ISFLOAT(term) else 2) + (itemsize == 8)
        self.total, self.term_count = self.data_of(total, True), len(group)
        for index in range(len(group)):
            if counts is not None:
                size = <size_t>counts[index] * itemsize
            self.terms[index] = self.places[group[index]]
            if (peer := self.peer(group[index])) == NULL:
                self.own_term = source
            else:
                self.append(&peer.outgoing, source, size, 0)
                self.append(&peer.incoming, NULL, cnp.PyArray_NBYTES(total), 0)
            if counts is not None:
                source += size
        self.sum_bytes, self.summed = cnp.PyArray_NBYTES(total), 0

    cdef Peer *peer(self, rank) except? NULL:
        """NULL for this rank itself."""
        cdef int place = self.places[rank]
        if place == self.own:
            return NULL
        if not self.peers[place].is_active:
            self.peers[place].is_active, self.active[self.active_count] = True, place
            self.active_count += 1
        return &self.peers[place]

    cdef Peer *other(self, rank) except NULL:
        cdef Peer *peer = self.peer(rank) if rank in self.places else NULL
        if peer == NULL:
            raise ValueError(f"there is a message for rank {rank}, which is not another rank of the group")
        return peer

    cdef char *data_of(self, cnp.ndarray array, bint is_written) except NULL:
        if not cnp.PyArray_IS_C_CONTIGUOUS(array) or (is_written and not cnp.PyArray_ISWRITEABLE(array)):
            raise ValueError("a message must be contiguous, and one that is received must be writable")
        self.buffers.append(array)
        return cnp.PyArray_BYTES(array)

    cdef int append(self, Queue *queue, char *data, size_t size, uint64_t flags) except -1:
        cdef void *grown
        if not size:
            return 0
        if self.message_count == self.message_room:
            if (grown := PyMem_Realloc(self.messages, (2 * self.message_room + 16) * sizeof(Message))) == NULL:
                raise MemoryError
            self.messages, self.message_room = <Message *>grown, 2 * self.message_room + 16
        self.messages[self.message_count] = Message(data, size | flags, size, 0, -1)
        if queue.first < 0:
            queue.first = self.message_count
        else:
            self.messages[queue.last].next = self.message_count
        queue.last = self.message_count
        self.message_count += 1
        return 0

    cpdef clear(self):
        """Forget all that is queued."""
        cdef Peer *peer
        for index in range(self.active_count):
            peer = &self.peers[self.active[index]]
            peer.outgoing.first = peer.incoming.first = -1
            peer.is_active = peer.is_unchecked = False
        self.active_count = self.message_count = self.unchecked = self.sum_bytes = self.summed = 0
        del self.buffers[:]

    # Moving

    def progress(self, bint spin=True):
        """Whether all that was queued is done. If not, nothing has moved for 10 ms, or there is an `other_header`.

        Unless `spin`, it sleeps at once if nothing moves.
        """
        cdef Outcome outcome
        self.other_header = None
        with nogil:
            outcome = self.run(spin)
        if outcome == FINISHED:
            self.clear()
        elif outcome == HEADERS_DIFFER:
            self.other_header = self.culprit.header[:HEADER_BYTES]
        elif outcome == LENGTHS_DIFFER:
            raise RuntimeError(
                f"rank {self.ranks[self.culprit - self.peers]} has sent another message than rank "
                f"{self.ranks[self.own]} expects; each one must be received once, into an array of its size"
            )
        return outcome == FINISHED

    def awaited(self):
        """A rank that this one waits for; and if that is for a header, how many it has sent before, or else None."""
        cdef int count = len(self.ranks), place, busy = self.own
        for behind in range(1, count):
            place = (self.own - behind + count) % count
            if self.peers[place].is_unchecked:
                return self.ranks[place], self.peers[place].incoming.headers
            if self.peers[place].incoming.first >= 0 or self.peers[place].outgoing.first >= 0:
                busy = place
        return self.ranks[busy], None

    def headers_sent(self, rank):
        return self.peers[<int>self.places[rank]].outgoing.headers

    cdef Outcome run(self, bint spin) noexcept nogil:
        cdef Outcome outcome
        cdef uint32_t *doorbell = self.peers[self.own].doorbell
        cdef uint32_t wanted
        cdef double since = 0
        while (outcome := self.step()) <= MOVED:
            if outcome == MOVED:
                since, spin = 0, True
            elif since == 0:
                since = seconds()
            elif seconds() - since > STALL_SECONDS:
                break
            elif spin and self.spins and (self.unchecked or seconds() - since < DATA_SPIN_SECONDS):
                relax()
            else:
                # A rank that moves something after this look at the rings is sure to see the doorbell set.
                wanted = WANTS_DATA | (WANTS_ROOM if self.is_sending() else 0)
                atomic_write(doorbell, wanted)
                if (outcome := self.step()) == STALLED:
                    sleep_while(doorbell, wanted)
                atomic_write(doorbell, 0)
                if outcome > MOVED:
                    break
                if outcome == MOVED:
                    since, spin = 0, True
        return outcome

    cdef bint is_sending(self) noexcept nogil:
        for index in range(self.active_count):
            if self.peers[self.active[index]].outgoing.first >= 0:
                return True
        return False

    cdef Outcome step(self) noexcept nogil:
        """Move a chunk in each direction that has room or data."""
        cdef Peer *peer
        cdef bint moved = False, finished = True
        cdef int index, taken
        for index in range(self.active_count):
            moved |= self.push(&self.peers[self.active[index]])
        for index in range(self.active_count):
            peer = self.culprit = &self.peers[self.active[index]]
            if peer.is_unchecked or not self.unchecked:
                if (taken := self.pull(peer)) < 0:
                    return LENGTHS_DIFFER
                moved |= taken
            if peer.is_unchecked and not self.is_header_next(&peer.incoming):
                peer.is_unchecked, self.unchecked = False, self.unchecked - 1
                if memcmp(peer.header, self.header, HEADER_BYTES):
                    return HEADERS_DIFFER
        if self.summed < self.sum_bytes and not self.unchecked:
            moved |= self.add_chunk()
        for index in range(self.active_count):
            peer = &self.peers[self.active[index]]
            finished &= peer.outgoing.first < 0 and peer.incoming.first < 0
        return FINISHED if finished else MOVED if moved else STALLED

    cdef inline bint is_header_next(self, Queue *queue) noexcept nogil:
        return queue.first >= 0 and self.messages[queue.first].prefix & IS_HEADER != 0

    cdef bint push(self, Peer *peer) noexcept nogil:
        cdef Queue *queue = &peer.outgoing
        if queue.first < 0:
            return False
        cdef uint64_t start = queue.written[0], position = start
        cdef uint64_t end = min(atomic_read(queue.read) + self.capacity, start + CHUNK)
        cdef Message *message
        cdef size_t size
        while queue.first >= 0 and position < end:
            message, size = &self.messages[queue.first], PREFIX
            if message.done:
                size = self.span(message, position, end)
                memcpy(self.at(queue, position), message.data + message.done - PREFIX, min(size, rest_of(message)))
            else:
                memcpy(self.at(queue, position), &message.prefix, PREFIX)
            position += size
            advance(queue, message, size)
        return publish(queue.written, start, position, peer.doorbell, WANTS_DATA)

    cdef int pull(self, Peer *peer) noexcept nogil:
        """Whether anything has moved, or -1 for a wrong prefix. It stops after a header, and before a term's data."""
        cdef Queue *queue = &peer.incoming
        if queue.first < 0:
            return False
        cdef uint64_t start = queue.read[0], position = start, end = min(atomic_read(queue.written), start + CHUNK)
        cdef Message *message
        cdef size_t size
        while queue.first >= 0 and position < end and peer.is_unchecked == self.is_header_next(queue):
            message, size = &self.messages[queue.first], PREFIX
            if not message.done:
                if memcmp(self.at(queue, position), &message.prefix, PREFIX):
                    return -1
            elif message.data == NULL:
                break
            else:
                size = self.span(message, position, end)
                memcpy(message.data + message.done - PREFIX, self.at(queue, position), min(size, rest_of(message)))
            position += size
            advance(queue, message, size)
        return publish(queue.read, start, position, peer.doorbell, WANTS_ROOM)

    cdef bint add_chunk(self) noexcept nogil:
        """Add as much as has arrived of every term. Their order is the group's, so each rank gets the same bits."""
        cdef Peer *peer
        cdef Message *message
        cdef size_t size = CHUNK
        cdef uint64_t start
        cdef int index
        for index in range(self.term_count):
            if self.terms[index] != self.own:
                peer = &self.peers[self.terms[index]]
                message = &self.messages[peer.incoming.first]
                if not message.done:
                    return False
                size = min(size, self.span(message, peer.incoming.read[0], atomic_read(peer.incoming.written)))
        if not size:
            return False
        cdef size_t used = min(size, self.sum_bytes - self.summed)
        cdef char *total = self.total + self.summed
        for index in range(1, self.term_count):
            add_bytes(self.number_type, total, self.term(0) if index == 1 else total, self.term(index), used)
        for index in range(self.term_count):
            if self.terms[index] != self.own:
                peer = &self.peers[self.terms[index]]
                advance(&peer.incoming, &self.messages[peer.incoming.first], size)
                start = peer.incoming.read[0]
                publish(peer.incoming.read, start, start + size, peer.doorbell, WANTS_ROOM)
        self.summed += used
        return True

    cdef inline char *term(self, int index) noexcept nogil:
        cdef Queue *queue = &self.peers[self.terms[index]].incoming
        return self.own_term + self.summed if self.terms[index] == self.own else self.at(queue, queue.read[0])

    cdef inline char *at(self, Queue *queue, uint64_t position) noexcept nogil:
        return queue.ring + (position & (self.capacity - 1))

    cdef inline size_t span(self, Message *message, uint64_t position, uint64_t end) noexcept nogil:
        """How much of a message lies before `end`, and before the ring wraps round."""
        return min(framed(message) - message.done, end - position, self.capacity - (position & (self.capacity - 1)))


cdef Queue queue_at(char *start) noexcept:
    return Queue(<uint64_t *>start, <uint64_t *>(start + LINE), start + 2 * LINE, -1, -1, 0)


cdef require_parts(cnp.ndarray whole, cnp.ndarray part, counts, tuple group, rank):
    fits = len(counts) == len(group) and min(counts) >= 0 and sum(counts) == cnp.PyArray_SIZE(whole)
    if not fits or counts[group.index(rank)] * cnp.PyArray_ITEMSIZE(whole) != cnp.PyArray_NBYTES(part):
        raise ValueError(f"the counts {counts} must give the size of each rank's part, and add up to the whole")


cdef inline size_t framed(Message *message) noexcept nogil:
    return PREFIX + (message.size + PREFIX - 1) // PREFIX * PREFIX


cdef inline size_t rest_of(Message *message) noexcept nogil:
    return message.size + PREFIX - message.done


cdef inline void advance(Queue *queue, Message *message, size_t size) noexcept nogil:
    message.done += size
    if message.done == framed(message):
        queue.first = message.next
        queue.headers += message.prefix & IS_HEADER != 0


cdef inline bint publish(uint64_t *count, uint64_t old, uint64_t new, uint32_t *doorbell, int wish) noexcept nogil:
    """Show the peer a ring's new count, and wake it if it sleeps for that."""
    if new == old:
        return False
    atomic_write(count, new)
    if atomic_read(doorbell) & wish:
        atomic_write(doorbell, 0)
        wake(doorbell)
    return True


cdef void add_bytes(int number_type, char *total, char *x, char *y, size_t size) noexcept nogil:
    if number_type == 0:
        add_numbers(<float *>total, <float *>x, <float *>y, size // 4)
    elif number_type == 1:
        add_numbers(<double *>total, <double *>x, <double *>y, size // 8)
    elif number_type == 2:
        add_numbers(<uint32_t *>total, <uint32_t *>x, <uint32_t *>y, size // 4)
    else:
        add_numbers(<uint64_t *>total, <uint64_t *>x, <uint64_t *>y, size // 8)


cdef void add_numbers(Number *total, Number *x, Number *y, size_t count) noexcept nogil:
    cdef size_t k
    for k in range(count):
        total[k] = x[k] + y[k]

"""Collectives that are made again and again with the same arguments, like MPI's persistent ones.

The first call goes through `collectives.py`. If the ranks share memory, later calls only put the same header and
messages on the channel, since for a few kilobytes the rest would take several times as long as the exchange. The other
ranks cannot tell the two ways apart, so each rank chooses by itself.
"""

cimport cython
cimport numpy as cnp
from cpython.contextvars cimport get_value
from libc.stdint cimport uint64_t

import numpy as np

from shardwise.dist.comm._channel import adds_at_once
from shardwise.dist.comm.collectives import all_gather, all_reduce, all_to_all, reduce_scatter
from shardwise.dist.comm.tracing import journal, listeners
from shardwise.dist.devices import CPU, empty
from shardwise.dist.runtime.process import this_process
from shardwise.dist.runtime.world import current_transport

cnp.import_array()

cdef object TRANSPORT = current_transport, LISTENERS = listeners, JOURNAL = journal, PROCESS = this_process


cdef class Persistent:
    """Call it with this rank's array and the `Piece` that it is part of. It returns an array of `shape`."""

    cdef tuple group, shape
    # The rest describes the call that can be repeated.
    cdef object transport, guard, channel, handshake
    cdef tuple subject  # its tiling and dtype
    cdef object dtype
    cdef Py_ssize_t size
    cdef uint64_t signature

    def __call__(self, array, subject):
        transport, described = get_value(TRANSPORT), (subject[1], subject[2])
        if not cnp.PyArray_CheckExact(array) or get_value(LISTENERS):
            return self.general(array, subject)
        if transport is self.transport and array.dtype is self.dtype and cnp.PyArray_SIZE(array) == self.size:
            if described == self.subject:
                return self.repeat(cnp.PyArray_GETCONTIGUOUS(array), subject[3])
        result = self.general(array, subject)
        if len(self.group) > 1 and (handshake := transport.guard.repeatable(self.group)) and self.can_repeat(array):
            self.handshake = handshake._replace(subject=subject._replace(array=None))
            self.transport, self.guard, self.channel = transport, transport.guard, transport.guard.channel
            self.subject, self.dtype, self.size = described, array.dtype, array.size
            self.signature = handshake.header()[0]
        return result

    cdef repeat(self, cnp.ndarray array, uint64_t lineage):
        cdef uint64_t fields[6]  # of a `Header`
        fields[0], fields[1], fields[2], fields[3] = self.signature, lineage, 0, 0
        fields[4], fields[5] = PROCESS.random_state()
        header, result = (<char *>fields)[:sizeof(fields)], np.empty(self.shape, self.dtype)
        if (note := get_value(JOURNAL)) is not None:
            note(self.handshake)
        with self.guard.lock(self.group):
            self.channel.swap_headers(header, self.group)
            arrived = self.queue(array, result)
            self.guard.finish(self.handshake, header)
        for index, part in arrived or ():
            result[index] = part
        return result

    cdef general(self, array, subject):
        raise NotImplementedError

    cdef bint can_repeat(self, cnp.ndarray array) except -1:
        return True

    cdef list queue(self, cnp.ndarray array, cnp.ndarray result):
        """Put the messages on the channel. Returns None, or the index in `result` and the buffer of some of them."""
        raise NotImplementedError


@cython.final
cdef class AllReduce(Persistent):
    def __init__(self, tuple group, tuple shape):
        self.group, self.shape = group, shape

    cdef general(self, array, subject):
        return all_reduce(array, self.group, subject)

    cdef bint can_repeat(self, cnp.ndarray array) except -1:
        return adds_at_once(array, len(self.group))

    cdef list queue(self, cnp.ndarray array, cnp.ndarray result):
        self.channel.add(array, result, None, self.group)


@cython.final
cdef class AllGather(Persistent):
    cdef list counts

    def __init__(self, tuple group, tuple shape, list counts):
        self.group, self.shape, self.counts = group, shape, counts

    cdef general(self, array, subject):
        return all_gather(array, self.counts, self.group, subject).reshape(self.shape)

    cdef list queue(self, cnp.ndarray array, cnp.ndarray result):
        self.channel.gather(array, result, self.counts, self.group)


@cython.final
cdef class ReduceScatter(Persistent):
    cdef list counts
    cdef str purpose

    def __init__(self, tuple group, tuple shape, list counts, str purpose):
        self.group, self.shape, self.counts, self.purpose = group, shape, counts, purpose

    cdef general(self, array, subject):
        return reduce_scatter(array, self.counts, self.group, subject, self.purpose).reshape(self.shape)

    cdef bint can_repeat(self, cnp.ndarray array) except -1:
        return cnp.PyArray_ITEMSIZE(array) >= 4

    cdef list queue(self, cnp.ndarray array, cnp.ndarray result):
        self.channel.add(array, result, self.counts, self.group)


@cython.final
cdef class AllToAll(Persistent):
    """`sends` and `receives` have (peer, index) for at most one block of each peer. The array may be None."""

    cdef list sends, receives
    cdef str purpose

    def __init__(self, tuple group, tuple shape, list sends, list receives, str purpose):
        self.group, self.shape, self.sends, self.receives, self.purpose = group, shape, sends, receives, purpose

    cdef general(self, array, subject):
        shape, dtype = self.shape, subject.dtype
        result = empty(shape, dtype, subject.device or CPU) if array is None else np.empty(shape, dtype, like=array)
        sends = [(peer, array[index]) for peer, index in self.sends]
        all_to_all(sends, [(peer, result[index]) for peer, index in self.receives], self.group, subject, self.purpose)
        return result

    cdef list queue(self, cnp.ndarray array, cnp.ndarray result):
        cdef list sends = [], receives = [], arrived = []
        own, rank = None, self.transport.rank
        for peer, index in self.sends:
            if peer == rank:
                own = array[index]
            else:
                sends.append((peer, cnp.PyArray_GETCONTIGUOUS(array[index])))
        for peer, index in self.receives:
            if peer == rank:
                result[index] = own
                continue
            if not cnp.PyArray_IS_C_CONTIGUOUS(part := result[index]):
                arrived.append((index, part := np.empty_like(part, order="C")))
            receives.append((peer, part))
        self.channel.exchange(sends, receives)
        return arrived

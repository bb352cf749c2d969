"""Arrays that have a shape and no memory, and a count of the memory that they stand for.

A meta array reads as ones, so that a script can divide by a count, and writes to it are lost. Booleans read as False,
which no overflow is, but as a mask they select everything. It is a NumPy array whose strides are all 0, so views work
as they are, and only what would allocate is replaced.
"""

import math
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np

from shardwise._estimate.clock import current_clock
from shardwise._estimate.machine import Work
from shardwise.dist.layout.tiling import Array

NEEDS_VALUES = "the shape of its result depends on values, which a plan does not have; plan the script without this op"
_LARGEST_TABLE = 2**22  # of integers that a collective op makes, which are its counts and must stay real


class Memory:
    """The bytes that are held now, and the most that have been. `on_copy` hears of those that no kernel fills."""

    def __init__(self, on_copy: Callable[[int], object] = int) -> None:
        self.on_copy = on_copy
        self.held = self.peak = 0
        self._counted: set[int] = set()

    def count(self, owner: Array, nbytes: int) -> None:
        """Until `owner` dies. Counting one again does nothing."""
        if id(owner) not in self._counted:
            self._counted.add(id(owner))
            self.held += nbytes
            self.peak = max(self.peak, self.held)
            weakref.finalize(owner, self._release, id(owner), nbytes).atexit = False

    def count_real(self, array: Any) -> None:
        if type(array) is np.ndarray:
            owner = array.base if type(array.base) is np.ndarray else array
            self.count(owner, owner.nbytes)

    def _release(self, key: int, nbytes: int) -> None:
        self._counted.remove(key)
        self.held -= nbytes


_OUTSIDE_A_DRY_RUN = Memory()
current_memory: ContextVar[Memory] = ContextVar("memory", default=_OUTSIDE_A_DRY_RUN)


class MetaArray(np.ndarray):
    is_meta = True  # which `kernels.is_meta` reads
    owner: Any = None  # lives as long as the memory would

    def count_flops(self, flops: int) -> None:
        current_clock.get().compute(Work(calls=1, flops=flops))

    def __array_finalize__(self, source: Any) -> None:
        self.owner = getattr(source, "owner", None)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in (np.empty, np.zeros):
            return _new(*args, **kwargs)
        if function is np.count_nonzero and len(args) == 1 and not kwargs:
            return self.size
        if function in (np.nonzero, np.flatnonzero, np.argwhere, np.count_nonzero):
            raise ValueError(NEEDS_VALUES)
        if function is np.empty_like:
            return meta_array(kwargs.get("shape", self.shape), self.dtype)
        if function is np.concatenate:
            return _concatenated(*args, **kwargs)
        if function is np.where and len(args) == 3:
            return meta_array(np.broadcast_shapes(*map(np.shape, args)), np.result_type(*args[1:]))
        return super().__array_function__(function, types, args, kwargs)

    def __array_ufunc__(self, ufunc: Any, method: Any, *inputs: Any, **kwargs: Any) -> Any:
        if "out" in kwargs and isinstance(kwargs["out"][0], MetaArray):
            return kwargs["out"][0]
        return getattr(ufunc, method)(*[np.asarray(x) if isinstance(x, MetaArray) else x for x in inputs], **kwargs)

    def __getitem__(self, index: Any) -> Any:
        if type(index) is tuple and index and isinstance(index[-1], MetaArray) and index[-1].dtype == bool:
            return self[index[:-1]].copy()
        return super().__getitem__(index)

    def __setitem__(self, index: Any, value: Any) -> None:
        pass

    def fill(self, value: Any) -> None:
        pass

    def copy(self, order: Any = "C") -> Any:
        return meta_array(self.shape, self.dtype)

    def astype(self, dtype: Any, *options: Any, copy: Any = True, **named: Any) -> Any:
        return self if dtype == self.dtype and not copy else meta_array(self.shape, dtype)

    def ravel(self, order: Any = "C") -> Any:
        return self.reshape(-1)

    def view(self, dtype: Any) -> Any:  # type: ignore[override]
        return meta_array(self.shape, dtype, self)


def meta_array(shape: Any, dtype: Any, within: Any = None, is_copy: bool = True) -> MetaArray:
    """It takes memory of its own, unless it lies `within` another array."""
    element = np.empty(1, dtype)
    element[0] = element.dtype != bool
    array = MetaArray(shape, dtype, element, strides=(0,) * len(shape))
    if within is None:
        current_memory.get().count(element, array.nbytes)
        if is_copy:
            current_memory.get().on_copy(array.nbytes)
    array.owner = element if within is None else within
    return array


def _new(shape: Any, dtype: Any = float, **options: Any) -> Array:
    shape = tuple(shape) if np.iterable(shape) else (shape,)
    is_table = np.dtype(dtype).kind == "i" and math.prod(shape) <= _LARGEST_TABLE
    return np.zeros(shape, dtype) if is_table else meta_array(shape, dtype)


def _concatenated(arrays: Any, axis: int | None = 0) -> MetaArray:
    if axis is None:
        return meta_array((sum(array.size for array in arrays),), arrays[0].dtype)
    shape = list(arrays[0].shape)
    shape[axis] = sum(array.shape[axis] for array in arrays)
    return meta_array(shape, arrays[0].dtype)

"""Tensor's methods and operators that are no more than a call of an op."""

cimport cython
from cpython.object cimport PyTypeObject
from cpython.type cimport PyType_Modified

import functools
import inspect
import sys

import numpy as np

from shardwise.core.tensor import spellings
from shardwise.core.opdef.registry import ops

cdef tuple OPERAND_TYPES = (Methods, int, float, np.ndarray, np.generic, list, tuple)


@cython.auto_pickle(False)
cdef class Methods:
    def __getattr__(self, name):
        raise no_attribute(name)

    @property
    def data(self):
        """PyTorch's `data` is refused. Assigning to it would otherwise add an attribute, and change nothing."""
        raise no_attribute("data")

    @data.setter
    def data(self, _value):
        raise no_attribute("data")

    def astype(self, dtype):
        return ops.astype(self, dtype)

    def reshape(self, *shape):
        return ops.reshape(self, shape[0] if len(shape) == 1 else shape)

    def flatten(self):
        return ops.reshape(self, -1)

    def transpose(self, *axes):
        """Permute the dimensions as NumPy does; `swapaxes` exchanges two."""
        if len(axes) == 1 and not isinstance(axes[0], (int, np.integer)):
            return ops.transpose(self, axes[0])
        if self.ndim == 2 and axes in ((0, 1), (0, -1), (-2, 1), (-2, -1)):
            raise ValueError(
                f"transpose{axes} of a {self._spec} lists the new order of the dimensions, and so would change "
                f"nothing; to exchange them, write swapaxes{axes}, or to keep them, transpose({axes})"
            )
        return ops.transpose(self, axes or None)

    @property
    def T(self):
        return ops.transpose(self)

    @property
    def mT(self):
        return ops.swapaxes(self, -1, -2)

    def swapaxes(self, axis1, axis2):
        return ops.swapaxes(self, axis1, axis2)

    def squeeze(self, axis=None):
        return ops.squeeze(self, axis)

    def sum(self, axis=None, keepdims=False):
        return ops.sum(self, axis, keepdims)

    def mean(self, axis=None, keepdims=False):
        return ops.mean(self, axis, keepdims)

    def max(self, axis=None, keepdims=False):
        return ops.max(self, axis, keepdims)

    def min(self, axis=None, keepdims=False):
        return ops.min(self, axis, keepdims)

    def any(self, axis=None, keepdims=False):
        return ops.any(self, axis, keepdims)

    def all(self, axis=None, keepdims=False):
        return ops.all(self, axis, keepdims)

    def argmax(self, axis=None, keepdims=False):
        return ops.argmax(self, axis, keepdims)

    def argmin(self, axis=None, keepdims=False):
        return ops.argmin(self, axis, keepdims)

    def var(self, axis=None, keepdims=False, *, ddof=0):
        return ops.var(self, axis, keepdims, ddof=ddof)

    def std(self, axis=None, keepdims=False, *, ddof=0):
        return ops.std(self, axis, keepdims, ddof=ddof)

    def topk(self, k, axis=-1):
        return ops.topk(self, k, axis)

    def abs(self):
        return ops.abs(self)

    def exp(self):
        return ops.exp(self)

    def log(self):
        return ops.log(self)

    def sqrt(self):
        return ops.sqrt(self)

    def square(self):
        return ops.square(self)

    def tanh(self):
        return ops.tanh(self)

    def prod(self, axis=None, keepdims=False):
        return ops.prod(self, axis, keepdims)

    def logsumexp(self, axis=None, keepdims=False):
        return ops.logsumexp(self, axis, keepdims)

    def norm(self, ord=None, axis=None, keepdims=False):
        return ops.norm(self, ord, axis, keepdims)

    def cumsum(self, axis=None):
        return ops.cumsum(self, axis)

    def argsort(self, axis=-1, *, descending=False):
        return ops.argsort(self, axis, descending=descending)

    def take(self, indices, axis=None):
        return ops.take(self, indices, axis)

    def repeat(self, repeats, axis=None):
        return ops.repeat(self, np.asarray(repeats).tolist(), axis)

    def split(self, indices_or_sections, axis=0):
        return split(self, indices_or_sections, axis)

    def unbind(self, axis=0):
        return ops.unbind(self, axis)

    def clip(self, min=None, max=None):
        return ops.clip(self, min, max)

    def round(self, decimals=0):
        return ops.round(self, decimals)

    def nonzero(self):
        return ops.nonzero(self)

    def sigmoid(self):
        return ops.sigmoid(self)

    def rsqrt(self):
        return ops.rsqrt(self)

    def sin(self):
        return ops.sin(self)

    def cos(self):
        return ops.cos(self)

    def isnan(self):
        return ops.isnan(self)

    def isfinite(self):
        return ops.isfinite(self)

    # Operators. The in-place forms make a new tensor: `x += y` rebinds x.

    def __neg__(self):
        return ops.negative(self)

    def __abs__(self):
        return ops.abs(self)

    def __add__(self, other):
        return ops.add(self, other)

    def __radd__(self, other):
        return ops.add(other, self)

    def __iadd__(self, other):
        return ops.add(rebindable(self), other)

    def __sub__(self, other):
        return ops.subtract(self, other)

    def __rsub__(self, other):
        return ops.subtract(other, self)

    def __isub__(self, other):
        return ops.subtract(rebindable(self), other)

    def __mul__(self, other):
        return ops.multiply(self, other)

    def __rmul__(self, other):
        return ops.multiply(other, self)

    def __imul__(self, other):
        return ops.multiply(rebindable(self), other)

    def __truediv__(self, other):
        return ops.divide(self, other)

    def __rtruediv__(self, other):
        return ops.divide(other, self)

    def __itruediv__(self, other):
        return ops.divide(rebindable(self), other)

    def __pow__(self, other):
        return ops.power(self, other)

    def __rpow__(self, other):
        return ops.power(other, self)

    def __ipow__(self, other):
        return ops.power(rebindable(self), other)

    def __matmul__(self, other):
        return ops.matmul(self, other)

    def __rmatmul__(self, other):
        return ops.matmul(other, self)

    def __imatmul__(self, other):
        return ops.matmul(rebindable(self), other)

    def __invert__(self):
        return ops.invert(self)

    def __floordiv__(self, other):
        return ops.floor_divide(self, other)

    def __rfloordiv__(self, other):
        return ops.floor_divide(other, self)

    def __ifloordiv__(self, other):
        return ops.floor_divide(rebindable(self), other)

    def __mod__(self, other):
        return ops.remainder(self, other)

    def __rmod__(self, other):
        return ops.remainder(other, self)

    def __imod__(self, other):
        return ops.remainder(rebindable(self), other)

    def __and__(self, other):
        return ops.bitwise_and(self, other)

    def __rand__(self, other):
        return ops.bitwise_and(other, self)

    def __or__(self, other):
        return ops.bitwise_or(self, other)

    def __ror__(self, other):
        return ops.bitwise_or(other, self)

    def __xor__(self, other):
        return ops.bitwise_xor(self, other)

    def __rxor__(self, other):
        return ops.bitwise_xor(other, self)

    def __hash__(self):
        return id(self) >> 4

    def __eq__(self, other):
        return ops.equal(self, other) if isinstance(other, OPERAND_TYPES) else NotImplemented

    def __ne__(self, other):
        return ops.not_equal(self, other) if isinstance(other, OPERAND_TYPES) else NotImplemented

    def __lt__(self, other):
        return ops.less(self, other)

    def __le__(self, other):
        return ops.less_equal(self, other)

    def __gt__(self, other):
        return ops.greater(self, other)

    def __ge__(self, other):
        return ops.greater_equal(self, other)


cdef no_attribute(str name):
    return AttributeError(f"a Tensor has no attribute {name!r}{spellings.name_hint(name)}")


cdef rebindable(tensor):
    if tensor.requires_grad and tensor.is_leaf:
        raise TypeError(
            f"`p -= g` and the like would rebind the name and leave this leaf ({tensor._spec}) unchanged; "
            f"write p.assign(p - g)"
        )
    return tensor


def split(x, indices_or_sections, axis):
    """`ops.split`, unless a list only makes sense as PyTorch's: as indices, it would cut out empty parts."""
    offsets = np.asarray(indices_or_sections).tolist()
    if isinstance(indices_or_sections, (list, tuple)) and is_sizes(offsets, np.shape(x), axis):
        raise ValueError(
            f"split: a list gives the indices to cut at, and {offsets} reads as the sizes of the parts; "
            f"for those, write split({np.cumsum(offsets[:-1]).tolist()}, {axis}), or if it is indices, pass an array"
        )
    return ops.split(x, offsets, axis)


cdef bint is_sizes(list offsets, tuple shape, axis) except -1:
    if not all([type(cut) is int and cut >= 0 for cut in offsets]) or offsets == sorted(set(offsets)):
        return False
    return isinstance(axis, (int, np.integer)) and -len(shape) <= axis < len(shape) and 0 < sum(offsets) == shape[axis]


def with_hints(function):
    """`function`, whose TypeErrors give our spelling of a PyTorch call. Being compiled, this adds no Python frame."""

    def call(*args, **kwargs):
        try:
            return function(*args, **kwargs)
        except TypeError as error:
            error.args = (f"{error}{spellings.call_hint(function, kwargs)}",)
            raise

    return functools.update_wrapper(call, function)


def add_hints(dict namespace, names):
    """Put those of a module's functions `with_hints`, and also where they were defined, which is where pickle looks."""
    for name in names:
        if inspect.isfunction(function := namespace[name]):
            home = vars(sys.modules[function.__module__])
            if home[function.__name__] is function:
                home[function.__name__] = with_hints(function)
            namespace[name] = home[function.__name__]


cdef add_hints_to_methods():
    cdef dict members = <dict>(<PyTypeObject *>Methods).tp_dict  # an extension type refuses setattr
    for name, member in list(members.items()):
        if name[0] != "_" and callable(member):
            if name in spellings.CALLS or len(inspect.signature(member).parameters) > 1:
                members[name] = with_hints(member)
    PyType_Modified(Methods)


add_hints_to_methods()

"""Kernels that compute nothing: they return meta arrays, and put their cost on the clock."""

from typing import Any

from shardwise._estimate.clock import current_clock
from shardwise._estimate.machine import Work
from shardwise._estimate.meta_arrays import NEEDS_VALUES, current_memory, meta_array
from shardwise.core.autograd._tape import regrouped
from shardwise.core.dispatch.mode import Mode
from shardwise.core.dispatch.planning import Call
from shardwise.core.opdef.kernel import Kernel, select
from shardwise.core.tensor.dtypes import DType
from shardwise.core.tensor.meta import Meta
from shardwise.dist.devices import is_array


class MetaKernels(Mode):
    """A kernel costs the operations that its op declares, and a pass over each of its arrays."""

    def kernel(self, op: Any, call: Call, kernel: Kernel, dtypes: list[DType]) -> Kernel:
        if any(meta._unknown_dims for _, meta in call.outputs):
            raise ValueError(NEEDS_VALUES)
        gives_views, output_dtypes = is_view(op, call), dtypes[len(call.operands) :]
        latest: list[Any] = [None, None]  # boxes, which stay the same until the shard offsets change, and their cost

        def run(*arguments: Any) -> Any:
            *values, boxes = arguments
            arrays, memory = [x for value in values for x in _listed(value) if is_array(x)], current_memory.get()
            for array in arrays:
                memory.count_real(array)
            own = [box for output in call.schema.outputs for box in _listed(getattr(boxes, output, []))]
            outputs = [
                meta_array(box.shape, dtype, arrays[0] if gives_views and arrays[0].dtype == dtype else None, False)
                for box, dtype in zip(own, output_dtypes, strict=True)
            ]
            results = regrouped(outputs, call.lengths)
            if latest[0] is not boxes:
                written = [x for position in call.schema.updated for x in _listed(values[position]) if is_array(x)]
                nbytes = 0 if gives_views else sum(x.nbytes for x in arrays + written + outputs)
                flops = op.flops(*_meta_of([*values, *results])) if op.flops else 0
                calls, streamed = len(_listed(values[0])) if written else 1, nbytes if flops or written else 0
                latest[:] = boxes, Work(calls, streamed, nbytes - streamed, flops)
            current_clock.get().compute(latest[1])
            return results[0] if len(results) == 1 else results

        return Kernel(run, returns=True, strided=True, wants_boxes=True, takes_16_bits=True)


def is_view(op: Any, call: Call) -> bool:
    declared = select(op.kernels, op.kernel_key(call))
    return declared.returns and declared.strided and declared.takes_16_bits


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _meta_of(value: Any) -> Any:
    if isinstance(value, list):
        return [_meta_of(item) for item in value]
    return Meta(value.shape, value.dtype) if is_array(value) else value

"""The outputs of a kernel, where they need more than to be wrapped as tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shardwise.core.autograd.grad_mode import in_backward
from shardwise.core.opdef.schema import Lengths, Schema
from shardwise.core.tensor._tensor import Tensor, from_piece
from shardwise.core.tensor.meta import Spec
from shardwise.dist import devices
from shardwise.dist.layout.tiling import Array, Offsets, Piece, Shape, Tiling
from shardwise.dist.reshard.executor import resolve
from shardwise.dist.reshard.joining import gather_shapes, joined
from shardwise.dist.runtime.world import get_rank


class Outputs:
    def __init__(
        self,
        schema: Schema,
        specs: tuple[Spec, ...],
        lengths: Lengths,
        unknown_dims: Sequence[Sequence[int]],
        combine: str,
    ) -> None:
        """`unknown_dims` has, for each output, the dimensions whose lengths depend on data."""
        self.specs, self.lengths = specs, lengths
        self.stored_dtypes = tuple(spec.stored_dtype for spec in specs)
        self._schema, self._unknown_dims, self._combine = schema, unknown_dims, combine
        # Only a sum can stay partial, and not even that in a scalar, which one rank may want to read alone.
        self._is_reduced = [bool(spec.layout.partial) and (combine != "sum" or not spec.shape) for spec in specs]
        self.needs_finishing = any(unknown_dims) or any(self._is_reduced)

    def checked(self, returned: Any, shapes: Sequence[Shape]) -> list[Array]:
        """The buffers that a kernel has returned. Later kernels trust each to match its spec, so a misfit raises."""
        buffers = [returned]
        if self.lengths is not None or len(self.specs) != 1:
            buffers = [buffer for _, buffer in self._schema.spread(returned)[0]]
        on_cpu = all(spec.device == devices.CPU for spec in self.specs)
        kind = np.ndarray if on_cpu else devices.cuda().ndarray
        found = [(array.shape, array.dtype) if isinstance(array, kind) else type(array) for array in buffers]
        if any(self._unknown_dims) and len(buffers) == len(shapes):
            shapes = list(map(_filled_in, shapes, self._unknown_dims, buffers))
        expected = list(zip(shapes, self.stored_dtypes, strict=True))
        if found != expected:
            raise ValueError(f"its kernel returned {found} where infer-meta and the rule give {expected}")
        return buffers

    def finish(self, buffers: list[Array | None], offsets: Sequence[Offsets], lineages: list[int]) -> list[Tensor]:
        """Communicates, to learn the shapes that depend on data, and to reduce what may not stay partial."""
        tilings = [Tiling(spec.layout, spec.shape, own) for spec, own in zip(self.specs, offsets, strict=True)]
        if any(self._unknown_dims):
            tilings = list(map(_measured, tilings, self._unknown_dims, buffers))
        left_to_buckets = self._combine == "sum" and in_backward.get()
        outputs = []
        for index, spec in enumerate(self.specs):
            piece = Piece(buffers[index], tilings[index], spec.dtype, lineages[index], spec.device)
            is_reduced = self._is_reduced[index] and not left_to_buckets
            outputs.append(from_piece(resolve(piece, self._combine) if is_reduced else piece))
        return outputs


def _filled_in(shape: Shape, unknown_dims: Sequence[int], array: Any) -> Shape:
    found = np.shape(array)
    return tuple(found[dim] if dim in unknown_dims and dim < len(found) else n for dim, n in enumerate(shape))


def _measured(planned: Tiling, unknown_dims: Sequence[int], buffer: Array | None) -> Tiling:
    layout = planned.layout
    if buffer is None:
        raise ValueError(
            f"the shape of its result depends on data, which rank {get_rank()} lacks, being outside {layout.mesh}; "
            f"call it on that mesh's ranks only, or reshard the operands to a mesh of all ranks"
        )
    if not unknown_dims:
        return planned
    if layout.mesh is None or not (layout.split_axes or layout.partial):
        return Tiling(layout, buffer.shape)
    return joined(gather_shapes(buffer, layout.mesh), layout)

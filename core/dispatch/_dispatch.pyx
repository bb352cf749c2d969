"""The hot path: from an op's arguments, through the plan cache and the kernel, to a result on the tape.

A hit that moves nothing runs no Python code but the kernel, and for small arithmetic not even that. A miss asks the op
for a plan, which `planning.py` makes. Composite and collective ops have no plans, and share only the way in and out.
"""

cimport cython
cimport numpy as cnp
from cpython.contextvars cimport get_value
from libc.math cimport fabs
from libc.stdint cimport uint64_t
from libc.string cimport memcpy

from shardwise.core.tensor._pool cimport enter_pool, leave_pool
from shardwise.core.autograd._tape cimport record, regrouped
from shardwise.core.tensor._tensor cimport Tensor, new_tensor

from functools import partial

import numpy as np

from shardwise.core.dispatch import audit
from shardwise.core.tensor._tensor import as_tensor, from_piece, piece_of
from shardwise.core.tensor.dtypes import FLOATS, default_dtype
from shardwise.core.errors import INPUT_ERRORS, named
from shardwise.core.autograd.grad_mode import in_backward, recording
from shardwise.core.dispatch.modes import observer
from shardwise.core.opdef.schema import REQUIRED, Kind, length_of
from shardwise.core.tensor.sparse import SelectedRows
from shardwise.dist import devices
from shardwise.dist.guard.settings import FULL
from shardwise.dist.layout.tiling import Piece, common_mesh
from shardwise.dist.guard.lineage import next_leaf
from shardwise.dist.guard.fingerprint import stable_hash
from shardwise.dist.reshard.precision import stored_dtype
from shardwise.dist.reshard.executor import resolve
from shardwise.dist.comm.tracing import implicit_reshard
from shardwise.dist.runtime.world import current_transport

cnp.import_array()

MAX_PLANS_PER_OP = 1024

cdef object ATTRIBUTE = Kind.ATTRIBUTE, LIST = Kind.LIST, MISSING = REQUIRED, SPARSE = SelectedRows
cdef object OBSERVER = observer, RECORDING = recording, TRANSPORT = current_transport
cdef uint64_t plans_made = 0
cdef bint AUDITING = FULL

cdef enum:
    MOST_BY_POINTER = 1 << 16  # elements; beyond, the kernel may use threads, and its overhead does not count
    MOST_POINTERS = 8

# (the operands' data and then the output's, each operand's step, size). A step is 1, or 0 for a single number.
ctypedef void (*CLoop)(void **, Py_ssize_t *, Py_ssize_t) noexcept nogil


def plan_misses():
    """How many plans this process has had to make."""
    return plans_made


cpdef bint is_moderate(operand) except -1:
    """Whether it is a number by which the terms of a sum can be multiplied or divided, with no overflow to fear."""
    if isinstance(operand, Tensor):
        return (<Tensor>operand)._is_moderate
    if type(operand) is float:
        return 2.0**-32 <= fabs(<double>operand) <= 2.0**32
    return 0 < abs(operand) <= 2**32


cdef bint scales_a_partial_sum(list operands) except -1:
    """Whether a moderate number meets one. Only then does a plan depend on a number's size."""
    for operand in operands:
        if is_moderate(operand):
            break
    else:
        return False
    for operand in operands:
        if isinstance(operand, Tensor) and (<Tensor>operand)._spec.layout.partial:
            return True
    return False


@cython.final
cdef class LocalPlan:
    """A plan worked out for one rank and for particular cuts."""

    cdef readonly tuple offsets  # the operands' cuts that this holds for; None if none is ragged
    cdef readonly tuple moves  # for each operand, None or (tiling to move it to, whether to remember the copy)
    cdef readonly tuple output_offsets
    cdef readonly tuple local_shapes  # of the outputs; None on a rank outside the mesh
    cdef readonly object boxes  # for a kernel that asks for them
    cdef readonly bint large  # whether the buffer pool is worth entering

    def __init__(self, *, offsets, moves, output_offsets, local_shapes, boxes, large):
        self.offsets, self.moves, self.output_offsets = offsets, moves, output_offsets
        self.local_shapes, self.boxes, self.large = local_shapes, boxes, large


@cython.final
cdef class Plan:
    """All that is decided for one key of the cache. It holds no argument's value."""

    cdef object kernel
    cdef object loop_address  # None, or from the dtypes of the operands and the output to the kernel as a CLoop
    cdef CLoop loop
    cdef bint returns, strided, distributed
    cdef object gpu  # the module that holds its buffers, or None on the CPU
    cdef tuple operand_specs, output_specs, output_dtypes
    cdef tuple lengths  # see `schema.Lengths`
    cdef tuple reductions  # for each output, None or how to resolve its partial axes at once
    cdef object bind  # operands' cuts -> LocalPlan
    cdef tuple unknown_dims  # for each output, the dimensions whose lengths depend on data
    cdef object measure  # None, unless there are some: (buffers, cuts) -> the outputs' true (specs, cuts)
    cdef LocalPlan latest
    cdef uint64_t lineage  # of the op, its attributes, and its operands' shapes and dtypes

    def __init__(
        self, *, device, kernel, operand_specs, output_specs, lengths, reductions, bind, unknown_dims, measure
    ):
        self.gpu = None if device == devices.CPU else devices.cuda()
        self.kernel, self.returns, self.strided = kernel.function, kernel.returns, kernel.strided
        if reductions is None and not AUDITING and self.gpu is None and len(operand_specs) < MOST_POINTERS:
            self.loop_address = getattr(kernel.function, "c_loop", None)
        self.operand_specs, self.output_specs = operand_specs, output_specs
        self.distributed = any([spec.layout.mesh is not None for spec in operand_specs])
        self.output_dtypes = tuple([spec.stored_dtype for spec in output_specs])
        self.lengths, self.reductions, self.bind = lengths, reductions, bind
        self.unknown_dims, self.measure = unknown_dims, measure

    cdef LocalPlan binding_for(self, list operands):
        cdef Tensor operand
        cdef LocalPlan binding = self.latest
        offsets = None
        for operand in operands:
            if operand._offsets is not None:
                offsets = tuple([operand._offsets for operand in operands])
                break
        if binding is None or (binding.offsets is not offsets and binding.offsets != offsets):
            binding = self.latest = self.bind(offsets)
        return binding

    cdef list run_by_pointer(self, LocalPlan binding, list operands, uint64_t lineage):
        """The outputs; or None, unless each operand is a single number, or contiguous and as large as the result."""
        if binding.local_shapes is None:
            return None
        cdef void *data[MOST_POINTERS]
        cdef Py_ssize_t steps[MOST_POINTERS]
        cdef Py_ssize_t index, size = 1
        cdef cnp.ndarray array
        for length in <tuple>binding.local_shapes[0]:
            size *= <Py_ssize_t>length
        if not 0 < size <= MOST_BY_POINTER:
            return None
        for index in range(len(operands)):
            array = (<Tensor>operands[index]).local()
            if cnp.PyArray_SIZE(array) not in (1, size) or not cnp.PyArray_ISCARRAY_RO(array):
                return None
            data[index], steps[index] = cnp.PyArray_DATA(array), cnp.PyArray_SIZE(array) == size
        cdef cnp.ndarray out = empty(<tuple>binding.local_shapes[0], <cnp.dtype>self.output_dtypes[0], None)
        if self.loop == NULL:
            self.loop = <CLoop><size_t>self.loop_address(*[(<Tensor>x).local().dtype for x in operands], out.dtype)
        data[len(operands)] = cnp.PyArray_DATA(out)
        self.loop(data, steps, size)
        return [new_tensor(out, self.output_specs[0], binding.output_offsets[0], output_id(lineage, 0))]


cdef class Dispatcher:
    """The callable part of an op."""

    cdef readonly str name
    cdef readonly object schema
    cdef tuple names, kinds, defaults, accepts
    cdef Py_ssize_t positional
    cdef tuple updated  # positions of the parameters that it writes to
    cdef object result_type
    cdef uint64_t lineage
    cdef public dict plans
    cdef readonly dict sparse_forms  # by the names of the parameters that are SelectedRows

    def __init__(self, schema):
        self.schema, self.name, self.lineage = schema, schema.name, stable_hash(schema.name)
        self.names = tuple([parameter.name for parameter in schema.parameters])
        self.kinds = tuple([parameter.kind for parameter in schema.parameters])
        self.defaults = tuple([parameter.default for parameter in schema.parameters])
        self.accepts = tuple([parameter.accepts for parameter in schema.parameters])
        self.positional, self.updated, self.result_type = schema.positional, schema.updated, schema.result_type
        self.plans, self.sparse_forms = {}, {}

    def __call__(self, *args, **kwargs):
        global plans_made
        cdef list values = self.arguments(args, kwargs)
        if (observe := get_value(OBSERVER)) is not None:
            return observe(self, values)
        cdef list operands = []
        try:
            if self.sparse_forms and (form := self.sparse_form(values)) is not None:
                return self.result_of(form, values)
            key = self.key_of(values, operands)
            plan = self.plans.get(key)
            if plan is None:
                plan = self._plan(self.grouped(values, operands))
                if type(plan) is Plan:
                    forms = [str(spec.meta) for spec in (<Plan>plan).operand_specs]
                    (<Plan>plan).lineage = stable_hash(repr([self.name, self.plain_attributes(values), forms]))
                plans_made += 1
                if len(self.plans) >= MAX_PLANS_PER_OP:
                    self.plans.pop(next(iter(self.plans)), None)
                self.plans[key] = plan
            if type(plan) is Plan:
                return self.run(<Plan>plan, values, operands)
            return self.result_of(plan, self.grouped(values, operands))  # the op's `when_split` form
        except INPUT_ERRORS as error:
            raise named(error, self.name, zip(self.names, values)) from None

    cdef result_of(self, form, list values):
        if AUDITING:
            result = audit.as_one_op(self.name, self.schema.call, form, values)
        else:
            result = self.schema.call(form, values)
        return self.unrecorded(result if self.result_type is None else self.packed(list(result)))

    cdef unrecorded(self, result):
        """A formula may return an operand as it is, through which no gradient must flow under `no_grad`."""
        return result if is_recording() or self.name.endswith("_") else detached(result)

    cdef sparse_form(self, list values):
        for value in values:
            if type(value) is SPARSE:
                return self.sparse_forms.get(tuple([name for name, x in zip(self.names, values) if type(x) is SPARSE]))
        return None

    cdef list arguments(self, tuple args, dict kwargs):
        """One value for each parameter, in order."""
        cdef list values = list(args)
        cdef Py_ssize_t position, by_name = 0
        for position in range(len(args), len(self.names)):
            value = self.defaults[position]
            if kwargs and (given := kwargs.get(self.names[position], MISSING)) is not MISSING:
                value = given
                by_name += 1
            if value is MISSING:
                self.schema.reject_call(args, kwargs)
            values.append(value)
        if len(args) > self.positional or (kwargs and by_name != len(kwargs)):
            self.schema.reject_call(args, kwargs)
        return values

    def _compose(self, tuple args, dict kwargs, bint gathers):
        """Call an op whose body is Python: `_run` gets one value for each parameter, and the operands among them."""
        cdef list values = self.arguments(args, kwargs)
        if (observe := get_value(OBSERVER)) is not None:
            return observe(self, values)
        try:
            for position, value in enumerate(values):
                if (self.kinds[position] is ATTRIBUTE or value is None) and not self.accepts[position](value):
                    self.schema.check_types(values)  # which words the error
            if self.sparse_forms and (form := self.sparse_form(values)) is not None:
                return self.schema.call(form, values)
            given, operands = self.with_tensors(values, gathers)
            result = audit.as_one_op(self.name, self._run, given, operands) if AUDITING else self._run(given, operands)
            return self.unrecorded(result)
        except INPUT_ERRORS as error:
            raise named(error, self.name, zip(self.names, values)) from None

    cdef tuple with_tensors(self, list values, bint gathers):
        cdef list operands = []
        for position in range(len(values)):
            kind, value = self.kinds[position], values[position]
            if kind is not ATTRIBUTE and value is not None:
                for item in self.checked_list(position, value) if kind is LIST else (value,):
                    if not isinstance(item, Tensor):
                        item = converted(item, values)
                    operands.append((<Tensor>item).gathered() if gathers else item)
        return self.grouped(values, operands), operands

    cdef list plain_attributes(self, list values):
        return [spelled(value) for kind, value in zip(self.kinds, values) if kind is ATTRIBUTE]

    cdef checked_list(self, position, value):
        if not isinstance(value, (list, tuple)):
            raise TypeError(f"{self.names[position]} must be a list of tensors")
        return value

    cdef tuple key_of(self, list values, list operands):
        """The cache key. Also appends each tensor and number among `values` to `operands`."""
        cdef list key = [None] * (len(values) + 1)
        cdef Py_ssize_t position
        key[len(values)] = get_value(TRANSPORT).rank
        for position in range(len(values)):
            kind, value = self.kinds[position], values[position]
            if kind is ATTRIBUTE:
                key[position] = tagged(value)
            elif value is not None and kind is LIST:
                items = self.checked_list(position, value)
                key[position] = tuple([add_operand(item, values, operands, not self.updated) for item in items])
            elif value is not None:
                key[position] = add_operand(value, values, operands, not self.updated)
        if scales_a_partial_sum(operands):
            key.append(tuple([is_moderate(operand) for operand in operands]))
        return tuple(key)

    cdef list grouped(self, list values, list flat):
        """`values`, with its operands replaced by the entries of `flat`."""
        cdef list result = values[:]
        cdef Py_ssize_t position, count, taken = 0
        for position in range(len(values)):
            kind = self.kinds[position]
            if kind is not ATTRIBUTE and values[position] is not None:
                count = len(values[position]) if kind is LIST else 1
                result[position] = flat[taken:taken + count] if kind is LIST else flat[taken]
                taken += count
        return result

    cdef object run(self, Plan plan, list values, list operands):
        cdef Tensor operand
        cdef uint64_t lineage = plan.lineage, plain = 0  # the latter, of the operands that have no mesh
        cdef bint needs_grad = False, distributed = plan.distributed
        cdef Py_ssize_t index
        for index in range(len(operands)):
            value = operands[index]
            if not isinstance(value, Tensor):
                spec = plan.operand_specs[index]
                array = np.array(value, spec.dtype)
                if plan.gpu is not None:
                    array = devices.to_device(array, spec.device)
                operands[index] = operand = new_tensor(array, spec, None, 0)
                operand._is_moderate = is_moderate(value)
                plain = mixed(plain, id_of_number(value))
                continue
            operand = <Tensor>value
            needs_grad |= operand._requires_grad
            if operand._lineage:
                lineage = mixed(lineage, operand._lineage)
            elif distributed and operand.is_dense() and operand._spec.layout.mesh is None:
                plain = mixed(plain, operand._identity())
        if distributed and AUDITING:
            audit.note(self.name, lineage, zip([name for name, _ in self.schema.operands(values)], operands))
        lineage = mixed(lineage, plain) if distributed else 0

        cdef LocalPlan binding = plan.binding_for(operands)
        cdef list outputs, placed = operands
        allocator = enter_pool() if binding.large else None
        try:
            if binding.moves is not None:
                placed = [moved(operand, move) for operand, move in zip(operands, binding.moves)]
            if self.updated:
                return self.run_in_place(plan, binding, values, placed, lineage, needs_grad)
            outputs = self.launch(plan, binding, values, placed, lineage)
        finally:
            leave_pool(allocator)
        if (<Tensor>operands[0])._remat is not None and plan.returns and len(operands) == 1:
            if self.result_type is None and is_recording():
                self.pass_recipe(values, operands[0], outputs, plan.lengths)
        if needs_grad and is_recording():
            record(self, self.grouped(values, placed), outputs, plan.lengths, plan.returns and len(operands) == 1)
        return self.packed(outputs if plan.lengths is None else regrouped(outputs, plan.lengths))

    cdef pass_recipe(self, list values, Tensor operand, list outputs, tuple lengths):
        """A view of a gathered parameter, such as a tied weight's transpose, would keep all of it alive."""
        cdef Tensor view
        blank = self.grouped(values, [MISSING])
        for index, view in enumerate(outputs):
            view._remat = operand._remat.then(partial(self._view_again, blank, None if lengths is None else index))

    def _view_again(self, list values, index, operand):
        result = self.schema.call(self, self.grouped(values, [operand]))
        return result if index is None else result[index]

    cdef run_in_place(self, Plan plan, LocalPlan binding, list values, list placed, uint64_t lineage, bint needs_grad):
        cdef Tensor original, working
        cdef list originals = self.targets(values), copies = originals, before = None
        if binding.moves is not None or has_repeats(placed):
            copies = self.targets(self.grouped(values, placed))
            placed = self.unaliased(values, placed, originals, copies)
        if needs_grad and self.gradients and is_recording():
            if any([original._requires_grad and original._origin is None for original in originals]):
                raise ValueError("it would overwrite a leaf that requires a gradient; call it under no_grad()")
            # The tape must see the operands as they were. Sharing their buffers is what makes the write copy them.
            before = [working if working.is_leaf else working._resharded(working._tiling) for working in placed]
            before = [working.alias() if any([working is copy for copy in copies]) else working for working in before]
        elif any([original._origin is not None for original in originals]):
            raise ValueError("it would overwrite a tensor that has a history, and not record that; detach it first")

        for working in copies:
            working.prepare_write()
        cdef list outputs = self.launch(plan, binding, values, placed, lineage)
        for index, (original, working) in enumerate(zip(originals, copies)):
            if working is not original:
                original._hold(piece_of(working, original._tiling, rounded=False))
            if original._lineage:
                original._lineage = mixed(original._lineage, lineage + index)

        cdef list results = [values[position] for position in self.updated]
        if before is not None:
            for original in originals:
                original._requires_grad, original._origin, original._index = False, None, 0
            lengths = [length_of(list(value) if type(value) is tuple else value) for value in results]
            lengths += plan.lengths or [None] * len(outputs)
            record(self, self.grouped(values, before), originals + outputs, tuple(lengths), False)
        return self.packed(results + regrouped(outputs, plan.lengths))

    cdef list unaliased(self, list values, list placed, list originals, list copies):
        """A kernel must see a tensor that it both reads and writes as two, whether or not the layout made a copy."""
        if len(set(originals)) < len(originals):
            raise ValueError("one tensor is given twice to be updated; pass each once")
        cdef Tensor operand
        cdef list result = []
        written, targets = {self.names[position] for position in self.updated}, set(copies)
        for (name, _), operand in zip(self.schema.operands(values), placed):
            is_also_written = operand in targets and name not in written
            result.append(operand._resharded(operand._tiling) if is_also_written else operand)
        return result

    cdef list launch(self, Plan plan, LocalPlan binding, list values, list operands, uint64_t lineage):
        cdef Tensor operand
        cdef list buffers, outputs, arrays = []
        cdef tuple specs, offsets
        if plan.loop_address is not None and (outputs := plan.run_by_pointer(binding, operands, lineage)) is not None:
            return outputs
        if binding.local_shapes is None:
            buffers = [None] * len(plan.output_specs)
        else:
            for operand in operands:
                array = operand.local()
                if not plan.strided and operand.is_dense():
                    if not (cnp.PyArray_IS_C_CONTIGUOUS(array) if plan.gpu is None else array.flags.c_contiguous):
                        array = array.copy()
                arrays.append(array)
            clean = AUDITING and not audit.has_nan(arrays)
            if plan.returns:
                buffers = self.checked_returns(self.call_kernel(plan, binding, values, arrays, None), plan, binding)
            else:
                buffers = [
                    empty(<tuple>binding.local_shapes[index], <cnp.dtype>plan.output_dtypes[index], plan.gpu)
                    for index in range(len(plan.output_specs))
                ]
                self.call_kernel(plan, binding, values, arrays, buffers)
            if clean and audit.has_nan(arrays + buffers):
                audit.found_nan(self.name, operands)
        if plan.measure is None:
            specs, offsets = plan.output_specs, binding.output_offsets
        else:
            specs, offsets = plan.measure(buffers, binding.output_offsets)
        outputs = [
            new_tensor(buffers[index], specs[index], offsets[index], output_id(lineage, index))
            for index in range(len(buffers))
        ]
        if plan.reductions is not None:
            outputs = [reduced(operand, how) for operand, how in zip(outputs, plan.reductions)]
        return outputs

    cdef call_kernel(self, Plan plan, LocalPlan binding, list values, list arrays, list buffers):
        cdef list arguments = self.grouped(values, arrays)
        if buffers is not None:
            arguments += regrouped(buffers, plan.lengths)
        if binding.boxes is not None:
            arguments.append(binding.boxes)
        return plan.kernel(*arguments)

    cdef list checked_returns(self, returned, Plan plan, LocalPlan binding):
        """Later kernels trust each buffer to match its spec, so one that does not must never become a tensor."""
        cdef list buffers = [returned]
        if plan.lengths is not None or len(plan.output_specs) != 1:
            buffers = [buffer for _, buffer in self.schema.spread(returned)[0]]
        elif plan.measure is None and plan.gpu is None:
            if is_array_of(returned, binding.local_shapes[0], plan.output_dtypes[0]):
                return buffers
        kind = np.ndarray if plan.gpu is None else plan.gpu.ndarray
        found = [(array.shape, array.dtype) if isinstance(array, kind) else type(array) for array in buffers]
        shapes = binding.local_shapes
        if plan.measure is not None and len(buffers) == len(shapes):
            shapes = [filled_in(shape, dims, array) for shape, dims, array in zip(shapes, plan.unknown_dims, buffers)]
        expected = list(zip(shapes, plan.output_dtypes))
        if found != expected:
            raise ValueError(f"its kernel returned {found} where infer-meta and the rule give {expected}")
        return buffers

    cdef list targets(self, list values):
        """The tensors that a call writes to."""
        cdef list found = []
        for position in self.updated:
            value = values[position]
            if value is not None:
                found += value if self.kinds[position] is LIST else [value]
        for value in found:
            if not isinstance(value, Tensor):
                raise TypeError(f"only a Tensor can be updated in place, not {type(value).__name__}")
        return found

    cdef object packed(self, list results):
        if self.result_type is not None:
            return tuple.__new__(self.result_type, results)
        return results[0]

    cdef uint64_t id_of_placed(self, list operands, mesh) except? 0:
        """One rank alone may place a plain tensor; but pieces are joined, and so numbered, by all together."""
        if any([(<Tensor>operand)._spec.layout.per_rank for operand in operands]):
            return next_leaf(mesh)
        return mixed(self.lineage, hash(tuple([(<Tensor>operand)._identity() for operand in operands])) % 2**64)

    def _run_collective(self, list values, list operands):
        cdef Tensor operand
        cdef list specs = [operand._spec for operand in operands]
        device = specs[0].device if specs else devices.CPU
        if len(specs) > 1:
            common_mesh([spec.layout for spec in specs])
            device = devices.common_device([spec.device for spec in specs])
        mode, allocator = RECORDING.set(False), enter_pool()
        try:
            is_plain = self.positional == len(values)
            returned = self.function(*values) if is_plain else self.schema.call(self.function, values)
        finally:
            leave_pool(allocator)
            RECORDING.reset(mode)
        if type(returned) is Piece and len(self.schema.outputs) == 1:
            pieces, lengths = [(self.schema.outputs[0], returned)], None
        else:
            pieces, lengths = self.schema.spread(returned)
        return self.finished(values, operands, [checked_piece(name, piece, device) for name, piece in pieces], lengths)

    cdef finished(self, list values, list operands, list pieces, tuple lengths):
        """The result of a collective op, from the pieces that its body made."""
        cdef Tensor operand
        cdef uint64_t lineage = self.lineage
        cdef bint distributed = False
        for operand in operands:
            if operand._lineage:
                lineage, distributed = mixed(lineage, operand._lineage), True
        for operand in operands if distributed else ():
            if operand._spec.layout.mesh is None and not operand._spec.layout.per_rank:
                lineage = mixed(lineage, operand._identity())
        cdef list outputs = [from_piece(piece) for piece in pieces]
        for index, operand in enumerate(outputs):
            mesh = operand._spec.layout.mesh
            if mesh is None:
                operand._lineage = 0
            elif not distributed:
                operand._lineage = operand._lineage or self.id_of_placed(operands, mesh)
            elif operand._lineage and mesh != (<Tensor>operands[0])._spec.layout.mesh:
                operand._lineage = mixed(self.lineage, operand._lineage)  # as the ranks agreed while it changed meshes
            else:
                operand._lineage = mixed(lineage, index)
            if AUDITING and mesh is not None:
                audit.note(self.name, operand._lineage, [("its result", operand)])
        if is_recording() and any([operand._requires_grad for operand in operands]):
            record(self, self.grouped(values, operands), outputs, lengths, len(operands) == 1)
        return self.packed(regrouped(outputs, lengths))


cdef inline bint is_recording() except -1:
    return get_value(RECORDING)


cdef inline uint64_t mixed(uint64_t state, uint64_t value) noexcept:
    state = (state ^ value) * 0x9E3779B97F4A7C15ULL
    return (state ^ (state >> 32)) | 1  # never 0, which means "no mesh"


cdef uint64_t id_of_number(number) except? 0:
    cdef double real
    cdef uint64_t bits = 0
    if type(number) is not float:
        return number & 0xFFFFFFFFFFFFFFFF
    real = number
    memcpy(&bits, &real, sizeof(bits))
    return bits


cdef inline uint64_t output_id(uint64_t lineage, uint64_t index) noexcept:
    return mixed(lineage, index) if lineage else 0


cdef bint has_repeats(list items) except -1:
    if len(items) > 16:
        return len({id(item) for item in items}) < len(items)
    for later in range(len(items)):
        for earlier in range(later):
            if items[earlier] is items[later]:
                return True
    return False


cdef object tagged(value):
    """An attribute as part of a key, in which 1, 1.0 and True differ."""
    if value is None or type(value) is int or type(value) is str:
        return value
    if isinstance(value, (tuple, list)):
        return tuple([tagged(item) for item in value])
    if isinstance(value, (Tensor, cnp.ndarray)):
        raise TypeError(f"got {type(value).__name__} for an argument that is not a tensor; pass a Python value")
    return type(value), value


cdef object spelled(value):
    """As much of an attribute as is sure to read the same in every process."""
    if isinstance(value, (tuple, list)):
        return [spelled(item) for item in value]
    if isinstance(value, slice):
        return spelled((value.start, value.stop, value.step))
    return int(value) if isinstance(value, (int, np.integer)) else value if isinstance(value, (float, str)) else None


cdef object add_operand(value, list values, list operands, bint only_read):
    """Append an operand, and return its part of the key. A number's value is left out, so it may change freely."""
    kind = type(value)
    if kind is float or kind is int or kind is bool:
        operands.append(value)
        return (kind, default_dtype[0]) if kind is float else kind
    if not isinstance(value, Tensor):
        if isinstance(value, SPARSE):
            operands.append(value._as_operand())
            return kind, operands[-1]._spec
        value = converted(value, values)
    elif (<Tensor>value)._zero is not None and only_read:
        value = (<Tensor>value).gathered()
    elif (<Tensor>value)._resolved is not None and only_read:
        value = (<Tensor>value).settled()
    operands.append(value)
    return (<Tensor>value)._spec


cdef detached(value):
    if isinstance(value, Tensor):
        return (<Tensor>value).alias() if (<Tensor>value)._requires_grad else value
    if isinstance(value, (list, tuple)):
        return getattr(value, "_make", type(value))([detached(item) for item in value])
    return value


cdef Tensor converted(value, list values):
    """Host data as a tensor, on the device of the others. Beside a float64, Python floats keep all their digits."""
    if isinstance(value, SPARSE):
        raise TypeError("it takes no SelectedRows there; convert it with to_dense()")
    if not hasattr(value, "dtype") and any([getattr(other, "dtype", None) is FLOATS[1] for other in values]):
        wide = as_tensor(value, FLOATS[1], device_among(values))
        if np.asarray(value).dtype.kind == "f":
            return wide
    return as_tensor(value, None, device_among(values))


cdef device_among(values):
    for value in values:
        # A list of numbers may be long, and has no tensors further on.
        is_several = type(value) in (list, tuple) and len(value) and type(value[0]) not in (bool, int, float)
        for item in value if is_several else (value,):
            if isinstance(item, (Tensor, SPARSE)) and item.device != devices.CPU:
                return item.device
    return devices.CPU


cdef Tensor moved(Tensor operand, move):
    if move is None:
        return operand
    tiling, remember = move
    earlier = implicit_reshard.set(True)
    try:
        return operand.resharded_once(tiling) if remember else operand._resharded(tiling)
    finally:
        implicit_reshard.reset(earlier)


cdef object empty(tuple shape, cnp.dtype dtype, gpu):
    if gpu is not None:
        return gpu.empty(shape, dtype)
    cdef cnp.npy_intp lengths[64]  # more than Meta allows
    cdef Py_ssize_t dim
    for dim in range(len(shape)):
        lengths[dim] = shape[dim]
    return cnp.PyArray_EMPTY(len(shape), lengths, dtype.type_num, 0)


cdef bint is_array_of(value, tuple shape, dtype) except -1:
    if not cnp.PyArray_CheckExact(value) or cnp.PyArray_NDIM(value) != len(shape):
        return False
    for dim in range(len(shape)):
        if cnp.PyArray_DIM(value, dim) != <Py_ssize_t>shape[dim]:
            return False
    return <object>cnp.PyArray_DESCR(value) is dtype


cdef checked_piece(str name, piece, device):
    """Kernels trust each buffer to fit its tiling, so one that does not must never become a tensor."""
    if not isinstance(piece, Piece):
        raise TypeError(f"it returned {type(piece).__name__} for {name}, not a Piece")
    array, tiling, dtype, _, own_device = piece
    box = tiling.box_of(get_value(TRANSPORT).rank)
    if box is not None and is_array_of(array, box.shape, dtype):
        return piece
    found = None if array is None else (array.shape, array.dtype)
    if found not in (box and (box.shape, dtype), box and (box.shape, stored_dtype(dtype, tiling.layout))):
        raise ValueError(f"its piece of {name} holds {found}, where its tiling and dtype give {box}, {dtype}")
    return piece if own_device or found else piece._replace(device=device)


cdef tuple filled_in(tuple shape, tuple unknown_dims, array):
    found = np.shape(array)
    return tuple([found[dim] if dim in unknown_dims and dim < len(found) else n for dim, n in enumerate(shape)])


cdef Tensor reduced(Tensor output, how):
    # A scalar is resolved so that one rank may read it; backward leaves that to the gradient buckets.
    if how is None or (how == "sum" and in_backward.get()):
        return output
    return from_piece(resolve(piece_of(output, rounded=False), how))

"""Recording ops, and running backward over the record. Gradients are global values, computed by ordinary ops.

An edge is (origin, index): a node and one of its outputs, or a leaf tensor and 0. An implicit reshard makes no node,
since the copy is the same value and sends its gradient along the same edge. There the contributions of equal
layout are added, and only then resharded to where `gradient_tiling` says.

The gradient of a 16-bit leaf is a sum over samples, ranks and passes, so it is computed and kept in float32 and never
rounded. The same goes for a cast or a view of a leaf, such as a tied weight's transpose.
"""

cimport cython
cimport numpy as cnp
from cpython.contextvars cimport get_value
from libc.stdint cimport uint64_t

from shardwise.core.tensor._tensor cimport Tensor

from functools import partial
from heapq import heappop, heappush

from shardwise.core.tensor._tensor import placeholder
from shardwise.core.tensor.dtypes import BFLOAT16, FLOATS, HALVES
from shardwise.core.errors import describe
from shardwise.core.autograd.grad_mode import in_backward, recording
from shardwise.core.autograd.gradient import gradient_tiling
from shardwise.core.tensor.meta import Meta, Spec
from shardwise.core.autograd.saved_tensors import saved_tensors_hook
from shardwise.core.dispatch.mode_stack import active_modes
from shardwise.core.opdef.registry import ops
from shardwise.core.opdef.schema import ABSENT
from shardwise.core.tensor.sparse import SelectedRows, densified, sparse_sum
from shardwise.dist.guard import sites
from shardwise.dist.runtime.context import setting
from shardwise.dist.layout.tiling import Tiling
from shardwise.dist.layout.mesh import same_grid

cnp.import_array()

cdef extern from "Python.h":
    ctypedef struct PyFrameObject:
        pass

    PyFrameObject *PyEval_GetFrame()
    object code_of "(PyObject *)PyFrame_GetCode"(PyFrameObject *)
    dict PyFrame_GetGlobals(PyFrameObject *)
    int PyFrame_GetLasti(PyFrameObject *)

cdef uint64_t nodes_made = 0
cdef object RECORDING = recording, SAVED_TENSORS_HOOK = saved_tensors_hook, is_own_module = sites.is_own_module


@cython.final
@cython.freelist(64)
@cython.trashcan(True)
cdef class Node:
    """One call on the tape."""

    cdef readonly object op
    cdef readonly uint64_t order
    cdef list edges  # for each parameter: None, an edge, or a list of those
    cdef list outputs  # (spec, offsets) of each result
    cdef tuple lengths  # see `regrouped`
    # The arguments and then the outputs. A tensor that backward does not read leaves only its spec, or
    # (spec, offsets), and one that can be made again (spec, offsets, remat).
    cdef list saved
    cdef object versions  # (tensor, its version then) for each argument that was saved, if any was
    cdef tuple site  # of the user's call, for reports
    cdef bint is_view_of_leaf
    cdef object unpack  # from a `SavedTensorsHook`, what gives back `saved` and `versions`

    def backward(self, Tensor root, Tensor seed, bint retain_graph):
        """Add to `.grad` of every leaf behind `root`, which is one of this node's outputs."""
        backward([root], [seed], retain_graph)


def backward(list roots, list seeds, bint retain_graph=False):
    """One pass from several roots at once, each of which requires a gradient. A seed of None stands for ones."""
    cdef BackwardPass current = BackwardPass(None, retain_graph)
    with setting(recording, False), setting(in_backward, True), setting(sites.backward_pass, current):
        try:
            current.start(roots, seeds)
            for work in current.unfinished.values():
                work.finish()
        finally:
            current.unfinished.clear()  # which may refer back to it
        for leaf in current.leaves:
            current.settle(leaf)


cdef bint is_recording() except -1:
    return get_value(RECORDING)


cdef record(op, list arguments, list outputs, tuple lengths, bint is_view):
    """Put a call on the tape. `arguments` is taken over, and left holding only what backward will read.

    `is_view` says that it only rearranges, moves or converts its one operand.
    """
    global nodes_made
    cdef Py_ssize_t position, count = len(arguments)
    cdef uint64_t differentiable, is_tensor, saving = 0
    cdef list edges = [None] * count, saved_for
    differentiable, is_tensor, saved_for = op.for_the_tape
    cdef bint connected = False
    for position in range(count):
        if differentiable >> position & 1:
            edges[position] = edge_to(arguments[position])
            if edges[position] is not None:
                connected = True
                saving |= <uint64_t>saved_for[position]
    if not connected:
        return

    cdef Node node = Node.__new__(Node)
    cdef Tensor output
    nodes_made += 1
    node.op, node.order, node.edges, node.lengths = op, nodes_made, edges, lengths
    node.versions = [] if saving else ()
    node.site = user_site()
    node.is_view_of_leaf = is_view and type(edges[0]) is tuple and is_leaf_or_view(edges[0][0])
    node.outputs = [(output._spec, output._offsets) for output in outputs]
    for position in range(count):
        if is_tensor >> position & 1:
            arguments[position] = to_save(arguments[position], saving >> position & 1, node.versions)
        elif type(arguments[position]) is list:
            arguments[position] = list(arguments[position])  # the caller may change it before backward
    cdef int index = 0, _member, members
    for result in regrouped(outputs, lengths):
        # The node keeps aliases of its outputs, since the outputs themselves refer to the node.
        if saving >> count & 1:
            arguments.append(aliased(result))
        else:
            arguments.append(node.outputs[index] if type(result) is Tensor else to_save(result, False, None))
        members = len(result) if type(result) is list else result is not None
        for _member in range(members):
            if differentiable >> count & 1:
                attach(outputs[index], node, index)
            index += 1
        count += 1
    node.saved = arguments
    if (hook := get_value(SAVED_TENSORS_HOOK)) is not None:
        leaves = [edge[0] for entry in edges for edge in listed(entry) if edge and type(edge[0]) is not Node]
        node.unpack = hook.pack((op, node.outputs), (node.saved, node.versions), leaves)
        if node.unpack is not None:
            node.saved = node.versions = None


cdef record_view(op, list arguments, Tensor base, list views, tuple lengths):
    """If the tape would make `base` again, it makes its views again too, since one would keep all of `base` alive."""
    cdef Tensor view
    if base._remat is None or op.schema.result_type is not None or not is_recording():
        return
    attributes = op.parser.with_operands(arguments, [...])
    for index, view in enumerate(views):
        view._remat = base._remat.then(partial(view_again, op, attributes, None if lengths is None else index))


def view_again(op, list attributes, index, base):
    result = op.schema.call(op, op.parser.with_operands(attributes, [base]))
    return result if index is None else result[index]


def grad(output, inputs, bint create_graph=False):
    """The gradients of a scalar `output` with respect to `inputs`, as a tuple, leaving every `.grad` alone.

    With `create_graph` they can be differentiated again. An input that `output` does not depend on gets zeros.
    """
    cdef list wanted = [inputs] if isinstance(inputs, Tensor) else list(inputs)
    if not all([isinstance(tensor, Tensor) and tensor.requires_grad for tensor in [output, *wanted]]):
        raise ValueError(
            f"grad({describe(output)}, {describe(wanted)}): each must be a tensor with requires_grad, "
            f"which an output lacks if it is constant in all of them"
        )
    if output.size != 1:
        raise ValueError(f"grad({describe(output)}, ...): the output must have one element; reduce it, as with sum()")
    cdef list edges = edge_to(wanted) or []
    cdef BackwardPass current = BackwardPass(edges, create_graph)
    with setting(recording, create_graph), setting(in_backward, True), setting(sites.backward_pass, current):
        current.start([output], [None])
        totals = [as_dtype(current.total(edge[0], edge[1]), tensor.dtype) for edge, tensor in zip(edges, wanted)]
    return tuple([x._resharded(x._tiling if x.ndim else x._tiling.with_partial(())) for x in totals])


def reaches(Tensor output not None, list inputs):
    """For each of `inputs`, which are results of recorded ops, whether backward from `output` would come to it."""
    cdef list wanted = [(<Tensor>tensor)._origin for tensor in inputs], stack = [output._origin]
    cdef uint64_t earliest = min([(<Node?>origin).order for origin in wanted])
    cdef set seen = set()
    while stack:
        origin = stack.pop()
        if type(origin) is Node and (<Node>origin).order >= earliest and id(origin) not in seen:
            seen.add(id(origin))
            stack += [edge[0] for edges in (<Node>origin).edges for edge in listed(edges) if edge is not None]
    return [id(origin) in seen for origin in wanted]


@cython.final
cdef class BackwardPass:
    """One pass from a root towards the leaves, or with `targets`, only as far as it takes to reach them."""

    cdef set targets  # (id of origin, index); None for all leaves
    cdef set on_path  # ids of the nodes that lead to a target
    cdef bint retain_graph
    cdef dict terms  # (id of origin, index) -> the tensors received so far, no two of one layout
    cdef dict sparse_terms  # id of a leaf -> the SelectedRows received so far
    cdef list queue
    cdef set seen
    cdef list leaves
    cdef set handed_out  # ids of the buffers that have become a `.grad`
    cdef readonly dict unfinished  # where gradient hooks leave objects to `finish()` before the leaves are settled
    cdef readonly tuple site  # of the node that is being run
    cdef readonly object op  # likewise

    def __init__(self, list targets, bint retain_graph):
        if targets is not None:
            self.targets = {(id(origin), index) for origin, index in targets}
        self.retain_graph, self.terms, self.queue, self.seen, self.leaves = retain_graph, {}, [], set(), []
        self.sparse_terms, self.handed_out, self.unfinished = {}, set(), {}

    def add(self, Tensor leaf not None, Tensor term not None):
        """For a `_grad_hook` to pass on a term, then or later."""
        self.receive(leaf, 0, term)

    cpdef settle(self, Tensor leaf):
        """Add all that `leaf` has received so far to its `.grad`."""
        cdef Tensor total
        if (id(leaf), 0) not in self.terms and id(leaf) not in self.sparse_terms:
            return
        if isinstance(leaf._grad, Tensor):
            self.receive(leaf, 0, as_dtype(leaf._grad, gradient_spec(leaf, 0).dtype))
        elif leaf._grad is not None:
            self.receive_rows(leaf, 0, leaf._grad)
        if id(leaf) in self.sparse_terms:
            rows = sparse_sum(self.sparse_terms.pop(id(leaf)))
            if (id(leaf), 0) not in self.terms:
                leaf._grad = rows
                return
            self.receive(leaf, 0, densified(rows, leaf._tiling))  # a tied weight has a dense term too
        leaf._grad = total = self.total(leaf, 0).alias()
        # One term may reach several leaves, and DLPack lets others write to a gradient.
        if id(total.local()) in self.handed_out:
            total.prepare_write()
        self.handed_out.add(id(total._buffer))

    cdef start(self, list roots, list seeds):
        cdef Tensor root
        if self.targets is not None:
            self.find_paths([edge_to(root)[0] for root in roots])
        for root, seed in zip(roots, seeds):
            origin, index = edge_to(root)
            spec = gradient_spec(origin, index)
            if seed is None:
                seed = filled(root._spec, root._offsets, 1, root._lineage)
            self.receive(origin, index, as_dtype(seed, spec.dtype))
        while self.queue:  # latest first: the order is the tape's, and so the same on every rank
            self.run(heappop(self.queue)[1])
        self.site = self.op = None

    cdef receive(self, origin, int index, Tensor term):
        cdef Tensor earlier
        if (wanted := required_tiling(origin)) is not None:  # at once, so that whole gradients never pile up
            term = term._resharded(gradient_tiling(term._spec.layout, wanted, True))
        cdef list terms = self.terms.setdefault((id(origin), index), [])
        for position, earlier in enumerate(terms):
            if earlier._spec.layout is term._spec.layout and earlier._offsets == term._offsets:
                if earlier._spec.stored_dtype in HALVES:  # `total` rounds the sum, once
                    earlier = earlier.astype(FLOATS[0])
                terms[position] = ops.add(earlier, term)
                return
        terms.append(term)
        self.reach(origin)

    cdef receive_rows(self, origin, int index, term):
        """Only `.grad` may be sparse: gradient functions and callers of `grad` expect tensors."""
        if type(origin) is Node or self.targets is not None:
            spec, offsets = described(origin, index)
            self.receive(origin, index, densified(term, Tiling(spec.layout, spec.shape, offsets)))
        else:
            self.sparse_terms.setdefault(id(origin), []).append(term)
            self.reach(origin)

    cdef reach(self, origin):
        if id(origin) not in self.seen:
            self.seen.add(id(origin))
            if type(origin) is Node:
                heappush(self.queue, (-<object>(<Node>origin).order, origin))
            else:
                self.leaves.append(origin)

    cdef Tensor total(self, origin, int index):
        """The sum of all that an edge has received, laid out as a gradient of its value."""
        spec, offsets = gradient_spec(origin, index), described(origin, index)[1]
        if (wanted := required_tiling(origin)) is not None:
            spec, offsets = Spec(wanted.layout, wanted.shape, spec.dtype, spec.device), wanted.offsets
        key = (id(origin), index)
        cdef Tensor term, total = None
        for term in self.terms.pop(key, ()):
            if term._spec is not spec or term._offsets != offsets or spec.layout.partial:
                term, primal = as_dtype(term, spec.dtype), Tiling(spec.layout, spec.shape, offsets)
                target = gradient_tiling(term._spec.layout, primal, type(origin) is not Node)
                if target.layout is not term._spec.layout or target.offsets != term._offsets:
                    term = term._resharded(target)
            if total is not None and spec.layout.mesh is None and on_different_meshes(total, term):
                term = term._resharded(total._tiling)  # a value with no mesh may have been used on several
            total = term if total is None else ops.add(total, term)
        if total is None:
            return filled(spec, offsets, 0, 1)
        if self.targets is not None and key in self.targets:
            self.terms[key] = [total]
        return total

    cdef find_paths(self, list stack):
        cdef dict nodes = {}
        cdef Node node
        while stack:
            origin = stack.pop()
            if type(origin) is Node and (<Node>origin).order not in nodes:
                node = nodes[(<Node>origin).order] = origin
                stack += [edge[0] for edges in node.edges for edge in listed(edges) if edge is not None]
        self.on_path = set()
        for order in sorted(nodes):
            node = nodes[order]
            if any([self.wants(edges) for edges in node.edges]):
                self.on_path.add(id(node))

    cdef bint wants(self, edges) except -1:
        if self.targets is None or edges is None:
            return edges is not None
        for edge in listed(edges):
            if edge is not None and (id(edge[0]) in self.on_path or (id(edge[0]), edge[1]) in self.targets):
                return True
        return False

    cdef run(self, Node node):
        cdef Py_ssize_t position
        cdef uint64_t wanted = 0
        for position in range(len(node.edges)):
            wanted |= <uint64_t>self.wants(node.edges[position]) << position
        if not wanted:
            return
        self.site, self.op = node.site, node.op
        if node.unpack is not None:
            node.saved, node.versions = node.unpack()
            node.unpack = None
        check_runnable(node, wanted)
        cdef dict gradients, totals = {}
        modes = active_modes.get()
        for function, of, mask, sources, widens in node.op.gradients:
            if wanted & <uint64_t>mask:
                arguments = [self.argument(node, source, totals) for source in sources]
                if not widens and needs_float32(node, of):
                    arguments = [
                        value if is_read_in_place(node.op, source, of) else widened(value, node.op.schema.result_type)
                        for value, source in zip(arguments, sources)
                    ]
                if modes is None or not modes.gradient_modes:
                    gradients = wanted_gradients(node.op, function, arguments, of, wanted)
                else:
                    gradients = modes.gradient(
                        node, partial(wanted_gradients, node.op, function, arguments, of, wanted)
                    )
                del arguments
                for position, result in gradients.items():
                    self.send(node, node.edges[position], result)
        if not self.retain_graph:
            node.saved = node.versions = None

    cdef send(self, Node node, edges, result):
        if type(edges) is list:
            for edge, item in zip(edges, result, strict=True):
                if item is not None and self.wants(edge):
                    self.send(node, edge, item)
            return
        origin, index = edges
        spec = gradient_spec(origin, index)
        if not isinstance(result, Tensor):
            if not isinstance(result, SelectedRows) or result.shape != spec.shape:
                raise TypeError(f"op {node.op.name}: its gradient must return tensors, got {describe(result)}")
            return self.receive_rows(origin, index, as_dtype(result, spec.dtype))
        found = (<Tensor>result)._spec
        if found is not spec and (found.shape != spec.shape or found.dtype is not spec.dtype):
            result = unbroadcast(result, spec, node.op.name)
        if found.device != spec.device:
            result = result.to(spec.device)
        if type(origin) is not Node and (<Tensor>origin)._grad_hook is not None and self.targets is None:
            (<Tensor>origin)._grad_hook(origin, result, self)
        else:
            self.receive(origin, index, result)

    cdef argument(self, Node node, source, dict totals):
        position, is_gradient, form = source
        cdef Py_ssize_t output = position - len(node.edges), outputs = len(node.saved) - len(node.edges)
        if is_gradient and (output >= 0 or outputs == 1):
            return self.output_gradient(node, max(output, 0), totals)
        if is_gradient:
            return node.op.schema.result_type(*[self.output_gradient(node, i, totals) for i in range(outputs)])
        value = node.saved[position]
        if form is not None:
            return description(value, form)
        if output < 0 and <uint64_t>node.op.tensor_mask >> <int>position & 1:
            value = remade(value)
        elif output >= 0 and recording.get():
            # The tape keeps outputs without their history, which a second derivative needs back.
            value = aliased(value)
            for tensor, index in zip(listed(value), listed(indices_of(node, output))):
                attach(tensor, node, index)
        return value._stands_for if isinstance(value, Tensor) and not (<Tensor>value).is_dense() else value

    cdef output_gradient(self, Node node, Py_ssize_t output, dict totals):
        if output not in totals:
            indices = indices_of(node, output)
            if type(indices) is list:
                totals[output] = [self.total(node, index) for index in indices]
            else:
                totals[output] = None if indices is None else self.total(node, indices)
        return totals[output]


cpdef dict wanted_gradients(op, function, list arguments, tuple of, uint64_t wanted):
    """Call a gradient function, which covers the parameters at the positions `of`, and keep the `wanted` results."""
    cdef int position
    results = function(*arguments)
    if len(of) == 1:
        results = (results,)
    elif not isinstance(results, tuple) or len(results) != len(of):
        names = [op.schema.names[position] for position in of]
        raise TypeError(f"op {op.name}: its gradient must return a tuple with an entry for {names}")
    return {position: result for position, result in zip(of, results) if wanted >> position & 1 and result is not None}


cpdef list regrouped(list flat, tuple lengths):
    """One entry for each declared output. See `schema.Lengths`."""
    if lengths is None:
        return flat
    cdef list groups = []
    cdef Py_ssize_t taken = 0
    for length in lengths:
        if length == ABSENT:
            groups.append(None)
        else:
            groups.append(flat[taken] if length is None else flat[taken:taken + length])
            taken += 1 if length is None else length
    return groups


cdef tuple user_site():
    if PyEval_GetFrame() == NULL:
        return None
    frame = <object>PyEval_GetFrame()
    while is_own(PyFrame_GetGlobals(<PyFrameObject *>frame).get("__name__")) and frame.f_back is not None:
        frame = frame.f_back
    return code_of(<PyFrameObject *>frame), PyFrame_GetLasti(<PyFrameObject *>frame)


cdef bint is_own(module_name) except -1:
    known = (<dict>is_own_module).get(module_name)
    return is_own_module[module_name] if known is None else known


cdef inline required_tiling(origin):
    return None if type(origin) is Node else (<Tensor>origin)._grad_tiling


cdef bint on_different_meshes(Tensor a, Tensor b) except -1:
    return a.is_dist() and b.is_dist() and not same_grid(a.process_mesh, b.process_mesh)


cdef indices_of(Node node, Py_ssize_t output):
    return output if node.lengths is None else regrouped(list(range(len(node.outputs))), node.lengths)[output]


cdef list listed(value):
    return value if type(value) is list else [] if value is None else [value]


cdef attach(Tensor output, Node node, int index):
    dtype = output._spec.dtype
    if (<cnp.dtype>dtype).kind == c"f" or dtype == BFLOAT16:
        output._requires_grad, output._origin, output._index = True, node, index


cdef edge_to(value):
    if type(value) is list:
        edges = [edge_to(item) for item in value]
        return edges if any(edges) else None
    cdef Tensor tensor = value
    if tensor is None or not tensor._requires_grad:
        return None
    return (tensor if tensor._origin is None else tensor._origin), tensor._index


cdef tuple described(origin, int index):
    if type(origin) is Node:
        return (<Node>origin).outputs[index]
    return (<Tensor>origin)._spec, (<Tensor>origin)._offsets


cdef inline bint is_leaf_or_view(origin) noexcept:
    return type(origin) is not Node or (<Node>origin).is_view_of_leaf


cdef gradient_spec(origin, int index):
    """The spec of an edge's value, in the dtype of its gradient."""
    spec = (<Node>origin).outputs[index][0] if type(origin) is Node else (<Tensor>origin)._spec
    return spec.widened or spec if is_leaf_or_view(origin) else spec


cdef bint needs_float32(Node node, tuple positions) except -1:
    """Whether the gradient function for these parameters feeds a 16-bit leaf, and its op can do so in float32."""
    for position in positions:
        for edge in listed(node.edges[position]):
            if edge is not None and is_leaf_or_view(edge[0]) and described(edge[0], edge[1])[0].widened is not None:
                kernels = getattr(node.op, "kernels", None)
                return not kernels or any([key.dtype == FLOATS[0] for key in kernels])
    return False


cdef bint is_read_in_place(op, source, tuple of) except -1:
    """Whether a gradient function's argument is an operand that it differentiates, of an op that needs no copy."""
    if source.is_gradient or source.form is not None or source.position not in of:
        return False
    return any([kernel.widens for kernel in getattr(op, "kernels", {}).values()])


cdef widened(value, result_type):
    """A gradient function's argument, with float32 for each 16-bit float."""
    if isinstance(value, Tensor):
        return value if (<Tensor>value)._spec.widened is None else value.astype(FLOATS[0])
    if type(value) is Meta:
        return Meta(value.shape, FLOATS[0]) if value.dtype in HALVES else value
    if type(value) is list:
        return [widened(item, result_type) for item in value]
    return value._make(widened(list(value), None)) if type(value) is result_type else value


cdef as_dtype(value, dtype):
    return value if value.dtype == dtype else value.astype(dtype)


cdef aliased(result):
    if type(result) is list:
        return [aliased(item) for item in result]
    return None if result is None else (<Tensor>result).alias()


cdef to_save(value, bint whole, versions):
    if value is None:
        return None
    if type(value) is list:
        return [to_save(item, whole, versions) for item in value]
    if not whole:
        return (<Tensor>value)._spec if (<Tensor>value)._offsets is None else described(value, 0)
    remat = (<Tensor>value)._remat
    if remat is not None and remat.source._version == remat.version:
        versions.append((remat.source, remat.version))
        return (*described(value, 0), remat)
    versions.append((value, (<Tensor>value)._version))
    return value


cdef remade(saved):
    if type(saved) is list:
        return [remade(item) for item in saved]
    return saved[2].make() if type(saved) is tuple else saved


cdef description(saved, form):
    """The Meta or the Tiling of what the tape kept of an operand."""
    if saved is None or type(saved) is list:
        return saved and [description(item, form) for item in saved]
    spec, offsets = saved[:2] if type(saved) is tuple else (saved, None) if type(saved) is Spec else described(saved, 0)
    return Tiling(spec.layout, spec.shape, offsets) if form is Tiling else spec.meta


cdef Tensor filled(spec, offsets, value, uint64_t lineage):
    tiling = Tiling(spec.layout, spec.shape, offsets).with_partial(())
    blank = placeholder(tiling, spec.dtype, 0 if spec.layout.mesh is None else lineage, spec.device)
    return ops.full_like(blank, value)


cdef Tensor unbroadcast(term, spec, str op):
    cdef Py_ssize_t extra = term.ndim - len(spec.shape)
    if extra < 0 or any([length not in (1, found) for length, found in zip(spec.shape, term.shape[extra:])]):
        raise ValueError(f"op {op}: its gradient returned {term._spec} for an operand of shape {spec.shape}")
    if term._spec.widened is not None and spec.widened is None:
        term = term.astype(spec.dtype)  # before it is summed
    if extra:
        term = ops.sum(term, tuple(range(extra)))
    if term.shape != spec.shape:
        term = ops.sum(term, [dim for dim, length in enumerate(spec.shape) if length != term.shape[dim]], True)
    return as_dtype(term, spec.dtype)


cdef check_runnable(Node node, uint64_t wanted):
    cdef Tensor tensor
    if node.saved is None:
        raise RuntimeError(
            f"backward has already run through this {node.op.name}; run forward again, or use retain_graph=True"
        )
    for tensor, version in node.versions:
        if tensor._version != version:
            raise RuntimeError(
                f"the gradient of {node.op.name} needs its operand {tensor._spec}, which has since been overwritten; "
                f"call backward() before assign() or an optimizer's step()"
            )
    missing = wanted & ~<uint64_t>node.op.covered
    if missing:
        name = node.op.schema.names[int(missing).bit_length() - 1]
        raise NotImplementedError(f"op {node.op.name} has no gradient for {name}; detach that operand")

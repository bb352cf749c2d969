"""A faulty declaration is refused with the op, its module and the field; and registering from a script."""

from typing import NamedTuple

import numpy as np
import pytest
from numba import cuda

import shardwise as sw
from shardwise import Factors, Meta
from shardwise.core.opdef.registry import registry


@pytest.fixture(autouse=True)
def registry_as_before():
    registry.load()
    plugins, table = list(registry.plugins), dict(registry.table)
    undo = [op.snapshot() for op in table.values()]
    yield
    for restore in undo:
        restore()
    registry.plugins, registry.table = plugins, table
    registry._publish()


def declare(name="blend", **options):
    def function(x: Meta, y: Meta | None = None, alpha: float = 1.0) -> Meta:
        return x

    function.__name__ = name
    return sw.op(**options)(function)


def working(name="blend", value=7, **options):
    op = declare(name, **options)
    op.kernel("cpu")(lambda x, y, alpha, out: out.fill(value))
    return op


def rule(equation, **options):
    return lambda: declare(spmd=Factors(equation, **options))


def untyped():
    @sw.op()
    def blend(x: Meta, alpha=1.0) -> Meta: ...


def bad_default():
    @sw.op()
    def blend(x: Meta, alpha: int = 0.5) -> Meta: ...


def ambiguous():
    @sw.op()
    def blend(x: Meta, y: Meta) -> Meta: ...

    return blend


FAULTS = {
    r"kernel: .*must be \(x, y, alpha, out\), not \(y, x, alpha, out\)": lambda: declare().kernel("cpu")(
        lambda y, x, alpha, out: 0
    ),
    r"kernel: .*not \(x, y, out\)": lambda: declare().kernel("cpu")(lambda x, y, out: 0),
    r"kernel: the device": lambda: declare().kernel("gpu"),
    r"kernel: there is one for cpu float32 already": lambda: working().kernel("cpu", dtypes=sw.FLOATS)(
        lambda x, y, alpha, out: 0
    ),
    r"dtypes: .*complex": lambda: declare().kernel("cpu", dtypes=[complex]),
    r"sparse: 'alpha' is not one of the tensor": lambda: declare().kernel("cpu", sparse="alpha"),
    r"infer-meta: .*not \(x, z\)": lambda: ambiguous().infer_meta(lambda x, z: x),
    r"infer-meta: there is one already": lambda: declare().infer_meta(lambda x, y, alpha: x),
    r"infer-meta: the outputs do not follow": lambda: sw.register(ambiguous()),
    r"dtype_of: 'z'": lambda: declare(dtype_of="z"),
    r"updates: 'z'": lambda: declare(updates="z"),
    r"updates: a name must end in '_'": lambda: declare(updates="x"),
    r"constant: 'z'": lambda: declare(constant="z"),
    r"backward: no op is named 'blend_grad'": lambda: sw.register(declare(backward="blend_grad")),
    r"gradient: it asks for 'z'": lambda: declare().grad(lambda grad, z: 0),
    r"gradient: negative must have one result for each": lambda: declare(backward=sw.ops.negative),
    r"rule: .*'->'": rule("a, a"),
    r"rule: .*a term for each of x, y -> out": rule("a -> a"),
    r"rule: .*each factor, and '\.\.\.', once": rule("a a, a -> a"),
    r"rule: .*must be names": rule("(a b), a -> a"),
    r"rule: .*out lacks the factor 'b'": rule("a b, a -> a"),
    r"rule: .*no term has the factor 'z'": rule("a, a -> a", whole="z"),
    r"rule: .*only one of whole, summed": rule("a b, a -> a", whole="b", summed="b"),
    r"rule: 'z' is not one of the tensor": rule("a, a -> a", linear="z"),
    r"rule: .*not \(x\)": lambda: declare(spmd=lambda x: Factors("a, a -> a")),
    r"rule: 'a, a -> a' is not a function": lambda: declare(spmd="a, a -> a"),
    r"rule: it returned None": lambda: sw.register(declare(spmd=lambda x, y, alpha: None, samples=[((2,),)])),
    r"rule: it fails on the sample .*shape \(2, 3\)": lambda: sw.register(
        declare(spmd=Factors("a, a -> a"), samples=[((2, 3),)])
    ),
    r"samples: .*too many": lambda: declare(samples=[((2,), (2,), 1.0, 5)]),
    r"samples: .*x must be a shape": lambda: declare(samples=[("big",)]),
    r"signature: alpha needs a type": untyped,
    r"signature: the default of alpha": bad_default,
}


@pytest.mark.parametrize("message", FAULTS)
def test_fault(message):
    with pytest.raises(TypeError, match=f"^op blend of test_declarations: {message}"):
        FAULTS[message]()
    assert "blend" not in dir(sw.ops)


def test_a_script_registers_an_op_and_overrides_only_on_request():
    sw.register(working())
    assert sw.ops.blend([1]).tolist() == [7]
    with pytest.raises(TypeError, match=r"name: shardwise\.plugins\.basic has taken it.*override=True"):
        sw.register(working("other"), working("add"))
    assert "other" not in dir(sw.ops) and (sw.tensor(1) + 1).item() == 2
    for value in (8, 9):  # as when a notebook's cell is run again
        sw.register(working("add", value, override=True))
        assert (sw.tensor(1) + 1).item() == value


def test_a_plugin_object_extends_another_plugins_ops():
    bare = ambiguous()

    class Extension:
        @sw.hookimpl
        def register_ops(self):
            return [bare]

        @sw.hookimpl
        def extend_ops(self, ops):
            ops.blend.infer_meta(lambda x, y: y)
            ops.blend.rule(Factors("*, ... -> ..."))
            ops.blend.kernel("cpu")(lambda x, y, out: np.add(y, x.sum(), out))
            ops.exp.kernel("cpu", dtypes=["float32"], override=True)(lambda x, out: out.fill(-1))
            ops.exp.kernel("cuda", dtypes=sw.FLOATS, override=True)(cuda.jit(lambda x, out: None))

    assert sw.exp(np.float32(0)).item() == 1
    sw.register(Extension())
    y = sw.ops.blend([1, 2], sw.arange(3, mesh=sw.init_mesh(x=-1), placements=[sw.Shard(0)]))
    assert (y.tolist(), y.placements) == ([3, 4, 5], [sw.Shard(0)])
    assert (sw.exp(np.float32(0)).item(), sw.exp(np.float64(0)).item()) == (-1, 1)


def test_an_extension_that_fails_halfway_is_undone():
    class Extension:
        @sw.hookimpl
        def extend_ops(self, ops):
            ops.exp.kernel("cpu", override=True)(lambda x, out: out.fill(-1))
            ops.missing.rule(Factors("a -> a"))

    with pytest.raises(AttributeError, match="no op is named 'missing'"):
        sw.register(Extension())
    assert sw.exp(0.0).item() == 1


def test_default_infer_meta():
    class Gradients(NamedTuple):
        ys_grad: list[Meta]
        x_grad: Meta | None

    @sw.op()
    def backward(grad: Meta, x: Meta | None, ys: list[Meta]) -> Gradients:
        """Each output is like the operand that it is named after."""

    backward.kernel("cpu")(lambda grad, x, ys, ys_grad, x_grad: None)
    result = backward(sw.ones(1), sw.ones(2), [sw.arange(3)])
    assert ([(y.shape, y.dtype) for y in result.ys_grad], result.x_grad.shape) == ([((3,), np.int64)], (2,))
    assert backward(sw.ones(1), None, []) == ([], None)


def test_a_kernel_that_returns_the_wrong_array_never_makes_a_tensor():
    op = declare()
    op.kernel("cpu", returns=True)(lambda x, y, alpha: x[1:])
    with pytest.raises(ValueError, match=r"blend.*returned.*\(2,\).*infer-meta.*\(3,\)"):
        op(sw.ones(3))


def test_split_and_sparse_forms_are_replaced_only_on_request():
    blend = declare()
    for add in (blend.when_split, blend.when_sparse("x")):
        add(lambda x, y, alpha: x)
        with pytest.raises(TypeError, match="there is one already; pass override=True"):
            add(lambda x, y, alpha: y)
    blend.when_split(override=True)(second := lambda x, y, alpha: y)
    blend.when_sparse("x", override=True)(second)
    assert blend.split_decomposition is blend.sparse_decompositions["x",].function is second

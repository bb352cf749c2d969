"""Error bounds of the polynomial functions, the random generator's test vectors, and the kernel cache."""

import math

import numba
import numpy as np
import pytest
from support import reference
from support.launching import succeeds

import shardwise as sw
from shardwise.kernels.math import philox, scalar, transcendental, updates
from shardwise.kernels.runtime.jit import EXACT
from shardwise.nn import functional as F

# Every 4099th float32 of either sign, subnormals included.
FLOATS = np.arange(0, 0x7F800000, 4099, dtype=np.int32).view(np.float32)
FLOATS = np.concatenate([FLOATS, -FLOATS])


@pytest.mark.parametrize(("name", "ulps"), [("exp", 1.5), ("log", 2), ("tanh", 2)])
def test_error_in_units_of_the_last_place(name, ulps):
    with np.errstate(all="ignore"):
        exact = getattr(np, name)(FLOATS.astype(np.float64))
        rounded, found = exact.astype(np.float32), getattr(sw, name)(FLOATS).numpy()
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(found[~finite], rounded[~finite])
    assert np.max(np.abs(found[finite] - exact[finite]) / np.spacing(np.abs(rounded[finite]))) <= ulps


@pytest.mark.parametrize(
    ("found", "exact", "ulps"),
    [
        (sw.erf, np.vectorize(math.erf), 2.5),
        (F.softplus, lambda x: np.logaddexp(x, 0), 3),
        (F.elu, lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))), 3),
    ],
)
def test_error_of_formulas_over_those(found, exact, ulps):
    x = np.append(FLOATS[::7], np.float32([np.nan, np.inf, -np.inf]))
    with np.errstate(all="ignore"):
        result, wanted = found(x).numpy(), exact(x.astype(np.float64))
        error = np.abs(result - wanted) / np.spacing(np.abs(wanted).astype(np.float32))
    np.testing.assert_array_equal(result[-3:], wanted[-3:])
    assert error[:-3].max() <= ulps


@pytest.mark.parametrize(("approximate", "exact"), [("none", reference.gelu), ("tanh", reference.gelu_tanh)])
def test_gelu_error(approximate, exact):
    x = np.concatenate([np.linspace(-12, 12, 100_001), [-1e4, 1e4]]).astype(np.float32)
    error = np.abs(F.gelu(x, approximate).numpy() - exact(x.astype(np.float64)))
    assert np.all(error <= 3e-7 * np.abs(x))


@pytest.mark.parametrize("function", [transcendental.exp, transcendental.log, transcendental.tanh, scalar.gelu_tanh])
def test_float32_loops_vectorise_without_float64(function):
    @numba.njit(**EXACT)
    def loop(x, out):
        for i in range(x.size):
            out[i] = function(x[i])

    loop(FLOATS[:1], FLOATS[:1].copy())
    code = loop.inspect_llvm(loop.signatures[0])
    assert " x float>" in code
    assert "fpext" not in code


@pytest.mark.parametrize(
    ("key", "stream", "index", "expected"),
    [  # The known-answer vectors of the Random123 library, as 64-bit words with the first 32-bit word low.
        (0, 0, 0, (0xE169C58D6627E8D5, 0x9B00DBD8BC57AC4C)),
        (2**64 - 1, 2**64 - 1, 2**64 - 1, (0x41C83B0E408F276D, 0x6D5451FDA20BC7C6)),
        (0x299F31D0A4093822, 0x0370734413198A2E, 0x85A308D3243F6A88, (0x94FDCCEBD16CFE09, 0x24126EA15001E420)),
    ],
)
def test_philox(key, stream, index, expected):
    assert philox.philox(np.uint64(key), np.uint64(stream), np.uint64(index)) == expected


def test_distributions():
    uniform, normal = sw.rand(200_000).numpy(), sw.randn(200_000).numpy()
    assert uniform.min() >= 0 and uniform.max() < 1
    np.testing.assert_allclose(np.quantile(uniform, [0.1, 0.5, 0.9]), [0.1, 0.5, 0.9], atol=0.005)
    np.testing.assert_allclose(np.quantile(normal, [0.02275, 0.5, 0.84134]), [-2, 0, 1], atol=0.02)
    assert abs(np.corrcoef(normal[1:], normal[:-1])[0, 1]) < 0.01


def test_many_normal_draws_are_those_of_float64_rounded():
    """So many are estimated first. About fifty of them are too near a tie for that."""
    single, double = (sw.randn((8, 2**17), dtype=dtype, generator=sw.Generator(3)) for dtype in ("float32", "float64"))
    np.testing.assert_array_equal(single.numpy(), double.numpy().astype(np.float32))


@pytest.mark.parametrize("descending", [False, True])
def test_float32_sorts_as_float64_does(descending):
    x = np.random.default_rng(0).choice([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-40, -1.5, 2], (70, 3))
    found, wanted = (sw.argsort(x.astype(dtype), 0, descending=descending) for dtype in ("float32", "float64"))
    assert found.tolist() == wanted.tolist()


@pytest.mark.parametrize("special", [np.nan, -np.nan, np.inf, -np.inf])
def test_the_extremes_of_float32_lines(special):
    x = np.random.default_rng(0).normal(size=(4, 100)).astype(np.float32) + np.float32([[0], [9], [-9], [0]])
    x[0, 37] = x[3] = special
    np.testing.assert_array_equal(sw.max(x, 1).numpy(), x.max(1))
    np.testing.assert_array_equal(sw.min(x, 1).numpy(), x.min(1))


def test_streams():
    first, second = sw.rand(4).tolist(), sw.rand(4).tolist()
    sw.manual_seed(0)
    assert sw.rand(4, generator=sw.Generator(0)).tolist() == first != second
    assert sw.rand(4).tolist() == first != sw.rand(4, generator=sw.Generator(1)).tolist()


RACE = """
import numpy as np, shardwise as sw
cases = [(name, dtype) for name in ("exp", "sqrt") for dtype in ("float32", "float64")]
for name, dtype in np.roll(cases, sw.get_rank(), axis=0):
    x = np.array([0.5, 2], dtype)
    assert np.allclose(getattr(sw, name)(x).numpy(), getattr(np, name)(x))
"""


def test_ranks_share_a_cold_cache(tmp_path):
    succeeds("-c", RACE, ranks=4, env={"NUMBA_CACHE_DIR": str(tmp_path)})
    compiled = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.nbc")}
    succeeds("-c", RACE, env={"NUMBA_CACHE_DIR": str(tmp_path)})
    assert len(compiled) == 4
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.nbc")} == compiled


def test_an_unwritable_cache_is_done_without(tmp_path):
    (tmp_path / "file").touch()
    succeeds("-c", RACE, env={"NUMBA_CACHE_DIR": str(tmp_path / "file")})


def test_a_warm_cache_loads_no_compiler():
    program = """
import sys, shardwise as sw
x = sw.ones((40, 3))
print(sw.nn.functional.scaled_dot_product_attention(x, x, x + x).sum().item(), "numba.np.arraymath" in sys.modules)
"""
    succeeds("-c", program)
    total, has_compiler = succeeds("-c", program).stdout.split()
    assert float(total) == pytest.approx(240) and has_compiler == "False"


@pytest.mark.parametrize("formula", [updates.adam, updates.amsgrad])
def test_adam_s_loop_vectorises(formula):
    @numba.njit(**EXACT)
    def loop(param, grad, state, numbers):
        for i in range(param.size):
            formula(i, param, grad, state, numbers)

    param, grad, *state = np.ones((4 + (formula is updates.amsgrad), 3), np.float32)
    loop(param, grad, tuple(state), (np.float32(0.5),) * 8)
    assert " x float>" in loop.inspect_llvm(loop.signatures[0])

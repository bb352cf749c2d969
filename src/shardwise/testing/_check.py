"""Running all checks of an op over its samples, and shrinking a sample that fails."""

import itertools
import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardwise.core import FLOATS, HALVES, Op, as_dtype
from shardwise.core.autograd.grad_mode import recording
from shardwise.core.opdef.declaration import Declaration
from shardwise.core.opdef.kernel import summary
from shardwise.core.opdef.registry import registry
from shardwise.core.opdef.samples import Sample, sample_values
from shardwise.core.opdef.schema import DeclarationError
from shardwise.dist.devices import CPU, CUDA, checked_device
from shardwise.dist.runtime.context import setting
from shardwise.testing._case import TOLERANCES, Case, CheckError, Draw, Fault, require_close, require_defined, under
from shardwise.testing._devices import check_kernels, check_whole_op, has_cuda
from shardwise.testing._gradients import check_gradients
from shardwise.testing._kernels import KernelCall
from shardwise.testing._layouts import check_layouts, outcome
from shardwise.testing._strategies import check_strategies, split_factors, splittable_factors

MAX_SAMPLE_ELEMENTS = 100_000


@dataclass
class CheckReport:
    """What a check that passed has covered.

    Attributes:
        name: The op's name.
        samples: How many samples were checked.
        strategies: How many of the splits that the rule allows were forced on the kernels.
        layouts: How many layouts were run through the dispatcher, on simulated ranks.
        derivatives: The highest order of derivative that the op has, up to 2.
        cuda_kernels: How many times a CUDA kernel was compared with the CPU's, once for each sample and dtype.
        cuda_layouts: As `layouts`, on CUDA.
        notes: What was left out or checked indirectly, in words.
        unsplit_factors: The factors that the rule allows to be split, but that are absent or shorter than 2 in every
            sample. The rule may be wrong about these.
    """

    name: str
    samples: int = 0
    strategies: int = 0
    layouts: int = 0
    derivatives: int = 0
    cuda_kernels: int = 0
    cuda_layouts: int = 0
    notes: list[str] = field(default_factory=list)
    unsplit_factors: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        counts = {"samples": self.samples, "strategies": self.strategies, "layouts": self.layouts}
        counts |= {"CUDA kernels": self.cuda_kernels, "CUDA layouts": self.cuda_layouts}
        order = ("no gradient", "first derivatives", "first and second derivatives")[self.derivatives]
        covered = [f"{count} {what}" for what, count in counts.items() if count] + [order] * bool(self.layouts)
        gaps = [
            f"factor {name!r} was never split, so add a sample in which it is longer than 1"
            for name in self.unsplit_factors
        ]
        return "; ".join([", ".join(covered), *self.notes, *gaps])


@dataclass
class _Coverage:
    """What the samples have reached so far."""

    kernels: set[Any] = field(default_factory=set)
    splittable: set[str] = field(default_factory=set)  # a rule that is a function may name others for each sample
    split: set[str] = field(default_factory=set)


def check_op(
    op: str | Declaration, samples: Sequence[Sample] | None = None, *, device: str | None = None
) -> CheckReport:
    """Check an op, given by name or as itself, on its own samples or on `samples`. Raises `CheckError` if it is wrong.

    Kernels run under every strategy that the rule allows, on meshes of one to three axes, and must give the
    whole-tensor result. Gradients must equal finite differences, and be the same under random layouts. With a GPU
    or numba's simulator, CUDA kernels must equal the CPU's. `device` limits the check to that device's part.

    A factor that no sample lets it split does not fail the check; the report names it.
    """
    registry.load()
    subject = registry.find(op) if isinstance(op, str) else op
    if not isinstance(subject, Declaration):
        raise TypeError(f"check_op: expected an op or its name, got {op!r}")
    report, device = CheckReport(subject.name), device and checked_device(device)
    if samples is None and subject.checked_through is not None:
        subject = subject.checked_through
        report.notes.append(f"through {subject.name}")
    try:
        subject.link(registry.table)
        subject.validate()
        given = [sample_values(subject.schema, sample) for sample in (subject.samples if samples is None else samples)]
    except DeclarationError as error:
        raise CheckError(str(error)) from error
    given.sort(key=lambda values: _size(subject, values))
    if not given or _size(subject, given[-1]) > MAX_SAMPLE_ELEMENTS:
        raise CheckError(
            f"{report.name}: it needs samples, of at most {MAX_SAMPLE_ELEMENTS} elements each: samples=[((5, 3), ...)]"
        )
    restore = subject.snapshot()  # an op without a rule warns once, and that is for its user to see
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"), setting(recording, True):
            warnings.filterwarnings("ignore", "op .* has no SPMD rule")
            if device != CUDA:
                _check_samples(subject, given, report)
            if device != CPU:
                _check_on_cuda(subject, given, report)
    finally:
        restore()
    return report


def _check_samples(op: Declaration, samples: list[list[Any]], report: CheckReport) -> None:
    coverage = _Coverage()
    for values in samples:
        if failure := _failure(op, values, report, coverage):
            case, fault = _shrunk(op, *failure)
            raise CheckError(
                "\n".join([f"{report.name}: {fault.kind}", str(case), *fault.details])
            ) from fault.__cause__
        report.samples += 1
    report.unsplit_factors = sorted(coverage.splittable - coverage.split)
    if isinstance(op, Op):
        missed = [key for key, kernel in op.kernels.items() if key.device == CPU and kernel not in coverage.kernels]
        if missed:
            raise CheckError(f"{report.name}: no sample reaches the kernel for {summary(missed)}; add one that does")
        if op.spmd is None:
            report.notes.append("no rule, so it replicates")


def _check_on_cuda(op: Declaration, samples: list[list[Any]], report: CheckReport) -> None:
    kernels = {key: kernel for key, kernel in getattr(op, "kernels", {}).items() if key.device == CUDA}
    if not has_cuda() or (isinstance(op, Op) and not kernels):
        report.notes += [f"not run: {summary(kernels)}"] * bool(kernels)
        return
    reached: set[Any] = set()
    for values in samples:
        try:
            report.cuda_kernels += check_kernels(op, values, reached) if isinstance(op, Op) else 0
            report.cuda_layouts += check_whole_op(op, values)
        except Fault as fault:
            if "it has no kernel for cuda" in str(fault.__cause__):  # it is made of an op that runs only on the CPU
                report.notes.append(f"not run on CUDA: {fault.__cause__}")
                return
            shown = [f"{report.name}: {fault.kind}", str(Case.drawn(op, values, Draw())), *fault.details]
            raise CheckError("\n".join(shown)) from fault.__cause__
    if missed := [key for key, kernel in kernels.items() if kernel not in reached]:
        raise CheckError(
            f"{report.name}: no sample reaches both the kernel for {summary(missed)} and its CPU reference; add one"
        )
    report.samples = len(samples)


def _failure(op: Declaration, values: list[Any], report: CheckReport, coverage: _Coverage) -> tuple[Case, Fault] | None:
    case = Case.drawn(op, values, Draw())
    try:
        # The most precise case for each set of sparse operands.
        by_kind: dict[tuple[str, ...], Case] = {} if isinstance(op, Op) else {(): case}
        reference, forced = None, set()
        for run in _kernel_calls(op, values) if isinstance(op, Op) else ():
            case, draw = run.case, run.case.draw
            results = run.whole()
            if draw.is_plain:
                require_defined(case, results)
                reference = reference or results
                _require_agreement(run, results, reference)
            # One function, in float32 and in float64, is taken to split alike.
            variant = (run.kernel, draw.dtype.kind, draw.listed, draw.sign)
            if run.rule is not None and variant not in forced:
                report.strategies += check_strategies(run, run.rule, results)
                coverage.splittable |= splittable_factors(run.rule)
                coverage.split |= split_factors(run, run.rule)
            forced.add(variant)
            coverage.kernels.add(run.kernel)
            by_kind.setdefault(draw.sparse, case)
        for case in by_kind.values():
            with under("in one process"):
                expected = outcome(case, case.plain())
            require_defined(case, [value for what, value in expected.items() if what.startswith("result")])
            report.derivatives = max(report.derivatives, check_gradients(case))
            report.layouts += check_layouts(case, expected)
    except Fault as fault:
        return case, fault
    return None


def _kernel_calls(op: Op, values: list[Any]) -> list[KernelCall]:
    """The sample, drawn in each way that reaches a kernel; the most precise dense one first."""
    kernels = [(key, kernel) for key, kernel in op.kernels.items() if key.device == CPU]
    one_each = {kernel: key.dtype for key, kernel in sorted(kernels, key=lambda pair: pair[0].dtype not in HALVES)}
    dtypes = dict.fromkeys([*FLOATS[::-1], as_dtype(int), *one_each.values()])
    calls, errors = [], []
    for sparse in sorted({key.sparse for key in op.kernels} | {()}):
        for dtype, listed in itertools.product(dtypes, (1, 0.5, 0) if sparse else (1,)):
            try:
                call = KernelCall(op, Case.drawn(op, values, Draw(dtype, sparse, listed)))
            except (TypeError, ValueError, IndexError) as error:
                errors.append(error)
                continue
            # Other dtypes are tried only for a kernel's sake, and so only if they choose it.
            if dtype in FLOATS or call.key.dtype == dtype:
                calls.append(call)
    if not calls:
        raise Fault("it refuses its sample", str(errors[0] if errors else "no kernel takes it"))
    if calls[0].rule is not None and calls[0].rule.combine != "sum":  # a wrong identity shows with one sign only
        calls += [KernelCall(op, Case.drawn(op, values, calls[0].case.draw._replace(sign=sign))) for sign in (-1, 1)]
    return calls


def _require_agreement(run: KernelCall, results: list[Any], reference: list[Any]) -> None:
    """Between float32 and float64, and between a sparse kernel and the dense one."""
    tolerance = max((TOLERANCES.get(spec.dtype, 0) for _, spec in run.call.operands), default=0)
    for index, found, expected in zip(run.results, results, reference, strict=True):
        require_close("its kernels disagree", run.names[index], found, expected, tolerance * (found.dtype.kind == "f"))


def _shrunk(op: Declaration, case: Case, fault: Fault) -> tuple[Case, Fault]:
    for values in _smaller(op, case.values):
        failure = _failure(op, values, CheckReport(op.name), _Coverage())
        if failure and failure[1].kind == fault.kind and not fault.kind.startswith(("it raises", "it refuses")):
            return _shrunk(op, *failure)
    return case, fault


def _smaller(op: Declaration, values: list[Any]) -> Iterator[list[Any]]:
    """The sample with one length lowered wherever it occurs, so that lengths which must match still do."""
    operands = [operand for _, operand in op.schema.operands(values)]
    for length in sorted({n for shape in operands if isinstance(shape, tuple) for n in shape}, reverse=True):
        for lower in sorted({1, 2, 3, length // 2} & set(range(1, length))):
            lowered = [tuple(lower if n == length else n for n in x) if isinstance(x, tuple) else x for x in operands]
            yield op.schema.replace_operands(values, lowered)


def _size(op: Declaration, values: list[Any]) -> int:
    return sum(math.prod(x if isinstance(x, tuple) else np.shape(x)) for _, x in op.schema.operands(values))

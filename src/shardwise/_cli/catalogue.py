"""`shardwise ops` and `shardwise check`: the registered ops, listed or checked."""

import inspect
import textwrap

from shardwise._debug.tables import table
from shardwise.core.opdef.composition import CollectiveOp
from shardwise.core.opdef.declaration import Declaration
from shardwise.core.opdef.kernel import summary
from shardwise.core.opdef.primitive import Op
from shardwise.core.opdef.registry import registry
from shardwise.core.spmd.factors import Factors
from shardwise.testing import CheckError, check_op


def list_ops(names: list[str]) -> None:
    rows = [("op", "plugin", "kernels", "rule")]
    rows += [(name, registry.owner(name).name, *kernels_and_rule(registry.table[name])) for name in names]
    print(table(rows))


def kernels_and_rule(op: Declaration) -> tuple[str, str]:
    if not isinstance(op, Op):
        return "-", "communicates by itself" if isinstance(op, CollectiveOp) else "that of the ops it is made of"
    if op.spmd is None:
        rule = "none: replicates"
    elif isinstance(op.spmd, Factors):
        rule = repr(op.spmd)
    elif op.samples:
        rule = f"by arguments, such as {op.rule_for(op.describe_sample(op.samples[0]))}"
    else:
        rule = f"by arguments: {inspect.unwrap(op.spmd).__qualname__}"
    return summary(op.kernels) or "none", rule


def check_ops(names: list[str], device: str | None) -> int:
    failed, width = 0, max(map(len, names))
    for name in names:
        try:
            print(f"ok      {name:<{width}}  {check_op(name, device=device)}", flush=True)
        except CheckError as error:
            failed += 1
            print(f"FAILED  {textwrap.indent(str(error), ' ' * 8).lstrip()}", flush=True)
    print(f"{len(names) - failed} passed, {failed} failed")
    return failed

"""What the plan cache holds."""

from typing import Any, Literal, Protocol

Kind = Literal["kernel", "decomposition", "collective"]


class OpPlan(Protocol):
    """How to run an op, for all calls that have the same key.

    The built-in ones are `KernelPlan`, `InPlacePlan`, `Decomposition` and `CollectivePlan`. A mode may add its own.
    """

    @property
    def kind(self) -> Kind: ...

    def run(self, op: Any, values: list[Any], operands: list[Any]) -> Any:
        """The op's result. `values` are the arguments as they were given, and `operands` the prepared ones."""

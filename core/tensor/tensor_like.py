"""Values that ops take in place of tensors."""

from typing import Any


class TensorLike:
    """It handles each call of an op in which it is an operand, as `__torch_function__` does in PyTorch."""

    def _dispatch(self, op: Any, values: list[Any]) -> Any:
        """The result of `op` on `values`, which has one argument for each parameter."""
        raise NotImplementedError

"""Calling each registered op on the samples that it declares."""

import numpy as np
import pytest

import shardwise as sw
from shardwise.core.schema import Kind

# They take a mesh or give per-rank results, and have tests of their own.
PLACING_OPS = {"reshard", "to_local", "dtensor_from_local"}

CASES = [
    pytest.param(getattr(sw.ops, name), sample, id=f"{name}-{index}")
    for name in dir(sw.ops)
    for index, sample in enumerate(getattr(sw.ops, name).samples)
]


class Case:
    """One sample, with its tensor arguments as a flat list of arrays."""

    def __init__(self, op, sample):
        self.op, self.arrays, self.names = op, [], []
        rng = np.random.default_rng(0)
        self.given = sample if isinstance(sample, dict) else dict(zip(op.schema.names, sample, strict=False))
        self.kinds = {parameter.name: parameter.kind for parameter in op.schema.parameters}
        for name, value in self.given.items():
            for item in value if self.kinds[name] is Kind.LIST else [value]:
                if self.kinds[name] is not Kind.ATTRIBUTE and isinstance(item, tuple | np.ndarray):
                    self.arrays.append(np.asarray(rng.standard_normal(item)) if isinstance(item, tuple) else item)
                    self.names.append(name)

    def __call__(self, tensors):
        """The op's results as a flat list."""
        supply = iter(tensors)

        def argument(name, value):
            if self.kinds[name] is Kind.LIST:
                return [next(supply) for _ in value]
            return next(supply) if name in self.names else value

        result = self.op(**{name: argument(name, value) for name, value in self.given.items()})
        return list(result) if isinstance(result, tuple | list) else [result]

    def differentiable(self):
        """For each array, whether the op claims a gradient for it."""
        covered = getattr(self.op, "covered", -1)
        return [
            array.dtype.kind == "f" and bool(covered >> self.op.schema.names.index(name) & 1)
            for name, array in zip(self.names, self.arrays, strict=True)
        ]


def projected(outputs, chosen):
    """A scalar that depends on every element of the chosen outputs."""
    rng = np.random.default_rng(2)
    return sum((outputs[index] * np.asarray(rng.standard_normal(outputs[index].shape))).sum() for index in chosen)

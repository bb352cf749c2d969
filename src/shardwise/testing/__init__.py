"""Checking that an op's rule, kernels and gradient are right. It needs no MPI."""

from shardwise.testing._case import CheckError
from shardwise.testing._check import CheckReport, check_op

__all__ = ["CheckError", "CheckReport", "check_op"]
